"""The prediction, calibration, horizon and latent checks, at 30 episodes."""

import numpy as np

import worldgauge as wg
from benchmarks.validity.case import Case
from tests import simulators
from tests.worlds import NOISE, A, B, Encoder, Kalman, linear_episodes, linear_model

CHECKS = ["prediction", "calibration", "horizon", "latent"]
ONE = np.eye(1)


def on_data(model, particles=None, **world):
    def run(seed):
        episodes = linear_episodes(seed, **world)
        return wg.evaluate(model, data=episodes, checks=CHECKS, horizon=15, particles=particles, seed=seed)

    return run


def in_env(name, fault=lambda dynamics: dynamics, **head_faults):
    env, dynamics = simulators.WORLDS[name]
    model = simulators.model_of(fault(dynamics), **head_faults)

    def run(seed):
        return wg.evaluate(
            model, data=wg.collect(env, 30, seed=seed, max_steps=100), checks=CHECKS, seed=seed
        )

    return run


def falls_off(x):
    return x[:, 0] > 1


class WalkThatEnds:
    """An exact random walk, whose particles know when they have crossed the line."""

    def observe(self, state, action, obs, rng):
        return obs, wg.Prediction()

    def imagine(self, state, action, rng):
        forecast = wg.Normal(state, std=0.5)
        drawn = forecast.sample(rng)
        return drawn, wg.Prediction(obs=forecast, terminated=falls_off(drawn) * 1.0)


class BlindFilter(Kalman):
    """Its posterior is its prior: after the first observation it never looks again."""

    def observe(self, state, action, obs, rng):
        if state is None:
            return super().observe(state, action, 0 * obs, rng)
        state, prior = self.imagine(state, action, rng)
        return state, wg.Prediction(obs=wg.Normal(prior.latent.sample(rng), std=0.3), latent=prior.latent)


class NarrowPrior(Kalman):
    def imagine(self, state, action, rng):
        (mean, cov), prediction = super().imagine(state, action, rng)
        return (mean, cov), wg.Prediction(obs=prediction.obs, latent=wg.MultivariateNormal(mean, cov=cov / 4))


def overflowing(obs, action):
    return obs * 1e30


def same_noise_for_all(obs):
    return 1 + 1e-4 * np.sin(1e4 * obs @ np.arange(1, 17).reshape(2, 8))


def played(step, seed, start):
    """The model `step` on float32 episodes of the same `step`, run in float64."""
    rng = np.random.default_rng(seed)
    actions, states = rng.normal(size=(40, 30, 1)), [start(rng, (30, 1))]
    for action in actions:
        states.append(step(states[-1], action, rng))
    episodes = map(wg.Episode, np.float32(states).swapaxes(0, 1), np.float32(actions).swapaxes(0, 1))
    return wg.evaluate(
        wg.from_step(step), data=wg.Episodes(episodes, open_loop=True), checks=CHECKS, stride=2, seed=seed
    )


def slipping(seed):
    return played(
        lambda x, a, rng: 0.9 * x + a * (rng.random(x.shape) > 0.2),
        seed,
        lambda rng, shape: rng.normal(size=shape),
    )


def chaotic(seed):
    return played(lambda x, a, rng: 4 * x * (1 - x), seed, lambda rng, shape: rng.random(shape))


