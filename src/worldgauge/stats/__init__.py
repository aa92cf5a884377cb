"""Estimates and their intervals: aggregates over runs and tasks, success rates and paired differences."""

from .aggregates import (
    PerformanceProfile,
    iqm,
    mean,
    median,
    optimality_gap,
    performance_profile,
    probability_of_improvement,
)
from .estimate import Estimate
from .intervals import paired_difference, success_rate

__all__ = [
    "Estimate",
    "PerformanceProfile",
    "iqm",
    "mean",
    "median",
    "optimality_gap",
    "paired_difference",
    "performance_profile",
    "probability_of_improvement",
    "success_rate",
]
