"""The options that evaluate shares with other commands."""

from pathlib import Path
from typing import Annotated

import typer

from worldgauge.cli.options import option

Checks = Annotated[
    list[str] | None, option("NAMES", "Which to run, such as prediction,horizon. [default: all]")
]
Episodes = Annotated[
    int | None, option("N", "How many to play, or to use of the data. [default: 30, or all]")
]
Policy = Annotated[
    str | None,
    option("FILE:NAME", "A function or an agent that plays the episodes. [default: random actions]"),
]
Control = Annotated[
    str | None, option("PLANNER", "A planner's name, or FILE:NAME of a planner or a wg.planning.Control.")
]
Shifts = Annotated[str | None, option("FILE:NAME", "A list of wg.shifts. [default: a few sound ones]")]
Train = Annotated[Path | None, option("PATH", "The training episodes, which are left out.")]
Horizon = Annotated[int | None, option("N", "The steps in a rollout. [default: 25]")]
Stride = Annotated[int | None, option("N", "The steps between starts. [default: 1, more on large data]")]
Context = Annotated[int | None, option("N", "The observations seen before the first rollout. [default: 1]")]
Particles = Annotated[int | None, option("N", "Rollouts from each start. [default: 20 if stochastic]")]
Batch = Annotated[int | None, option("N", "The most rows in one call of the model.")]
Discount = Annotated[float | None, option("X", "For returns and values. [default: the model's]")]
DataRange = Annotated[float | None, option("X", "The span of float frames, for PSNR and SSIM.")]
Tolerance = Annotated[float, typer.Option(help="The normalised RMSE that ends the trusted horizon.")]
Beta = Annotated[float, typer.Option(help="The KL's weight in the reported objectives.")]
FreeBits = Annotated[float, typer.Option(help="The KL's floor in the reported objective, in nats.")]
Name = Annotated[str | None, option("TEXT", "What the report calls the model.")]
