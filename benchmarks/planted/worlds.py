"""Four small worlds, two ways to hide part of their state, and a model of any of them with room for faults."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import gymnasium as gym
import numpy as np
from scipy import ndimage, special

import worldgauge as wg
from tests import simulators
from tests.worlds import NOISE
from worldgauge.planning import CEM, RandomShooting

DISCOUNT = 0.95
LEDGE_NOISE = 0.02


@dataclass(frozen=True)
class World:
    """Functions take a batch. A `push` is the action as one number from -1 to 1."""

    name: str
    env: Callable[[], gym.Env]
    steps: int
    planner: CEM | RandomShooting
    push: Callable
    move: Callable
    """(obs, push) gives the mean of the next observation."""
    reward: Callable
    """(obs, push, next obs)"""
    side: int
    """The dimension that splits the world in two. A planner spends time where it is above zero."""
    speed: int
    """The dimension that the action drives, and `pace` its typical change in one step."""
    pace: float
    pay: float
    """The typical size of a difference in reward."""
    noise: float = 0.0
    edge: Callable | None = None
    """How far out an observation lies. The episode ends past 1."""
    grid: tuple | None = None
    """For a value table: the reach of two coordinates, and the maps from and to observations."""


class Ledge(gym.Env):
    """A puck with noise, paid for staying near a drop. Three actions, and episodes of at most 50 steps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = self.np_random.uniform(-0.6, 0.6, 2), 0
        return self.state.copy(), {}

    def step(self, action):
        x, v = self.state
        self.state = self.np_random.normal((x + 0.15 * v, 0.9 * v + 0.25 * (action - 1)), LEDGE_NOISE)
        self.steps += 1
        return self.state.copy(), (1 + self.state[0]) / 2, bool(abs(self.state[0]) > 1), self.steps >= 50, {}


def same(values):
    return values


WORLDS = [
    World(
        "pendulum",
        partial(gym.make, "Pendulum-v1", disable_env_checker=True),
        60,
        CEM(horizon=20, candidates=16, iterations=2, replan=3),
        lambda action: np.clip(action[:, 0] / 2, -1, 1),
        lambda obs, push: simulators.pendulum(obs, 2 * push[:, None])[0],
        lambda obs, push, _: (
            -(np.arctan2(obs[:, 1], obs[:, 0]) ** 2 + 0.1 * obs[:, 2] ** 2 + 0.004 * push**2)
        ),
        side=0,
        speed=2,
        pace=0.5,
        pay=3.5,
        grid=(
            (np.pi, 8),
            lambda obs: np.stack([np.arctan2(obs[:, 1], obs[:, 0]), obs[:, 2]], 1),
            lambda at: np.stack([np.cos(at[:, 0]), np.sin(at[:, 0]), at[:, 1]], 1),
        ),
    ),
    World(
        "cartpole",
        partial(gym.make, "CartPole-v1", disable_env_checker=True),
        60,
        RandomShooting(horizon=15, candidates=24),
        lambda action: 2.0 * action - 1,
        lambda obs, push: simulators.cartpole(obs, (push + 1) / 2)[0],
        lambda obs, push, _: np.ones(len(obs)),
        side=2,
        speed=3,
        pace=0.3,
        pay=0.5,
        edge=lambda obs: np.maximum(np.abs(obs[:, 0]) / 2.4, np.abs(obs[:, 2]) / np.radians(12)),
    ),
    World(
        "rotation",
        simulators.LinearEnv,
        40,
        CEM(horizon=10, candidates=16, iterations=2, replan=2),
        lambda action: np.clip(action[:, 0], -1, 1),
        lambda obs, push: simulators.linear(obs, push[:, None])[0].mean,
        lambda obs, push, _: -np.square(obs - [1, 0]).sum(1),
        side=0,
        speed=1,
        pace=0.4,
        pay=2.0,
        noise=NOISE,
        grid=((4, 4), same, same),
    ),
    World(
        "ledge",
        Ledge,
        50,
        RandomShooting(horizon=10, candidates=36),
        lambda action: action - 1.0,
        lambda obs, push: np.stack([obs[:, 0] + 0.15 * obs[:, 1], 0.9 * obs[:, 1] + 0.25 * push], 1),
        lambda obs, push, following: (1 + following[:, 0]) / 2,
        side=0,
        speed=1,
        pace=0.2,
        pay=0.25,
        noise=LEDGE_NOISE,
        edge=lambda obs: np.abs(obs[:, 0]),
        grid=((1.2, 2.5), same, same),
    ),
]


