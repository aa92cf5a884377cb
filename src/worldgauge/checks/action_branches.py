"""Pairs of action sequences from one state, run in the model and in the simulator."""

from typing import Any

import numpy as np
from gymnasium import spaces

from worldgauge.checks.action_effects import Effects, Pairs
from worldgauge.checks.action_example import example
from worldgauge.checks.branch_points import Branching, BranchPoints, branching
from worldgauge.checks.filtering import has_frames
from worldgauge.checks.results import Outcome
from worldgauge.checks.space import Moment, Space
from worldgauge.checks.study import Study
from worldgauge.envs.spaces import map_obs, stack
from worldgauge.models.baselines import ActionFeatures

SEED = 4101
STARTS = 240
FRAME_STARTS = 90
STEPS = 10
PARTICLES = 8
DRAWS = 2
"""The product of two independent draws of an effect is free of the world's noise."""
ELEMENTS_A_START = 2
"""The elements of the action that are changed alone from each start. They take turns."""


def branch(study: Study, space: Space) -> tuple[Outcome, bool]:
    """The outcome, and whether the evaluated episodes replayed. Raises NotReproducible."""
    horizon = study.schedule.horizon
    assert study.runner is not None
    steps = min(horizon if study.runner.takes_clips else max(horizon, 3), STEPS)
    elements = study.episodes[0].action[0].size // study.frame_skip
    alone = min(elements, ELEMENTS_A_START) if elements > 1 else 0
    outcome = Outcome()
    with branching(
        study,
        seed=SEED,
        branches=(2 + alone) * DRAWS + 1,
        horizon=steps,
        most_starts=FRAME_STARTS if has_frames(study) else STARTS,
    ) as site:
        if isinstance(site.brancher.actions.space, spaces.Dict | spaces.Tuple):  # flattened one-hot
            alone = 0
        trial = _Trial(site, space, steps, alone)
        for points in site.points(particles=trial.particles):
            study.progress("Trying other actions", trial.done, site.starts)
            trial.run(points)
        study.progress("Trying other actions", trial.done, site.starts)
        outcome.settings["branches"] = {**site.settings(), "steps": steps * study.frame_skip}
    trial.effects.conclude(outcome)
    if trial.example:
        outcome.exhibits["action_branches"] = trial.example
    return outcome, not site.fresh


class _Trial:
    def __init__(self, site: Branching, space: Space, steps: int, alone: int) -> None:
        self.site, self.space, self.steps, self.alone = site, space, steps, alone
        self.study = site.study
        self.particles = min(self.study.schedule.particles, PARTICLES)
        self.effects = Effects(self.study, space, len(site.episodes), steps)
        self.rng = np.random.default_rng([self.study.options.seed, SEED, 1])
        self.features = ActionFeatures(site.random_actions(self.rng, 2000))
        self.done = 0
        self.example: dict[str, Any] = {}

    def run(self, points: BranchPoints) -> None:
        count = len(points.time)
        plans, changed = self._plans(count)
        moment = Moment(
            self.study, points.state, self.particles, (self.study.options.seed, SEED, 2, self.done)
        )
        noise = self.rng.integers(2**31, size=(count, DRAWS))
        ran = [
            self.site.run(snapshot, np.repeat(plans[:, row], DRAWS, axis=0), np.tile(noise[row], len(plans)))
            for row, snapshot in enumerate(points.snapshots)
        ]
        specimen = self.study.episodes[0].obs
        obs, reward = (
            _as(specimen, stack([each.obs for each in ran])),
            np.array([each.reward for each in ran]),
        )
        shape = (count, len(plans), DRAWS, -1)
        valid: np.ndarray = np.all(np.reshape([each.valid for each in ran], shape), axis=2)
        ended: np.ndarray = np.any(np.reshape([each.terminated for each in ran], shape), axis=2)

        def side(plan: int) -> tuple[np.ndarray, np.ndarray]:
            true = [
                self.space.actual(moment, plans[plan], _branch(obs, index), reward[:, index])
                for index in range(plan * DRAWS, (plan + 1) * DRAWS)
            ]
            return self.space.predicted(moment, moment.imagine(plans[plan])), np.stack(true, axis=1)

        predicted, true = side(0)
        for plan in range(1, len(plans)):
            other_predicted, other_true = side(plan)
            pairs = Pairs(
                points.episode,
                (predicted, other_predicted),
                (true, other_true),
                valid[:, 0] & valid[:, plan],
                ended[:, 0] | ended[:, plan],
                self.features(plans[0, :, 0]) - self.features(plans[plan, :, 0]),
                changed[plan - 1],
            )
            self.effects.add(pairs)
            if plan == 1 and not self.example:
                self.example = example(self.study, self.space, pairs)
        self.done += count

    def _plans(self, count: int) -> tuple[np.ndarray, list[np.ndarray | None]]:
        """[plans, starts, steps, ...]: one, another, and the first with one element from the other."""
        first, second = self.site.random_actions(self.rng, 2, count, self.steps)
        plans, changed = [first, second], list[np.ndarray | None]([None])
        shape = self.site.brancher.actions.shape
        elements = int(np.prod(shape))
        for turn in range(self.alone):
            element = ((self.done + np.arange(count)) * self.alone + turn) % elements
            chosen = np.arange(elements) == element[:, None]
            plans.append(
                np.where(chosen.reshape(count, *[1] * (first.ndim - 1 - len(shape)), *shape), second, first)
            )
            changed.append(element)
        return np.array(plans), changed


def _branch(obs: Any, index: int) -> Any:
    return map_obs(lambda part: part[:, index], obs)


def _as(specimen: Any, obs: Any) -> Any:
    """With the keys and the float precision that the model is known to take."""
    if isinstance(specimen, dict):
        return {key: _as(part, obs[key]) for key, part in specimen.items()}
    return obs.astype(specimen.dtype, copy=False) if specimen.dtype.kind == "f" else obs
