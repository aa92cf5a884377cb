"""`worldgauge evaluate`"""

from pathlib import Path
from typing import Annotated, Any

import typer

import worldgauge
from worldgauge.cli import data_options as reading
from worldgauge.cli import output, targets
from worldgauge.errors import WorldgaugeError


def _option(text: str, metavar: str = "N") -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def evaluate(
    model: targets.Model,
    env: targets.Env = None,
    data: targets.Data = None,
    out: output.Out = None,
    as_json: output.Json = False,
    fail_on: output.FailOn = None,
    checks: Annotated[
        list[str] | None, _option("Which to run, such as prediction,horizon. [default: all]", "NAMES")
    ] = None,
    episodes: Annotated[
        int | None, _option("How many to play, or to use of the data. [default: 30, or all]")
    ] = None,
    policy: Annotated[
        str | None,
        _option("A function or an agent that plays the episodes. [default: random actions]", "FILE:NAME"),
    ] = None,
    shifts: Annotated[
        str | None, _option("A list of wg.shifts. [default: a few sound ones]", "FILE:NAME")
    ] = None,
    control: Annotated[
        str | None, _option("A planner's name, or FILE:NAME of a wg.planning.Control.", "PLANNER")
    ] = None,
    train: Annotated[Path | None, _option("The training episodes, which are left out.", "PATH")] = None,
    horizon: Annotated[int | None, _option("The steps in a rollout. [default: 25]")] = None,
    context: Annotated[
        int | None, _option("The observations seen before the first rollout. [default: 1]")
    ] = None,
    stride: Annotated[
        int | None, _option("The steps between starts. [default: 1, more on large data]")
    ] = None,
    particles: Annotated[int | None, _option("Rollouts from each start. [default: 20 if stochastic]")] = None,
    batch: Annotated[int | None, _option("The most rows in one call of the model.")] = None,
    tolerance: Annotated[
        float, typer.Option(help="The normalised RMSE that ends the trusted horizon.")
    ] = 0.5,
    discount: Annotated[float | None, _option("For returns and values. [default: the model's]", "X")] = None,
    beta: Annotated[float, typer.Option(help="The KL's weight in the reported objectives.")] = 1.0,
    free_bits: Annotated[
        float, typer.Option(help="The KL's floor in the reported objective, in nats.")
    ] = 1.0,
    data_range: Annotated[float | None, _option("The span of float frames, for PSNR and SSIM.", "X")] = None,
    workers: Annotated[int, typer.Option(help="The processes that share the work.")] = 1,
    ray: Annotated[
        str | None, _option("Put the workers on this running Ray cluster: auto, or HOST:PORT.", "ADDRESS")
    ] = None,
    gpus: Annotated[float, typer.Option(help="With --ray, the GPUs for each worker.")] = 0,
    name: Annotated[str | None, _option("What the report calls the model.", "TEXT")] = None,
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
    """Put a model through the checks and write a report."""
    gates = output.gate_codes(fail_on)
    if gpus and not ray:
        raise WorldgaugeError("--gpus is for workers on a Ray cluster. Give --ray too, or leave it out.")
    columns: dict[str, Any] = {
        "obs": obs,
        "action": action,
        "reward": reward,
        "episode": episode,
        "first": first,
    }
    columns |= {"format": format, "terminated": terminated, "angles": angles, "open_loop": open_loop}
    with output.quiet_stdout():
        loaded, world = targets.load_model_and_env(model, env, data is not None)
        report = worldgauge.evaluate(
            loaded,
            env=world,
            data=data and reading.load_data(data, **columns),
            train=train and reading.load_data(train, **columns),
            checks=reading.listed(checks) or None,
            episodes=episodes,
            policy=policy and targets.load_policy(policy),
            shifts=shifts and targets.load_object(shifts),
            control=targets.load_object(control) if control and ":" in control else control,
            horizon=horizon,
            context=context,
            stride=stride,
            particles=particles,
            batch=batch,
            tolerance=tolerance,
            discount=discount,
            beta=beta,
            free_bits=free_bits,
            data_range=data_range,
            seed=seed,
            workers=workers if ray is None else worldgauge.RayWorkers(workers, gpus=gpus, address=ray),
            name=name,
            out=out,
        )
    output.finish(report, out, as_json, gates)
