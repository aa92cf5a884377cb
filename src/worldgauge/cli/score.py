"""`worldgauge score`"""

from pathlib import Path
from typing import Annotated, Any

import typer

import worldgauge
from worldgauge.cli import data_options as reading
from worldgauge.cli import output, settings, targets
from worldgauge.cli.tuning import tuned_process
from worldgauge.errors import WorldgaugeError

ARRAY = "FILE[:KEY]"


def _option(text: str, metavar: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=text, show_default=False)


@tuned_process()
def score(
    prediction: Annotated[
        str, typer.Argument(help="A file, FILE:KEY or a folder of clips, shaped rollouts × steps × ...")
    ],
    target: Annotated[
        str | None,
        typer.Argument(help="What happened at the same steps, unless the first file holds it too."),
    ] = None,
    data: Annotated[Path | None, _option("Recorded episodes, as the target.", "PATH")] = None,
    format: reading.Format = None,
    obs: reading.Obs = None,
    action: reading.Action = None,
    reward: reading.Reward = None,
    episode: reading.EpisodeColumn = None,
    first: reading.First = None,
    terminated: reading.Terminated = None,
    context: Annotated[str | None, _option("What the model saw last, for the baselines.", ARRAY)] = None,
    more: Annotated[
        list[str] | None,
        _option(
            "Another array, such as std=, action=, lengths= or episode=. May be repeated.",
            f"NAME={ARRAY}",
            "--with",
        ),
    ] = None,
    ignore: Annotated[list[str] | None, _option("Names in the files to leave unread.", "NAMES")] = None,
    sample_axis: Annotated[int | None, _option("The prediction's axis of samples.", "N")] = None,
    data_range: Annotated[float | None, _option("The span of frames that are not uint8.", "X")] = None,
    open_loop: reading.OpenLoop = False,
    names: Annotated[list[str] | None, _option("A name for each element of a vector.", "NAMES")] = None,
    angles: reading.Angles = None,
    out: output.Out = None,
    as_json: output.Json = False,
    fail_on: output.FailOn = None,
    checks: settings.Checks = None,
    tolerance: settings.Tolerance = 0.5,
    discount: Annotated[float | None, _option("For returns and values.", "X")] = None,
    beta: settings.Beta = 1.0,
    free_bits: settings.FreeBits = 1.0,
    name: settings.Name = None,
    seed: targets.Seed = 0,
) -> None:
    """Put saved rollouts through the checks and write a report."""
    from worldgauge.evaluation.saved.keys import parse

    gates = output.gate_codes(fail_on)
    columns: dict[str, Any] = {"format": format, "obs": obs, "action": action, "reward": reward}
    columns |= {"episode": episode, "first": first, "terminated": terminated}
    if data and target:
        raise WorldgaugeError("--data takes the place of TARGET. Give one of the two.")
    if not data and (stray := [option for option, value in columns.items() if value]):
        raise WorldgaugeError(
            f"--{stray[0]} says how to read --data, which is not given. An array of the rollouts goes in as "
            f"--with NAME={ARRAY}."
        )
    arrays: dict[str, Any] = {"context": context} if context else {}
    for given in more or ():
        key, _, place = given.partition("=")
        if not place or key in arrays or parse(key, None) is None or key in ("prediction", "target"):
            raise WorldgaugeError(
                f"--with is {given!r}. Give NAME={ARRAY}, once for each name that score knows."
            )
        arrays[key] = place
    report = worldgauge.score(
        prediction,
        reading.load_data(data, **columns) if data else target,
        sample_axis=sample_axis,
        open_loop=open_loop or None,
        data_range=data_range,
        names=reading.listed(names) or None,
        angles=reading.elements(angles),
        ignore=reading.listed(ignore),
        checks=reading.listed(checks) or None,
        tolerance=tolerance,
        discount=discount,
        beta=beta,
        free_bits=free_bits,
        seed=seed,
        name=name,
        out=out,
        **arrays,
    )
    output.finish(report, out, as_json, gates)
