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
FAMILIES = {
    "ensemble": {"steps": 2000},
    "rssm": {"steps": 1000},
    "mdn-rnn": {"rounds": 1},
    "jepa": {"embedding": 4},
    "muzero": {},
}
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
    ("horizon/trusted", {}),
    ("control/return", {}),
    ("control/return", {"subject": "policy"}),
    ("control/return", {"subject": "random"}),
]


def report_of(name: str, folder: Path) -> wg.Report:
    if not folder.exists():
        zoo.train(name, ENV, out=folder, checkpoints=4, **FAMILIES[name])
    if not (folder / "report").exists():
        control = Control(objective=OBJECTIVES.get(name), effort=0.2)
        wg.evaluate(zoo.load(folder), ENV, horizon=10, control=control, out=folder / "report")
    return wg.load_report(folder / "report")


def cell(report: wg.Report, measure: str, where: dict) -> str:
    try:
        return f"{report.measure(measure, **where).value:.3g}"
    except KeyError:  # the model lacks the head
        return "–"


def main(out: Path) -> None:
    reports = [report_of(name, out / f"{name}-{ENV}") for name in FAMILIES]
    rows = [["measure", *FAMILIES], ["---"] * (1 + len(FAMILIES))]
    for measure, where in ROWS:
        label = ", ".join([f"`{measure}`", *(f"{key} {value}" for key, value in where.items())])
        rows.append([label, *(cell(report, measure, where) for report in reports)])
    rows.append(
        ["findings", *(", ".join(dict.fromkeys(f.code for f in r.findings)) or "none" for r in reports)]
    )
    rows.append(["skipped checks", *(", ".join(report.skipped) or "none" for report in reports)])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/families"))
