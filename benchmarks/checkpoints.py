"""How well rank_checkpoints orders checkpoints by closed-loop return: python -m benchmarks.checkpoints [TASK...]

A task is a Gymnasium id, in which a small ensemble is trained, or "lander", which needs WORLDGAUGE_TEST_DATA.
"""

import argparse
import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import worldgauge as wg
from worldgauge import zoo
from worldgauge.planning import CEM, Control, play

TASKS = ["Pendulum-v1", "Reacher-v5", "Hopper-v5", "HalfCheetah-v5", "LunarLander-v3"]
CONTROL = Control(CEM(horizon=15, candidates=100, iterations=3), episodes=20, max_steps=100, particles=1)
TRAINING = {"members": 1, "hidden": 48, "layers": 2, "steps": 2400, "max_steps": 100, "checkpoints": 12}


def closed_loop(env, folder):
    """The checkpoints, and what each earns. Both are kept in the folder."""
    if not (folder / "config.json").exists():
        zoo.train("ensemble", env, out=folder, **TRAINING)
    models = {path.name: zoo.load(path) for path in sorted((folder / "checkpoints").iterdir())}
    if not (folder / "truth.npz").exists():
        started, seeds = time.process_time(), range(CONTROL.episodes)
        played = [
            play(m, env, CONTROL.planner, seeds=seeds, max_steps=CONTROL.max_steps) for m in models.values()
        ]
        np.savez(
            folder / "truth.npz",
            returns=[each.returns for each in played],
            seconds=time.process_time() - started,
        )
    return models, np.load(folder / "truth.npz")


def judged(scores, returns):
    """The regret is a share of the range of the returns."""
    lost = (returns.max() - returns[np.argmax(scores)]) / np.ptp(returns)
    return f"ρ {stats.spearmanr(scores, returns)[0]:+.2f}, regret {lost:.0%}"


def ensembles(env, folder, budgets, seeds):
    models, truth = closed_loop(env, folder)
    returns, halves = (
        truth["returns"].mean(1),
        [half.mean(1) for half in np.split(truth["returns"], 2, axis=1)],
    )
    print(f"{env}: one half of the sweep against the other, ρ {stats.spearmanr(*halves)[0]:+.2f}")
    held_out = wg.collect(env, 20, max_steps=CONTROL.max_steps)
    reports = (
        wg.evaluate(m, data=held_out, horizon=1, particles=2, checks="prediction") for m in models.values()
    )
    print("  one-step error:", judged([-report.measure("obs/nrmse", 1).value for report in reports], returns))
    print("  the later, the better:", judged(range(len(models)), returns))
    for budget in budgets:
        for seed in range(seeds):
            started = time.process_time()
            ranking = wg.rank_checkpoints(models, env, control=CONTROL, budget=budget, seed=seed)
            share = (time.process_time() - started) / truth["seconds"].sum()
            scores = ranking.table().set_index("checkpoint")["score"][list(models)].to_numpy()
            print(
                f"  budget {budget}, seed {seed}: {judged(scores, returns)}; {ranking.cost.share:.1%} of the model "
                f"steps, {share:.1%} of the time; {ranking.settings['players']} played",
                flush=True,
            )


def lander(budget):
    from benchmarks.lander_control import ENV, MAX_STEPS, OBJECTIVE, PLANNER
    from examples.lander_rssm import load

    models = {name: partial(load, name) for name in ("untrained", "epoch005", "epoch280", "epoch500")}
    control = Control(PLANNER, OBJECTIVE, max_steps=MAX_STEPS)
    ranking = wg.rank_checkpoints(models, ENV, control=control, budget=budget)
    logged = pd.read_csv(Path(os.environ["WORLDGAUGE_TEST_DATA"], "lander", "checkpoint-returns.csv"))
    print(ranking, ranking.table().round(2).to_string(), sep="\n")
    print("The author's returns:", logged.groupby("epoch")["return"].mean()[[5, 280, 500]].round(1).to_dict())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument(
        "--keep", type=Path, default=Path("runs/checkpoints"), help="for the models and their returns"
    )
    parser.add_argument("--budget", type=float, nargs="+", default=[0.05])
    parser.add_argument("--seeds", type=int, default=1)
    asked = parser.parse_args()
    for task in asked.tasks:
        if task == "lander":
            lander(asked.budget[0])
        else:
            ensembles(task, asked.keep / task, asked.budget, asked.seeds)
