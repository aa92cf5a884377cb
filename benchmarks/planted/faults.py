"""The planted faults, the pairs of them, and the sound models."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

import worldgauge as wg
from benchmarks.planted.worlds import DISCOUNT, WORLDS, Hidden, Model, World
from worldgauge.planning import CEM, Control, RandomShooting


@dataclass(frozen=True)
class Setup:
    """All that `diagnose` is given."""

    model: Model
    planner: CEM | RandomShooting
    delay: int = 0
    lag: float = 0.0
    one_sided: bool = False
    """Whether its training data keeps to one side of the world."""

    @classmethod
    def exact(cls, world):
        return cls(Model(world), world.planner)

    def bent(self, **changes):
        return replace(self, model=replace(self.model, **changes))

    def env(self):
        env = self.model.world.env()
        return Hidden(env, self.delay, self.lag) if self.delay or self.lag else env

    def diagnose(self, seed, quick=True):
        world = self.model.world
        control, train = (
            Control(self.planner, max_steps=world.steps),
            one_side(world) if self.one_sided else None,
        )
        return wg.diagnose(self.model, self.env, train=train, control=control, quick=quick, seed=seed)


@cache
def one_side(world):
    """The stretches of some random play in which the world's `side` is below zero."""
    pieces = []
    for episode in wg.collect(world.env, 150, seed=1, max_steps=world.steps):
        inside = np.concatenate([[0], episode.obs[:-1, world.side] < 0, [0]])
        for start, stop in np.flatnonzero(np.diff(inside)).reshape(-1, 2):
            pieces.append(wg.Episode(episode.obs[start : stop + 1], episode.action[start:stop]))
    return wg.Episodes(pieces)


@cache
def side_spread(world):
    return np.concatenate(
        [e.obs[:, world.side] for e in wg.collect(world.env, 30, max_steps=world.steps)]
    ).std()


def beyond(world, obs):
    """0 up to a little past the middle of the world, and then rising to 1."""
    return np.clip(4 * obs[:, world.side] / side_spread(world) - 1, 0, 1)


def sped(world, following, amount):
    return following + np.multiply.outer(amount * world.pace, np.arange(following.shape[1]) == world.speed)


def action_gain(setup, gain):
    world = setup.model.world
    return setup.bent(move=lambda moved, obs, push: gain * moved + (1 - gain) * world.move(obs, 0 * push))


def drift(setup, size):
    return setup.bent(move=lambda moved, obs, push: sped(setup.model.world, moved, size))


def time_step(setup, factor):
    return setup.bent(move=lambda moved, obs, push: obs + factor * (moved - obs))


def wrong_on_one_side(setup, size):
    world = setup.model.world
    return setup.bent(move=lambda moved, obs, push: sped(world, moved, size * beyond(world, obs)))


def reward_scale(setup, factor):
    return setup.bent(reward=lambda reward, obs, push: factor * reward)


def paid_for_pushing(setup, size):
    return setup.bent(reward=lambda reward, obs, push: reward + size * setup.model.world.pay * push)


def paid_on_one_side(setup, size):
    world = setup.model.world
    return setup.bent(reward=lambda reward, obs, push: reward - size * world.pay * beyond(world, obs))


def missed_endings(setup, kept):
    return setup.bent(terminated=lambda chance, obs, push: kept * chance)


def phantom_endings(setup, chance):
    world = setup.model.world
    return setup.bent(terminated=lambda real, obs, push: np.maximum(real, chance * beyond(world, obs)))


def with_value(setup, hook=lambda value, obs, push: value):
    return replace(
        setup.bent(value=hook, discount=DISCOUNT), planner=replace(setup.planner, horizon=4, replan=1)
    )


def tilted_value(setup, size):
    world = setup.model.world
    slope = size * world.pay / side_spread(world) / (1 - DISCOUNT)
    return with_value(setup, lambda value, obs, push: value - slope * obs[:, world.side])


def wrong_spread(setup, factor):
    world = setup.model.world
    return setup.bent(std=factor * (world.noise or world.pace / 30))


class Kind(NamedTuple):
    name: str
    component: str
    plant: Callable[[Setup, float], Setup]
    strengths: tuple[float, float, float]
    fits: Callable[[World], object] = lambda world: True
    mended: Callable[[Setup, float], Setup] = lambda setup, strength: setup
    """The sound model that the fault is measured against."""


def hiding(name, setup, amount):
    return replace(setup, **{name: amount})


def knowing(name, setup, amount):
    return hiding(name, setup, amount).bent(**{name: amount})


def showing(shows, plant, setup, strength):
    return plant(setup, strength).bent(shows=shows)


def off_the_data(plant, setup, strength):
    return replace(plant(setup, strength), one_sided=True)


def _ends(world):
    return world.edge


def _has_grid(world):
    return world.grid


def _valued(setup, strength):
    return with_value(setup)


