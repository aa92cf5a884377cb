"""Train the reference models, and measure each one's return with the `control` check.

    python benchmarks/zoo_targets.py OUT [NAME ...]

A model that is already in OUT is not trained again. The exit status is 1 if a target is missed.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import worldgauge as wg
from worldgauge import zoo
from worldgauge.planning import CEM, Control, Goal, Objective, OwnPolicy, TreeSearch

EPISODES = 20


class Target(NamedTuple):
    name: str
    env: str
    way: str
    planner: Any
    least: float | None
    """None asks for an interval wholly above that of random play."""
    objective: Any = None


# Without the value head and the warm start from the policy, the RSSM's CEM owes nothing to its actor.
ALONE = (
    CEM(horizon=20, candidates=96, replan=4, warm_start=False),
    -250,
    Objective(discount=1, bootstrap=False),
)
TARGETS = [
    Target("ensemble", "Pendulum-v1", "CEM", CEM(horizon=20, candidates=64, replan=4), -200),
    Target("rssm", "Pendulum-v1", "CEM", *ALONE),
    Target("rssm", "Pendulum-v1", "its actor", OwnPolicy(), -250),
    Target(
        "jepa",
        "Pendulum-v1",
        "CEM to a goal",
        CEM(horizon=20, candidates=64, replan=4),
        None,
        Goal([1.0, 0, 0]),
    ),
    Target("muzero", "CartPole-v1", "tree search", TreeSearch(16), 450),
]
SETTINGS = {"rssm": {"steps": 2400}, "jepa": {"embedding": 3}, "muzero": {"preset": "long"}}


def trained(name: str, env: str, folder: Path) -> Any:
    if not (folder / "config.json").exists():
        zoo.train(name, env, out=folder, checkpoints=4, **SETTINGS.get(name, {}))
    return zoo.load(folder)


def is_met(target: Target, out: Path) -> bool:
    model = trained(target.name, target.env, out / f"{target.name}-{target.env}")
    # Only the return is wanted, so the check's other planners get no budget.
    control = Control(target.planner, target.objective, EPISODES, particles=1, effort=1e-3)
    report = wg.evaluate(model, target.env, checks="control", control=control, episodes=2, horizon=1)
    earned, random = (report.measure("control/return", subject=who) for who in ("model", "random"))
    met = earned.low > random.high if target.least is None else earned.value >= target.least
    wanted = "above random" if target.least is None else target.least
    print(
        f"{target.name} on {target.env} by {target.way}: {earned}; random {random}; "
        f"target {wanted}: {'met' if met else 'MISSED'}; trained on {model.trained['transitions']:,} real steps "
        f"in {model.trained['cpu_seconds']:.0f} CPU seconds",
        flush=True,
    )
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {target.name for target in TARGETS}:
        parser.error(f"there is no target for {', '.join(sorted(unknown))}")
    chosen = [target for target in TARGETS if not arguments.names or target.name in arguments.names]
    raise SystemExit(bool([target for target in chosen if not is_met(target, arguments.out)]))
