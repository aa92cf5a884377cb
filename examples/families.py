"""Every family of world model under the same checks, on CartPole.

    python examples/families.py OUT

It trains each model into OUT, unless it is there already, saves each report beside it, and prints a table.
"""

import sys
from pathlib import Path

import numpy as np

import worldgauge as wg
from worldgauge import zoo
from worldgauge.planning import Control, Goal

ENV = "CartPole-v1"
FAMILIES = ("ensemble", "rssm", "mdn-rnn", "jepa", "muzero")
# A JEPA knows no reward, so it is steered towards a pole that stands still in the middle.
OBJECTIVES = {"jepa": Goal(np.zeros(4, np.float32))}
ROWS = [
    ("obs/nrmse", {"step": 1}),
    ("obs/nrmse", {"step": 10}),
    ("obs/coverage90", {"step": 1}),
    ("latent/nrmse", {"step": 10}),
    ("latent/kl", {}),
    ("latent/probe_obs", {}),
    ("actions/effect_ratio", {"step": 1}),
    ("terminated/brier", {"step": 1}),
    ("control/return", {}),
    ("control/return", {"subject": "policy"}),
    ("control/return", {"subject": "random"}),
]


def train_and_evaluate(name: str, folder: Path) -> tuple[dict, wg.Report]:
    if not (folder / "config.json").exists():
        zoo.train(name, ENV, out=folder, checkpoints=8)
    model = zoo.load(folder)
    if not (folder / "report/report.json").exists():
        control = Control(objective=OBJECTIVES.get(name))
        wg.evaluate(model, ENV, horizon=10, control=control, out=folder / "report")
    return model.trained, wg.load_report(folder / "report")


def cell(report: wg.Report, measure: str, where: dict) -> str:
    try:
        estimate = report.measure(measure, **where)
    except KeyError:  # the model lacks the head
        return "–"
    return f"{estimate.value:.3g} [{estimate.low:.3g}, {estimate.high:.3g}]"


def main(out: Path) -> None:
    trained, reports = zip(
        *(train_and_evaluate(name, out / f"{name}-{ENV}") for name in FAMILIES), strict=True
    )
    rows = [["measure", *FAMILIES], ["---"] * (1 + len(FAMILIES))]
    rows.append(["training, CPU seconds", *(f"{each['cpu_seconds']:.0f}" for each in trained)])
    rows.append(["training, real steps", *(f"{each['transitions']:,}" for each in trained)])
    for measure, where in ROWS:
        label = ", ".join([f"`{measure}`", *(f"{key} {value}" for key, value in where.items())])
        rows.append([label, *(cell(report, measure, where) for report in reports)])
    rows.append(["planner", *(report.settings["control"]["planner"] for report in reports)])
    rows.append(
        ["findings", *(", ".join(dict.fromkeys(f.code for f in r.findings)) or "none" for r in reports)]
    )
    rows.append(["skipped checks", *(", ".join(report.skipped) or "none" for report in reports)])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/families"))
