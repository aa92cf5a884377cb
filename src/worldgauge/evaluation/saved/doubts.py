"""Signs that saved rollouts are not laid out as they were read. Sound ones can show them too."""

from collections.abc import Iterator

import numpy as np

from worldgauge.data.episodes import fields_of
from worldgauge.evaluation.saved.keys import PREDICTION
from worldgauge.evaluation.saved.study import SavedStudy
from worldgauge.models.heads import mean_of

_LOOKED_AT = 8
"""Rollouts."""


def doubts(study: SavedStudy) -> list[str]:
    if PREDICTION not in study.saved.heads:
        return []
    rows = np.arange(min(_LOOKED_AT, study.saved.count, study.schedule.batch // study.schedule.particles))
    rows = rows[study.placement.length[rows] > 1]
    return [*_about_steps(study, rows), *_about_frames(study)]


def _about_steps(study: SavedStudy, rows: np.ndarray) -> Iterator[str]:
    if len(rows) < 2:
        return
    layout, placement, particles = study.layout, study.placement, study.saved.particles
    start, first, second = np.stack(
        [
            layout.flatten({k: p[time : time + 3] for k, p in fields_of(study.episodes[episode].obs).items()})
            for episode, time in zip(placement.episode[rows].tolist(), placement.time[rows], strict=True)
        ],
        axis=1,
    )
    read = study.saved.reader({"obs": PREDICTION}, rows, particles)
    one, two = (
        layout.flatten(
            {k: mean_of(h)[::particles] for k, h in fields_of(read(step, slice(None)).obs).items()}
        )
        for step in (0, 1)
    )

    def same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a == b).all(axis=1)

    remedy = (
        "Step 1 is what follows the first action: if the arrays begin with what the model saw, cut that off."
    )
    has_context = "context" not in study.absent
    if has_context and same(start, first).all() and not same(first, second).any():
        yield f"The target's first step equals the context. {remedy}"
    elif same(one, first).all() and not same(two, second).any():
        yield f"The prediction's first step equals the target's exactly, and its second does not. {remedy}"
    elif has_context and same(one, start).all() and not (same(two, start) | same(start, first)).any():
        yield f"The prediction's first step equals the context exactly, and its second does not. {remedy}"


def _about_frames(study: SavedStudy) -> Iterator[str]:
    for field in study.layout.fields:
        if not field.is_image:
            if len(field.shape) == 3 and study.saved.steps == 3 and min(field.shape[1:]) >= 16:
                yield "There are 3 steps. If that axis holds colours, put the axis of time before it."
            continue
        dimension = study.layout.keys.index(field.key)
        true = max(abs(study.scale.low[dimension]), abs(study.scale.high[dimension]))
        predicted = np.abs(mean_of(fields_of(study.traits.prior.obs)[field.key]).astype(float)).max()
        small, large = sorted((true, predicted))
        if 0 < small <= 1.5 and 32 < large < 300:
            yield (
                f"The predicted frames reach {predicted:.3g} and the true ones {true:.3g}. If only one side was "
                "divided by 255, put both on one scale."
            )
