import numpy as np
import pytest

import worldgauge as wg
from worldgauge import metrics


def reference(pred, target):
    """scikit-image's SSIM of each window."""
    ssim = pytest.importorskip("skimage.metrics").structural_similarity
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1, "channel_axis": -1}
    return np.stack(
        [ssim(*pair, full=True, **options)[1][5:-5, 5:-5] for pair in zip(pred, target, strict=True)]
    )


def pictures(shape, noise):
    """Flat, bright regions with an edge between them, where float32 is weakest."""
    rng = np.random.default_rng(0)
    target = np.broadcast_to(np.where(np.arange(shape[2]) < 7, 0.1, 0.97)[:, None], shape)
    pred = 0.9 * target + noise * rng.standard_normal(shape)
    return [
        each.astype(np.float32).astype(float) for each in (pred, target + noise * rng.standard_normal(shape))
    ]


@pytest.mark.parametrize("shape", [(3, 11, 11, 1), (2, 23, 40, 3), (1, 70, 170, 3)])
@pytest.mark.parametrize("noise", [0, 0.01, 0.3])
def test_ssim_matches_scikit_image(path, shape, noise):
    pred, target = pictures(shape, noise)
    expected = reference(pred, target).mean((1, 2, 3))
    path.check(metrics.ssim(path(pred), path(target), data_range=1), expected)
    path.check(metrics.ssim(path(256 * pred), path(256 * target), data_range=256), expected)


def test_constant_images(path):
    def flat(level):
        return path(np.full((12, 12, 1), level))

    path.check(metrics.ssim(flat(0), flat(0.1), data_range=1), 1e-4 / 0.0101)
    assert 0.99999 < metrics.ssim(flat(0.6), flat(0.6 + 1e-7), data_range=1) <= 1


def test_psnr_and_its_range(path):
    target = np.array([[[0], [0.5]]])
    path.check(metrics.psnr(path(target + 0.1), path(target), data_range=1), 20)
    path.check(metrics.psnr(path(target), path(target), data_range=1), np.inf)
    with pytest.raises(wg.WorldgaugeError, match="never guessed"):
        metrics.psnr(path(target), target.astype(np.uint8))


def test_uint8_frames_know_their_range():
    black, white = (np.full((2, 11, 11, 3), level, np.uint8) for level in (0, 255))
    assert metrics.psnr(black, white) == pytest.approx([0, 0], abs=1e-5)
    assert metrics.ssim(black, white) == pytest.approx([1e-4 / 1.0001] * 2, abs=1e-6)


def test_moving_pixels_expose_a_frozen_forecast(path):
    previous = np.zeros((2, 40, 40, 3))
    target = previous.copy()
    target[0, 20:22, 20:22] = 1
    mask = metrics.moving_pixels(path(previous), path(target), data_range=1)
    assert mask.sum((1, 2)).tolist() == [4, 0]
    pair = path(previous), path(target)
    assert metrics.psnr(*pair, data_range=1)[0] > 25
    path.check(metrics.psnr(*pair, data_range=1, mask=mask), [0, np.nan])
    expected = reference(previous, target)[0, 15:17, 15:17].mean()
    path.check(metrics.ssim(*pair, data_range=1, mask=mask), [expected, np.nan])


@pytest.mark.parametrize("metric", [metrics.moving_pixels, metrics.ssim])
@pytest.mark.parametrize("shape", [(2, 3, 64, 64), (64, 64)])
def test_other_layouts_are_refused(metric, shape):
    with pytest.raises(wg.WorldgaugeError, match=r"H, W, C"):
        metric(np.zeros(shape), np.zeros(shape), data_range=1)


def test_feature_distance_encodes_in_batches():
    pred, target = np.random.default_rng(0).random((2, 5, 2, 4, 4, 3))
    sizes = []

    def encoder(frames):
        sizes.append(len(frames))
        return frames.mean((1, 2))

    first, second = pred.mean((2, 3)), target.mean((2, 3))
    assert metrics.feature_distance(pred, target, encoder, batch_size=4) == pytest.approx(
        metrics.mse(first, second)
    )
    assert sizes == [4, 4, 4, 4, 2, 2]
    cosine = metrics.feature_distance(pred, target, encoder, distance="cosine")
    assert cosine == pytest.approx(metrics.cosine_distance(first, second))
    with pytest.raises(wg.WorldgaugeError, match="encoder gave"):
        metrics.feature_distance(pred, target, lambda frames: frames[0])
