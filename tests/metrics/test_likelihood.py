import math

import mpmath
import numpy as np
import pytest
from scipy import special, stats

import worldgauge as wg
from tests.metrics.paths import noise, positive
from worldgauge import metrics
from worldgauge.distributions import Laplace


def covariances(normal, rows):
    factors = normal(rows, 3, 3)
    return (factors @ factors.swapaxes(1, 2) + 2 * np.eye(3)).astype(np.float32).astype(np.float64)


@pytest.mark.parametrize("scale", [{"std": 2}, {"var": 4}, {"logvar": math.log(4)}])
def test_every_form_of_the_scale_gives_one_nll(scale):
    assert metrics.nll(wg.Normal(0, **scale), 2) == pytest.approx(2.112086, abs=1e-6)


def test_a_squared_error_is_not_a_likelihood():
    dist = wg.Normal([1.0], var=1)
    assert metrics.mse(dist, [1.0]) == 0
    assert metrics.nll(dist, [1.0]) == pytest.approx(0.918939, abs=1e-6)
    with pytest.raises(wg.WorldgaugeError, match="point forecast"):
        metrics.nll(np.ones(1), np.ones(1))
    with pytest.raises(wg.WorldgaugeError, match="no density"):
        metrics.nll(wg.Samples(np.ones((3, 1))), np.ones(1))


@pytest.mark.parametrize("form", ["std", "var", "logvar"])
def test_normal_over_many_orders_of_magnitude(path, form):
    normal = noise(0)
    mean, logs, target = normal(200, 3, scale=10), normal(200, 3, scale=5), normal(200, 3, scale=100)
    scale = logs if form == "logvar" else positive(logs)
    std = {"std": scale, "var": np.sqrt(abs(scale)), "logvar": np.exp(logs / 2)}[form]
    dist = wg.Normal(path(mean), **{form: path(scale)})
    path.check(metrics.nll(dist, path(target)), -stats.norm.logpdf(target, mean, std).sum(-1))
    path.check(metrics.entropy(dist), stats.norm.entropy(mean, std).sum(-1))


def test_the_far_tail_alone_and_in_a_mixture(path):
    dist = wg.Normal(path([[0, 0, 0]]), std=path([[1, 1, 1]]))
    expected = [800 + 3 * 0.9189385332046727]
    path.check(metrics.nll(dist, path([[40, 0, 0]])), expected)
    path.check(metrics.nll(wg.Mixture([dist, dist], probs=[0.25, 0.75]), path([[40, 0, 0]])), expected)
    path.check(metrics.nll(wg.Mixture([dist, dist], probs=[0, 1]), path([[40, 0, 0]])), expected)


def test_laplace(path):
    normal = noise(1)
    mean, scale, target = normal(20, 3), positive(normal(20, 3)), normal(20, 3, scale=20)
    dist = Laplace(path(mean), scale=path(scale))
    path.check(metrics.nll(dist, path(target)), -stats.laplace.logpdf(target, mean, scale).sum(-1))
    path.check(metrics.entropy(dist), stats.laplace.entropy(mean, scale).sum(-1))


def test_full_covariance(path):
    normal = noise(2)
    mean, cov, target = normal(20, 3), covariances(normal, 20), normal(20, 3, scale=30)
    oracles = list(map(stats.multivariate_normal, mean, cov))
    dist = wg.MultivariateNormal(path(mean), cov=path(cov))
    path.check(
        metrics.nll(dist, path(target)), [-each.logpdf(y) for each, y in zip(oracles, target, strict=True)]
    )
    path.check(metrics.entropy(dist), [each.entropy() for each in oracles])


@pytest.mark.parametrize("event_dims", [0, 1])
def test_joint_and_per_dimension_mixtures(path, event_dims):
    normal = noise(3)
    mean, std, target = normal(20, 4, 3), positive(normal(20, 4, 3)), normal(20, 3, scale=5)
    log_densities = stats.norm.logpdf(target[:, None], mean, std)
    logits = normal(20, 4) if event_dims else normal(20, 3, 4)
    terms = log_densities.sum(-1) if event_dims else log_densities.swapaxes(1, 2)
    expected = -special.logsumexp(terms + special.log_softmax(logits, -1), -1)
    means, stds = path(mean), path(std)
    components = [wg.Normal(means[:, k], std=stds[:, k], event_dims=event_dims) for k in range(4)]
    dist = wg.Mixture(components, logits=path(logits))
    path.check(metrics.nll(dist.over(1), path(target)), expected.reshape(20, -1).sum(-1))