KINDS = [
    Kind("weak or reversed actions", "dynamics", action_gain, (0.6, 0.0, -1.0)),
    Kind("a steady drift", "dynamics", drift, (0.15, 0.4, 1.0)),
    Kind("too long a time step", "dynamics", time_step, (1.2, 1.5, 2.0)),
    Kind("actions taken late", "dynamics", lambda setup, steps: setup.bent(delay=steps), (1, 2, 4)),
    Kind("wrong on one side", "dynamics", wrong_on_one_side, (-0.4, -1.0, -2.0)),
    Kind("a drifting latent, no decoder", "dynamics", partial(showing, "latent", drift), (0.15, 0.4, 1.0)),
    Kind(
        "weak actions, reward heads only",
        "dynamics",
        partial(showing, "nothing", action_gain),
        (0.5, 0.0, -1.0),
    ),
    Kind("reward shrunk or flipped", "reward", reward_scale, (0.7, 0.2, -1.0)),
    Kind("paid for pushing", "reward", paid_for_pushing, (0.3, 1.0, 3.0)),
    Kind(
        "fined on one side, no decoder",
        "reward",
        partial(showing, "latent", paid_on_one_side),
        (0.5, 1.5, 4.0),
    ),
    Kind("missed endings", "termination", missed_endings, (0.6, 0.2, 0.0), _ends),
    Kind("early endings", "termination", lambda setup, edge: setup.bent(edge=edge), (0.9, 0.6, 0.3), _ends),
    Kind("phantom endings", "termination", phantom_endings, (0.05, 0.3, 0.9)),
    Kind(
        "value shrunk or flipped",
        "value",
        lambda setup, factor: with_value(setup, lambda value, obs, push: factor * value),
        (0.3, -0.2, -1.0),
        _has_grid,
        _valued,
    ),
    Kind("value tilted", "value", tilted_value, (0.3, 1.0, 3.0), _has_grid, _valued),
    Kind("blind to a delay", "memory", partial(hiding, "delay"), (1, 2, 3), mended=partial(knowing, "delay")),
    Kind(
        "blind to a slow sensor",
        "memory",
        partial(hiding, "lag"),
        (0.4, 0.6, 0.8),
        mended=partial(knowing, "lag"),
    ),
    Kind(
        "dynamics wrong off the data",
        "coverage",
        partial(off_the_data, wrong_on_one_side),
        (-0.4, -1.0, -2.0),
    ),
    Kind("reward wrong off the data", "coverage", partial(off_the_data, paid_on_one_side), (0.5, 1.5, 4.0)),
    Kind("overconfident", "uncertainty", wrong_spread, (0.7, 0.4, 0.1), lambda world: world.noise),
    Kind("underconfident", "uncertainty", wrong_spread, (1.5, 3.0, 6.0)),
    Kind(
        "too few plans",
        "planner",
        lambda s, count: replace(s, planner=RandomShooting(horizon=s.planner.horizon, candidates=count)),
        (4, 2, 1),
    ),
    Kind(
        "too short plans",
        "planner",
        lambda s, steps: replace(s, planner=replace(s.planner, horizon=steps, replan=1)),
        (5, 3, 1),
    ),
]
BY_NAME = {kind.name: kind for kind in KINDS}
PAIRS = [
    ("weak or reversed actions", "paid for pushing"),
    ("a steady drift", "reward shrunk or flipped"),
    ("too long a time step", "phantom endings"),
    ("paid for pushing", "missed endings"),
    ("reward shrunk or flipped", "overconfident"),
    ("blind to a delay", "paid for pushing"),
    ("a steady drift", "value tilted"),
]
"""Each is planted at its middle strength."""

SOUND = {
    "exact": (lambda setup: setup, None),
    "actions 3% too weak": (lambda setup: action_gain(setup, 0.97), None),
    "reward 3% too large": (lambda setup: reward_scale(setup, 1.03), None),
    "the mean of a noisy world": (lambda setup: setup.bent(std=0), lambda world: world.noise),
    "a latent, no decoder": (lambda setup: setup.bent(shows="latent"), None),
    "reward heads only": (lambda setup: setup.bent(shows="nothing"), None),
    "an optimal value": (with_value, _has_grid),
    "knows of a delay": (lambda setup: knowing("delay", setup, 2), None),
    "knows of a slow sensor": (lambda setup: knowing("lag", setup, 0.6), None),
    "trained on one side, right on both": (lambda setup: replace(setup, one_sided=True), None),
}


class Case(NamedTuple):
    name: str
    world: World
    setup: Setup
    planted: tuple[tuple[Kind, float], ...] = ()
    level: int | None = None
    """Of a single fault: 0, 1 or 2."""


def cases():
    for world in WORLDS:
        exact = Setup.exact(world)
        for kind in (kind for kind in KINDS if kind.fits(world)):
            for level, strength in enumerate(kind.strengths):
                yield Case(kind.name, world, kind.plant(exact, strength), ((kind, strength),), level)
        for pair in ([BY_NAME[name] for name in names] for names in PAIRS):
            if all(kind.fits(world) for kind in pair):
                setup = pair[1].plant(pair[0].plant(exact, pair[0].strengths[1]), pair[1].strengths[1])
                planted = tuple((kind, kind.strengths[1]) for kind in pair)
                yield Case(" + ".join(kind.name for kind in pair), world, setup, planted)
        for name, (make, fits) in SOUND.items():
            if fits is None or fits(world):
                yield Case(name, world, make(exact))
