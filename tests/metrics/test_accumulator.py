import pickle
from fractions import Fraction

import numpy as np
import pytest

import worldgauge as wg
from worldgauge.metrics import Accumulator


def test_the_means_are_exact_however_the_data_is_batched():
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((200, 3)) * 10.0 ** rng.integers(-300, 300, (200, 3))
    scores[100:] = -scores[:100]
    scores[::50] = rng.standard_normal((4, 3))
    groups, mask = rng.choice(["a", "b"], 200), np.tile(rng.random((100, 3)) < 0.8, (2, 1))
    whole = Accumulator(by_step=True).update(loss=scores, group=groups, mask=mask).compute()
    assert whole["loss"] == float(sum(map(Fraction, scores[mask])) / int(mask.sum()))
    kept = scores[mask[:, 1] & (groups == "b"), 1]
    assert whole["loss/b/step_2"] == float(sum(map(Fraction, kept)) / len(kept))
    merged = Accumulator(by_step=True)
    for rows in np.split(rng.permutation(200), [0, 1, 8, 150]):
        part = Accumulator(by_step=True).update({"loss": scores[rows]}, group=groups[rows], mask=mask[rows])
        merged.merge(pickle.loads(pickle.dumps(part)))
    assert merged.compute() == whole


def test_a_flat_dict_from_batches_of_different_lengths():
    totals = Accumulator(by_step=True).update(mse=[[1.0]]).update(mse=[[3.0, 8.0]], group="hard")
    assert totals.compute(prefix="val/") == {
        "val/mse": 4,
        "val/mse/step_1": 2,
        "val/mse/step_2": 8,
        "val/mse/hard": 5.5,
        "val/mse/hard/step_1": 3,
        "val/mse/hard/step_2": 8,
    }


def test_named_tuples_of_tensors():
    torch = pytest.importorskip("torch")
    dist = wg.Normal(torch.zeros(2, 1, requires_grad=True), std=1)
    scores = wg.metrics.dynamics_scores(dist, dist, torch.tensor([[1.0], [3.0]]))
    means = Accumulator().update(scores, group=torch.tensor([7, 8])).compute()
    assert (means["mse"], means["mse/8"], means["kl"]) == (5, 9, 0)


def test_divergence_is_kept_unless_it_is_padding():
    scores = [[1, np.inf, np.nan], [1, 1, 1]]
    means = Accumulator(by_step=True).update(mse=scores).compute()
    np.testing.assert_equal(list(means.values()), [np.nan, 1, np.inf, np.nan])
    assert Accumulator().update(mse=scores, mask=np.isfinite(scores)).compute() == {"mse": 1}


@pytest.mark.parametrize("bad", [{"nll": 1.0}, {"group": [1, 2, 3]}, {"mask": [True]}, {"mask": [0.5, 1]}])
def test_a_refused_update_adds_nothing(bad):
    totals = Accumulator()
    with pytest.raises(wg.WorldgaugeError):
        totals.update(mse=[1.0, 2.0], **bad)
    assert totals.compute() == {}


def test_an_unrolled_loss_without_every_head():
    loss = wg.metrics.unrolled_loss(value=(np.ones((2, 3)), np.zeros((2, 3))))
    assert wg.metrics.Accumulator().update(loss).compute() == {"total": 3, "value": 1}
