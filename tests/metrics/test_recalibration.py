import numpy as np
import pytest
from scipy import integrate, stats

import worldgauge as wg
from tests.metrics.paths import every_kind, noise
from tests.metrics.test_proper import by_definition
from worldgauge import metrics
from worldgauge.distributions.warped import Warp, Warped

CONTINUOUS = ["normal", "laplace", "full", "joint mixture", "nested mixture", "samples"]


def test_the_variance_factor_is_recovered():
    normal = noise(0)
    mean = normal(20_000, 2)
    dist, target = wg.Normal(mean, std=0.5), mean + normal(20_000, 2) * [1, 2]
    assert metrics.fit_variance_factor(dist, target).factor == pytest.approx(10, rel=0.03)
    fit = metrics.fit_variance_factor(dist, target, per_dimension=True)
    assert fit.factor == pytest.approx([4, 16], rel=0.03)
    assert metrics.calibration(fit(dist), target).coverage(0.9) == pytest.approx(0.9, abs=0.01)
    with pytest.raises(wg.WorldgaugeError, match="fitted on 2"):
        fit(wg.Normal(np.zeros((4, 3)), std=1))


@pytest.mark.parametrize("kind", [*CONTINUOUS, "concat", "mixture of concats", "concat with a point"])
def test_every_continuous_head_is_mended_and_the_rest_left_alone(kind):
    dist = every_kind(500)[kind]
    target = np.array(dist.sample(np.random.default_rng(1)))
    target[:, :3] += 2 * (target - dist.mean)[:, :3]
    fit = metrics.fit_variance_factor(dist, target)
    assert fit.factor == pytest.approx(9 * (0.8 / 1.2 if kind == "samples" else 1), rel=0.15)
    assert fit(dist).mean == pytest.approx(dist.mean)
    assert (fit(dist).variance[:, :3]) == pytest.approx(fit.factor * dist.variance[:, :3])
    warped = metrics.fit_isotonic(dist, target)(dist)
    assert warped.batch_shape == dist.batch_shape
    assert metrics.crps(warped, target).mean() < metrics.crps(dist, target).mean()
    for mended in (fit(dist), warped):
        assert mended.variance[:, 3:] == pytest.approx(dist.variance[:, 3:])


def test_isotonic_mends_skew_and_gross_overconfidence_on_new_data():
    rng = np.random.default_rng(0)
    dist = wg.Normal(np.zeros((8000, 2)), std=0.05)
    held_out, new = (np.stack([rng.exponential(size=8000), rng.normal(size=8000)], -1) for _ in range(2))
    isotonic, scaled = (
        fit(dist, held_out)(dist) for fit in (metrics.fit_isotonic, metrics.fit_variance_factor)
    )
    assert metrics.calibration(isotonic, new).miscalibration < 0.01
    assert metrics.calibration(scaled, new).miscalibration > 0.1
    best = stats.expon.entropy() + stats.norm.entropy()
    assert metrics.nll(isotonic, new).mean() == pytest.approx(best, abs=0.05)
    assert isotonic.mean[0] == pytest.approx([1, 0], abs=0.05)


def test_the_warped_formulas_agree_with_integration():
    knots = np.array([-1.0, 0, 0.5, 3])
    dist = Warped(1.0, 2.0, (Warp(np.array([-2.0, -0.5, 1, 2]), knots),))

    def expectation(function):
        return integrate.quad(
            lambda x: function(x) * np.exp(-metrics.nll(dist, x)), -60, 90, points=1 + 2 * knots
        )[0]

    assert expectation(lambda x: 1) == pytest.approx(1)
    assert expectation(lambda x: x) == pytest.approx(dist.mean)
    assert expectation(lambda x: (x - dist.mean) ** 2) == pytest.approx(dist.variance)
    for y in (-5.0, 1.5, 9.0):
        assert metrics.crps(dist, y) == pytest.approx(
            by_definition(lambda x: metrics.pit(dist, x), y, 1 + 2 * knots)
        )
    many = dist.map(lambda a: np.full(5000, a))
    assert stats.kstest(metrics.pit(many, many.sample(np.random.default_rng(0))), "uniform").pvalue > 1e-3


def test_a_constant_dimension_is_left_out():
    target = noise(0)(999, 2) * [2, 0]
    dist = wg.Normal(0 * target, std=[1, 0])
    assert metrics.fit_variance_factor(dist, target).factor == pytest.approx(4, rel=0.15)
    assert (metrics.crps(metrics.fit_isotonic(dist, target)(dist).marginals(), target)[:, 1] == 0).all()


@pytest.mark.parametrize(
    ("dist", "message"),
    [
        (wg.Normal(np.full(40, np.nan), std=1), "NaN"),
        (wg.Normal(np.zeros(9), std=1), "needs 30"),
        (wg.Bernoulli(logits=np.zeros(40)), "continuous"),
    ],
)
def test_what_cannot_be_fitted_is_refused(dist, message):
    with pytest.raises(wg.WorldgaugeError, match=message):
        metrics.fit_isotonic(dist, np.ones(dist.shape))


@pytest.mark.parametrize("count", [2, 3, 8])
def test_a_few_exact_draws_need_no_mending(count):
    rng = np.random.default_rng(0)
    spread = rng.uniform(0.5, 2, (20_000, 1)) * [1, 1000]
    draws, target = (
        wg.Samples(spread * rng.normal(size=(count, 20_000, 2))),
        spread * rng.normal(size=(20_000, 2)),
    )
    assert metrics.fit_variance_factor(draws, target).factor == pytest.approx(1, abs=0.05)
    joined = metrics.fit_variance_factor(wg.Concat([draws]), target, per_dimension=True)
    assert joined.factor == pytest.approx([1, 1], abs=0.05)
    narrow = draws.map(lambda a: a / 5)
    mended = metrics.fit_variance_factor(narrow, target)(narrow)
    assert metrics.calibration(narrow, target).miscalibration > 0.04
    assert metrics.calibration(mended, target).miscalibration < 0.015
