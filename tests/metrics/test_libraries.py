"""The same numbers from NumPy, PyTorch and JAX, in any layout."""

import numpy as np
import pytest

import worldgauge as wg
from tests.metrics.paths import KINDS, every_kind, noise
from worldgauge import metrics
from worldgauge.arrays import is_jax, to_numpy


def all_scores(dist, other, target):
    scores = [metrics.mse(dist, target), metrics.crps(dist, target)]
    if dist.has_density:
        scores += [metrics.nll(dist, target), metrics.nll(dist.marginals(), target)]
    if metrics.has_closed_kl(dist, other):
        scores += [metrics.kl(dist, other), metrics.entropy(dist)]
    if isinstance(dist, wg.Samples):
        scores.append(metrics.energy_score(dist, target))
    return scores


def case(kind):
    dist, other = every_kind(4)[kind], every_kind(4, seed=1)[kind]
    return dist, other, other.sample(np.random.default_rng(0))


def assert_same(found, expected, tolerance):
    for each, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(to_numpy(each), wanted, tolerance, tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_tensors_get_the_same_scores_with_true_gradients(kind):
    torch = pytest.importorskip("torch")
    dist, other, target = case(kind)

    def scores(*parameters):
        given = iter(parameters)
        return tuple(
            all_scores(
                dist.map(
                    lambda a: torch.tril(next(given)) if kind == "full" and a.ndim == 3 else next(given)
                ),
                other,
                target,
            )
        )

    parameters = [torch.tensor(np.array(each), requires_grad=True) for each in dist.parameters()]
    assert_same(scores(*parameters), all_scores(dist, other, target), 1e-10)
    assert torch.autograd.gradcheck(scores, parameters, fast_mode=True)
    with torch.no_grad():
        assert all(torch.is_tensor(each) for each in scores(*parameters))


@pytest.mark.parametrize("kind", KINDS)
def test_tensors_stay_on_their_device(kind):
    torch = pytest.importorskip("torch")
    # The meta device has no values, so any trip to the host raises.
    dist, other = (
        every_kind(4, lambda a: torch.tensor(a, device="meta", dtype=torch.float16))[kind] for _ in range(2)
    )
    for score in all_scores(dist, other, case(kind)[2]):
        assert (score.device.type, score.dtype) == ("meta", torch.float32)


@pytest.mark.parametrize("kind", KINDS)
def test_jax_eagerly_and_under_jit(kind):
    jax = pytest.importorskip("jax")
    dist, other, target = case(kind)

    def scores(parameters):
        given = iter(parameters)
        return all_scores(dist.map(lambda _: next(given)), other, target)

    assert_same(jax.jit(scores)(dist.parameters()), all_scores(dist, other, target), 2e-5)
    assert is_jax(metrics.mse(dist.map(jax.numpy.asarray), target))


def test_frames_and_returns_under_jax_grad():
    jax = pytest.importorskip("jax")
    frame = np.random.default_rng(0).random((11, 11, 1), np.float32)

    def loss(x):
        returns = metrics.lambda_returns(x[0, :3, 0], x[1, :3, 0], discount=0.9, lambda_=0.5, terminated=True)
        return metrics.ssim(x, frame, data_range=1) + metrics.psnr(x, frame, data_range=1) + returns.sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(frame / 2)
    assert value == pytest.approx(loss(frame / 2), rel=1e-5)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("rows", [2, 200_000])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "uint8"])
def test_narrow_tensors_are_widened(dtype, rows):
    torch = pytest.importorskip("torch")
    zeros = torch.zeros(rows, 3, dtype=getattr(torch, dtype))
    scores = metrics.nll(wg.Normal(zeros + 255, std=zeros + 1), zeros)
    assert scores.dtype == torch.float32
    assert scores[-1].item() == pytest.approx(1.5 * (65025 + np.log(2 * np.pi)))


LAYOUTS = {
    "reversed": lambda a: a[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "half of each row": lambda a: np.concatenate([a, a + 1], -1)[..., :3],
    "every other": lambda a: a.repeat(2, -1)[..., ::2],
    "big-endian": lambda a: a.astype(">f8"),
    "unaligned": lambda a: np.frombuffer(b"x" + a.tobytes(), offset=1).reshape(a.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strided_and_read_only_input(layout, request):
    def scores(a):
        frames = metrics.ssim(a, a[::-1], data_range=1)
        return [
            frames,
            *all_scores(wg.Samples(a[1:]), wg.Samples(a), a[0]),
            metrics.nll(wg.Normal(a[0], logvar=a[1]), a[2]),
        ]

    array = noise(0)(4, 12, 11, 3)
    expected, strange = scores(array), layout(array)
    strange.flags.writeable = False
    assert_same(scores(strange), expected, 1e-12)
    request.getfixturevalue("large")
    assert_same(scores(strange), expected, 1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_batch_gives_no_scores(kind):
    dist, other, target = case(kind)
    for score in all_scores(dist.map(lambda a: a[:0]), other.map(lambda a: a[:0]), target[:0]):
        assert len(score) == 0


def test_the_module_matches_torch_distributions():
    torch = pytest.importorskip("torch")
    from worldgauge.torch import WorldModelEvaluator

    inputs = [torch.tensor(each, requires_grad=True) for each in noise(0)(5, 4, 6, 3)]
    prior, posterior = (torch.distributions.Normal(inputs[k], (inputs[k + 1] / 2).exp()) for k in (0, 2))
    expected = [
        torch.nn.functional.mse_loss(inputs[0], inputs[4]),
        -prior.log_prob(inputs[4]).sum(-1).mean(),
        torch.distributions.kl_divergence(posterior, prior).sum(-1).mean(),
    ]
    module = WorldModelEvaluator()
    torch.testing.assert_close(list(module(*inputs)), expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(sum(each), inputs) for each in (module(*inputs), expected))
    )
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    torch.testing.assert_close(list(compiled(*inputs)), expected)
    with pytest.raises(wg.WorldgaugeError, match="prior_logvar"):
        module(inputs[0], inputs[1][..., :1], *inputs[2:])


def test_traced_bins_are_refused_with_a_way_out():
    jax = pytest.importorskip("jax")
    with pytest.raises(wg.WorldgaugeError, match="Build them with NumPy"):
        jax.jit(lambda bins: wg.TwoHot(np.zeros(3), bins).mean)(np.arange(3.0))


def test_settings_may_be_tensors_and_promote_nothing():
    torch = pytest.importorskip("torch")
    ones = np.ones(2, np.float32)
    returns = metrics.lambda_returns(ones, ones, discount=torch.tensor(0.5), lambda_=np.float64(1))
    assert (returns.tolist(), returns.dtype) == ([1.75, 1.5], np.float32)
    assert wg.stats.success_rate(torch.tensor(3), torch.tensor(4)) == wg.stats.success_rate(3, 4)
