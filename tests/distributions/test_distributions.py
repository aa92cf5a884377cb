import pickle

import numpy as np
import pytest

import worldgauge as wg
from tests.metrics.paths import KINDS, every_kind
from worldgauge import metrics
from worldgauge.distributions import concatenate


@pytest.mark.parametrize("kind", KINDS)
def test_draws_have_the_stated_moments(kind):
    one = every_kind(1)[kind]
    draws = one.map(lambda a: a.repeat(60_000, 0)).sample(np.random.default_rng(1))
    if one.shape != one.draw_shape:
        draws = np.eye(one.shape[-1])[draws]
    variance = one.variance[0] * (0.8 if kind == "samples" else 1)  # Five draws estimate their source's.
    assert draws.mean(0) == pytest.approx(one.mean[0], abs=0.03)
    assert draws.var(0) == pytest.approx(variance, rel=0.05, abs=0.003)
    assert one.marginals().mean == pytest.approx(one.mean)
    assert one.marginals().variance == pytest.approx(one.variance)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_can_be_selected_reshaped_and_joined(kind):
    dist = every_kind(6)[kind].over(1)
    target = dist.sample(np.random.default_rng(1))
    scores = metrics.crps(dist, target)
    joined = concatenate([dist.map(lambda a: a[:2]), pickle.loads(pickle.dumps(dist.map(lambda a: a[2:])))])
    assert metrics.crps(joined, target) == pytest.approx(scores)
    by_step = dist.map(lambda a: a.reshape(2, 3, *a.shape[1:]))
    assert by_step.batch_shape == (2, 3)
    assert metrics.crps(by_step.map(lambda a: a[:, 1]), target[[1, 4]]) == pytest.approx(scores[[1, 4]])


@pytest.mark.parametrize("kind", [kind for kind, dist in every_kind(1).items() if dist.has_density])
def test_over_keeps_the_law_and_factorised_tells_the_truth(kind):
    dist = every_kind(6)[kind]
    target = dist.sample(np.random.default_rng(1))
    joint = metrics.nll(dist.over(1), target)
    assert joint == pytest.approx(metrics.nll(dist, target).reshape(6, -1).sum(1))
    assert joint.sum() == pytest.approx(metrics.nll(dist.over(0), target))
    marginal = metrics.nll(dist.marginals(), target)
    assert marginal.shape == dist.draw_shape
    assert np.allclose(marginal.reshape(6, -1).sum(1), joint) == dist.factorised


def test_a_joint_mixture_chooses_once_for_the_whole_event():
    def agreement(event_dims):
        components = [
            wg.Normal(np.full((999, 2), mean), std=0.01, event_dims=event_dims) for mean in (-1.0, 1.0)
        ]
        return np.sign(wg.Mixture(components).sample(np.random.default_rng(0))).prod(1).mean()

    assert agreement(1) == 1
    assert abs(agreement(0)) < 0.1


def test_a_bare_number_does_not_promote_float32():
    assert (
        metrics.nll(wg.Normal(np.zeros(3, np.float32), std=1.0), np.zeros(3, np.float32)).dtype == np.float32
    )
    assert wg.Normal(0, std=np.ones((2, 3), np.float32)).mean.shape == (2, 3)


ROWS = np.zeros((4, 2))
UNIT = wg.Normal(ROWS, std=1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: wg.Normal(ROWS), "exactly one"),
        (lambda: wg.Normal(ROWS, std=1, logvar=0), "exactly one"),
        (lambda: wg.Normal(ROWS, var=[1, -2]), r"negative.*-2 at index \(1,\)"),
        (lambda: wg.Normal(np.zeros((4, 1)), std=np.ones(4)), "broadcast"),
        (lambda: wg.Normal(ROWS, std=1, event_dims=3), "event_dims"),
        (lambda: wg.Categorical(probs=[0.5, 0.2]), "sum to 1"),
        (lambda: wg.Bernoulli(probs=[1.5]), "logits="),
        (lambda: wg.Samples(ROWS, axis=2), "no draws"),
        (lambda: wg.Mixture([UNIT, UNIT], logits=np.zeros((4, 2, 2))), "event_dims=0"),
        (lambda: wg.Mixture([UNIT, UNIT.marginals()]), "must agree"),
        (lambda: wg.Mixture([ROWS, ROWS]), "use Samples"),
        (lambda: wg.Mixture([UNIT, UNIT]).over(2), "jointly"),
        (lambda: wg.Concat([UNIT, np.zeros(4)]), "other axes"),
        (lambda: wg.TwoHot(ROWS, [0, 1], transform="symlog"), "interpolate"),
        (lambda: wg.TwoHot(ROWS, [1, 0]), "larger"),
        (lambda: wg.TwoHot(ROWS, [0, 4e8], transform="symlog", interpolate="raw"), "transformed space"),
        (lambda: wg.MultivariateNormal(ROWS, scale_tril=[[1, 1], [0, 1]]), "above the diagonal"),
        (lambda: concatenate([UNIT, wg.Normal(ROWS, var=1)]), "one kind"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(wg.WorldgaugeError, match=message):
        build()


@pytest.fixture(params=["numpy", "torch", "jax.numpy"])
def asarray(request):
    return pytest.importorskip(request.param).asarray


@pytest.mark.parametrize(
    ("matrix", "problem"),
    [
        ([[1, 2], [2, 1]], "positive definite"),
        ([[1, 1], [1, 1]], "positive definite"),
        ([[-1, 0], [0, 1]], "positive definite"),
        ([[1e-9, 5e-10], [0, 1e-9]], "symmetric"),
    ],
)
def test_a_bad_covariance_is_refused_by_index(asarray, matrix, problem):
    cov = np.tile(np.eye(2), (3, 5, 1, 1))
    cov[2, 3] = matrix
    with pytest.raises(wg.WorldgaugeError, match=rf"not {problem} at index \(2, 3\)"):
        wg.MultivariateNormal(asarray(np.zeros((3, 5, 2))), cov=asarray(cov))


def test_a_diverged_or_constant_covariance_is_kept(asarray):
    cov = np.array([np.eye(2), [[1, np.nan], [0, 1]], np.diag([np.inf, 1]), np.diag([4, 0])])
    dist = wg.MultivariateNormal(asarray(ROWS), cov=asarray(cov))
    assert np.isfinite(metrics.nll(dist, ROWS).tolist()).tolist() == [True, False, False, False]
    assert dist.variance[3].tolist() == [4, 0]


def test_many_covariances_are_factored_in_blocks():
    cov = np.arange(1, 80_001).reshape(2, -1, 1, 1) * np.array([[2.0, 1], [1, 2]])
    mean = np.zeros(cov.shape[:-1])
    np.testing.assert_allclose(wg.MultivariateNormal(mean, cov=cov).scale_tril, np.linalg.cholesky(cov))
    cov[1, 39_000] *= -1
    with pytest.raises(wg.WorldgaugeError, match=r"index \(1, 39000\)"):
        wg.MultivariateNormal(mean, cov=cov)
