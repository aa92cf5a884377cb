import itertools

import mpmath
import numpy as np
import pytest
from scipy import integrate, stats
from scipy.spatial.distance import pdist

import worldgauge as wg
from tests.metrics.paths import noise, positive
from worldgauge import metrics
from worldgauge.distributions import Laplace


def by_definition(cdf, y, kinks=()):
    """∫ (F(x) − [x ≥ y])² dx."""
    edges = sorted({-200, 200, y, *kinks})
    pieces = itertools.pairwise(edges)
    return sum(
        integrate.quad(lambda x: (cdf(x) - (x >= y)) ** 2, *piece, epsabs=1e-13, epsrel=1e-13)[0]
        for piece in pieces
    )


def test_gaussian_from_the_centre_to_the_far_tail(path):
    z = np.array([0, 1e-6, 0.1, -0.5, 1, 2, -3.5, 6, 9, -40, 1e4, 1e20], np.float32).astype(float)
    std = np.repeat([[2.0**-20], [1], [2.0**20]], len(z), 1).T
    with mpmath.workdps(30):
        unit = [x * (2 * mpmath.ncdf(x) - 1) + 2 * mpmath.npdf(x) - 1 / mpmath.sqrt(mpmath.pi) for x in z]
    assert float(unit[4]) == pytest.approx(by_definition(stats.norm.cdf, 1))
    dist = wg.Normal(path(0 * std), std=path(std), event_dims=0)
    path.check(metrics.crps(dist, path(z[:, None] * std)), np.array(unit, float)[:, None] * std, floor=0)


def test_no_spread_gives_the_absolute_error(path):
    mean, target = path([[1, 1, 1]]), path([[1, 3, -3]])
    for dist in (mean, wg.Normal(mean, std=0), Laplace(mean, scale=0), wg.Samples(path([[[1] * 3]] * 2))):
        path.check(metrics.crps(dist, target), [2])


def test_closed_forms_match_the_definition(path):
    targets = [-7.0, 0.25, 3.0]
    zero = path([0, 0, 0])
    mixture = wg.Mixture([wg.Normal(zero - 2, std=0.5), wg.Normal(zero + 1, std=2)], probs=[0.25, 0.75])
    cases = [
        (Laplace(zero + 1, scale=2), stats.laplace(1, 2).cdf),
        (mixture, lambda x: 0.25 * stats.norm.cdf(x, -2, 0.5) + 0.75 * stats.norm.cdf(x, 1, 2)),
        (wg.MultivariateNormal(zero, cov=path(np.eye(3) * 3 + 1)), stats.norm(0, 2).cdf),
        (
            wg.TwoHot(path(np.log([[0.25, 0.25, 0.5]] * 3)), [-2, 0, 1], event_dims=1),
            lambda x: 0.25 * (x > -2) + 0.25 * (x > 0) + 0.5 * (x > 1),
        ),
    ]
    for dist, cdf in cases:
        expected = np.mean([by_definition(cdf, y, (-9, -2, 0, 1, 9)) for y in targets])
        path.check(metrics.crps(dist, path(targets)), expected)


def test_discrete_forecasts_get_their_squared_error():
    assert metrics.crps(wg.Bernoulli(probs=[0.2, 0.2]), [0, 1]) == pytest.approx([0.04, 0.64])
    assert metrics.crps(wg.Categorical(probs=[0.5, 0.5, 0]), 0) == pytest.approx(0.5 / 3)


def test_fair_is_the_default_estimator():
    dist = wg.Samples([0.0, 2.0])
    assert metrics.crps(dist, 1.0) == 0
    assert metrics.crps(dist, 1.0, estimator="empirical") == 0.5
    with pytest.raises(wg.WorldgaugeError, match="at least 2 draws"):
        metrics.crps(wg.Samples([0.0]), 1.0)
    with pytest.raises(wg.WorldgaugeError, match="unknown"):
        metrics.crps(dist, 1.0, estimator="pwm")


@pytest.mark.parametrize("count", [2, 7, 16, 33, 300])
def test_crps_from_samples(path, count):
    normal = noise(count)
    draws, target = (
        (normal(9, count, 3).round(1) + 1024).astype("f4").astype(float),
        normal(9, 3).round() + 1024,
    )
    spread = abs(draws[:, None] - draws[:, :, None]).sum((1, 2)) / 2
    error = abs(draws - target[:, None]).mean(1)
    dist = wg.Samples(path(draws), axis=1)
    path.check(metrics.crps(dist, path(target)), (error - spread / (count * (count - 1))).mean(-1))
    path.check(metrics.crps(dist, path(target), estimator="empirical"), (error - spread / count**2).mean(-1))


def test_three_draws_are_unbiased_for_the_closed_form():
    normal = noise(0)
    target, std = normal(40_000, 1), positive(normal(40_000, 1, scale=0.3))
    closed = metrics.crps(wg.Normal(0 * target, std=std), target).mean()
    assert metrics.crps(wg.Samples(std * normal(3, 40_000, 1)), target).mean() == pytest.approx(
        closed, rel=0.015
    )


@pytest.mark.parametrize(("count", "event"), [(2, (3,)), (9, (3,)), (30, (4, 5)), (5, (200,))])
def test_energy_score(path, count, event):
    normal = noise(count)
    draws, target = normal(count, 7, *event) + 512, normal(7, *event) + 512
    draws, target = draws.astype("f4").astype(float), target.astype("f4").astype(float)
    draws[1] = draws[0]
    errors = (draws - target).reshape(count, 7, -1).swapaxes(0, 1)
    expected = [np.linalg.norm(each, axis=1).mean() - pdist(each).mean() / 2 for each in errors]
    path.check(metrics.energy_score(wg.Samples(path(draws), event_dims=len(event)), path(target)), expected)


def test_only_the_energy_score_sees_a_wrong_correlation():
    mean = np.zeros((3000, 2))
    right, wrong = (wg.MultivariateNormal(mean, cov=[[1, rho], [rho, 1]]) for rho in (0.9, -0.9))
    target = right.sample(np.random.default_rng(1))
    assert metrics.crps(right, target) == pytest.approx(metrics.crps(wrong, target))
    assert (
        metrics.energy_score(wrong, target, draws=16).mean()
        > 1.1 * metrics.energy_score(right, target, draws=16).mean()
    )
    assert metrics.energy_score([3.0, 4.0], [0.0, 0.0]) == 5
