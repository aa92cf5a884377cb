"""The effect of actions without a simulator.

The part of a recorded action that history leaves open is a small experiment. The model's error must not
follow it, and where it does, the model has missed that much of the action's effect.
"""

from collections.abc import Callable

import numpy as np

from worldgauge.checks.action_effects import IGNORED, IGNORES_ACTIONS, JUDGED_STEPS, WRONG, WRONG_EFFECT
from worldgauge.checks.action_sample import Sample
from worldgauge.checks.judging import NEGLIGIBLE, Claim, Code, evidence, judge
from worldgauge.checks.ratios import largest, tally
from worldgauge.checks.recording import Recorder, rooted
from worldgauge.checks.results import Finding, Meaning, Outcome
from worldgauge.checks.soundness import Soundness
from worldgauge.checks.space import Moment, Space, squared_mean
from worldgauge.models.layout import Field
from worldgauge.stats.sums import Sums

MOST_ELEMENTS = 32
"""Of a latent or a long vector, so many are tested."""
MOST_PRODUCTS = 4096

MEANINGS = {
    "actions/response": Meaning(
        "How much does the forecast move under another moment's actions, as a share of the spread?",
        "Without a simulator there is no true response to set it against.",
    ),
    "actions/shuffled_nrmse": Meaning(
        "How large is the error with another moment's actions? The subject 'recorded' has the real ones.",
        "Where the actions follow from the state, a model can ignore them and lose nothing.",
    ),
}


