"""MuZero's tree search (Schrittwieser et al., 2020), for a batch of episodes at once."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from worldgauge.errors import ModelError, WorldgaugeError
from worldgauge.models.heads import mean_of
from worldgauge.models.protocol import Prediction, State
from worldgauge.planning.arguments import require_counts, require_numbers
from worldgauge.planning.problem import Plan, Position, Problem
from worldgauge.planning.tree_states import StateList, StateTable, Unstackable


@dataclass(frozen=True)
class TreeSearch:
    """Monte Carlo tree search over a Discrete action space, guided by the policy and value heads.

    Without a policy head the prior is uniform, and without a value head a leaf is valued by random rollouts.
    Each edge is imagined once, so a stochastic model is searched as one of its draws.
    """

    simulations: int = 50
    exploration: float = 1.25
    """c₁ of the pUCT rule."""
    noise: float = 0.0
    """The share of Dirichlet noise in the root's prior. MuZero trains with 0.25."""
    concentration: float = 0.25
    """That noise's α."""
    temperature: float = 0.0
    """Actions are drawn in proportion to visits ** (1 / temperature). With 0, the most visited is taken."""
    depth: int | None = None
    """The deepest that a tree may grow. By default it has no limit."""
    rollout: int = 20
    """The random steps that value a leaf where there is no value head."""
    rollouts: int = 16
    """How many such rollouts the value is a mean of."""

    def __post_init__(self) -> None:
        require_counts(self, "simulations", most=100_000)
        require_counts(self, "rollout", least=0, most=10_000)
        require_counts(self, "rollouts", most=10_000)
        require_numbers(self, "exploration", "temperature")
        require_numbers(self, "noise", most=1)
        require_numbers(self, "concentration", zero=False)
        if self.depth is not None:
            require_counts(self, "depth")

    @property
    def budget(self) -> int:
        return self.simulations

    def scaled(self, factor: float) -> Self:
        """The same search with about `factor` times the simulations."""
        return replace(self, simulations=max(1, round(self.simulations * factor)))

    def plan(
        self, problem: Problem, position: Position, rng: np.random.Generator, rest: np.ndarray | None = None
    ) -> Plan:
        space = problem.space
        if not space.choices:
            raise WorldgaugeError(f"TreeSearch needs a Discrete action space, not {space}. Use CEM or MPPI.")
        if not problem.dynamics.can_step:
            raise ModelError(
                "TreeSearch needs a model with an imagine method. Use CEM for whole-clip models."
            )
        state, root = position.first_particle(problem.dynamics)
        prior = _prior(root, len(position), space.choices)
        if self.noise:
            noise = rng.dirichlet(np.full(space.choices, self.concentration), len(prior))
            prior = (1 - self.noise) * prior + self.noise * noise
        try:
            table = StateTable(problem, state, len(prior), self.simulations + 1)
            visits, worth, value = self._search(problem, table, prior, rng)
        except Unstackable:
            singles = [
                self._search(
                    problem, StateList(problem, problem.dynamics.select(state, tree)), prior[tree], rng
                )
                for tree in np.arange(len(prior))[:, None]
            ]
            visits, worth, value = map(np.concatenate, zip(*singles, strict=True))
        if self.temperature:
            chosen = (np.log(visits + 1e-300) / self.temperature + rng.gumbel(size=visits.shape)).argmax(1)
        else:
            chosen = np.where(visits == visits.max(1, keepdims=True), worth, -np.inf).argmax(1)
        actions = (space.low + chosen[:, None]).astype(space.dtype)
        return Plan(actions, value, bool(np.isfinite(value).all()), visits=visits)

    def _search(
        self,
        problem: Problem,
        states: StateTable | StateList,
        root_prior: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The visits and the value of each action at the root, and the root's value."""
        from worldgauge.planning.tree_kernels import back_up, descend

        space, objective = problem.space, problem.objective
        (trees, choices), nodes = root_prior.shape, self.simulations + 1
        every = np.arange(trees)
        children, prior = np.zeros((trees, nodes, choices), int), np.zeros((trees, nodes, choices))
        parent, visits = np.zeros((2, trees, nodes), int)
        # `gain` is earned on the way into a node, and `carry` multiplies all that comes after.
        total, gain, carry, estimate = np.zeros((4, trees, nodes))
        prior[:, 0], carry[:, 0], visits[:, 0] = root_prior, 1, 1
        bounds = np.tile([np.inf, -np.inf], (trees, 1))
        sums = (visits, total, gain, carry, bounds)
        turns = rng.integers(2**20, size=(nodes, trees))
        # All leaves of a tree share these, so that luck does not decide between them.
        plans = space.random(rng, trees, self.rollouts, self.rollout)
        for node in range(1, nodes):
            leaf, choice = descend(
                children, prior, *sums, float(self.exploration), self.depth or nodes, turns[node]
            )
            # A tree that does not grow keeps its row in the batch, and nothing is linked to the result.
            grows = choice >= 0
            if grows.any():
                action = space.held((space.low + np.maximum(choice, 0)).astype(space.dtype))
                state, prediction = states.expand(node, leaf, action)
                children[every[grows], leaf[grows], choice[grows]] = node
                parent[:, node], prior[:, node] = leaf, _prior(prediction, trees, choices)
                gain[:, node] = objective.gain(prediction, action)
                carry[:, node] = objective.gamma * objective.going_on(prediction)
                value = _leaf_value(problem, state, prediction, plans)
                estimate[:, node] = np.where(carry[:, node] == 0, 0, value)
            leaf = np.where(grows, node, leaf)
            back_up(leaf, estimate[every, leaf], parent, *sums)
        first = every[:, None], children[:, 0]
        worth = gain[first] + carry[first] * total[first] / visits[first]
        finite = np.isfinite(total[:, 0]) & np.isfinite(root_prior).all(1)
        return (
            np.where(children[:, 0], visits[first], 0),
            np.nan_to_num(worth),
            np.where(finite, total[:, 0] / self.simulations, np.nan),
        )


def _leaf_value(
    problem: Problem, state: State, prediction: Prediction, plans: np.ndarray
) -> np.ndarray | float:
    if (value := problem.objective.value(prediction)) is not None:
        return value
    if not plans.size:
        return 0.0
    return problem.score(Position(state, prediction, np.empty(len(plans))), plans).mean(1)


def _prior(prediction: Prediction, trees: int, choices: int) -> np.ndarray:
    probs = mean_of(prediction.policy)
    if probs is None or probs.size == trees:  # A bare action says nothing of the others.
        return np.full((trees, choices), 1 / choices)
    if probs.shape != (trees, choices) or probs.min() < 0:
        raise ModelError(
            f"The policy head, of shape {probs.shape}, holds no probabilities of {choices} actions. Give "
            "wg.Categorical(logits=...)."
        )
    return probs
