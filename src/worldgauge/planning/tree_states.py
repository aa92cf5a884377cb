"""The model's states at the nodes of a batch of search trees."""

from typing import Any

import numpy as np

from worldgauge.models.protocol import Prediction, State
from worldgauge.planning.problem import Problem
from worldgauge.rollout import states


class Unstackable(Exception):
    """States of different depths cannot share a batch, as with a growing cache."""


class StateTable:
    """All nodes in one nest of arrays, so that a simulation is one gather and one call of the model."""

    def __init__(self, problem: Problem, root: State, trees: int, nodes: int) -> None:
        self.problem, self.trees, self.nodes = problem, trees, nodes
        # A model that selects its own rows has a signature that equals nothing.
        if problem.dynamics.signature(root) != problem.dynamics.signature(root):
            raise Unstackable
        self.root = root
        self.table: list[Any] = []
        self.structure: Any = None

    def expand(self, node: int, parents: np.ndarray, actions: np.ndarray) -> tuple[State, Prediction]:
        rows = parents * self.trees + np.arange(self.trees)
        if self.table:
            state = self.structure.unflatten(
                [leaf[rows] if states.has_rows(leaf) else leaf for leaf in self.table]
            )
        else:
            state = states.select(self.root, rows)
        state, prediction = self.problem.dynamics.imagine(state, actions, self.problem.rng)
        if not self.table:  # Made from a child, whose floats may be wider than the root's.
            tiled = states.select(state, np.tile(np.arange(self.trees), self.nodes))
            self.table, self.structure = states.flatten(tiled)
            self._store(0, self.root)
        self._store(node, state)
        return state, prediction

    def _store(self, node: int, state: State) -> None:
        leaves, structure = states.flatten(state)
        if structure != self.structure:
            raise Unstackable
        for column, leaf in zip(self.table, leaves, strict=True):
            if not states.has_rows(column):
                if states.has_rows(leaf) or column != leaf:
                    raise Unstackable
            elif type(leaf) is type(column) and leaf.shape[1:] == column.shape[1:]:
                column[node * self.trees : (node + 1) * self.trees] = leaf
            else:
                raise Unstackable


class StateList:
    """The nodes of a single tree, each kept as the model gave it."""

    def __init__(self, problem: Problem, root: State) -> None:
        self.problem, self.states = problem, {0: root}

    def expand(self, node: int, parents: np.ndarray, actions: np.ndarray) -> tuple[State, Prediction]:
        dynamics = self.problem.dynamics
        parent = dynamics.select(self.states[int(parents[0])], np.zeros(1, int))
        state, prediction = dynamics.imagine(parent, actions, self.problem.rng)
        self.states[node] = dynamics.select(state, np.zeros(1, int))
        return state, prediction
