"""For how many steps can it be trusted?"""

import numpy as np

from worldgauge.arrays import beside, precise, to_numpy
from worldgauge.checks import errors, latents
from worldgauge.checks.check import Check
from worldgauge.checks.gathering import Gathered, Step, Tallier
from worldgauge.checks.horizon import divergence, drift, examples
from worldgauge.checks.recording import Recorder, recorders, rooted, squared
from worldgauge.checks.results import MODEL, Meaning, Outcome
from worldgauge.checks.soundness import Endings
from worldgauge.checks.study import Study
from worldgauge.stats.statistic import Intervals

TEACHER_FORCED = "teacher_forced"

MEANINGS = {
    **errors.MEANINGS,
    **latents.MEANINGS,
    "horizon/trusted": Meaning(
        "Through how many steps does the normalised RMSE stay under the tolerance?",
        "The world's own noise shortens it too, and a planner may need more accuracy or less.",
    ),
    **divergence.MEANINGS,
    **drift.MEANINGS,
}


class TeacherForced(Tallier):
    """The one-step error at the same moments that step k of the rollouts reaches."""

    forced = True

    def add(self, step: Step) -> None:
        study = self.study
        counted = study.schedule.covers(self.rollouts.time)
        if study.traits.prior.obs is None:
            scores = {"latent": latents.squared_error(step)}
        else:
            error, sizes, live = precise(step.forecast.squared_error), study.layout.sizes, study.scale.live
            scores = {
                "raw": error @ beside(sizes / sizes.sum(), error),
                "normalised": error[:, live] @ beside(study.scale.weights[live], error),
            }
        for name, values in scores.items():
            self.sums.add_steps(f"forced/{name}", step.rows, to_numpy(values)[:, None], counted)


def _lacks(study: Study) -> str | None:
    if study.traits.prior.obs is None and not latents.has_latents(study):
        return "The model predicts no observation, and does not give a latent from both observe and imagine."
    return None


def _talliers(study: Study) -> list[type[Tallier]]:
    wanted: list[type[Tallier]] = [Endings, divergence.Divergence]
    if study.runner and study.runner.can_step and not study.runner.takes_clips:
        wanted.append(TeacherForced)
    if study.traits.prior.obs is None:
        return [*wanted, latents.LatentMoments, latents.LatentErrors]
    return [*wanted, errors.ModelErrors, errors.BaselineErrors, drift.Corrector, examples.Gallery]


def _conclude(study: Study, gathered: Gathered) -> Outcome:
    outcome = Outcome()
    decodes = study.traits.prior.obs is not None
    for record in recorders(outcome, study):
        (_record_observed if decodes else _record_latent)(record, gathered)
    divergence.conclude(outcome, study, gathered)
    if decodes:
        drift.conclude(outcome, study, gathered)
        outcome.exhibits["examples"] = examples.exhibit(study, gathered)
    else:
        outcome.verdicts.append(drift.DRIFTS.verdict("withheld", "The model predicts no observation."))
    return outcome


def _record_observed(record: Recorder, gathered: Gathered) -> None:
    study, part = record.study, record.part
    errors.record_errors(record, gathered)
    if "forced/raw" in gathered.sums:
        record.add("obs/mse", squared(gathered.mean("forced/raw", part)), TEACHER_FORCED)
    if not study.scale.live.any():
        return
    if "forced/normalised" in gathered.sums:
        record.add("obs/nrmse", rooted(gathered.mean("forced/normalised", part)), TEACHER_FORCED)
    for subject in errors.subjects(gathered):
        _record_trusted(record, rooted(errors.normalised(study, gathered, part, subject)), subject)
    if record.lists(len(study.layout.names)):
        each = rooted(gathered.mean("squared/model", part) * study.scale.inverse)
        for index in np.flatnonzero(study.scale.live):
            _record_trusted(
                record, Intervals(*(a[:, [index]] for a in each)), MODEL, study.layout.names[index]
            )


def _record_latent(record: Recorder, gathered: Gathered) -> None:
    for subject, curve in latents.record_errors(record, gathered).items():
        _record_trusted(record, curve, subject)
    if "forced/latent" in gathered.sums:
        error = gathered.mean("forced/latent", record.part)
        record.add("latent/mse", squared(error), TEACHER_FORCED)
        record.add("latent/nrmse", latents.scaled(record.study, gathered, error), TEACHER_FORCED)


def _record_trusted(record: Recorder, nrmse: Intervals, subject: str, dimension: str | None = None) -> None:
    """Where the curve first reaches the tolerance, and where the two edges of its band do."""
    study, tried = record.study, int((nrmse.n > 0).sum())
    if not tried:
        return

    def steps_under(curve: np.ndarray) -> np.ndarray:
        return np.logical_and.accumulate(curve[:tried] < study.options.tolerance).sum(0, keepdims=True) * 1.0

    value = steps_under(nrmse.value)
    low, high = steps_under(nrmse.high), steps_under(np.where(np.isnan(nrmse.low), nrmse.value, nrmse.low))
    if nrmse.n[0, 0] < 2:
        low = high = np.full_like(value, np.nan)
    estimate = Intervals(value, low, high, nrmse.n[:1]).through(lambda steps: steps * study.frame_skip)
    note = "the last step tried" if value.item() == tried else ""
    record.add("horizon/trusted", estimate, subject, dimensions=[dimension], steps=[None], note=note)


CHECK = Check("horizon", (drift.DRIFTS, divergence.DIVERGES), MEANINGS, _lacks, _talliers, _conclude)
