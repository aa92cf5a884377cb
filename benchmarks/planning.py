"""What the planners earn with exact dynamics, and how much of their time is the model's own.

python -m benchmarks.planning [returns] [speed] [wide]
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


class MLP(torch.nn.Module):
    """Two hidden layers for the next observation, the reward and the value."""

    def __init__(self, width):
        super().__init__()
        self.seconds, self.calls = 0.0, []
        linear, silu = torch.nn.Linear, torch.nn.SiLU
        self.net = torch.nn.Sequential(
            linear(4, width), silu(), linear(width, width), silu(), linear(width, 5)
        )

    def observe(self, state, action, obs, rng):
        return obs, wg.Prediction()

    def imagine(self, state, action, rng):
        started = time.thread_time()
        out = self.net(torch.cat([state, action.reshape(-1, 1).float()], 1))
        result = out[:, :3], wg.Prediction(obs=out[:, :3], reward=out[:, 3], value=out[:, 4])
        self.seconds += time.thread_time() - started
        self.calls.append(len(action))
        return result


def returns():
    print("| world | planner | episodes | mean return | worst |\n|---|---|---|---|---|")
    for world, planner, episodes in (
        ("pendulum", CEM(), 50),
        ("pendulum", MPPI(), 50),
        ("cartpole", TreeSearch(), 12),
    ):
        env, dynamics = WORLDS[world]
        earned = play(model_of(dynamics), env, planner, seeds=range(episodes)).returns
        print(f"| {env} | {type(planner).__name__} | {episodes} | {earned.mean():.1f} | {earned.min():.1f} |")


def decide(model, planner, space, batches):
    """CPU seconds for one decision in each batch, the share inside the model, and the seconds for the same
    calls of the model in a bare loop, which is its batched limit. Each is from the quickest of several tries."""
    runner, timings, bare = Runner(model), [], []
    with runner.running():
        problem = Problem(runner, ActionSpace(space), Objective(), runner.seeded(0))
        positions = [Position(*runner.observe(None, None, obs, problem.rng), obs) for obs in batches]
        for _ in range(2 if len(batches) > 1 else 7):
            model.seconds, model.calls, started = 0.0, [], time.thread_time()
            for position in positions:
                planner.plan(problem, position, problem.rng)
            seconds = time.thread_time() - started
            timings.append((seconds, model.seconds / seconds))
            inputs = [(torch.randn(rows, 3), torch.randn(rows), None) for rows in model.calls]
            started = time.thread_time()
            for arguments in inputs:
                model.imagine(*arguments)
            bare.append(time.thread_time() - started)
    return *min(timings), min(bare)


def speed(width=64):
    obs = np.random.default_rng(0).normal(size=(EPISODES, 3)).astype(np.float32)
    box, two, model = gym.spaces.Box(-2, 2, (1,)), gym.spaces.Discrete(2), MLP(width)
    print(
        "| width | planner | CPU time | inside the model | of the batched limit | speed-up | the model's own |"
    )
    print("|---" * 7 + "|")
    for name, planner, space in (
        ("CEM", CEM(), box),
        ("CEM, discrete", CEM(), two),
        ("MPPI", MPPI(), box),
        ("TreeSearch", TreeSearch(), two),
    ):
        batched, share, limit = decide(model, planner, space, [obs])
        alone, _, limit_alone = decide(model, planner, space, obs[:, None])
        print(
            f"| {width} | {name} | {batched * 1e3:.1f} ms | {share:.0%} | {limit / batched:.0%} | "
            f"{alone / batched:.1f} | {limit_alone / limit:.1f} |"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or ("returns", "speed"):
        {"returns": returns, "speed": speed, "wide": lambda: speed(256)}[part]()
