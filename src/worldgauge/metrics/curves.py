"""Calibration curves: does 90% mean 90%?"""

from typing import Any

import numpy as np

from ..arrays import quietly, to_numpy


@quietly
def miscalibration_area(levels: Any, observed: Any) -> Any:
    """The area between a calibration curve and the diagonal, from 0 to ½, over the last axis.

    The curve joins (0, 0), the points (levels, observed) and (1, 1) with straight lines.
    """
    levels, observed = np.broadcast_arrays(to_numpy(levels).astype(np.float64), to_numpy(observed))
    ends = [(0, 0)] * (levels.ndim - 1) + [(1, 1)]
    widths = np.diff(levels, prepend=0, append=1)
    gaps = np.pad(observed - levels, ends)
    left, right = gaps[..., :-1], gaps[..., 1:]
    span = abs(left) + abs(right)
    # Where the curve crosses the diagonal, a strip holds two triangles and not a trapezium.
    heights = np.where(left * right < 0, (left**2 + right**2) / span, span) / 2
    return (widths * heights).sum(-1)
