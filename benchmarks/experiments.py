"""How often the studies are wrong, and how often they find what is there: python benchmarks/experiments.py

Each model is a least-squares fit to a few noisy transitions that its seed draws, so seeds differ as real ones do.
"""

import argparse
import itertools
from collections import Counter
from functools import cache

import numpy as np

import worldgauge as wg

WEIGHTS = np.array([[0.9, -0.2], [0.2, 0.9], [0.0, 0.5]])
NOISE, PILOT = 0.2, 5


@cache
def episodes(count: int = 20, steps: int = 20) -> wg.Episodes:
    rng = np.random.default_rng(0)
    actions, obs = rng.normal(size=(steps, count, 1)), [rng.normal(size=(count, 2))]
    for action in actions:
        obs.append(np.hstack([obs[-1], action]) @ WEIGHTS + NOISE * rng.normal(size=(count, 2)))
    played = [wg.Episode(np.array(obs)[:, e], actions[:, e]) for e in range(count)]
    return wg.Episodes(played, open_loop=True)


def arm(transitions: int, stream: int, std: float | None = None):
    def train(seed: int):
        rng = np.random.default_rng([seed, stream])
        inputs = rng.normal(size=(transitions, 3))
        fit = np.linalg.lstsq(
            inputs, inputs @ WEIGHTS + NOISE * rng.normal(size=(transitions, 2)), rcond=None
        )[0]

        def step(obs, action):
            mean = np.hstack([obs, action]) @ fit
            return mean if std is None else wg.Normal(mean, std=std)

        return wg.from_step(step)

    return train


def experiment(baseline, treatment, seeds, improves_by):
    plan = wg.Experiment(
        hypothesis="The treatment lowers the one-step error.",
        change="The training data.",
        seeds=list(seeds),
        expect={"measure": "obs/nrmse", "step": 1, "improves_by": improves_by},
        evaluate={"horizon": 1},
    )
    return wg.run_experiment(plan, baseline=baseline, treatment=treatment, data=episodes())


def same_arms(runs: int) -> Counter:
    """The hardest case: the arms draw apart, and any improvement at all would do."""
    fresh = itertools.count()
    return Counter(
        experiment(arm(8, 0), arm(8, 1), itertools.islice(fresh, PILOT), 0).outcome for _ in range(runs)
    )


def real_effect(runs: int) -> tuple[Counter, list[int]]:
    """A pilot, and after each one that advises more seeds, a new experiment with that many."""
    fresh, arms, outcomes, advised = itertools.count(), (arm(8, 0), arm(200, 1)), Counter(), []
    while len(advised) < runs:
        pilot = experiment(*arms, itertools.islice(fresh, PILOT), "5%")
        outcomes[f"pilot {pilot.outcome}"] += 1
        if pilot.seeds_needed:
            advised.append(pilot.seeds_needed)
            # Fewer seeds than advised can only lower the rate, and keep the run short.
            outcomes[experiment(*arms, itertools.islice(fresh, min(advised[-1], 30)), "5%").outcome] += 1
    return outcomes, advised


def false_regressions(runs: int) -> int:
    """Among all pairs of evaluations of one stochastic, imperfect model, with other draws each."""
    model, count = arm(8, 0, std=0.17)(0), next(n for n in itertools.count(2) if n * (n - 1) >= runs)
    checks = ["prediction", "calibration", "horizon"]
    reports = [
        wg.evaluate(model, data=episodes(), horizon=5, checks=checks, seed=seed) for seed in range(count)
    ]
    pairs = itertools.islice(itertools.permutations(reports, 2), runs)
    return sum(bool(wg.compare(a, b).regressions) for a, b in pairs)


def false_predictors(runs: int, memory: float, smooth: int) -> int:
    """Sweeps of 100 checkpoints in which any of 12 measures, all unrelated to the return, gets a verdict."""
    rng, false = np.random.default_rng(0), 0
    for _ in range(runs):
        walks = rng.normal(size=(100, 13))
        for at in range(1, 100):
            walks[at] += memory * walks[at - 1]
        earned = walks[:, :1] + 0.7 * walks[:, 0].std() * np.sqrt(5) * rng.normal(size=(100, 5))
        measures = {"epoch": np.arange(100)} | {f"m{at}": walks[:, at] for at in range(1, 13)}
        returns = {"epoch": np.arange(100).repeat(5), "return": earned.ravel()}
        false += any(
            each.standing != "undecided" for each in wg.correlate(measures, returns, smooth=smooth).predictors
        )
    return false


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["same", "effect", "compare", "correlate"])
    parser.add_argument("--runs", type=int, default=200)
    asked = parser.parse_args()
    if "same" in asked.parts:
        print(f"Both arms the same, {PILOT} seeds: {dict(same_arms(asked.runs))}", flush=True)
    if "effect" in asked.parts:
        outcomes, advised = real_effect(asked.runs // 2)
        print(f"A real effect: {dict(outcomes)}; median advice {np.median(advised):.0f} seeds", flush=True)
    if "compare" in asked.parts:
        print(f"One model twice: {false_regressions(asked.runs)} regressions in {asked.runs}", flush=True)
    if "correlate" in asked.parts:
        for memory, smooth in ((0, 1), (0.9, 1), (1, 7)):
            false = false_predictors(asked.runs, memory, smooth)
            print(
                f"Unrelated measures, memory {memory}, smooth={smooth}: {false} false in {asked.runs}",
                flush=True,
            )
