import numpy as np
import pytest
import scipy.stats

import worldgauge as wg
from worldgauge import stats


@pytest.mark.parametrize(("count", "trials"), [(0, 20), (7, 20), (20, 20), (1, 1)])
def test_success_rates(count, trials):
    estimate = stats.success_rate(count, trials)
    assert estimate == pytest.approx(
        (count / trials, *scipy.stats.binomtest(count, trials).proportion_ci(), trials)
    )
    assert estimate.high - estimate.low > 0.1
    assert stats.success_rate(np.arange(trials) < count) == estimate


@pytest.mark.parametrize("arguments", [(21, 20), (0.9, 20), (0, 0), ([0, 2],), (5,), ([],), (np.nan, 3)])
def test_impossible_counts_are_refused(arguments):
    with pytest.raises(wg.WorldgaugeError):
        stats.success_rate(*arguments)


def test_pairing_finds_a_small_shared_gain():
    rng = np.random.default_rng(0)
    baseline = 100 * rng.standard_normal((12, 3))
    scores = baseline + 1 + 0.3 * rng.standard_normal((12, 3))
    estimate = stats.paired_difference(scores, baseline, confidence=0.9)
    assert estimate[1:3] == pytest.approx(
        scipy.stats.ttest_rel(scores.mean(1), baseline.mean(1)).confidence_interval(0.9)
    )
    assert estimate.low > 0
    assert np.isnan(stats.paired_difference([2], [1]).low)
    with pytest.raises(wg.WorldgaugeError, match="one shape"):
        stats.paired_difference(scores, baseline[1:])
