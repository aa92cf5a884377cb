"""A diverged model must never get a plausible score."""

import numpy as np
import pytest

import worldgauge as wg
from tests.metrics.paths import KINDS, every_kind
from tests.metrics.test_libraries import all_scores, case
from worldgauge import metrics
from worldgauge.arrays import to_numpy


def spoiled(array, value):
    array = np.array(array, float)
    array[1] = value
    return array


def only_row_one_is_bad(score):
    finite = np.isfinite(to_numpy(score)).reshape(len(score), -1).all(-1)
    return finite.tolist() == [row != 1 for row in range(len(score))]


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_in_any_parameter_or_the_target_stays_in_its_row(kind):
    dist, other, target = case(kind)
    for chosen in dist.parameters():
        broken = dist.map(lambda a, chosen=chosen: spoiled(a, np.nan) if a is chosen else a)
        scores = [
            *all_scores(broken, other, target)[1:],
            metrics.pit(broken, target),
            broken.mean + broken.variance,
        ]
        assert all(map(only_row_one_is_bad, scores))
    for value in (np.nan, np.inf):
        assert all(
            only_row_one_is_bad(f(dist, spoiled(target, value)))
            for f in (metrics.mse, metrics.crps, metrics.pit)
        )
        assert not dist.has_density or only_row_one_is_bad(metrics.nll(dist, spoiled(target, value)))


@pytest.mark.parametrize("form", ["std", "var", "logvar"])
def test_bad_scales_through_the_fast_exp_and_log(path, form):
    ones = np.ones((4, 3))
    good = wg.Normal(path(ones), **{form: path(ones)})
    for value in [np.nan, np.inf] + ([] if form == "logvar" else [-1, -1e-40, -np.inf]):
        # Built by map(), as if the constructor could not have seen the value.
        bad = good.map(lambda a, value=value: path(spoiled(ones, value)) if a is good.scale else a)
        scores = [metrics.nll(bad, path(2 * ones)), metrics.crps(bad, path(2 * ones))]
        if form == "std":
            scores += [metrics.pit(bad, path(2 * ones)), metrics.kl(bad, good), metrics.kl(good, bad)]
        assert all(map(only_row_one_is_bad, scores))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_bad_element_among_draws_frames_or_logits(path, value):
    array = np.random.default_rng(0).random((4, 12, 12, 3))
    bad = array.copy()
    bad[1, 0, 0, 0] = value
    draws, target = wg.Samples(path(bad), axis=1), path(array[:, 0])
    scores = [score(draws, target) for score in (metrics.crps, metrics.energy_score, metrics.pit)]
    scores += [score(path(bad), path(array / 2), data_range=1) for score in (metrics.psnr, metrics.ssim)]
    scores.append(metrics.kl(wg.Categorical(logits=path(array)), wg.Categorical(logits=path(bad))))
    assert all(map(only_row_one_is_bad, scores))


def test_constructors_take_a_diverged_model():
    for value in (np.nan, np.inf, -np.inf):
        assert len(every_kind(2, lambda a, value=value: a * value if a.all() else a)) == len(KINDS)
        row = np.full((2, 3), value)
        for dist in (wg.Normal(row, std=row), wg.Categorical(probs=row), wg.Bernoulli(probs=row)):
            assert np.isnan(metrics.nll(dist, np.eye(3)[:2])).all()


@pytest.mark.parametrize("spoil", ["mean", "logvar"])
def test_a_mixture_does_not_drop_a_component_that_overflowed(path, spoil):
    sound = {"mean": path(np.zeros((4, 3))), "logvar": path(np.zeros((4, 3)))}
    broken = sound | {spoil: path(spoiled(np.zeros((4, 3)), np.inf))}
    mixture = wg.Mixture([wg.Normal(**sound), wg.Normal(**broken)])
    assert only_row_one_is_bad(metrics.nll(mixture, path(np.ones((4, 3)))))


def test_a_sound_component_may_still_rule_the_target_out(path):
    sure = [wg.Categorical(probs=path([row, row]), event_dims=1) for row in ([1, 0], [0, 1])]
    path.check(metrics.nll(wg.Mixture(sure), [1, 1]), np.log(2))


def test_a_nan_above_the_diagonal_of_a_factor_is_seen(path):
    factors = np.tile(np.eye(2), (4, 1, 1))
    factors[1, 0, 1] = np.nan
    mean = path(np.zeros((4, 2)))
    bad, good = wg.MultivariateNormal(mean, scale_tril=path(factors)), wg.Normal(mean, std=1)
    scores = metrics.nll(bad, mean), metrics.kl(good, bad), metrics.kl(bad, good), metrics.entropy(bad)
    assert all(map(only_row_one_is_bad, scores))


def test_a_nan_flag_spoils_the_returns_that_cross_it():
    ones = np.ones((4, 3))
    flags = spoiled(0 * ones, np.nan)
    assert only_row_one_is_bad(metrics.n_step_returns(ones, ones, discount=0.9, n=2, truncated=flags))
