"""Does planning with the lander RSSM earn what its author reports? About 40 minutes of one core.

    WORLDGAUGE_TEST_DATA=... python -m benchmarks.lander_control [--episodes 8] [--checkpoint 280]

The settings are those of the author's wm_mpc_policy.py, which also idles once the craft is at rest.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from examples.lander_rssm import load
from worldgauge.planning import CEM, Objective, Plan, play

ENV, MAX_STEPS, IDLE = "LunarLander-v3", 600, 0
PLANNER = CEM(horizon=25, candidates=384, elites=48, iterations=4, momentum=0.3, warm_start=False)
OBJECTIVE = Objective(lambda step, action: 0.2 * step.reward - 2.5 * step.terminated, 0.97, survival=False)


class IdleAtRest:
    """Plans for one episode, unless both legs are down and the craft is still."""

    def plan(self, problem, position, rng, rest=None):
        (obs,) = position.obs
        if (obs[6:8] >= 0.5).all() and (np.abs(obs[2:4]) < 0.05).all():
            return Plan(np.array([[IDLE]]), np.zeros(1))
        return PLANNER.plan(problem, position, rng, rest)


def summary(returns):
    low, high = stats.t.interval(0.95, len(returns) - 1, np.mean(returns), stats.sem(returns))
    return f"{np.mean(returns):.1f} [{low:.1f}, {high:.1f}] over {len(returns)} episodes"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=8)
    parser.add_argument("--checkpoint", type=int, default=280)
    arguments = parser.parse_args()
    model, seeds = load(f"epoch{arguments.checkpoint:03}"), range(arguments.episodes)
    logged = pd.read_csv(Path(os.environ["WORLDGAUGE_TEST_DATA"], "lander", "checkpoint-returns.csv"))
    random = play(model, ENV, None, seeds=seeds, max_steps=MAX_STEPS).returns
    print("author:", summary(logged["return"][logged["epoch"] == arguments.checkpoint]))
    print("random:", summary(random), flush=True)
    returns = []
    # One episode at a time: 384 rows already keep a core busy.
    for seed in seeds:
        played = play(
            model, ENV, IdleAtRest(), seeds=[seed], objective=OBJECTIVE, max_steps=MAX_STEPS, seed=seed
        )
        returns.append(played.returns[0])
        print(
            f"seed {seed}: return {returns[-1]:.1f} in {len(played.episodes[0])} steps "
            f"({time.process_time():.0f} CPU s so far)",
            flush=True,
        )
    print("planned:", summary(returns))
    print("planned less random, paired:", summary(returns - random))


if __name__ == "__main__":
    main()
