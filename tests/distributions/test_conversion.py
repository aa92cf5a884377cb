import numpy as np
import pytest

import worldgauge as wg
from worldgauge import metrics
from worldgauge.distributions import as_distribution

torch = pytest.importorskip("torch")
td = torch.distributions


class Clipped(td.Normal):
    def sample(self, sample_shape=()):
        return super().sample(sample_shape).clamp(-1, 1)


class Squashed(td.Normal):
    def log_prob(self, value):
        return super().log_prob(value.atanh())


def examples():
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(4, *shape, generator=generator, dtype=torch.float64)

    def normal(*shape):
        return td.Normal(draw(*shape), draw(*shape).exp())

    def mixture(weights, components):
        return td.MixtureSameFamily(td.Categorical(logits=weights), components)

    return {
        "normal": normal(3),
        "subclass": Clipped(draw(3), 2.0),
        "independent": td.Independent(normal(2, 3), 2),
        "expanded": td.Independent(normal(3), 1).expand((2, 4)),
        "laplace": td.Laplace(draw(3), 2.0),
        "full": td.MultivariateNormal(draw(2), precision_matrix=torch.tensor([[2, 1], [1, 2.0]]).double()),
        "low rank": td.LowRankMultivariateNormal(draw(3), draw(3, 1), draw(3).exp()),
        "categorical": td.Categorical(probs=draw(3).exp()),
        "expanded classes": td.Categorical(logits=draw(3)).expand((2, 4)),
        "dreamer": td.Independent(td.OneHotCategoricalStraightThrough(logits=draw(3, 3)), 1),
        "bernoulli": td.Independent(td.Bernoulli(logits=draw(1)), 1),
        "joint mixture": mixture(draw(5), td.Independent(normal(5, 3), 1)),
        "mixture by dimension": td.Independent(mixture(draw(3, 5), normal(3, 5)), 1),
        "shared weights": mixture(draw(5)[0], normal(5)),
    }


@pytest.mark.parametrize("name", examples())
def test_nll_is_minus_log_prob(name):
    dist = examples()[name]
    target = as_distribution(dist).sample(np.random.default_rng(0))
    if name == "dreamer":
        target = torch.eye(3)[target]
    torch.testing.assert_close(metrics.nll(dist, target), -dist.log_prob(target), rtol=1e-10, atol=1e-10)
    if metrics.has_closed_kl(dist, dist):
        torch.testing.assert_close(metrics.entropy(dist), dist.entropy())


def test_a_probability_of_zero_is_not_clamped():
    dist = td.Categorical(probs=torch.tensor([1.0, 0.0]))
    dist.log_prob(torch.tensor(0))  # PyTorch now holds clamped logits as well.
    assert metrics.nll(dist, 1) == np.inf


def test_gradients_reach_the_parameters():
    mean = torch.zeros(2, requires_grad=True)
    metrics.kl(td.Normal(mean, 1), td.Normal(torch.ones(2), 1)).sum().backward()
    assert mean.grad.tolist() == [-1, -1]


def test_arrays_and_our_own_pass_through():
    ours = wg.Normal(0, std=1)
    assert as_distribution(ours) is ours
    assert as_distribution(torch.zeros(2)) is None


@pytest.mark.parametrize(
    "dist",
    [td.TransformedDistribution(td.Normal(0, 1), td.TanhTransform()), Squashed(0, 1), td.LogNormal(0, 1)],
)
def test_other_densities_are_refused_with_a_way_out(dist):
    with pytest.raises(wg.WorldgaugeError, match=rf"{type(dist).__name__}.*wg\.Samples"):
        as_distribution(dist)
