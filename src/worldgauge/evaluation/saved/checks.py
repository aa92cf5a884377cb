"""The checks as they apply to saved rollouts: in their words, and with pairs in place of a simulator."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from worldgauge.checks import space as spaces
from worldgauge.checks import suite
from worldgauge.checks.actions import example as action_example
from worldgauge.checks.actions.effects import Effects, Pairs
from worldgauge.checks.actions.timing import MISALIGNED
from worldgauge.checks.check import Check
from worldgauge.checks.errors import ModelErrors
from worldgauge.checks.gathering import Gathered
from worldgauge.checks.judging import FEWEST_EPISODES, too_few
from worldgauge.checks.results import Outcome
from worldgauge.checks.soundness import shown_deterministic
from worldgauge.checks.utility.unrolled import Sample
from worldgauge.errors import DataError
from worldgauge.evaluation.saved.episodes import valid_steps
from worldgauge.evaluation.saved.gathering import batches, episodes_by_unit, gather
from worldgauge.evaluation.saved.keys import PREDICTION
from worldgauge.evaluation.saved.rollouts import OTHER, PRIOR, TRUE_OTHER
from worldgauge.evaluation.saved.study import SavedStudy
from worldgauge.rollout.blocks import Block
from worldgauge.running import jobs

PAIR_ELEMENTS = 2**21
LACKS = {
    "prediction": "It needs predicted observations, or rewards both predicted and true.",
    "calibration": "It needs predicted observations with a spread: a scale, samples or a distribution.",
    "latent": "It needs the posterior latents, or reconstructions.",
    "actions": "It needs counterfactual rollouts, predicted and true: other actions from the same states.",
    "horizon": "It needs predicted observations, or both the prior and the posterior latents.",
    "utility": "It needs predicted rewards, terminations or values, or a predicted policy and the actions.",
    "shift": "It needs the model itself and an environment: use evaluate. split= compares saved conditions.",
    "control": "It needs the model itself and an environment: use evaluate.",
}
_PAIRED = (OTHER["obs"], TRUE_OTHER, PREDICTION)


def run_checks(study: SavedStudy, checks: Sequence[Check]) -> suite.Results:
    given = [
        role
        for role in (*_PAIRED[:2], "counterfactual_action", "counterfactual_lengths")
        if role in study.saved.entries
    ]
    if given and (lacking := [role for role in _PAIRED if role not in study.saved.entries]):
        raise DataError(f"{study.saved.place(given[0])} is of use only with the {lacking[0]}. Give that too.")
    paired = [_with_pairs(check) if check.name == "actions" else check for check in checks]
    worded = [replace(check, conclude=partial(_conclude, check)) for check in paired]
    results = jobs.run_checks(study, worded, shared_pass=partial(gather, study))
    results.skipped |= {name: LACKS[name] for name in results.skipped if name not in results.failed}
    return results


def _conclude(check: Check, study: SavedStudy, gathered: Gathered) -> Outcome:
    outcome = check.conclude(study, gathered)
    if check.name == "utility":
        _add_given_values(outcome, study, gathered)
        reason = "It needs the actions that were taken, or target_policy."
        outcome.verdicts = [
            replace(verdict, reason=reason)
            if verdict.code == "wrong-policy" and "policy standard" in study.absent
            else verdict
            for verdict in outcome.verdicts
        ]
    if study.groups is not None:
        _count_episodes(outcome, check, study)
    if study.positions is None:
        for example in outcome.exhibits.get("examples", ()):
            example["start"] = 0
    return outcome


def _count_episodes(outcome: Outcome, check: Check, study: SavedStudy) -> None:
    """What a check took from a sample of its own has the right interval, but counts each rollout as an episode."""
    held = episodes_by_unit(study)[:, 0]
    most = {(part.split, part.task): int(held[part.units].sum()) for part in study.units.slices}
    outcome.series = [
        replace(series, n=tuple(min(n, cap) for n in series.n))
        if max(series.n) > (cap := most[series.split, series.task])
        else series
        for series in outcome.series
    ]
    for index, finding in enumerate(outcome.findings):
        cap = most[finding.split, finding.task]
        evidence = [
            replace(e, estimate=e.estimate._replace(n=min(e.estimate.n, cap))) for e in finding.evidence
        ]
        outcome.findings[index] = replace(finding, evidence=tuple(evidence))
    if check.name != "horizon" and most[None, None] < FEWEST_EPISODES:
        codes = {code.code: code for code in check.codes}
        outcome.findings = []
        outcome.verdicts = [
            verdict if verdict.status == "withheld" else too_few(codes[verdict.code], most[None, None])
            for verdict in outcome.verdicts
        ]


def _add_given_values(outcome: Outcome, study: SavedStudy, gathered: Gathered) -> None:
    """Returns that the user worked out take the place of those that a short rollout's rewards could show."""
    saved, placement = study.saved, study.placement
    if (returns := saved.small("target_value", saved.steps)) is None:
        return
    if PRIOR["value"] not in saved.heads or returns.shape[2:] not in ((), (1,)):
        raise DataError(
            f"{saved.place('target_value')} needs predicted values, and one number for each step."
        )
    returns = valid_steps(saved, "target_value", returns.reshape(saved.count, -1), placement.length)
    row = {
        place: row
        for row, place in enumerate(zip(placement.episode.tolist(), placement.time.tolist(), strict=True))
    }
    sample, errors = Sample(study, gathered), {}
    for depth, said in sample.said("value").items():
        rows = [row[place] for place in zip(said.episode.tolist(), said.time.tolist(), strict=True)]
        errors[depth] = said, said.mean[:, 0] - returns[rows, depth - 1]
    outcome.series = [series for series in outcome.series if series.name not in ("value/mse", "value/bias")]
    note = "against the given returns"
    sample.record(outcome, "value/bias", errors, note=note)
    squared = {depth: (said, error**2 - said.noise) for depth, (said, error) in errors.items()}
    sample.record(outcome, "value/mse", squared, lowest=0, note=note)


