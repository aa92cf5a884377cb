"""Evaluating many checkpoints in many environments, on episodes and branches that are made once."""

import os
from pathlib import Path
from typing import Any

from worldgauge.checks import suite
from worldgauge.data.episodes import Episodes
from worldgauge.envs.remembering import remembering
from worldgauge.errors import ModelError
from worldgauge.evaluation.arguments import as_episodes, whole_number
from worldgauge.evaluation.live import evaluate
from worldgauge.files import require_new
from worldgauge.report import storage
from worldgauge.report.progress import progress_bars
from worldgauge.running.locks import holding
from worldgauge.studies.experiments.plan import SETTINGS
from worldgauge.studies.roster import Load
from worldgauge.studies.showing import write
from worldgauge.studies.sweeping.result import JSON, PAGE, Row, Sweep, load_sweep
from worldgauge.studies.sweeping.resuming import is_done, shared_episodes
from worldgauge.studies.sweeping.tasks import Task, folder_name, tasks_of


def sweep(
    checkpoints: Any,
    env: Any = None,
    data: Any = None,
    *,
    out: str | os.PathLike[str],
    load: Load = None,
    progress: bool | None = None,
    **settings: Any,
) -> Sweep:
    """Evaluate each checkpoint in each environment. The same call carries on, and evaluates only what is new.

    Args:
        checkpoints: a dict by name, a list, or a pattern of paths, in the order of training. Each is a model, a
            function that makes one, or a path for `load`. A dict of such dicts or lists gives each task its own.
        env: a Gymnasium id or a function that makes an environment, or a list or a dict of them. Each is a task.
            Without `env` and `data`, a checkpoint meets the `env` that it names itself.
        data: recorded episodes, or a dict of them by task.
        out: the folder of the sweep. A report goes in out/TASK/CHECKPOINT.
        load: a function from a path to a model, such as `worldgauge.zoo.load`.
        settings: the other keywords of `wg.evaluate`, for all the checkpoints.
    """
    suite.require_known("setting", list(settings), [*SETTINGS, "seed"])
    settings = {name: value for name, value in settings.items() if value is not None}
    settings["seed"] = whole_number("seed", settings.get("seed", 0), least=0)
    settings["checks"] = [check.name for check in suite.choose(settings.get("checks"))]
    if "train" in settings:
        settings["train"] = as_episodes("train", settings["train"])
    tasks, folder = tasks_of(checkpoints, env, data, load), Path(out).expanduser()
    if not (folder / JSON).exists():
        require_new(folder, [PAGE, storage.JSON, *(folder_name(task.name) for task in tasks)])
    rows = {(task.name, name): Row.waiting(task.name, name) for task in tasks for name in task.roster}
    with holding(folder), progress_bars(progress) as advance:
        if (folder / JSON).exists():  # so that a call that stops early drops no finished row
            rows |= {key: row for row in load_sweep(folder).rows if (key := (row.task, row.name)) in rows}
        else:
            write(folder / JSON, Sweep(folder, list(rows.values())).to_json())
        shared = [shared_episodes(task, settings, folder / folder_name(task.name), advance) for task in tasks]
        done = 0
        for task, episodes in zip(tasks, shared, strict=True):
            with remembering(task.env):
                for name in task.roster:
                    advance("Checkpoints", done, len(rows))
                    row = Row.waiting(task.name, name)
                    rows[task.name, name] = _evaluated(task, row, episodes, settings, folder)
                    write(folder / JSON, Sweep(folder, list(rows.values())).to_json())
                    done += 1
        result = Sweep(folder, list(rows.values()))
        write(folder / PAGE, result.to_html())
    return result


def _evaluated(task: Task, row: Row, episodes: Episodes, settings: dict[str, Any], folder: Path) -> Row:
    """A model that fails costs only its own row, and the next call tries it again. A mistake in the settings is raised."""
    place = folder / row.folder
    try:
        model = task.roster[row.name]()
        if is_done(model, episodes, settings, place):
            return row.of(storage.load_report(place))
        report = evaluate(model, task.env, episodes, **settings, name=row.name, out=place, progress=False)
    except ModelError as error:
        return row._replace(error=str(error))
    return row.of(report)
