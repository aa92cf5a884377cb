"""A JEPA without its anti-collapse term has the lower loss, and holds nothing to plan with.

python examples/jepa_collapse.py
"""

import worldgauge as wg
from worldgauge import zoo
from worldgauge.planning import CEM, Control, Goal
from worldgauge.zoo.arena import Arena

SETTINGS = {"steps": 1500, "batch": 24, "length": 4, "frame_size": 16}
TO_THE_GOAL = Control(CEM(horizon=8, candidates=64), Goal(Arena.frame(Arena.GOAL)), episodes=20, effort=0.01)


def main() -> None:
    print(
        "| anti_collapse | latent/mse, step 1 | latent/nrmse, step 5 | control/return | at random | findings |"
    )
    print("|---|---|---|---|---|---|")
    for weight in (1, 0):
        model = zoo.train("jepa", Arena, anti_collapse=weight, **SETTINGS)
        report = wg.evaluate(model, Arena, checks=["latent", "control"], horizon=5, control=TO_THE_GOAL)
        cells = [
            weight,
            report.measure("latent/mse", step=1),
            report.measure("latent/nrmse", step=5),
            report.measure("control/return"),
            report.measure("control/return", subject="random"),
            ", ".join(finding.code for finding in report.findings) or "none",
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    for finding in report.findings:
        print(f"\nWithout the term, {finding.code}: {finding.message}")


if __name__ == "__main__":
    main()
