"""The kernels, the blocks and what they cost."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from scipy import special, stats

import worldgauge as wg
from tests.metrics.paths import every_kind, noise
from worldgauge import metrics
from worldgauge.arrays import elementwise, host


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "oracle"), [("exp", np.exp), ("expm1", np.expm1), ("log", np.log), ("erfc", special.erfc)]
)
def test_the_scalar_functions_over_every_exponent(name, oracle, dtype):
    import numba

    from worldgauge.metrics import compiled  # noqa: F401 (it gives the functions their scalar forms)

    function, limits = getattr(elementwise, name), np.finfo(dtype)
    bits = np.frombuffer(np.random.default_rng(0).bytes(400_000), dtype)
    edges = [0, -0.0, np.inf, -np.inf, np.nan, limits.tiny, limits.smallest_subnormal, limits.max, 1]
    x = np.concatenate([bits, np.array(edges, dtype), np.linspace(-750, 750, 100_001, dtype=dtype)])
    with np.errstate(all="ignore"):
        found, expected = numba.vectorize(lambda x: function(x))(x), oracle(x.astype(float)).astype(dtype)
    # The rounding of x² is magnified by up to x² in erfc.
    tolerance = limits.eps * (-limits.minexp if name == "erfc" else 16)
    np.testing.assert_allclose(found, expected, tolerance, limits.tiny)


@pytest.mark.parametrize(
    ("width", "gapped"), [(1, 1), (8, 0), (67, 1), (129, 0), (1024, 0), (2500, 0), (2500, 1)]
)
def test_rows_of_any_width(width, gapped):
    rows = 530_000 // width
    mean, logvar, target = noise(width)(3, rows, width + gapped).astype(np.float32)[..., :width]
    expected = -stats.norm.logpdf(target.astype(float), mean, np.exp(logvar.astype(float) / 2)).sum(-1)
    np.testing.assert_allclose(metrics.nll(wg.Normal(mean, logvar=logvar), target), expected, 1e-5, 1e-5)


@pytest.mark.parametrize("size", [400_000, 9_000_000])
def test_one_long_float32_sum_keeps_its_digits(size):
    assert metrics.mse(np.full(size, 0.1, np.float32), np.zeros(size, np.float32)) == pytest.approx(
        0.01, rel=1e-6
    )


def test_the_thread_count_changes_no_bit(monkeypatch):
    draws = noise(0)(8, 30_000, 3).astype(np.float32)
    results = []
    for threads in (1, 4):
        monkeypatch.setattr(metrics.driver, "thread_count", lambda threads=threads: threads)
        results.append(
            [
                score(wg.Samples(draws[1:]), draws[0])
                for score in (metrics.crps, metrics.energy_score, metrics.pit)
            ]
        )
    np.testing.assert_array_equal(np.concatenate(results[0], None), np.concatenate(results[1], None))


def test_an_error_in_a_block_reaches_the_caller(large):
    with pytest.raises(wg.WorldgaugeError, match="not a class"):
        metrics.nll(wg.Categorical(logits=np.zeros((999, 3))), np.r_[np.zeros(998), 3])


def spare_megabytes(score, *arguments):
    score(*arguments)  # Compiling is not counted.
    tracemalloc.start()
    try:
        result = score(*arguments)
        return (tracemalloc.get_traced_memory()[1] - np.asarray(result).nbytes) / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["normal", "full", "two-hot", "joint mixture", "concat", "samples"])
def test_memory_does_not_grow_with_the_batch(kind):
    dist = every_kind(1000, lambda a: a.astype(np.float32))[kind]
    target = dist.sample(np.random.default_rng(0))

    def repeated(array):
        return np.broadcast_to(array, (1000, *array.shape))

    for score in (metrics.crps, metrics.nll if dist.has_density else metrics.energy_score):
        assert spare_megabytes(score, dist.map(repeated), repeated(target)) < 32


def test_memory_with_uint8_frames_and_half_precision():
    frames = np.zeros((1, 1000, 64, 64, 3), np.uint8)
    assert spare_megabytes(metrics.ssim, frames, frames) < 32
    dist = wg.Normal(np.zeros((1, 3_000_000, 3), np.float16), std=1)
    assert spare_megabytes(metrics.dynamics_scores, dist, dist, dist.mean) < 32


def test_memory_when_all_is_one_sample():
    draws = np.zeros((8, 2_000_000), np.float32)
    assert spare_megabytes(metrics.crps, wg.Samples(draws), draws[0] + 1) < 32
    assert metrics.crps(wg.Samples(draws), draws[0] + 1) == pytest.approx(1)


def run_python(code, **environment):
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | environment)


def test_mid_size_calls_load_nothing_heavy():
    run_python(
        """
import sys, numpy as np, worldgauge as wg
dist, target = wg.Samples(np.zeros((800, 20, 3)), axis=1), np.zeros((800, 3))
wg.metrics.crps(dist, target), wg.metrics.pit(dist, target), wg.stats.iqm(np.ones((10, 26)))
assert not {"numba", "torch", "jax", "scipy"} & set(sys.modules)
"""
    )


def test_a_kernel_runs_where_no_cache_can_be_written():
    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # It has no file, so Numba finds no place for its cache.
    assert host.kernel(namespace["double"])(2) == 4
