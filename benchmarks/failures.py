"""How often a stable failure is reported falsely, and how often a planted one is found: python -m benchmarks.failures"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import worldgauge as wg
from tests import simulators
from tests.worlds import NOISE, A, B, linear_episodes, linear_model


class PatchyEnv(simulators.LinearEnv):
    """Four times as noisy where obs[0] is above 0.5."""

    def step(self, action):
        self.noise = NOISE * (4 if self.state[0] > 0.5 else 1)
        return super().step(action)


def patchy_model():
    def step(obs, action):
        return wg.Normal(obs @ A.T + action @ B.T, std=NOISE * np.where(obs[:, :1] > 0.5, 4, 1) * np.ones(2))

    return wg.from_step(step)


def sloppy(dynamics, size, seed, inside=None, factor=1.0, freedom=None):
    """Off by a random amount of about `size` everywhere, and by `factor` times that `inside`."""

    def step(obs, action):
        following = dynamics(obs, action)[0]
        # The draws follow from the inputs, so that they are the model's error and not its particles.
        rng = np.random.default_rng([seed, *np.frombuffer(obs[0].tobytes(), np.uint32)])
        error = rng.standard_t(freedom, following.shape) if freedom else rng.normal(size=following.shape)
        gain = np.where(inside(obs, action), factor, 1)[:, None] if inside else 1
        return following + size * gain * error

    return wg.from_step(step)


def biased(inside, factor):
    """In the noisy linear world, with `factor` times the noise's RMSE inside."""

    def step(obs, action):
        return obs @ A.T + action @ B.T + NOISE * np.sqrt(factor**2 - 1) * inside(obs, action)[:, None]

    return wg.from_step(step)


def uniform_cases(seed):
    """Nothing here is a failure. Recorded data comes with no fresh episodes and no simulator, so it is the harder test."""
    pendulum, cartpole = (
        wg.collect(env, 30, seed=seed, max_steps=100) for env in ("Pendulum-v1", "CartPole-v1")
    )
    return {
        "even errors, Pendulum": (sloppy(simulators.pendulum, 0.1, seed), {"data": pendulum}),
        "heavy-tailed errors, Pendulum": (
            sloppy(simulators.pendulum, 0.1, seed, freedom=2.5),
            {"data": pendulum},
        ),
        "even errors, CartPole": (sloppy(simulators.cartpole, 0.02, seed), {"data": cartpole}),
        "exact mean of a noisy world, 10 episodes": (
            linear_model(std=None),
            {"data": linear_episodes(seed, 10)},
        ),
        "exact mean, noisier in a region, with the simulator": (linear_model(std=None), {"env": PatchyEnv}),
        "exact, noisier in a region, recorded": (
            patchy_model(),
            {"data": wg.collect(PatchyEnv, 40, seed=seed)},
        ),
    }


class Planted(NamedTuple):
    env: object
    inside: Callable
    model: Callable


ON_PENDULUM, ON_CARTPOLE = (
    partial(sloppy, simulators.pendulum, 0.03),
    partial(sloppy, simulators.cartpole, 0.005),
)
PLANTED = {
    "Pendulum, speed above 4": Planted("Pendulum-v1", lambda x, u: x[:, 2] > 4, ON_PENDULUM),
    "Pendulum, speed above 5 and torque below -1": Planted(
        "Pendulum-v1", lambda x, u: (x[:, 2] > 5) & (u[:, 0] < -1), ON_PENDULUM
    ),
    "CartPole, |angle| above 0.12 and action 1": Planted(
        "CartPole-v1", lambda x, u: (abs(x[:, 2]) > 0.12) & (u == 1), ON_CARTPOLE
    ),
    "noisy linear, obs[0] from 0.3 to 0.8": Planted(
        simulators.LinearEnv,
        lambda x, u: (x[:, 0] > 0.3) & (x[:, 0] < 0.8),
        lambda seed, *rest: biased(*rest),
    ),
}


def overlap(region, inside, episodes):
    """The starts in both, over those in either."""
    found = np.concatenate([region.contains(episode) for episode in episodes])
    true = np.concatenate([inside(episode.obs[:-1], episode.action) for episode in episodes])
    return (found & true).sum() / (found | true).sum()


def false_failures(runs):
    counts = defaultdict(Counter)
    for seed in range(runs):
        for name, (model, source) in uniform_cases(seed).items():
            counts[name].update(
                {each.standing for each in wg.find_failures(model, **source, seed=seed).regions}
            )
    return counts


def planted_overlaps(case, factor, runs):
    others = wg.collect(case.env, 60, seed=10**6)
    for seed in range(runs):
        found = wg.find_failures(
            case.model(seed, case.inside, factor), case.env, seed=seed, horizon=5
        ).failures
        yield overlap(found[0].region, case.inside, others) if found else 0.0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["uniform", "planted"])
    parser.add_argument("--runs", type=int, default=100)
    asked = parser.parse_args()
    if "uniform" in asked.parts:
        for name, count in false_failures(asked.runs).items():
            print(
                f"{name}: a stable failure in {count['stable']} of {asked.runs}, undecided in {count['undecided']}",
                flush=True,
            )
    if "planted" in asked.parts:
        for name, case in PLANTED.items():
            for factor in (2, 5):
                overlaps = np.array(list(planted_overlaps(case, factor, asked.runs // 5)))
                print(
                    f"{name}, {factor} times the error: found in {(overlaps > 0.7).sum()} of {len(overlaps)}, "
                    f"median overlap {np.median(overlaps):.2f}",
                    flush=True,
                )
