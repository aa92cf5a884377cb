"""A set of checkpoints with their offline measures and real returns."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Checkpoints:
    """In the order of training, run after run."""

    labels: list[str]
    runs: np.ndarray
    """A number for each checkpoint's training run."""
    measures: dict[str, np.ndarray]
    returns: np.ndarray
    """Each one's mean."""
    noise: np.ndarray
    """The squared standard error of that mean. NaN where there is only one number."""
    episodes: np.ndarray
    better: dict[str, str | float] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
