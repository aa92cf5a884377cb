import numpy as np
import pytest
from scipy.spatial import distance

import worldgauge as wg
from tests.metrics.paths import noise
from worldgauge import metrics


def test_point_errors(path):
    normal = noise(0)
    forecast, target = normal(6, 5, 3), normal(6, 5, 3)
    pair, error = (path(forecast), path(target)), forecast - target
    path.check(metrics.mse(*pair), (error**2).mean(-1))
    path.check(metrics.mse(*pair, event_dims=0), error**2)
    path.check(metrics.rmse(*pair), np.sqrt((error**2).mean(-1)))
    path.check(metrics.mae(*pair), abs(error).mean(-1))
    path.check(
        metrics.cosine_distance(*pair),
        np.vectorize(distance.cosine, signature="(d),(d)->()")(forecast, target),
    )


def test_a_direction_that_is_undefined_is_nan():
    forecast = np.array([[0, 0], [1e30, 0]], np.float32)
    assert np.isnan(metrics.cosine_distance(forecast, np.ones((2, 2), np.float32))).all()


def test_angles_take_the_short_way_round(path):
    forecast, target, short = path([[3, 3]]), path([[-3, -3]]), 2 * np.pi - 6
    path.check(metrics.mae(forecast, target, angles=[1]), [(6 + short) / 2])
    path.check(metrics.mae(forecast, target, angles=[True, False]), [(6 + short) / 2])
    path.check(metrics.mse(forecast, target, angles=True), [short**2])
    path.check(metrics.wrap_angle(path([1e-20, 7, -7])), [1e-20, 7 - 2 * np.pi, 2 * np.pi - 7], floor=0)
    with pytest.raises(wg.WorldgaugeError, match="last axis"):
        metrics.mse(forecast, target, angles=[2])


def test_narrow_types_are_widened_first():
    assert metrics.mse(np.zeros(4, np.uint8), np.full(4, 255, np.uint8)) == 65025
    assert metrics.mse(np.zeros(4, np.float16), np.full(4, 1000, np.float16)) == 1e6
    assert metrics.mae(np.array([2**40 + 1]), np.array([2**40])) == 1


@pytest.mark.parametrize("metric", [metrics.mse, metrics.mae, metrics.crps, metrics.nll, metrics.pit])
def test_a_target_is_never_broadcast(metric):
    with pytest.raises(ValueError, match=r"\(4,\).*\(4, 1\)"):
        metric(wg.Normal(np.zeros((4, 1)), std=1), np.zeros(4))


@pytest.mark.parametrize("junk", ["text", {"a": 1}, [[1, 2], [3]], None, np.ones(2, complex)])
def test_what_is_no_array_is_named(junk):
    with pytest.raises(wg.WorldgaugeError, match="`target`"):
        metrics.mse(np.zeros(2), junk)


def test_an_exact_row_leaves_the_rmse_a_gradient():
    torch = pytest.importorskip("torch")
    forecast = torch.tensor([[0.0, 0.0], [1.0, 1.0]], requires_grad=True)
    metrics.rmse(forecast, torch.zeros(2, 2)).sum().backward()
    assert forecast.grad.tolist() == [[0, 0], [0.5, 0.5]]


def test_a_length_that_underflows_gives_no_angle():
    tiny = np.float32([[1e-25, 0], [3e-23, 1e-23], [1e-12, 0]])
    found = metrics.cosine_distance(tiny, np.ones_like(tiny))
    np.testing.assert_allclose(found, [np.nan, np.nan, 1 - 0.5**0.5], 1e-5)


def test_many_turns_cost_an_angle_no_digits(path):
    turns = np.array([[2000.0], [-31416.0]])
    path.check(
        metrics.mae(path(turns), path(0 * turns), angles=True), abs(np.angle(np.exp(1j * turns[:, 0])))
    )
