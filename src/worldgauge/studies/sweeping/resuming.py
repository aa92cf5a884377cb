"""What a sweep keeps beside its reports, so that it carries on only with the same settings and models."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import worldgauge
from worldgauge.checks.study import Options
from worldgauge.data.episodes import Episodes
from worldgauge.data.loading import load_episodes
from worldgauge.errors import DataError, WorldgaugeError
from worldgauge.evaluation.arguments import as_episodes
from worldgauge.evaluation.inputs import ModelSteps, Selection, select_episodes
from worldgauge.evaluation.schedule import live_study
from worldgauge.report import storage
from worldgauge.report.progress import Progress
from worldgauge.rollout.runner import Runner
from worldgauge.running import packing
from worldgauge.running.identity import Identity, _digest, identify
from worldgauge.studies.showing import as_json, stored_json, write
from worldgauge.studies.sweeping.tasks import Task

SETTINGS, EPISODES, IDENTITY = "settings.json", "episodes.npz", "identity.npz"
FORMAT = 1
TRIED_EPISODES = 8


def shared_episodes(task: Task, settings: Mapping[str, Any], folder: Path, progress: Progress) -> Episodes:
    """The recorded episodes, or those that are played once for all the task's checkpoints and kept."""
    data = None if task.data is None else as_episodes("data", task.data)
    given = {name: value for name, value in settings.items() if name != "workers"} | {
        "env": task.env,
        "data": data,
    }
    facts = {name: _digest(value) for name, value in given.items() if value is not None}
    facts["worldgauge's version"] = worldgauge.__version__
    begun = any(folder.glob(f"*/{storage.JSON}")) or any(folder.glob(f"*/{storage.UNFINISHED}"))
    if begun:
        with stored_json(folder / SETTINGS, FORMAT, "sweep") as stored:
            changed = [
                name for name in facts | stored["facts"] if facts.get(name) != stored["facts"].get(name)
            ]
            source = stored["source"]
        if changed:
            raise WorldgaugeError(
                f"{folder} holds a sweep with other settings: {', '.join(changed)} changed. Call it as before to "
                "carry on, or choose another folder."
            )
    if data is None and begun:
        data = load_episodes(folder / EPISODES)
        data.source = source
    elif data is None:
        played = {
            "count": settings.get("episodes"),
            "policy": settings.get("policy"),
            "seed": settings.get("seed", 0),
        }
        data = select_episodes(task.env, None, **played, progress=progress).episodes
        data.save(folder / EPISODES)
    write(folder / SETTINGS, as_json(FORMAT, {"facts": facts, "source": data.source}))
    return data


def is_done(model: Any, episodes: Episodes, settings: Mapping[str, Any], folder: Path) -> bool:
    """Whether this very model has its report in the folder. Another model's is refused."""
    runner, steps = Runner(model), ModelSteps.of(model, settings.get("horizon"), settings.get("context"))
    longest = np.argsort(-episodes.lengths, kind="stable")[:TRIED_EPISODES]
    with runner.running():
        study = live_study(
            runner, Selection(episodes[longest], longest, []), steps, Options(), batch=settings.get("batch")
        )
        identity = identify(study, {}, "")
    if not (folder / storage.JSON).exists():
        folder.mkdir(parents=True, exist_ok=True)
        packing.write(folder / IDENTITY, vars(identity))
        return False
    try:
        difference = identity.difference(Identity(**packing.read(folder / IDENTITY)))
    except Exception as error:
        raise DataError(
            f"{folder / IDENTITY} is missing or damaged ({error}). Remove {folder} to evaluate it again."
        ) from None
    if difference:
        raise WorldgaugeError(
            f"{folder} holds the report of another model: {difference}. Give this one another name, or remove that folder."
        )
    return True