class Hidden(gym.Wrapper):
    """Actions arrive `delay` steps late, and the sensor keeps a share `lag` of its last reading."""

    def __init__(self, env, delay, lag):
        super().__init__(env)
        self.delay, self.lag = delay, lag

    def reset(self, **keywords):
        self.reading, info = self.env.reset(**keywords)
        self.waiting = []
        return self.reading, info

    def step(self, action):
        self.waiting.append(action)  # The first action is held until the next one arrives.
        obs, *rest = self.env.step(self.waiting.pop(0) if len(self.waiting) > self.delay else self.waiting[0])
        self.reading = self.lag * self.reading + (1 - self.lag) * obs
        return self.reading, *rest


def ending(world, following, edge=1.0):
    if world.edge is None:
        return np.zeros(len(following))
    out = world.edge(following) - edge
    return special.ndtr(out / world.noise) if world.noise else (out > 0) * 1.0


@cache
def optimal_value(world):
    """By value iteration on a grid."""
    reach, to_grid, to_obs = world.grid
    size, reach = 101, np.array(reach)
    obs = to_obs(np.stack(np.meshgrid(*np.linspace(-reach, reach, size).T, indexing="ij"), -1).reshape(-1, 2))

    def look_up(table, obs):
        cells = (np.nan_to_num(to_grid(obs)) / reach + 1) / 2 * (size - 1)
        return ndimage.map_coordinates(table, cells.T, order=1, mode="nearest")

    pushes = [np.full(len(obs), push) for push in (-1, 0, 1)]
    moves = [world.move(obs, push) for push in pushes]
    steps = [(world.reward(obs, p, m), 1 - ending(world, m), m) for p, m in zip(pushes, moves, strict=True)]
    table = np.zeros((size, size))
    for _ in range(120):
        expected = ndimage.gaussian_filter(table, world.noise / reach / 2 * (size - 1))
        table = np.max([r + DISCOUNT * going * look_up(expected, m) for r, going, m in steps], 0).reshape(
            size, size
        )
    return partial(look_up, table)


@dataclass(frozen=True)
class Model:
    """Exact, until a hook bends it. Each hook takes what the exact model says, the observation and the push."""

    world: World
    move: Callable | None = None
    reward: Callable | None = None
    terminated: Callable | None = None
    value: Callable | None = None
    """With a hook here, the model has a value head."""
    edge: float = 1.0
    std: float | None = None
    """Its stated deviation, where that is not the world's. With 0 it gives point forecasts."""
    shows: str = "obs"
    """"obs", "latent" or "nothing"."""
    delay: int = 0
    lag: float = 0.0
    """What it believes of `Hidden`."""
    discount: float | None = field(default=None, repr=False)

    def observe(self, state, action, obs, rng):
        obs = obs.astype(float)
        if state is None:
            true, waiting = obs, np.full((len(obs), self.delay), np.nan)
        else:
            true = (obs - self.lag * state[1]) / (1 - self.lag)
            waiting = self._arriving(state[2], action)[1]
        latent = np.arcsinh(obs[:, ::-1]) if self.shows == "latent" else None
        return (true, obs, waiting), wg.Prediction(latent=latent, value=self._value(true))

    def imagine(self, state, action, rng):
        world, (now, reading, waiting) = self.world, state
        push, waiting = self._arriving(waiting, action)
        mean = _bent(self.move, world.move(now, push), now, push)
        std = world.noise if self.std is None else self.std
        following = mean + std * rng.standard_normal(mean.shape) if std else mean
        expected, drawn = (self.lag * reading + (1 - self.lag) * each for each in (mean, following))
        shown = wg.Normal(expected, std=(1 - self.lag) * std) if std and self.shows == "obs" else expected
        return (following, drawn, waiting), wg.Prediction(
            obs=shown if self.shows == "obs" else None,
            latent=np.arcsinh(drawn[:, ::-1]) if self.shows == "latent" else None,
            reward=_bent(self.reward, world.reward(now, push, mean), now, push),
            terminated=_bent(self.terminated, ending(world, mean, self.edge), now, push),
            value=self._value(following),
        )

    def _arriving(self, waiting, action):
        push = self.world.push(action)[:, None]
        if not self.delay:
            return push[:, 0], waiting
        queue = np.hstack([np.where(np.isnan(waiting), push, waiting), push])
        return queue[:, 0], queue[:, 1:]

    def _value(self, obs):
        return None if self.value is None else self.value(optimal_value(self.world)(obs), obs, None)


def _bent(hook, exact, obs, push):
    return exact if hook is None else hook(exact, obs, push)
