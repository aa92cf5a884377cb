"""Is an evaluation's time the model's own? The third-party RSSM on its 22,231 transitions.

WORLDGAUGE_TEST_DATA=... python -m benchmarks.lander_speed
"""

import os
import time
from pathlib import Path

import numpy as np
import torch

import worldgauge as wg
from examples import lander_rssm

HORIZON = 25
TIMED_STARTS = 60


def plain_loop_seconds(model, episodes):
    """A loop that filters again for each start, timed on a random sample of the starts and scaled to all."""
    starts = [(episode, t) for episode in episodes for t in range(len(episode))]
    chosen = [
        starts[index] for index in np.random.default_rng(0).choice(len(starts), TIMED_STARTS, replace=False)
    ]
    began = time.perf_counter()
    with torch.no_grad():
        for episode, start in chosen:
            obs, action, state = (
                torch.tensor(episode.obs)[:, None],
                torch.tensor(episode.action)[:, None],
                None,
            )
            for t in range(start + 1):
                state, _ = model.observe(state, action[t - 1] if t else None, obs[t], None)
            for t in range(start, min(start + HORIZON, len(episode))):
                state, prediction = model.imagine(state, action[t], None)
                (prediction.obs - obs[t + 1]).square().mean().item()
    return (time.perf_counter() - began) * len(starts) / TIMED_STARTS


if __name__ == "__main__":
    episodes = wg.load_episodes(Path(os.environ["WORLDGAUGE_TEST_DATA"], "lander", "episodes.npz"))
    model = lander_rssm.epoch280()
    began = time.perf_counter()
    report = wg.evaluate(model, data=episodes, horizon=HORIZON)
    seconds = time.perf_counter() - began
    print(
        f"evaluate, imports included: {seconds:.1f} s, {report.run['model_seconds'] / seconds:.0%} inside the model"
    )
    plain = plain_loop_seconds(model, episodes)
    print(f"plain loop: {plain:.0f} s, {plain / seconds:.0f} times as long")
