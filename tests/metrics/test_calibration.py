import mpmath
import numpy as np
import pytest
from scipy import stats

import worldgauge as wg
from tests.metrics.paths import KINDS, every_kind, noise
from worldgauge import metrics


def is_uniform(values):
    return stats.kstest(np.ravel(values), "uniform").pvalue > 1e-3


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "samples"])
def test_the_pit_of_an_exact_forecast_is_uniform(kind):
    dist = every_kind(4000)[kind]
    target = dist.sample(np.random.default_rng(1))
    assert all(map(is_uniform, metrics.pit(dist, target, seed=2).reshape(4000, -1).T))
    assert not is_uniform(metrics.pit(dist, target[::-1], seed=2))


def test_the_gaussian_pit_in_the_lower_tail(path):
    z = [-9, -5, -1, 0, 0.5, 3, 40]
    path.check(metrics.pit(wg.Normal(path([0] * 7), std=1), path(z)), list(map(mpmath.ncdf, z)), floor=0)


@pytest.mark.parametrize("count", [1, 2, 8])
def test_ranks_are_uniform_with_few_draws_and_many_ties(count):
    draws = np.random.default_rng(count).poisson(0.7, (count + 1, 9000))
    assert is_uniform(metrics.pit(wg.Samples(draws[1:]), draws[0], seed=99))
    assert not is_uniform(metrics.pit(wg.Samples(draws[1:]), draws[0] + 1))


def test_a_sure_and_right_forecast_is_calibrated():
    target = np.full(4000, 0.5)
    assert is_uniform(metrics.pit(wg.Normal(target, std=0), target))
    assert is_uniform(metrics.pit(wg.TwoHot(np.tile(np.log([0.75, 0.25]), (4000, 1)), [0, 2]), target))


def test_central_intervals_of_classes_hold_the_most_probable():
    dist = wg.Categorical(probs=np.tile([0.1, 0.6, 0.3], (999, 1)))
    for label, (inner, outer) in enumerate([(0.9, 1), (0, 0.6), (0.6, 0.9)]):
        depth = 2 * abs(metrics.pit(dist, np.full(999, label)) - 0.5)
        assert (depth.min(), depth.max()) == pytest.approx((inner, outer), abs=0.01)


@pytest.mark.parametrize("size", [1000, 600_000])
def test_curves_count_what_they_say(size):
    target = noise(0)(size)
    dist = wg.Normal(np.full(size, 0.25), std=0.5)
    z, levels = (target - 0.25) / 0.5, np.array([0, 0.1, 0.5, 0.9, 1])
    quantile = metrics.calibration(dist, target, levels=levels)
    assert quantile.observed == pytest.approx((z[:, None] <= stats.norm.ppf(levels)).mean(0))
    interval = metrics.calibration(dist, target, levels=levels, kind="interval")
    assert interval.observed == pytest.approx((abs(z)[:, None] <= stats.norm.ppf(0.5 + levels / 2)).mean(0))
    assert quantile.coverage(0.9) == interval.observed[3] < 0.7
    assert metrics.calibration(dist, target).miscalibration > 0.1
    assert metrics.calibration(wg.Normal(0 * target, std=1), target).miscalibration < 0.02


def test_one_nan_spoils_the_whole_curve():
    curve = metrics.calibration(wg.Normal([0, 0, np.nan], std=1), np.zeros(3))
    assert np.isnan([*curve.observed, curve.miscalibration, curve.coverage(0.9)]).all()
    with pytest.raises(wg.WorldgaugeError, match="between 0 and 1"):
        curve.coverage(90)


def test_the_area_counts_both_sides_of_a_crossing():
    levels, observed = [0.25, 0.75], [[0.5, 0.5], [0.25, 0.75], [0.1, 0.95]]
    grid = np.linspace(0, 1, 200_001)
    expected = [abs(np.interp(grid, [0, *levels, 1], [0, *row, 1]) - grid).mean() for row in observed]
    assert metrics.miscalibration_area(levels, observed) == pytest.approx(expected, abs=1e-5)


def test_ece():
    assert metrics.ece(wg.Bernoulli(probs=[0.95, 1]), [1, 0], bins=10) == pytest.approx(0.475)
    assert metrics.ece([0.25, 0.25, 0.85], [1, 0, 0]) == pytest.approx((0.5 + 0.85) / 3)
    dist = wg.Categorical(probs=[[0.75, 0.25], [0.25, 0.75], [0.05, 0.95], [0.5, 0.5]])
    assert metrics.ece(dist, [0, 0, 1, 0]) == pytest.approx((0.5 + 0.05) / 4)
    assert np.isnan(metrics.ece([0.5, np.nan], [0, 1]))
    with pytest.raises(wg.WorldgaugeError, match="logits"):
        metrics.ece([2.5, -1], [0, 1])


def test_brier(path):
    path.check(metrics.brier(wg.Bernoulli(probs=path([0.25, 1])), [1, 1]), [0.5625, 0])
    path.check(metrics.brier(wg.Categorical(probs=path([[0.5, 0.25, 0.25]])), [1]), [0.875])


def test_data_from_the_default_seed_is_not_mistaken_for_miscalibration():
    outcomes = np.random.default_rng(0).random(5000) < 0.5
    assert is_uniform(metrics.pit(wg.Bernoulli(probs=np.full(5000, 0.5)), outcomes))
