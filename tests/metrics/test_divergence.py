import mpmath
import numpy as np
import pytest
from scipy import integrate, special, stats

import worldgauge as wg
from tests.metrics.paths import noise, positive
from tests.metrics.test_likelihood import covariances
from worldgauge import metrics
from worldgauge.distributions import Laplace


@np.vectorize
def exact_normal_kl(q_mean, q_logvar, p_mean, p_logvar):
    with mpmath.workdps(40):
        q_var, p_var = mpmath.exp(q_logvar), mpmath.exp(p_logvar)
        return float(
            (mpmath.log(p_var / q_var) + (q_var + (mpmath.mpf(q_mean) - p_mean) ** 2) / p_var - 1) / 2
        )


def test_diagonal_gaussians_and_the_fused_scores(path):
    normal = noise(0)
    q_mean, q_logvar, p_mean, p_logvar, target = (normal(50, 3, scale=8) for _ in range(5))
    q, p = wg.Normal(path(q_mean), logvar=path(q_logvar)), wg.Normal(path(p_mean), logvar=path(p_logvar))
    expected = exact_normal_kl(q_mean, q_logvar, p_mean, p_logvar).sum(-1)
    path.check(metrics.kl(q, p), expected)
    mse, nll, kl = metrics.dynamics_scores(p, q, path(target))
    path.check(mse, ((p_mean - target) ** 2).mean(-1))
    path.check(nll, -stats.norm.logpdf(target, p_mean, np.exp(p_logvar / 2)).sum(-1))
    path.check(kl, expected)


def test_a_nearly_collapsed_posterior_keeps_a_small_positive_kl(path):
    zeros, logvar = np.zeros((50, 3)), noise(1)(50, 3, scale=1e-3)
    kl = metrics.kl(wg.Normal(path(zeros), logvar=path(logvar)), wg.Normal(path(zeros), logvar=path(zeros)))
    path.check(kl, exact_normal_kl(zeros, logvar, zeros, zeros).sum(-1), floor=1e-4)
    assert (kl > 0).all()


def test_full_gaussians_and_mixed_pairs(path):
    normal = noise(2)
    q_mean, p_mean, q_cov, p_cov = normal(9, 3), normal(9, 3), covariances(normal, 9), covariances(normal, 9)
    var = positive(normal(9, 3))

    def oracle(q_cov, p_cov):
        precision, gap = np.linalg.inv(p_cov), q_mean - p_mean
        quadratic = np.einsum("nij,nji->n", precision, q_cov) + np.einsum("ni,nij,nj->n", gap, precision, gap)
        return (quadratic - 3 + np.linalg.slogdet(p_cov)[1] - np.linalg.slogdet(q_cov)[1]) / 2

    q = wg.MultivariateNormal(path(q_mean), cov=path(q_cov))
    p = wg.MultivariateNormal(path(p_mean), cov=path(p_cov))
    path.check(metrics.kl(q, p), oracle(q_cov, p_cov))
    path.check(
        metrics.kl(q, wg.Normal(path(p_mean), var=path(var))), oracle(q_cov, var[..., None] * np.eye(3))
    )
    path.check(
        metrics.kl(wg.Normal(path(q_mean), var=path(var)), p), oracle(var[..., None] * np.eye(3), p_cov)
    )


@pytest.mark.parametrize(
    ("scale", "q_offset", "p_offset"),
    [(1, 0, 0), (0.01, 0, 0), (25, 0, 0), (1, 80, -40), (1, 900, 900), (1, -95, -95), (1, 14, 0)],
)
def test_grouped_categoricals_at_any_level_of_the_logits(path, scale, q_offset, p_offset):
    normal = noise(3)
    q, p = (
        (normal(20, 4, 3, scale=scale) + offset).astype(np.float32).astype(float)
        for offset in (q_offset, p_offset)
    )
    expected = special.rel_entr(special.softmax(q, -1), special.softmax(p, -1)).sum((1, 2))
    kl = metrics.kl(
        wg.Categorical(logits=path(q), event_dims=1), wg.Categorical(logits=path(p), event_dims=1)
    )
    path.check(kl, expected)


@pytest.mark.parametrize("form", ["probs", "logits"])
def test_classes_of_no_probability(path, form):
    def categorical(probs):
        with np.errstate(divide="ignore"):
            return wg.Categorical(**{form: path(probs if form == "probs" else np.log(probs))})

    q, p = categorical([[0.5, 0.5, 0], [0.3, 0.3, 0.4]]), categorical([[0.5, 0.5, 0]] * 2)
    path.check(metrics.kl(q, p), [0, np.inf])


def test_a_class_too_unlikely_to_represent_still_makes_the_kl_infinite(path):
    q, p = wg.Categorical(logits=path([[0, 0, -2000]])), wg.Categorical(logits=path([[0, 0, -np.inf]]))
    path.check(metrics.kl(q, p), [np.inf])