class Shuffling:
    """Call `add` for each batch of starts, and then `record` and `judge`."""

    runs = True

    def __init__(self, sample: Sample, space: Space) -> None:
        self.sample, self.space, self.study = sample, space, sample.study
        assert self.study.runner is not None
        horizon = self.study.schedule.horizon
        count = min(horizon if self.study.runner.takes_clips else max(horizon, 2), JUDGED_STEPS)
        self.steps = (np.arange(1, count + 1) * self.study.frame_skip).tolist()
        self.sums = Sums(len(sample.episodes), count)
        self.names: list[str] = []
        """Of each column of the products."""

    def add(self, rows: np.ndarray, moment: Moment) -> None:
        sample, space, steps = self.sample, self.space, len(self.steps)
        ahead = sample.ahead(rows, steps)
        others = sample.ahead(sample.rng.choice(sample.transitions, len(rows)), steps)
        own, shuffled = (
            space.predicted(moment, moment.imagine(sample.block.action[r])) for r in (ahead, others)
        )
        actual = space.actual(moment, sample.block.action[ahead], *sample.outcomes(ahead))[:, None]
        effect, error = space.difference(own, shuffled), space.difference(actual, own)
        values = {
            "response": space.shares(np.square(effect).mean(1)),
            "recorded": space.shares(squared_mean(error)),
            "shuffled": space.shares(squared_mean(space.difference(actual, shuffled))),
        }
        if sample.surprises.size:
            for name, flat in (("model", effect), ("missed", error)):
                coordinates, names = self._coordinates(flat.mean(1), rows)
                surprises = sample.surprises[rows, : max(1, MOST_PRODUCTS // len(names))]
                values[name] = (coordinates[..., None] * surprises[:, None, None]).reshape(
                    len(rows), steps, -1
                )
                self.names = np.repeat(names, surprises.shape[1]).tolist()
        for name, value in values.items():
            tally(self.sums, name, sample.owner[rows], value, sample.valid(rows, steps))

    def _coordinates(self, flat: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """[starts, steps, coordinates], each a projection whose square is at most its dimension's share."""
        space, layout = self.space, self.space.layout
        if layout is None:
            parts = [_spaced(flat)]
        else:
            start = layout.flatten(self.sample.block.obs(rows))
            parts = []
            for field in layout.fields:
                own = flat[..., field.elements]
                if field.is_image:
                    parts.append(_motion(field, flat, start))
                else:
                    parts += [_spaced(own)] if field.pooled else np.split(own, field.size, axis=-1)
        live = np.flatnonzero(space.inverse)
        names = [space.names[index] for index in live for _ in range(parts[index].shape[-1])]
        return np.concatenate([parts[i] * np.sqrt(space.inverse[i]) for i in live], axis=-1), names

    def record(self, record: Recorder) -> None:
        record.add("actions/response", rooted(self.sums.mean("response")[:, :1]), steps=self.steps)
        for name, subject in (("shuffled", "model"), ("recorded", "recorded")):
            record.add(
                "actions/shuffled_nrmse", rooted(self.sums.mean(name)[:, :1]), subject, steps=self.steps
            )

    def judge(self, outcome: Outcome, soundness: Soundness) -> None:
        model, missed = self.sums.mean("model"), self.sums.mean("missed")
        true, part = model + missed, self.study.units.slices[0]
        response, error = (self._largest(name) for name in ("response", "recorded"))

        def describer(code: Code) -> Callable[[int, int], Finding]:
            def describe(step: int, cell: int) -> Finding:
                name, at = self.names[cell], self.steps[step]
                sign = np.sign(true.value[step, cell]) or 1.0
                real, predicted = (sign * each.value[step, cell] + 0.0 for each in (true, model))
                return code.finding(
                    f"In the recorded episodes, a typical change of action moves {name} by {real:.1%} of its "
                    f"spread at step {at}. In the model it moves it by {predicted:.1%}.",
                    [
                        evidence(
                            f"the effect in the data at step {at}", (true * sign).intervals(), step, cell
                        ),
                        evidence("the effect in the model", (model * sign).intervals(), step, cell),
                    ],
                    step=at,
                    dimension=None if code is IGNORES_ACTIONS else name,
                )

            return describe

        material = abs(missed) - NEGLIGIBLE
        ignoring = Claim(part, [material, abs(missed) - response / IGNORED], describer(IGNORES_ACTIONS))
        status = judge(outcome, IGNORES_ACTIONS, [ignoring])
        if status == "found":
            outcome.verdicts.append(WRONG_EFFECT.verdict("withheld", "The model shows no effect to judge."))
            return
        if response < IGNORED * error or response == 0:
            # An effect that depends on the state can hide in the error, so none was shown to be absent.
            reason = (
                "The model hardly responds to actions, but these episodes do not show that it should. "
                "Give env= to try other actions in the simulator."
            )
            if status == "clear":
                outcome.verdicts[-1] = IGNORES_ACTIONS.verdict("withheld", reason)
            outcome.verdicts.append(WRONG_EFFECT.verdict("withheld", reason))
            return
        sound = np.zeros((len(self.steps), 1), bool)
        sound[: len(soundness.steps)] = soundness.steps[: len(sound)]
        if not self.study.traits.stochastic:  # fed its own mean, it is exact only until the effect shows
            sound[int((np.abs(true.value) > NEGLIGIBLE).any(1).argmax()) + 1 :] = False
        own = largest([abs(true), abs(model)])
        leader = np.broadcast_to(own.value.argmax(1)[:, None], own.value.shape)
        strongest = own[np.arange(len(leader))[:, None], leader]
        excess = abs(missed) - WRONG * largest([own, 0.5 * strongest])
        limits = f"Without a simulator, only the effect's mean over all states is judged. {soundness.limits}"
        judge(
            outcome,
            WRONG_EFFECT,
            [Claim(part, [excess, material], describer(WRONG_EFFECT), sound)],
            limits.strip(),
        )

    def _largest(self, name: str) -> float:
        """The root of its largest share, over steps and dimensions."""
        mean = self.sums.mean(name)
        return float(np.sqrt(np.max(mean.value[mean.n > 0], initial=0)))


def _spaced(flat: np.ndarray) -> np.ndarray:
    size = flat.shape[-1]
    return flat[..., :: -(-size // MOST_ELEMENTS)] / np.sqrt(size)


def _motion(field: Field, flat: np.ndarray, start: np.ndarray) -> np.ndarray:
    """How much of a change of frames is a move of the first one down or across, or a change of brightness."""
    first, frames = field.frames(start), field.frames(flat)
    directions = np.stack([*np.gradient(first, axis=(1, 2)), np.ones_like(first)], axis=-1)
    directions = directions.reshape(len(first), field.size, -1)
    lengths = np.sqrt(field.size * np.square(directions).sum(1, keepdims=True))
    return frames.reshape(*flat.shape[:2], field.size) @ directions / np.where(lengths > 0, lengths, np.inf)
