"""Evaluating a live model."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from worldgauge.checks import suite
from worldgauge.checks.study import Options, Study, World
from worldgauge.data.episodes import Episodes
from worldgauge.data.splits import find_leaks
from worldgauge.errors import DataError, WorldgaugeError
from worldgauge.evaluation import schedule as scheduling
from worldgauge.evaluation.arguments import MOST_PARTICLES, as_episodes, number, whole_number
from worldgauge.evaluation.assembly import assemble, describe
from worldgauge.report.progress import Progress, progress_bars
from worldgauge.report.report import Report
from worldgauge.report.storage import require_free
from worldgauge.rollout.engine import roll_out
from worldgauge.rollout.frame_skip import skip_frames
from worldgauge.rollout.runner import Runner

EPISODES = 30


def evaluate(
    model: Any,
    env: str | Callable[[], Any] | None = None,
    data: Episodes | str | os.PathLike[str] | None = None,
    *,
    checks: str | Sequence[str] | None = None,
    episodes: int | None = None,
    policy: Any = None,
    shifts: Any = None,
    control: Any = None,
    policies: Any = None,
    train: Episodes | str | os.PathLike[str] | None = None,
    horizon: int | None = None,
    context: int | None = None,
    stride: int | None = None,
    particles: int | None = None,
    tolerance: float = 0.5,
    discount: float | None = None,
    beta: float = 1.0,
    free_bits: float = 1.0,
    data_range: float | None = None,
    batch: int | None = None,
    seed: int = 0,
    name: str | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Report:
    """Put a world model through the checks, on an environment, on recorded episodes, or both.

    Args:
        model: anything with `observe` and `imagine`, such as what `from_step` gives.
        env: a Gymnasium id, or a function that makes an environment. Without `data`, episodes are played in it.
        data: recorded episodes, or the path of a file of them.
        checks: which to run. By default all that the model's heads and the data allow.
        episodes: how many to play (30), or how many of the recorded ones to use, chosen by `seed` (all).
        policy: `policy(obs)` plays the episodes. By default the actions are random.
        train: the episodes that the model was trained on. Any of them in `data` are named and left out.
        horizon: the steps in a rollout (25).
        context: the observations that the model sees before the first rollout (the model's `context`, or 1).
        stride: the steps between two starts. By default 1, or more on large data.
        particles: rollouts from each start. By default 20 for a stochastic model, and 1 for any other.
        tolerance: the normalised RMSE at which the trusted horizon ends.
        discount: for returns and values. By default the model's `discount`.
        beta, free_bits: the KL's weight, and its floor in nats, in the training objectives that are reported.
        data_range: the span of float frames, for PSNR and SSIM.
        batch: the most rows in one call of the model. By default it follows from the size of a row.
        seed: decides the episodes, the model's draws and everything else that is random.
        name: what the report calls the model.
        out: a folder to save the report in. It must not hold another run.
        progress: whether to show progress bars. By default, only in a terminal.
    """
    started = time.perf_counter()
    runner, chosen = Runner(model), suite.choose(checks)
    discount = getattr(model, "discount", None) if discount is None else discount
    options = Options(
        seed=whole_number("seed", seed, least=0),
        tolerance=number("tolerance", tolerance),
        beta=number("beta", beta, zero=True),
        free_bits=number("free_bits", free_bits, zero=True),
        discount=None if discount is None else number("discount", discount, most=1),
        data_range=None if data_range is None else number("data_range", data_range),
    )
    skip = whole_number("The model's frame_skip", getattr(model, "frame_skip", 1))
    context = whole_number("context", getattr(model, "context", 1) if context is None else context)
    horizon, stride = _in_model_steps("horizon", horizon, skip), _in_model_steps("stride", stride, skip)
    particles = None if particles is None else whole_number("particles", particles, most=MOST_PARTICLES)
    batch = None if batch is None else whole_number("batch", batch)
    if out is not None:
        require_free(Path(out))

    with progress_bars(progress) as advance, runner.running():
        recorded, leaked = _episodes(env, data, episodes, policy, train, options.seed, advance)
        stepped = skip_frames(recorded, skip)
        schedule, traits = scheduling.plan(
            runner,
            stepped,
            horizon=horizon or max(1, scheduling.HORIZON // skip),
            context=context,
            stride=stride,
            particles=particles,
            batch=batch,
        )
        world = World(env, policy, shifts, control, policies, recorded)
        source = partial(roll_out, runner, schedule)
        study = Study(stepped, schedule, traits, source, options, skip, runner, advance, world)
        results = suite.run_checks(study, chosen)

    settings = {
        "checks": [check.name for check in chosen],
        "env": None if env is None else _env_name(env),
        **asdict(schedule),
        "horizon": schedule.horizon * skip,
        "stride": schedule.stride * skip,
        "frame_skip": skip,
        **asdict(options),
    }
    seconds = {"seconds": time.perf_counter() - started, "model_seconds": runner.seconds}
    described = {**describe(recorded), "rollouts": study.rollout_count, "leaked": leaked}
    report = assemble(_name(model) if name is None else str(name), results, settings, described, seconds)
    if out is not None:
        report.save(Path(out))
    return report


def _in_model_steps(name: str, steps: int | None, skip: int) -> int | None:
    if steps is not None and whole_number(name, steps) % skip:
        raise WorldgaugeError(
            f"{name} is {steps}, but the model takes {skip} steps at once. Give a multiple of {skip}."
        )
    return None if steps is None else int(steps) // skip


def _episodes(
    env: Any, data: Any, count: int | None, policy: Any, train: Any, seed: int, advance: Progress
) -> tuple[Episodes, list[int]]:
    """The episodes to evaluate on, and the positions of those that were left out as training episodes."""
    count = None if count is None else whole_number("episodes", count)
    if data is not None:
        if policy is not None and env is None:
            raise WorldgaugeError("policy= plays episodes in an environment. Give env= too, or leave it out.")
        episodes = as_episodes("data", data)
    elif env is not None:
        from worldgauge.envs.collecting import collect

        total, played = count or EPISODES, iter(range(1, 2**62))
        episodes = collect(
            env, total, policy=policy, seed=seed, progress=lambda: advance("Playing", next(played), total)
        )
    else:
        raise WorldgaugeError(
            "There is nothing to evaluate on. Give env= (such as 'Pendulum-v1'), data=, or both."
        )
    leaked = [] if train is None else find_leaks(episodes, as_episodes("train", train))
    if len(leaked) == len(episodes):
        raise DataError(
            f"All {len(episodes)} episodes are also in train=. Evaluate on episodes that were held out."
        )
    kept = sorted(set(range(len(episodes))).difference(leaked))
    if count is not None and count < len(kept):
        kept = sorted(np.random.default_rng(seed).choice(kept, count, replace=False).tolist())
    return episodes[kept], leaked


def _env_name(env: Any) -> str:
    from worldgauge.envs.making import env_factory, env_name

    env_factory(env)  # refuses an unknown id, also where no check needed it
    return env_name(env)


def _name(model: Any) -> str:
    """Its `name`, or that of the function or class inside our wrappers."""
    while not isinstance(getattr(model, "name", None), str) and hasattr(model, "__wrapped__"):
        model = model.__wrapped__
    name = getattr(model, "name", None)
    return name if isinstance(name, str) else getattr(model, "__name__", type(model).__name__)
