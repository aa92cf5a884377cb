"""What the planners earn with exact dynamics, and how much of their time is the model's own.

python -m benchmarks.planning [returns] [speed]
"""

import sys
import time

import gymnasium as gym
import numpy as np
import torch

import worldgauge as wg
from tests.simulators import WORLDS, model_of
from worldgauge.planning import CEM, MPPI, ActionSpace, Objective, Position, Problem, TreeSearch, play
from worldgauge.rollout.runner import Runner

EPISODES = 32


class SmallMLP(torch.nn.Module):
    """Two hidden layers of 64 for the next observation, the reward and the value."""

    def __init__(self):
        super().__init__()
        self.seconds = 0.0
        linear, silu = torch.nn.Linear, torch.nn.SiLU
        self.net = torch.nn.Sequential(linear(4, 64), silu(), linear(64, 64), silu(), linear(64, 5))

    def observe(self, state, action, obs, rng):
        return obs, wg.Prediction()

    def imagine(self, state, action, rng):
        started = time.thread_time()
        out = self.net(torch.cat([state, action.reshape(-1, 1).float()], 1))
        result = out[:, :3], wg.Prediction(obs=out[:, :3], reward=out[:, 3], value=out[:, 4])
        self.seconds += time.thread_time() - started
        return result


def returns():
    print("| world | planner | episodes | mean return | worst |\n|---|---|---|---|---|")
    for world, planner, episodes in (
        ("pendulum", CEM(), 50),
        ("pendulum", MPPI(), 50),
        *(("cartpole", TreeSearch(simulations), 10) for simulations in (8, 16, 32)),
    ):
        env, dynamics = WORLDS[world]
        earned = play(model_of(dynamics), env, planner, seeds=range(episodes)).returns
        print(f"| {env} | {type(planner).__name__} | {episodes} | {earned.mean():.1f} | {earned.min():.1f} |")


def decide(planner, space, batches):
    """CPU seconds for one decision in each batch, the least of three tries, and the share inside the model."""
    runner, timings = Runner(SmallMLP()), []
    with runner.running():
        problem = Problem(runner, ActionSpace(space), Objective(), runner.seeded(0))
        positions = [Position(*runner.observe(None, None, obs, problem.rng), obs) for obs in batches]
        for _ in range(3):
            started, inside = time.thread_time(), runner.model.seconds
            for position in positions:
                planner.plan(problem, position, problem.rng)
            seconds = time.thread_time() - started
            timings.append((seconds, (runner.model.seconds - inside) / seconds))
    return min(timings)


def speed():
    obs = np.random.default_rng(0).normal(size=(EPISODES, 3)).astype(np.float32)
    box, two = gym.spaces.Box(-2, 2, (1,)), gym.spaces.Discrete(2)
    print(
        "| planner | 32 episodes at once | inside the model | one at a time | speed-up |\n|---|---|---|---|---|"
    )
    for name, planner, space in (
        ("CEM", CEM(), box),
        ("CEM, discrete", CEM(), two),
        ("MPPI", MPPI(), box),
        ("TreeSearch", TreeSearch(), two),
    ):
        (batched, share), (alone, _) = decide(planner, space, [obs]), decide(planner, space, obs[:, None])
        print(
            f"| {name} | {batched * 1e3:.1f} ms | {share:.0%} | {alone * 1e3:.0f} ms | {alone / batched:.1f} |"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or ("returns", "speed"):
        {"returns": returns, "speed": speed}[part]()
