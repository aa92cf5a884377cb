"""What a sweep keeps beside its reports, so that it carries on only with the same settings and models."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import worldgauge
from worldgauge.checks.study import Options
from worldgauge.data.episodes import Episodes, fields_of
from worldgauge.data.loading import load_episodes
from worldgauge.envs.collecting import collect
from worldgauge.errors import DataError, WorldgaugeError
from worldgauge.evaluation.arguments import as_episodes
from worldgauge.evaluation.inputs import select_episodes
from worldgauge.evaluation.playing import play_for
from worldgauge.evaluation.schedule import live_study
from worldgauge.evaluation.steps import ModelSteps
from worldgauge.report import storage
from worldgauge.report.progress import Progress
from worldgauge.rollout.runner import Runner
from worldgauge.rollout.traits import first_difference
from worldgauge.running import packing
from worldgauge.running.digest import digest
from worldgauge.running.identity import Identity, identify, row_sketch
from worldgauge.running.isolation import isolated
from worldgauge.running.journal import FolderJournal
from worldgauge.studies.showing import as_json, stored_json, write
from worldgauge.studies.sweeping.tasks import Task

SETTINGS, EPISODES, IDENTITY = "settings.json", "episodes.npz", "identity.npz"
FORMAT = 1
TRIED_STEPS = 20


def shared_episodes(task: Task, settings: Mapping[str, Any], folder: Path, progress: Progress) -> Episodes:
    """The recorded episodes, or those that are played once for all the task's checkpoints and kept."""
    data = None if task.data is None else as_episodes("data", task.data)
    given = {name: value for name, value in settings.items() if name != "workers"} | {
        "env": task.env,
        "data": data,
    }
    facts = {name: digest(value) for name, value in given.items() if value is not None}
    facts["worldgauge's version"] = worldgauge.__version__
    begun = any(folder.glob(f"*/{storage.JSON}")) or any(folder.glob(f"*/{storage.UNFINISHED}"))
    if begun:
        with stored_json(folder / SETTINGS, FORMAT, "sweep") as stored:
            changed = [
                name for name in facts | stored["facts"] if facts.get(name) != stored["facts"].get(name)
            ]
            source, said = stored["source"], stored["opening"]
        if not changed and _opens_otherwise(task, settings, said):
            changed = ["the behaviour of the environment or the policy"]
        if changed:
            raise WorldgaugeError(
                f"{folder} holds a sweep with other settings: {', '.join(changed)} changed. Call it as before to "
                "carry on, or choose another folder."
            )
    if data is None and begun:
        data = load_episodes(folder / EPISODES)
        data.source = source
    elif data is None:
        data = play_for(task.env, settings, settings["seed"], progress)
        data.save(folder / EPISODES)
    if not begun:
        record = {"facts": facts, "source": data.source, "opening": _opening(task, settings)}
        write(folder / SETTINGS, as_json(FORMAT, record))
    return data


def _opening(task: Task, settings: Mapping[str, Any]) -> dict[str, list[float]]:
    """The start of an episode, as a sum for each step. It shows changes that the code of a function does not."""
    if task.env is None:
        return {}
    policy = settings.get("policy")
    with isolated(policy, 0):
        (episode,) = collect(task.env, 1, policy=policy, max_steps=TRIED_STEPS)
    parts = {f"obs {key}": part for key, part in fields_of(episode.obs).items()}
    parts |= {"action": episode.action, "reward": episode.reward}
    return {name: row_sketch(part).astype(float).tolist() for name, part in parts.items()}


def _opens_otherwise(task: Task, settings: Mapping[str, Any], said: dict[str, list[float]]) -> bool:
    """A world or a policy that ignores the seed differs from itself too, and is not held to it."""

    def differ(*openings: dict[str, list[float]]) -> bool:
        a, b = ({name: np.array(sums, np.float32) for name, sums in each.items()} for each in openings)
        return first_difference(a, b) is not None

    now = _opening(task, settings)
    return differ(now, said) and not differ(now, _opening(task, settings))


def is_done(model: Any, episodes: Episodes, settings: Mapping[str, Any], folder: Path) -> bool:
    """Whether this very model has its report in the folder, with no check left to try again. Another's is refused."""
    runner = Runner(model)
    steps = ModelSteps.of(model, *map(settings.get, ("horizon", "context", "stride")))
    chosen = select_episodes(
        None, episodes, count=settings.get("episodes"), seed=settings["seed"], shortest=steps.skip
    )
    with runner.running():
        study = live_study(runner, chosen, steps, Options(), batch=settings.get("batch"))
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
    return not FolderJournal(folder).holds_work()
