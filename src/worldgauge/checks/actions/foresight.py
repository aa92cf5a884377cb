"""Whether what the model saw says anything of the true effect.

Where hidden state alone decides the effect's sign, its expectation is nothing, and an exact model shows none.
"""

import numpy as np

from worldgauge.models.ridge import Curves, cross_fit
from worldgauge.stats.statistic import Statistic

MOST_ELEMENTS = 16
"""In a larger observation, a fit that finds nothing is no sign that there is nothing to find."""
CURVES = 24
FOLDS = 5
TAIL = 0.005
FIRST_STEPS = 2

HIDDEN = (
    "Other actions change the real future and hardly the model's, but a fit cannot tell from the observation "
    "which way they change it. If hidden state decides that, an exact model shows no effect either. If earlier "
    "observations reveal it, the model should use them."
)


def foreseeable(unit: np.ndarray, seen: np.ndarray, actions: np.ndarray, effects: np.ndarray) -> bool:
    """Whether a fit on other episodes follows the effect at one of the first steps that have any.

    Args:
        unit: [pairs].
        seen: [pairs, elements], the observation at the start.
        actions: [pairs, 2, features], the first action of each side.
        effects: [pairs, steps, elements], and zero where a branch had ended.
    """
    powers = np.concatenate([actions, np.square(actions)], axis=-1)
    change = powers[:, 0] - powers[:, 1]
    folds, owner = unit % FOLDS, np.unique(unit, return_inverse=True)[1]
    sizes = np.square(effects).mean((0, 2))
    # The plainer fits keep their power where there are few pairs.
    for state in (seen[:, :0], seen, Curves(seen, CURVES)(seen)):
        state = np.hstack([np.ones((len(seen), 1)), state - state.mean(0)])
        features = (change[:, :, None] * state[:, None]).reshape(len(seen), -1)
        for step in np.flatnonzero(sizes > 1e-6 * sizes.max())[:FIRST_STEPS]:
            effect = effects[:, step]
            fitted = cross_fit(features, effect, folds, FOLDS).predict(features, folds)
            # By sign, so that a few large effects do not widen the bound.
            agreement = np.bincount(owner, np.sign((fitted * effect).sum(1)))
            if Statistic.mean_of(agreement[:, None], np.bincount(owner)[:, None]).bounds(TAIL)[0] > 0:
                return True
    return False
