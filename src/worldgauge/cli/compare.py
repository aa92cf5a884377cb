"""`worldgauge compare`"""

import sys
from typing import Annotated

import typer

import worldgauge
from worldgauge.cli import output, studying


def compare(
    context: typer.Context,
    a: Annotated[
        str,
        typer.Argument(
            metavar="A",
            help="The earlier run's folder. For several seeds or tasks: a folder of them, or a quoted pattern.",
        ),
    ],
    b: Annotated[str, typer.Argument(metavar="B", help="The same, for the later one.")],
    out: studying.Out = None,
    as_json: studying.Json = False,
    fail_on_regression: Annotated[
        bool,
        typer.Option(
            "--fail-on-regression",
            help="Exit with 1 where B is worse, and with 3 where that could not be judged.",
        ),
    ] = False,
) -> None:
    """Show what changed from one run, or set of runs, to another."""
    studying.refuse(context.args, "worldgauge compare 'runs/old-*' 'runs/new-*'")
    comparison = worldgauge.compare(a, b, names=(a, b))
    studying.finish(comparison, "comparison", out, as_json)
    if fail_on_regression and comparison.regressions:
        print(f"Regressed: {', '.join(comparison.regressions)}", file=sys.stderr)
        raise typer.Exit(output.FAILED)
    if fail_on_regression and comparison.unjudged:
        print(f"Not judged. {comparison.unjudged}", file=sys.stderr)
        raise typer.Exit(output.UNDECIDED)
