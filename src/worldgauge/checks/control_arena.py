"""Where the control check's subjects play: one environment, one objective and the same reset seeds."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from worldgauge.checks.control_budget import Run
from worldgauge.checks.study import Study
from worldgauge.planning import Played, Problem
from worldgauge.planning.playing import play_out
from worldgauge.planning.problem import Planner
from worldgauge.rollout.runner import Runner
from worldgauge.stats.statistic import Intervals, Statistic

STREAM = 8_001


@dataclass(frozen=True)
class Arena:
    study: Study
    runner: Runner
    problem: Problem
    """With the model as its dynamics."""
    seeds: list[int]
    particles: int

    def play(self, label: str, run: Run, **changes: object) -> Played:
        """Every run starts the same generators, so two that score plans alike take the same actions."""
        return self._play(label, run.planner, run.steps, replace(self.problem, **changes))  # type: ignore[arg-type]

    def play_at_random(self, steps: int) -> Played:
        return self._play("random actions", None, steps, self.problem)

    def _play(self, label: str, planner: Planner | None, steps: int, problem: Problem) -> Played:
        seed = self.study.options.seed
        self.runner.place = f"while planning real episodes ({label})"
        return play_out(
            replace(problem, rng=self.runner.seeded(seed, STREAM)),
            self.study.world.env,
            planner,
            self.seeds,
            np.random.default_rng([seed, STREAM, 1]),
            max_steps=steps,
            particles=self.particles,
            context=self.study.schedule.context,
            progress=partial(self.study.progress, f"Control: {label}"),
        )


def over_episodes(values: np.ndarray) -> Statistic:
    """[1, 1]: the mean of one number an episode."""
    return Statistic.mean_of(np.asarray(values, float)[:, None, None], np.ones(1))


def returns_of(played: Played, steps: int | None = None) -> np.ndarray:
    """Over the first `steps`. An episode played blind, on predictions that were not finite, has no return."""
    returns = [np.sum(episode.reward[:steps]) for episode in played.episodes]  # type: ignore[index]
    return np.where(played.blind, np.nan, returns)


class Student(Statistic):
    """A statistic whose bounds are not pushed out for skew."""

    def bounds(self, tail: float, least_error: np.ndarray | float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        reach = self.quantile(tail) * np.maximum(self.error, least_error)
        return self.value - reach, self.value + reach


def return_intervals(returns: np.ndarray) -> Intervals:
    """One odd episode in ten makes the allowance for skew huge, so it stops at the most extreme episode."""
    mean = over_episodes(returns)
    low, high = Student(**vars(mean)).bounds(0.025)
    return mean.intervals(np.fmin(low.item(), returns.min()), np.fmax(high.item(), returns.max()))
