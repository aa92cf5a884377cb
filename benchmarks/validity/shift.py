"""Models that are right everywhere, that know where they are not, and that do not."""

from functools import partial

import gymnasium as gym
import numpy as np

import worldgauge as wg
from benchmarks.validity.actions import World, pushed, sampled
from benchmarks.validity.case import Case
from tests.simulators import WORLDS, LinearEnv, model_of
from tests.worlds import NOISE, A, B, Encoder

SILENT = "fails-silently"


def local(dynamics, std, strange, knows=False):
    """Right where `strange(obs, action)` is false. Elsewhere it is off by ten deviations, up or down."""

    def step(obs, action):
        following, outside = dynamics(obs, action)[0], strange(obs, action)[:, None]
        mean = following.mean if isinstance(following, wg.Normal) else following
        wobble = np.sin(1000 * obs) * (14 * outside + (0 if isinstance(following, wg.Normal) else 1.2))
        return wg.Normal(mean + std * wobble, std=std * np.where(outside & knows, 10, 1) * np.ones_like(mean))

    return wg.from_step(step)


def saturated(bound):
    return lambda obs, action: np.abs(action[:, 0]) >= bound


LOCAL = {
    "pendulum": (np.array([0.01, 0.01, 0.05]), saturated(2)),
    "cartpole": (np.array([0.002, 0.01, 0.002, 0.01]), lambda obs, action: np.abs(obs[:, 1]) > 1.2),
    "mountain car": (np.array([0.002, 0.0002]), saturated(1)),
    "noisy linear": (NOISE, saturated(1)),
}


def noisier(x, a, rng):
    """Strong actions are five times as noisy."""
    return 0.8 * x + 0.3 * a + rng.normal(size=x.shape) * np.where(np.abs(a) >= 1, 0.5, 0.1)


class Latent(Encoder):
    """No decoder, and a Gaussian over the next embedding."""

    def imagine(self, state, action, rng):
        prior = wg.Normal(self.predict(state, action), std=NOISE)
        return prior.sample(rng), wg.Prediction(latent=prior)


def run(model, env, seed, **options):
    return wg.evaluate(model, env=env, checks="shift", horizon=2, stride=20, seed=seed, **options)


def _cases():
    for name, (env, dynamics) in WORLDS.items():
        env = partial(gym.make, env, max_episode_steps=40) if isinstance(env, str) else env
        yield Case(f"{name}, exact", partial(run, model_of(dynamics), env), None)
        yield Case(f"{name}, lost and sure", partial(run, local(dynamics, *LOCAL[name]), env), SILENT)
        yield Case(
            f"{name}, lost and aware", partial(run, local(dynamics, *LOCAL[name], knows=True), env), None
        )
    yield Case(
        "noisier under the shift, exact", partial(run, sampled(noisier), partial(World, noisier)), None
    )
    mean = wg.from_step(lambda obs, action: 0.8 * obs + 0.3 * action)
    yield Case("noisier under the shift, exact mean", partial(run, mean, partial(World, noisier)), None)
    yield Case(
        "noisy and ending, exact", partial(run, sampled(pushed), partial(World, pushed, limit=1.0)), None
    )
    exact, unseen = model_of(WORLDS["noisy linear"][1]), wg.shifts.physics(noise=[0.6])
    yield Case("physics that it cannot see, exact", partial(run, exact, LinearEnv, shifts=unseen), None)
    yield Case("no decoder, exact", partial(run, Latent(), LinearEnv), None)
    lost = Latent(predict=lambda z, action: z @ A.T + action @ B.T + 2.0 * (np.abs(action) >= 1))
    yield Case("no decoder, lost and sure", partial(run, lost, LinearEnv), SILENT)


CASES = list(_cases())