@pytest.mark.parametrize(("classes", "scale", "offset"), [(3, 1, 0), (3, 3, 12), (3, 1, -100), (40, 40, 64)])
def test_categorical_takes_indices_one_hot_and_soft_targets(path, classes, scale, offset):
    logits = noise(4)(20, 2, classes, scale=scale) + offset
    logits = logits.astype(np.float32).astype(np.float64)
    indices, log_probs = np.arange(40).reshape(20, 2) % classes, special.log_softmax(logits, -1)
    expected = -np.take_along_axis(log_probs, indices[..., None], -1).sum((1, 2))
    dist = wg.Categorical(logits=path(logits), event_dims=1)
    path.check(metrics.nll(dist, indices), expected)
    path.check(metrics.nll(dist, path(np.eye(classes)[indices])), expected)
    path.check(metrics.nll(dist, path(np.full(logits.shape, 1 / classes))), -log_probs.mean(-1).sum(-1))
    path.check(metrics.entropy(dist), stats.entropy(np.exp(log_probs), axis=-1).sum(-1))


def test_impossible_classes(path):
    dist = wg.Categorical(logits=path([[0, 0, -np.inf]] * 2))
    path.check(metrics.entropy(dist), [math.log(2)] * 2)
    path.check(metrics.nll(dist, [0, 2]), [math.log(2), np.inf])
    path.check(
        metrics.nll(wg.Bernoulli(probs=path([0, 1, 0, 1])), path([0, 1, 1, 0])), [0, 0, np.inf, np.inf]
    )


def test_bernoulli_keeps_its_digits_in_both_tails(path):
    logits, outcomes = [-200, -30, -1, 0, 1, 30, 30, 200], [1, 0, 1, 0, 0, 1, 0, 0]
    expected = [mpmath.log1p(mpmath.exp((1 - 2 * y) * x)) for x, y in zip(logits, outcomes, strict=True)]
    path.check(metrics.nll(wg.Bernoulli(logits=path(logits)), np.array(outcomes, bool)), expected, floor=0)
    path.check(metrics.entropy(wg.Bernoulli(probs=path([0, 0.25]))), stats.bernoulli.entropy([0, 0.25]))


def test_two_hot_cross_entropy(path):
    logits = noise(5)(3, 3)
    expected = -(special.log_softmax(logits, -1) * [[0.5, 0.5, 0], [0, 0, 1], [0, 0, 1]]).sum(-1)
    path.check(metrics.nll(wg.TwoHot(path(logits), [0, 2, 4]), path([1, 4, 9])), expected)


def test_a_mixture_of_classes_is_the_average_of_their_probabilities():
    dist = wg.Mixture(
        [wg.Categorical(probs=[1.0, 0.0]), wg.Categorical(probs=[0.0, 1.0])], probs=[0.25, 0.75]
    )
    assert metrics.nll(dist, [0.5, 0.5]) == pytest.approx(-(math.log(0.25) + math.log(0.75)) / 2)
    assert metrics.entropy(dist) == pytest.approx(stats.entropy([0.25, 0.75]))


def test_concat_sums_its_parts():
    dist = wg.Concat([wg.Normal([0.0], std=2), wg.Bernoulli(probs=[0.2]), wg.Categorical(probs=[0.1, 0.9])])
    assert metrics.nll(dist, [2, 1, 0, 1]) == pytest.approx(2.112086 - math.log(0.2 * 0.9), abs=1e-6)


@pytest.mark.parametrize("target", [[3], [-1], [0.5]])
def test_a_target_that_is_no_class_is_refused(target):
    with pytest.raises(wg.WorldgaugeError, match="not a class"):
        metrics.nll(wg.Categorical(logits=np.zeros((1, 3))), target)


def test_a_gaussian_mixture_has_no_made_up_entropy():
    with pytest.raises(wg.WorldgaugeError, match="closed form"):
        metrics.entropy(wg.Mixture([wg.Normal([0.0], std=1), wg.Normal([3.0], std=1)]))


def test_variance_splits_into_noise_and_disagreement(path):
    members = [wg.Normal(path([[0, 5]]), var=path([[1, 2]])), wg.Normal(path([[4, 5]]), var=path([[3, 2]]))]
    noise_part, disagreement = metrics.variance_split(members)
    path.check(noise_part, [[2, 2]])
    path.check(disagreement, [[4, 0]])


def test_two_hot_weights_keep_their_digits_at_muzeros_far_bins(path):
    logits, target = noise(0)(20, 601, scale=3), noise(1)(20, scale=15_000)
    position = np.sign(target) * (np.sqrt(abs(target) + 1) - 1) + 0.001 * target
    bins = np.arange(-300, 301)
    expected = [
        -np.interp(at, bins, row) for at, row in zip(position, special.log_softmax(logits, -1), strict=True)
    ]
    head = wg.TwoHot(path(logits), bins, transform="muzero", interpolate="transformed")
    path.check(metrics.nll(head, path(target)), expected)
