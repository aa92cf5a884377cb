import numpy as np
import pytest
from scipy import special

import worldgauge as wg
from tests.metrics.paths import noise
from worldgauge import metrics


def slow_return(t, n, reward, next_value, terminated, truncated):
    total = 0
    for i in range(t, t + n):
        total += 0.9 ** (i - t) * reward[i]
        if terminated[i]:
            return total
        if truncated[i] or i in (t + n - 1, len(reward) - 1):
            return total + 0.9 ** (i - t + 1) * next_value[i]
    raise AssertionError


def test_returns_on_packed_episodes(path):
    normal = noise(0)
    reward, next_value, terminated, truncated = normal(6, 9), normal(6, 9), normal(6, 9) > 1, normal(6, 9) > 1
    next_value[terminated] = np.nan
    rows = list(zip(reward, next_value, terminated, truncated, strict=True))
    by_n = np.array([[[slow_return(t, n, *row) for t in range(9)] for row in rows] for n in range(1, 10)])
    arguments = {"discount": 0.9, "terminated": terminated, "truncated": truncated}
    for n in (1, 3, 10**9):
        path.check(
            metrics.n_step_returns(path(reward), path(next_value), n=n, **arguments), by_n[min(n, 9) - 1]
        )
    for lambda_ in (0, 0.7, 1):
        weights = np.r_[(1 - lambda_) * lambda_ ** np.arange(8), lambda_**8]
        returns = metrics.lambda_returns(path(reward), path(next_value), lambda_=lambda_, **arguments)
        path.check(returns, np.tensordot(weights, by_n, 1))


def test_a_nan_does_not_leak_into_the_episode_before():
    ending = {"discount": 1, "terminated": [0, 1, 0, 0]}
    for returns in (
        metrics.lambda_returns([1, 1, 1, np.nan], np.zeros(4), lambda_=1, **ending),
        metrics.n_step_returns([1, 1, 1, np.nan], np.zeros(4), n=4, **ending),
    ):
        np.testing.assert_equal(returns, [2, 1, np.nan, np.nan])


def test_a_time_limit_is_not_an_ending():
    def returns(**ending):
        return metrics.lambda_returns([1, 1], [5, 10], discount=1, lambda_=1, **ending).tolist()

    assert returns(terminated=True) == [2, 1]
    assert returns(truncated=True) == returns() == [12, 11]
    assert returns(terminated=[0.5, 0]) == [6.5, 11]
    with pytest.raises(wg.WorldgaugeError, match=r"value\[\.\.\., 1:\]"):
        metrics.n_step_returns([1, 1], [0, 5, 10], discount=1, n=1)


def test_transforms_invert(path):
    values = [-1e6, -100, -1e-6, 0, 1e-3, 1, 3000]
    squashed = np.sign(values) * (np.sqrt(np.abs(values) + 1) - 1) + 0.001 * np.array(values)
    path.check(metrics.muzero_transform(path(values)), squashed)
    path.check(metrics.muzero_inverse(metrics.muzero_transform(path(values))), values, floor=0)
    path.check(metrics.symlog(path([-np.expm1(2)])), [-2])
    path.check(metrics.symexp(metrics.symlog(path(values))), values, floor=0)


def test_the_unrolled_loss_by_depth(path):
    normal = noise(1)
    reward, value_logits, policy_logits = normal(4, 2), normal(4, 3, 3), normal(4, 3, 2)
    loss = metrics.unrolled_loss(
        reward=(path(reward), np.ones((4, 2), path.dtype)),
        value=(wg.TwoHot(path(value_logits), [0, 2, 4]), path(np.ones((4, 3)))),
        policy=(wg.Categorical(logits=path(policy_logits)), path(np.full((4, 3, 2), 0.5))),
        transform=metrics.symlog,
        value_weight=0.25,
    )
    reward_term = np.pad((np.sign(reward) * np.log1p(abs(reward)) - np.log(2)) ** 2, [(0, 0), (1, 0)])
    value_term = -special.log_softmax(value_logits, -1)[..., :2].mean(-1)
    policy_term = -special.log_softmax(policy_logits, -1).mean(-1)
    total = (reward_term + 0.25 * value_term + policy_term).sum(1)
    for found, expected in zip(loss, (total, reward_term, value_term, policy_term), strict=True):
        path.check(found, expected)


def test_padding_touches_neither_the_loss_nor_its_gradient():
    torch = pytest.importorskip("torch")
    value, logits = torch.zeros(1, 2, requires_grad=True), torch.zeros(1, 2, 2, requires_grad=True)
    loss = metrics.unrolled_loss(
        value=(value, [[3, np.nan]]), policy=(wg.Categorical(logits=logits), [[1, -1]]), mask=[[True, False]]
    )
    loss.total.backward()
    assert loss.reward is None
    assert loss.total.item() == pytest.approx(9 + np.log(2))
    assert value.grad.tolist() == [[-6, 0]]
    assert logits.grad.tolist() == [[[0.5, -0.5], [0, 0]]]


def test_misaligned_depths_and_bare_policies_are_refused():
    pair = (np.zeros((4, 3)), np.zeros((4, 3)))
    with pytest.raises(wg.WorldgaugeError, match="one fewer"):
        metrics.unrolled_loss(reward=pair, value=pair)
    with pytest.raises(wg.WorldgaugeError, match="must be a distribution"):
        metrics.unrolled_loss(policy=pair)
