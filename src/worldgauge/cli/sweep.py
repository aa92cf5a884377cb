"""`worldgauge sweep`"""

from pathlib import Path
from typing import Annotated, Any

import typer

import worldgauge
from worldgauge.cli import checkpoints as finding
from worldgauge.cli import data_options as reading
from worldgauge.cli import output, studying, targets
from worldgauge.cli.studying import option


def sweep(
    checkpoints: finding.Checkpoints,
    out: Annotated[Path, option("DIR", "Keep the sweep here, or carry on from it.")],
    env: Annotated[
        list[str] | None,
        option("ID", "A Gymnasium id or file.py:function. May be repeated. [default: each one's own]"),
    ] = None,
    data: targets.Data = None,
    load: finding.Load = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print sweep.json instead.")] = False,
    checks: Annotated[
        list[str] | None, option("NAMES", "Which to run, such as prediction,horizon. [default: all]")
    ] = None,
    episodes: Annotated[
        int | None, option("N", "How many to play, or to use of the data. [default: 30, or all]")
    ] = None,
    policy: studying.Policy = None,
    shifts: Annotated[
        str | None, option("FILE:NAME", "A list of wg.shifts. [default: a few sound ones]")
    ] = None,
    control: finding.Control = None,
    train: Annotated[Path | None, option("PATH", "The training episodes, which are left out.")] = None,
    horizon: Annotated[int | None, option("N", "The steps in a rollout. [default: 25]")] = None,
    context: studying.Context = None,
    stride: Annotated[
        int | None, option("N", "The steps between starts. [default: 1, more on large data]")
    ] = None,
    particles: studying.Particles = None,
    batch: studying.Batch = None,
    discount: Annotated[float | None, option("X", "For returns and values. [default: the model's]")] = None,
    data_range: Annotated[float | None, option("X", "The span of float frames, for PSNR and SSIM.")] = None,
    workers: Annotated[int, typer.Option(help="The processes that share each checkpoint's work.")] = 1,
    seed: targets.Seed = 0,
    format: reading.Format = None,
    obs: reading.Obs = None,
    action: reading.Action = None,
    reward: reading.Reward = None,
    episode: reading.EpisodeColumn = None,
    first: reading.First = None,
    terminated: reading.Terminated = None,
    angles: reading.Angles = None,
    open_loop: reading.OpenLoop = False,
) -> None:
    """Evaluate many checkpoints in many environments."""
    columns: dict[str, Any] = {"obs": obs, "action": action, "reward": reward, "episode": episode}
    columns |= {
        "first": first,
        "format": format,
        "terminated": terminated,
        "angles": angles,
        "open_loop": open_loop,
    }
    with output.quiet_stdout():
        result = worldgauge.sweep(
            finding.find(checkpoints, load),
            env=[targets.load_env(each) for each in reading.listed(env)] or None,
            data=data and reading.load_data(data, **columns),
            train=train and reading.load_data(train, **columns),
            checks=reading.listed(checks) or None,
            episodes=episodes,
            policy=policy and targets.load_policy(policy),
            shifts=shifts and targets.load_object(shifts),
            control=finding.control_of(control),
            horizon=horizon,
            context=context,
            stride=stride,
            particles=particles,
            batch=batch,
            discount=discount,
            data_range=data_range,
            workers=workers,
            seed=seed,
            out=out,
        )
    studying.finish(result, "sweep", out, as_json, saved=True)
    if any(row.error or row.failed_checks for row in result.rows):
        raise typer.Exit(output.BAD_INPUT)
