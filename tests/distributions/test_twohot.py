import numpy as np
import pytest

import worldgauge as wg
from worldgauge import metrics


def test_targets_on_and_beyond_the_bins():
    head = wg.TwoHot(np.zeros((3, 3)), [0, 2, 4])
    assert head.encode([1, 4, 9]).tolist() == [[0.5, 0.5, 0], [0, 0, 1], [0, 0, 1]]
    assert head.saturated([1, 4, 9, 0, -1]).tolist() == [False, False, True, False, True]


@pytest.mark.parametrize(("interpolate", "upper"), [("raw", 0.5820), ("transformed", 0.6931)])
def test_the_two_interpolations(interpolate, upper):
    head = wg.TwoHot(np.zeros(3), [-1, 0, 1], transform="symlog", interpolate=interpolate)
    assert head.encode(1.0) == pytest.approx([0, 1 - upper, upper], abs=1e-4)


@pytest.mark.parametrize("transform", ["symlog", "muzero"])
@pytest.mark.parametrize("interpolate", ["raw", "transformed"])
def test_the_mean_undoes_the_encoding(transform, interpolate):
    targets, bins = np.array([-100, -0.3, 0, 7, 99]), np.arange(-10, 11)
    weights = wg.TwoHot(np.zeros(21), bins, transform=transform, interpolate=interpolate).encode(targets)
    head = wg.TwoHot(np.log(weights + 1e-300), bins, transform=transform, interpolate=interpolate)
    assert head.mean == pytest.approx(targets, abs=1e-9)


def test_a_uniform_dreamer_head_predicts_zero_in_float32():
    head = wg.TwoHot(
        np.zeros(255, np.float32), np.linspace(-20, 20, 255), transform="symlog", interpolate="raw"
    )
    assert abs(head.mean) < 1e-5


def test_the_value_of_a_trained_muzero(shared_data):
    weights = np.load(shared_data / "muzero-cartpole" / "weights.npz")

    def linear(network, layer, x):
        weight, bias = (
            next(weights[key] for key in weights if network in key and key.endswith(f"{layer}.{part}"))
            for part in ("weight", "bias")
        )
        return weight @ x + bias

    state = linear("representation", 0, np.array([0.01, -0.02, 0.03, 0.04]))
    hidden = linear("value", 0, (state - state.min()) / np.ptp(state))
    logits = linear("value", 2, np.where(hidden > 0, hidden, np.expm1(hidden)))
    head = wg.TwoHot(logits, np.arange(-10, 11), transform="muzero", interpolate="transformed")
    assert head.mean == pytest.approx(103.25, abs=0.02)
    assert head.saturated(259.0)
    assert metrics.mae(head, 259.0) > 150
