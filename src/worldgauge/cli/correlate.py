"""`worldgauge correlate`"""

from pathlib import Path
from typing import Annotated, Any

import typer

import worldgauge
from worldgauge.cli import output
from worldgauge.cli.data_options import listed


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def correlate(
    measures: Annotated[
        str,
        typer.Argument(
            metavar="MEASURES",
            help="A table with a row for each checkpoint, or a folder or quoted pattern of their reports.",
        ),
    ],
    returns: Annotated[
        Path | None,
        typer.Argument(
            metavar="[RETURNS]", help="A table of real returns, where MEASURES does not hold them."
        ),
    ] = None,
    checkpoint: Annotated[
        str | None, _option("COLUMN", "Names the checkpoint. [default: a usual name]")
    ] = None,
    run: Annotated[str | None, _option("COLUMN", "Names the training run, where there are several.")] = None,
    target: Annotated[str | None, _option("COLUMN", "Holds the return. [default: a usual name]")] = None,
    use: Annotated[list[str] | None, _option("NAMES", "The measures to try. [default: all]")] = None,
    higher: Annotated[list[str] | None, _option("NAMES", "The measures that are better when higher.")] = None,
    mean: Annotated[list[str] | None, _option("NAMES", "Try the mean of these too. May be repeated.")] = None,
    smooth: Annotated[int, _option("N", "Average the return over N neighbouring checkpoints.")] = 1,
    out: Annotated[
        Path | None, _option("DIR", "Save the page here. [default: a new folder in runs/]")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print correlations.json instead. Saves only with --out.")
    ] = False,
) -> None:
    """Find which offline measure predicts real return over a set of checkpoints."""
    result = worldgauge.correlate(
        measures,
        returns,
        checkpoint=checkpoint,
        run=run,
        target=target,
        use=listed(use),
        higher=listed(higher),
        means=[listed([group]) for group in mean or ()],
        smooth=smooth,
    )
    folder = result.save(out or output.new_folder("correlations")) if out or not as_json else None
    if as_json:
        print(result.to_json())
    elif folder:
        result.print()
        print(f"Full page: {folder / 'correlations.html'}")