WALK = {"a": ONE, "b": 0 * ONE, "noise": 0.5}
CASES = [
    Case("exact, noisy", on_data(linear_model()), None),
    Case("exact, noisy, 4 particles", on_data(linear_model(), particles=4), None),
    Case("exact mean, point forecast", on_data(linear_model(std=None)), None),
    Case("exact, deterministic", on_data(linear_model(std=None), noise=0), None),
    Case("exact, deterministic, with a tiny scale", on_data(linear_model(std=1e-5), noise=0), None),
    Case("exact Kalman filter", on_data(Kalman(0.3), particles=2, obs_noise=0.3), None),
    Case("exact Kalman filter, mostly noise", on_data(Kalman(5.0, decode_draws=False), obs_noise=5.0), None),
    Case("exact encoder, no decoder", on_data(Encoder()), None),
    Case(
        "exact, actions cancel the noise",
        on_data(linear_model(ONE, ONE, 1.0), a=ONE, b=ONE, noise=1.0, policy=lambda x, rng: -x),
        None,
    ),
    Case(
        "exact, unstable but held by its policy",
        on_data(linear_model(1.6 * ONE, ONE), a=1.6 * ONE, b=ONE, policy=lambda x, rng: -1.2 * x),
        None,
    ),
    Case("exact random walk", on_data(linear_model(ONE, 0 * ONE, 0.5), **WALK), None),
    Case("exact, episodes end", on_data(linear_model(ONE, 0 * ONE, 0.5), **WALK, ends=falls_off), None),
    Case("exact, episodes and particles end", on_data(WalkThatEnds(), **WALK, ends=falls_off), None),
    *(Case(f"exact {name}", in_env(name), None) for name in ("pendulum", "cartpole", "mountain car")),
    Case("exact, slipping actions, stored as float32", slipping, None),
    Case("exact, chaotic, stored as float32", chaotic, None),
    Case(
        "exact, unstable, held, with faint noise",
        on_data(
            linear_model(1.2 * ONE, ONE, 0.01),
            a=1.2 * ONE,
            b=ONE,
            noise=0.01,
            policy=lambda x, rng: rng.normal(-x, 0.7),
        ),
        None,
    ),
    Case(
        "cartpole, repeats the observation",
        in_env("cartpole", lambda f: lambda o, a: (o, *f(o, a)[1:])),
        "no-skill",
    ),
    Case(
        "unstable, on logged actions",
        on_data(linear_model(1.8 * A), policy=lambda x, rng: rng.normal(-0.2 * x[:, 1:])),
        "diverges",
    ),
    Case("latent that triples", on_data(Encoder(predict=lambda z, action: 3 * z)), "diverges"),
    Case(
        "encoder shrunk to nothing",
        on_data(Encoder(lambda obs: 1e-6 * obs, lambda z, action: z)),
        "representation-collapse",
    ),
    Case("repeats the observation", on_data(wg.from_step(lambda obs, action: obs)), "no-skill"),
    Case("predicts zero", on_data(wg.from_step(lambda obs, action: 0 * obs)), "no-skill"),
    Case("offset of half the noise", on_data(linear_model(offset=[NOISE / 2, 0])), "biased"),
    Case("0.6 of the deviation", on_data(linear_model(std=0.6 * NOISE)), "overconfident"),
    Case("feeds back the mean", on_data(linear_model(sample=False)), "overconfident"),
    Case("1.6 times the deviation", on_data(linear_model(std=1.6 * NOISE)), "underconfident"),
    Case("turns the wrong amount", on_data(linear_model(np.array([[0.92, 0.05], [-0.05, 0.92]]))), "drifts"),
    Case("pendulum, gravity 13 for 10", in_env("pendulum", lambda f: lambda o, a: f(o, a, g=13)), "drifts"),
    Case("unstable", on_data(linear_model(1.8 * A)), "diverges"),
    Case("overflows", on_data(wg.from_step(overflowing)), "diverges"),
    Case(
        "posterior never looks", on_data(BlindFilter(0.1), particles=2, obs_noise=0.1), "posterior-collapse"
    ),
    Case(
        "constant encoder",
        on_data(Encoder(lambda obs: 1 + 0 * obs, lambda z, action: z)),
        "representation-collapse",
    ),
    Case(
        "encoder of noise",
        on_data(Encoder(same_noise_for_all, lambda z, action: 1 + 0 * z)),
        "representation-collapse",
    ),
    Case(
        "prior at half the deviation", on_data(NarrowPrior(0.3), particles=2, obs_noise=0.3), "prior-mismatch"
    ),
    Case(
        "prior with the action's sign wrong",
        on_data(Encoder(predict=lambda z, a: z @ A.T - a @ B.T)),
        "prior-mismatch",
    ),
]