def _with_pairs(check: Check) -> Check:
    return replace(
        check,
        lacks=lambda study: None if TRUE_OTHER in study.saved.heads else LACKS["actions"],  # type: ignore[attr-defined]
        talliers=lambda study: [ModelErrors],
        conclude=partial(_judge_pairs, check),
    )


def _judge_pairs(check: Check, study: SavedStudy, gathered: Gathered) -> Outcome:
    space, outcome = spaces.Space.of(study, gathered), Outcome()
    if space.unusable:
        return Outcome(verdicts=[code.verdict("withheld", space.unusable) for code in check.codes])
    steps = study.schedule.horizon
    noisy = steps > 1 and not shown_deterministic(study, gathered)
    if noisy and not study.episodes.open_loop:
        steps = 1
        outcome.notes.append(
            "Only step 1 of the pairs is compared: later actions may have reacted to noise. If they did not, give "
            "open_loop=True."
        )
    effects = Effects(study, space, study.units.count, steps)
    effects.noisy = noisy
    for pairs in _pairs(study, space, steps):
        effects.add(pairs)
        if "action_branches" not in outcome.exhibits:
            outcome.exhibits["action_branches"] = action_example.example(study, space, pairs)
    effects.conclude(outcome)
    outcome.verdicts.append(MISALIGNED.verdict("withheld", "It needs the model itself: use evaluate."))
    return outcome


def _pairs(study: SavedStudy, space: spaces.Space, steps: int) -> Iterator[Pairs]:
    saved, layout, particles = study.saved, study.layout, study.schedule.particles
    clips = [each for role in _PAIRED[:2] if (each := saved.clip_lengths(role)) is not None]
    most = np.minimum.reduce([np.full(saved.count, saved.steps), *clips])
    given = saved.whole_numbers("counterfactual_lengths", 1, most)
    length = np.minimum(study.placement.length, most if given is None else given)
    if (other := saved.small("counterfactual_action", saved.steps)) is not None:
        known = "action" in saved.entries or study.positions is not None
        if not known or other.shape[2:] != study.episodes[0].action.shape[1:]:
            raise DataError(f"{saved.place('counterfactual_action')} needs action=, in the same shape.")
        other = valid_steps(saved, "counterfactual_action", other, length)[:, 0]
    size = max(1, PAIR_ELEMENTS // (layout.size * particles * steps))
    for indices in study.blocks:
        block = Block(study.episodes, indices)
        for rows, episode in batches(study, block, size):
            start, valid = (
                block.first[episode] + study.placement.time[rows],
                np.arange(steps) < length[rows, None],
            )
            readers = [saved.reader({"obs": role}, rows, particles) for role in (PREDICTION, OTHER["obs"])]
            branch = {
                key: valid_steps(saved, TRUE_OTHER, head.arrays[0].rows(rows)[:, 0], length[rows], rows)
                for key, head in saved.heads[TRUE_OTHER].items()
            }
            predicted, true = (
                np.zeros((2, len(rows), count, steps, layout.size)) for count in (particles, 1)
            )
            for step in range(min(steps, length[rows].max())):
                running = np.flatnonzero(valid[:, step])
                for side, read in enumerate(readers):
                    flat = space.flat(read(step, running))
                    predicted[side, running, :, step] = flat.reshape(len(running), particles, -1)
                true[0, running, 0, step] = layout.flatten(block.obs(start[running] + step + 1))
                true[1, running, 0, step] = layout.flatten({k: p[running, step] for k, p in branch.items()})
            first = None if other is None else block.action[start].astype(float) - other[rows]
            yield Pairs(
                study.units.of_episode[block.indices[episode]],
                (predicted[0], predicted[1]),
                (true[0], true[1]),
                valid,
                ended=~valid,
                first_action=None if first is None else first.reshape(len(rows), -1),
            )
