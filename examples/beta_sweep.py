"""Raising β trades reconstruction for KL, until the posterior collapses.

python examples/beta_sweep.py
"""

import worldgauge as wg
from worldgauge import zoo

BETAS = (0.1, 1, 10, 100)
# The world model alone, with no free bits to shield the posterior from β.
SETTINGS = {"actor": False, "free_bits": 0, "balance": 0.5, "steps": 600, "length": 8, "hidden": 64}


def main() -> None:
    train, test = wg.collect("Pendulum-v1", 90, max_steps=40).split(2 / 3)
    print("| β | obs/reconstruction_mse | latent/kl | posterior-collapse |\n|---|---|---|---|")
    for beta in BETAS:
        model = zoo.train("rssm", data=train, beta=beta, **SETTINGS)
        report = wg.evaluate(model, data=test, checks="latent", horizon=1)
        error, kl = report.measure("obs/reconstruction_mse"), report.measure("latent/kl")
        verdict = next(v.status for v in report.verdicts if v.code == "posterior-collapse")
        print(f"| {beta} | {error} | {kl} | {verdict} |", flush=True)
    for finding in report.findings:
        print(f"\nAt β = {beta}, {finding.code}: {finding.message}")


if __name__ == "__main__":
    main()
