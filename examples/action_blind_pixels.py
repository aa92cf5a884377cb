"""A pixel model that was trained without actions draws plausible frames, and ignores the steering.

    python examples/action_blind_pixels.py [frames.png]

The picture has a row for the world, the model that sees actions and the one that does not. In each, the disc
is steered right and then down.
"""

import sys
from typing import Any

import numpy as np
import torch
from PIL import Image

import worldgauge as wg
from worldgauge import zoo
from worldgauge.zoo.arena import SPEED, Arena

SETTINGS = {"actor": False, "rounds": 0, "episodes": 100, "steps": 1000, "batch": 16, "length": 5, "units": 4}
START = np.array([0.25, 0.25])
STEERING = np.repeat([[1, 0], [0, 1]], 5, axis=0).astype(np.float32)


@torch.no_grad()
def imagined_frames(model: Any) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    state, _ = model.observe(None, None, Arena.frame(START)[None], rng)
    frames = []
    for action in STEERING:
        state, prediction = model.imagine(state, action[None], rng)
        frames.append(prediction.obs[0].cpu().numpy())
    return frames


def main() -> None:
    rows = [[Arena.frame(position) for position in START + SPEED * STEERING.cumsum(0)]]
    print("| sees_actions | obs/reconstruction_mse | obs/ssim | actions/effect_ratio | findings |")
    print("|---|---|---|---|---|")
    for sees_actions in (True, False):
        model = zoo.train("rssm", Arena, sees_actions=sees_actions, **SETTINGS)
        report = wg.evaluate(
            model, Arena, checks=["prediction", "latent", "actions"], horizon=5, stride=5, particles=8
        )
        cells = [
            sees_actions,
            report.measure("obs/reconstruction_mse"),
            report.measure("obs/ssim", step=1),
            report.measure("actions/effect_ratio", step=1),
            ", ".join(finding.code for finding in report.findings) or "none",
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        rows.append(imagined_frames(model))
    for finding in report.findings:
        print(f"\nWithout actions, {finding.code}: {finding.message}")
    if len(sys.argv) > 1:
        tiles = np.pad(np.array(rows)[..., 0], [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=128)
        Image.fromarray(np.vstack([np.hstack(row) for row in tiles]).astype(np.uint8)).save(sys.argv[1])


if __name__ == "__main__":
    main()
