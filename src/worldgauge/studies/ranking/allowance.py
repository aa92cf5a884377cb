"""The closed-loop sweep that a ranking stands in for, and what a share of its work pays for.

Work is in the control check's nominal microseconds, so the choices are the same on any machine.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from worldgauge.checks.control.arena import Arena
from worldgauge.checks.control.budget import CALL_WORK, Budget, Run, most_steps, step_work
from worldgauge.checks.control.check import can_plan, wanted_planner
from worldgauge.checks.control.plans import SEARCHED_STEPS
from worldgauge.envs.branching import Brancher
from worldgauge.envs.making import env_factory
from worldgauge.envs.simulator import Simulator
from worldgauge.errors import WorldgaugeError
from worldgauge.planning import Control, TreeSearch
from worldgauge.planning.sampling import Sampling

FOR_ALL, FOR_PILOTS, USED = 0.6, 0.25, 0.9
"""Shares of the budget: for episodes where every checkpoint plays, where only the pilots do, and in all."""
FEWEST_PLANS, FEWEST_EPISODES = 24, 5
PILOTS, PILOT_EPISODES = 3, 6
FEWEST_STARTS, MOST_STARTS = 12, 400
JUDGED_PLANS = 6
"""Of the checkpoints' plans from a start, so many are scored by every checkpoint."""


@dataclass(frozen=True)
class Rehearsal:
    """Episodes that are played with a thinner planner."""

    run: Run
    episodes: int
    players: list[int]
    """The places of the checkpoints that play."""
    work: float


@dataclass(frozen=True)
class Allowance:
    budget: Budget
    planner: Sampling | TreeSearch
    steps: int
    """At which the sweep would cut an episode off."""
    share: float
    checkpoints: int

    @classmethod
    def of(
        cls, arena: Arena, control: Control, brancher: Brancher, share: float, checkpoints: int
    ) -> "Allowance":
        study, episodes = arena.study, len(arena.episodes)
        if not can_plan(study, control):
            raise WorldgaugeError(
                "The checkpoints have no reward head to plan with. Give control=wg.planning.Control(objective=...)."
            )
        with closing(Simulator(env_factory(study.world.env)())) as simulator:
            limit, work = simulator.max_steps, step_work(study, simulator)
        steps = min(limit, control.max_steps or most_steps(study, episodes))
        budget = Budget(
            study,
            arena.problem.space,
            episodes,
            arena.particles,
            arena.uses_value,
            work,
            brancher,
            control.effort,
            limit,
        )
        planner = budget.headline(wanted_planner(study, control), steps, may_cut=False).planner
        if not isinstance(planner, Sampling | TreeSearch):
            raise WorldgaugeError(
                f"A ranking tries the plans of RandomShooting, CEM, MPPI or TreeSearch, and the planner is "
                f"{type(planner).__name__}. Give one of those, or play this one with wg.sweep."
            )
        return cls(budget, planner, steps, share, checkpoints)

    @property
    def horizon(self) -> int:
        """The steps of a plan that is tried."""
        return self.planner.horizon if isinstance(self.planner, Sampling) else SEARCHED_STEPS

    def rehearsal(self) -> Rehearsal:
        """By all the checkpoints where the budget pays for a planner that still plans, and otherwise by a few."""
        each = self.share * self.budget.model_work(Run(self.planner, self.steps))
        for run, episodes in self._thinner(self.budget.episodes):
            if (work := self._work(run, episodes)) <= FOR_ALL * each and episodes >= FEWEST_EPISODES:
                return Rehearsal(run, episodes, list(range(self.checkpoints)), work)
        count = int(np.clip(self.checkpoints // 4, 1, PILOTS))
        players = [self.checkpoints * (at + 1) // count - 1 for at in range(count)]
        for run, episodes in self._thinner(PILOTS * PILOT_EPISODES // count):
            if (work := self._work(run, episodes)) <= FOR_PILOTS * each * self.checkpoints / count:
                break
        return Rehearsal(run, episodes, players, work)

    def starts(self, rehearsal: Rehearsal, length: float, episodes: int) -> int:
        """How many the rest pays for, in so many episodes of this mean length."""
        budget, part = self.budget, length / self.steps
        left = USED * self.share * budget.model_work(Run(self.planner, self.steps)) * part
        left -= rehearsal.work * part * len(rehearsal.players) / self.checkpoints
        decision = budget.decision_work(self.planner) / budget.episodes
        step = decision / (self.planner.budget * getattr(self.planner, "horizon", 1))
        # Each checkpoint filters the episodes twice, and they are replayed once.
        left -= 2 * length / budget.space.frame_skip * (CALL_WORK + episodes * step)
        left -= episodes * length * budget.step_work / self.checkpoints
        decisions = 1 if isinstance(self.planner, Sampling) else SEARCHED_STEPS
        each = (
            decisions * decision
            + JUDGED_PLANS * self.horizon * step
            + budget.branch_work(length / 2, self.horizon)
        )
        return int(np.clip(left / each, FEWEST_STARTS, MOST_STARTS))

    def _work(self, run: Run, episodes: int) -> float:
        return replace(self.budget, episodes=episodes).model_work(run)

    def _thinner(self, episodes: int) -> Iterator[tuple[Run, int]]:
        """Ever cheaper: fewer decisions, fewer plans, and last of all fewer episodes."""
        planner = self.planner
        if isinstance(planner, Sampling):
            planner = replace(planner, replan=max(planner.replan, min(4, planner.horizon // 3)))
        yield Run(planner, self.steps), episodes
        while (thinner := planner.scaled(0.8)).budget >= FEWEST_PLANS and thinner != planner:
            yield Run(planner := thinner, self.steps), episodes
        while episodes > FEWEST_EPISODES:
            yield Run(planner, self.steps), (episodes := max(FEWEST_EPISODES, episodes * 3 // 4))
