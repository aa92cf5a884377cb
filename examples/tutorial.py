"""The whole loop on a trained model: a low loss, poor control, a stable failure, two explanations, one change, a verdict.

    python examples/tutorial.py [FOLDER]

docs/tutorial.md walks through it. Everything is saved in FOLDER, which is runs/tutorial by default.
"""

import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import worldgauge as wg
from worldgauge.planning import CEM, Control, play

ENV = "Pendulum-v1"
EPISODES, STEPS, ROUNDS = 40, 100, 2
PLANNER = CEM(horizon=20, candidates=24, iterations=2, replan=4)
CONTROL = Control(PLANNER, max_steps=STEPS)


class Hanging(gym.Wrapper):
    """A rig on which every episode starts with the pendulum hanging down, give or take a shove."""

    def reset(self, **keywords):
        _, info = self.env.reset(**keywords)
        angle, speed = self.unwrapped.state = self.np_random.uniform([np.pi - 1, -1], [np.pi + 1, 1])
        return np.float32([np.cos(angle), np.sin(angle), speed]), info


def rig():
    return Hanging(gym.make(ENV))


class MLP(nn.Module):
    """The change in the observation. The reward is a known function of the state, as in PETS."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 3)
        )

    def forward(self, obs, action):
        cost = torch.atan2(obs[:, 1], obs[:, 0]) ** 2 + 0.1 * obs[:, 2] ** 2 + 0.001 * action[:, 0] ** 2
        return wg.Prediction(obs=obs + self.layers(torch.cat([obs, action], 1)), reward=-cost)


def train(episodes, seed, steps=1500):
    torch.manual_seed(seed)
    columns = zip(*((e.obs[:-1], e.action, e.obs[1:]) for e in episodes), strict=True)
    obs, action, following = (torch.tensor(np.concatenate(column)) for column in columns)
    inputs, change, net = torch.cat([obs, action], 1), following - obs, MLP()
    optimiser = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for rows in torch.randint(len(obs), (steps, 128)):
        optimiser.zero_grad()
        (net.layers(inputs[rows]) - change[rows]).square().mean().backward()
        optimiser.step()
        schedule.step()
    return wg.from_step(net)


def logs(seed):
    return wg.collect(rig, EPISODES, seed=100 + seed, max_steps=STEPS)


@cache
def baseline(seed):
    return train(logs(seed), seed)


def treatment(seed):
    """As many episodes from the same rig, but the planner plays half of them, in two rounds."""
    model, episodes, count = baseline(seed), list(logs(seed)), EPISODES // 2 // ROUNDS
    for turn in range(ROUNDS):
        first = 1000 * seed + turn * count
        played = play(model, rig, PLANNER, seeds=range(first, first + count), max_steps=STEPS, seed=seed)
        episodes = [*episodes[count:], *played.episodes]
        model = train(episodes, seed)
    return model


def main(folder):
    model, data = baseline(0), logs(0)

    held_out = wg.collect(rig, 20, seed=1, max_steps=STEPS)
    offline = wg.evaluate(model, data=held_out, checks="prediction")
    print(
        "1. A low loss:",
        offline.measure("obs/mse", 1),
        "against",
        offline.measure("obs/mse", 1, "persistence"),
    )

    report = wg.evaluate(model, ENV, checks="control", control=replace(CONTROL, episodes=10))
    print("2. Poor control")
    for subject in ("simulator", "model", "random"):
        print(f"{subject:10}", report.measure("control/return", subject=subject))

    failures = wg.find_failures(model, ENV, name="mlp", out=folder / "failures")
    print("3. A stable failure", failures, sep="\n")

    diagnosis = wg.diagnose(model, ENV, train=data, control=CONTROL, name="mlp", out=folder / "diagnosis")
    print("4. Two explanations", diagnosis, sep="\n")

    plan = replace(
        diagnosis.experiment(),
        change="The planner plays half of the 40 training episodes, in two rounds.",
        seeds=[1, 2, 3, 4, 5],
    )
    print("5. One change", plan.to_toml(), sep="\n")

    # The claim is about the return alone, so nothing else need be played.
    control = replace(CONTROL, effort=0.01)
    result = wg.run_experiment(
        plan, baseline=baseline, treatment=treatment, control=control, out=folder / "experiment"
    )
    print("6. A verdict", result, sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "runs/tutorial"))
