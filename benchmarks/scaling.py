"""How a run's time, memory and page grow with the workers and the data. Set OMP_NUM_THREADS=1.

python -m benchmarks.scaling workers
python -m benchmarks.scaling episodes
python -m benchmarks.scaling transitions

Each run is a fresh process of `worldgauge evaluate`, from a file of episodes to the saved report.
"""

import argparse
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np

import worldgauge as wg
from benchmarks.fresh import run_command
from tests.report import browser

HERE = Path(__file__).parent
OBSERVATION, ACTION = 17, 6
"""The sizes of HalfCheetah."""
TURN = 0.95 * np.linalg.qr(np.random.default_rng(0).normal(size=(OBSERVATION,) * 2))[0].astype("f4")
PUSH = np.random.default_rng(1).normal(0, 0.1, (ACTION, OBSERVATION)).astype("f4")
PAINTED = (
    "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(() => done(performance.now()))))"
)
"""Milliseconds from the start of navigation to a frame after the page has loaded."""
LINEAR = """
import worldgauge as wg
from numpy import array, float32
turn, push = array({}, float32), array({}, float32)
model = wg.from_step(lambda obs, action: wg.Normal(obs @ turn + action @ push, std=float32(0.1)))
"""


def save_linear(folder, count, steps):
    """The arguments that evaluate the exact model of a noisy linear world."""
    rng = np.random.default_rng(0)
    action = rng.standard_normal((count, steps, ACTION), "f4")
    obs = rng.standard_normal((count, steps + 1, OBSERVATION), "f4")
    for t in range(steps):
        obs[:, t + 1] = obs[:, t] @ TURN + action[:, t] @ PUSH + 0.1 * obs[:, t + 1]
    episodes = wg.Episodes(map(wg.Episode, obs, action), open_loop=True)
    episodes.save(folder / f"{count}.npz")
    (folder / "linear.py").write_text(LINEAR.format(TURN.tolist(), PUSH.tolist()))
    return ["evaluate", f"{folder}/linear.py:model", "--data", folder / f"{count}.npz"]


def show(label, arguments, out):
    cost = run_command(*arguments, "--out", out)
    page = out / "report.html"
    with browser.chromium() as chromium, browser.visit(chromium, page) as seen:
        opening = seen.page.evaluate(PAINTED) / 1000
    report = wg.load_report(out)
    print(
        f"{label}: {cost.seconds:.1f} s, {cost.megabytes:.0f} MB, "
        f"{report.data['rollouts']:,} rollouts, {report.run['model_seconds']:.1f} s in the model; "
        f"a page of {page.stat().st_size / 1e6:.2f} MB that opens in {opening:.2f} s",
        flush=True,
    )
    return cost


def workers(folder):
    wg.collect("Pendulum-v1", 64).save(folder / "data.npz")
    command = ["evaluate", f"{HERE}/subjects.py:wide", "--data", folder / "data.npz"]
    one, two = (show(f"{n} workers", [*command, "--workers", n], folder / f"run{n}") for n in (1, 2))
    print(f"{one.seconds / two.seconds:.2f} times as fast")


def episodes(folder):
    costs = [
        show(f"{count} episodes", [*save_linear(folder, count, 100), "--stride", 10], folder / f"run{count}")
        for count in (30, 300, 3000)
    ]
    for few, many in pairwise(costs):
        print(
            f"{many.seconds / few.seconds:.2f} times the time, {many.megabytes / few.megabytes:.2f} times the memory"
        )


def transitions(folder):
    show("10,000,000 transitions", save_linear(folder, 10_000, 1000), folder / "run")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["workers", "episodes", "transitions"])
    with tempfile.TemporaryDirectory() as scratch:
        globals()[parser.parse_args().what](Path(scratch))