def test_bernoulli_and_laplace(path):
    kl = metrics.kl(wg.Bernoulli(probs=path([0.25, 0])), wg.Bernoulli(logits=path([0, 0])))
    path.check(kl, [stats.entropy([0.25, 0.75], [0.5, 0.5]), np.log(2)])
    q, p = stats.laplace(1, 2), stats.laplace(-1, 0.5)
    expected = integrate.quad(
        lambda x: q.pdf(x) * (q.logpdf(x) - p.logpdf(x)), -99, 99, points=[-1, 1], epsabs=1e-12
    )
    kl = metrics.kl(Laplace(path([[1] * 3]), scale=2), Laplace(path([[-1] * 3]), scale=0.5))
    path.check(kl, [3 * expected[0]])


def test_monte_carlo_errors_are_honest_and_seeded():
    normal = noise(4)
    q, p = (wg.Normal(normal(400, 3), logvar=normal(400, 3, scale=0.3)) for _ in range(2))
    mixture = wg.Mixture([p, p])
    assert metrics.has_closed_kl(q, p)
    assert not metrics.has_closed_kl(q, mixture)
    with pytest.raises(wg.WorldgaugeError, match="kl_monte_carlo"):
        metrics.kl(q, mixture)
    value, error = metrics.kl_monte_carlo(q, mixture, draws=200, seed=1)
    surprises = (value - metrics.kl(q, p)) / error
    assert abs(surprises.mean()) < 0.2
    assert 0.85 < surprises.std() < 1.15
    assert (metrics.kl_monte_carlo(q, mixture, draws=200, seed=1).value == value).all()
    assert (metrics.kl_monte_carlo(q, mixture, draws=200, seed=2).value != value).all()


def test_pairs_that_do_not_fit_are_refused():
    q = wg.Normal(np.zeros((2, 3)), std=1)
    for p in (wg.Normal(np.zeros((2, 1)), std=1), wg.Normal(np.zeros((2, 3)), std=1, event_dims=0)):
        with pytest.raises(wg.WorldgaugeError, match="must match"):
            metrics.kl(q, p)
    with pytest.raises(wg.WorldgaugeError, match="discrete"):
        metrics.kl_monte_carlo(wg.Bernoulli(logits=np.zeros((2, 3)), event_dims=1), q)


def test_the_elbo_is_tight_at_the_true_posterior():
    # z ~ N(0, 1) and x | z ~ N(z, 1), so z | x ~ N(x / 2, 1 / 2) and x ~ N(0, 2).
    x = np.full((2, 1), 1.5)
    z = x / 2 + np.sqrt(0.5) * np.array([[-1], [1]])  # Two points integrate a quadratic exactly.
    arguments = (wg.Normal(z, std=1), x, wg.Normal(x / 2, var=0.5), wg.Normal(0 * x, std=1))
    assert metrics.elbo(*arguments).mean() == pytest.approx(stats.norm.logpdf(1.5, 0, np.sqrt(2)))
    nll, kl = metrics.nll(*arguments[:2]), metrics.kl(*arguments[2:])
    assert metrics.beta_loss(*arguments, beta=4) == pytest.approx(nll + 4 * kl)
    assert metrics.free_bits_loss(*arguments, free_nats=3, beta=0.5) == pytest.approx(nll + 1.5)
    assert metrics.free_bits_loss(*arguments, free_nats=0.01) == pytest.approx(nll + kl)
    with pytest.raises(wg.WorldgaugeError, match="point forecast"):
        metrics.elbo(z, *arguments[1:])
    with pytest.raises(wg.WorldgaugeError, match="event_dims"):
        metrics.elbo(arguments[0].marginals(), *arguments[1:])


@pytest.mark.parametrize("kind", ["classes", "mixture"])
def test_monte_carlo_gradients_reach_a_discrete_choice(kind):
    torch = pytest.importorskip("torch")
    logits = torch.zeros(2, requires_grad=True)
    q, p = logits.expand(500, 2), torch.tensor([0.0, 3.0]).expand(500, 2)
    classes = wg.Categorical(logits=q), wg.Categorical(logits=p)
    # Components that never overlap have the KL of their weights.
    apart = [wg.Normal(torch.full((500, 1), centre), std=1) for centre in (0.0, 50.0)]
    pair = classes if kind == "classes" else (wg.Mixture(apart, logits=q), wg.Mixture(apart, logits=p))
    estimate = metrics.kl_monte_carlo(*pair, draws=16).value
    with torch.no_grad():
        assert torch.allclose(estimate, metrics.kl_monte_carlo(*pair, draws=16).value, atol=1e-4)
    (found,) = torch.autograd.grad(estimate.mean(), logits)
    assert found.tolist() == pytest.approx([0.75, -0.75], abs=0.04)
