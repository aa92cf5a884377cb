"""Gymnasium environments with exact models of them. Each `step` gives (next obs, reward, terminated)."""

from dataclasses import replace

import gymnasium as gym
import numpy as np

import worldgauge as wg
from tests.worlds import NOISE, A, B


def pendulum(obs, action, g=10.0):
    angle, speed, torque = np.arctan2(obs[:, 1], obs[:, 0]), obs[:, 2], np.clip(action[:, 0], -2, 2)
    reward = -(angle**2 + 0.1 * speed**2 + 0.001 * torque**2)
    speed = np.clip(speed + (1.5 * g * np.sin(angle) + 3 * torque) * 0.05, -8, 8)
    angle = angle + speed * 0.05
    return np.stack([np.cos(angle), np.sin(angle), speed], 1), reward, np.zeros(len(obs))


def cartpole(obs, action, g=9.8):
    _, velocity, angle, spin = obs.T.astype(float)
    sin, cos = np.sin(angle), np.cos(angle)
    push = (10.0 * (2 * action - 1) + 0.05 * spin**2 * sin) / 1.1
    turn = (g * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    following = obs + 0.02 * np.stack([velocity, push - 0.05 * turn * cos / 1.1, spin, turn], 1)
    ended = (np.abs(following[:, 0]) > 2.4) | (np.abs(following[:, 2]) > np.radians(12))
    return following, np.ones(len(obs)), ended * 1.0


def mountain_car(obs, action, g=0.0025):
    position, velocity = obs.T.astype(float)
    velocity = np.clip(
        velocity + 0.0015 * np.clip(action[:, 0], -1, 1) - g * np.cos(3 * position), -0.07, 0.07
    )
    position = np.clip(position + velocity, -1.2, 0.6)
    velocity = np.where((position == -1.2) & (velocity < 0), 0, velocity)
    ended = (position >= 0.45) & (velocity >= 0)
    return np.stack([position, velocity], 1), 100.0 * ended - 0.1 * action[:, 0] ** 2, ended * 1.0


def linear(obs, action, a=A):
    mean = obs @ a.T + np.clip(action, -1, 1) @ B.T
    return wg.Normal(mean, std=NOISE), -np.square(obs - [1, 0]).sum(1), np.zeros(len(obs))


class LinearEnv(gym.Env):
    """A damped rotation with noise, paid for staying near (1, 0). Episodes last 40 steps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, noise=NOISE):
        self.noise = noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = self.np_random.normal(size=2), 0
        return self.state.copy(), {}

    def step(self, action):
        reward = -float(np.square(self.state - [1, 0]).sum())
        self.state = A @ self.state + B @ np.clip(action, -1, 1) + self.noise * self.np_random.normal(size=2)
        self.steps += 1
        return self.state.copy(), reward, False, self.steps >= 40, {}


class Observed(gym.ObservationWrapper):
    """Gymnasium's TransformObservation takes no space before 1.0."""

    def __init__(self, env, transform, space):
        super().__init__(env)
        self.transform, self.observation_space = transform, space

    def observation(self, obs):
        return self.transform(obs)


WORLDS = {
    "pendulum": ("Pendulum-v1", pendulum),
    "cartpole": ("CartPole-v1", cartpole),
    "mountain car": ("MountainCarContinuous-v0", mountain_car),
    "noisy linear": (LinearEnv, linear),
}


def model_of(dynamics, action_fault=lambda action: action, **head_faults):
    """The exact model, unless a fault changes the action or a head: `reward=lambda reward: -reward`."""

    def step(obs, action):
        following, reward, terminated = dynamics(obs, action_fault(action))
        exact = wg.Prediction(obs=following, reward=reward, terminated=terminated)
        return replace(exact, **{name: fault(getattr(exact, name)) for name, fault in head_faults.items()})

    return wg.from_step(step)
