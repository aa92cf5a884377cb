"""The figure that sweeps and rankings share."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from worldgauge.report.figures import drawing, style
from worldgauge.report.figures.scales import fit
from worldgauge.stats.estimate import Estimate


def over_checkpoints(estimates: Sequence[Estimate | None], ylabel: str, span: str = "half") -> Axes:
    """A point and its interval for each checkpoint. End with `style.finish`."""
    value, low, high = np.array([each[:3] if each else [np.nan] * 3 for each in estimates], float).T
    scale = fit(value, (), [*low, *high], ())
    height = 2.3 if span == "third" else style.HEIGHT
    axes = style.panel("Checkpoint, in order", ylabel + " (log scale)" * scale.log, span=span, height=height)
    drawing.set_scale(axes, "y", scale)
    numbers = scale.near(value), scale.near(low), scale.near(high)
    drawing.curve(axes, np.arange(1, len(value) + 1), *numbers, color=style.BLUE, marker="o", markersize=3)
    style.tick_plainly(axes.xaxis, whole=True)
    return axes
