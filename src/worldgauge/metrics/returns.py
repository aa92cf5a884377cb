"""Bootstrapped returns, with time on the last axis."""

from typing import Any

import numpy as np

from ..arrays import Array, as_array, like, namespace
from ..distributions.arguments import check_range
from ..errors import WorldgaugeError
from ..numbers import whole_number
from .driver import per_sample
from .inputs import matching, share_of

_ONE_DISCOUNT = "Pass a chance of continuing for each step as terminated=1 − chance."


def n_step_returns(
    reward: Any, next_value: Any, *, discount: float, n: int, terminated: Any = False, truncated: Any = False
) -> Array:
    """Σ_{i<n} γⁱ reward[t+i] + γⁿ next_value[t+n−1] for every t, cut short where the episode ends.

    Everything is shaped [..., T] and describes transition t: `next_value[t]` is the value of the observation
    that it led to, which at a time limit is the episode's last one. Nothing follows `terminated`, which may
    be a probability. At `truncated` and at the array's end, the return bootstraps. A single True or False
    speaks of the last transition.
    """
    whole_number("n", n)
    discount = share_of("discount", discount, _ONE_DISCOUNT)

    def score(reward: Array, next_value: Array, terminated: Array, truncated: Array) -> Array:
        returns = _backup(reward, next_value, discount, terminated)
        xp = namespace(reward)
        for _ in range(min(n, reward.shape[-1]) - 1):
            later = xp.concatenate([returns[..., 1:], next_value[..., -1:]], axis=-1)
            later = xp.where(truncated > 0, next_value, later) + 0 * truncated
            returns = _backup(reward, later, discount, terminated)
        return returns

    inputs = _transitions(reward, next_value, terminated, truncated)
    return per_sample(score, inputs, tuple(inputs[0].shape[:-1]))


def lambda_returns(
    reward: Any,
    next_value: Any,
    *,
    discount: float,
    lambda_: float,
    terminated: Any = False,
    truncated: Any = False,
) -> Array:
    """G[t] = reward[t] + γ ((1 − λ) next_value[t] + λ G[t+1]). The rest is as in `n_step_returns`."""
    discount, lambda_ = share_of("discount", discount, _ONE_DISCOUNT), share_of("lambda_", lambda_)

    def score(reward: Array, next_value: Array, terminated: Array, truncated: Array) -> Array:
        # Each G[t] is own[t] + carried[t] · G[t + span]. Doubling the span takes log T passes, and not T steps.
        xp, steps = namespace(reward), reward.shape[-1]
        onward = lambda_ * (1 - truncated) * like(np.arange(steps) < steps - 1, reward)
        own = _backup(reward, (1 - onward) * next_value, discount, terminated)
        carried = discount * (1 - terminated) * onward
        for span in (1 << level for level in range((steps - 1).bit_length())):
            share = carried[..., :-span]
            head = own[..., :-span] + share * xp.where(share == 0, 0.0, own[..., span:])
            own = xp.concatenate([head, own[..., -span:]], axis=-1)
            share = share * xp.where(share == 0, 0.0, carried[..., span:])
            carried = xp.concatenate([share, carried[..., -span:]], axis=-1)
        return own

    inputs = _transitions(reward, next_value, terminated, truncated)
    return per_sample(score, inputs, tuple(inputs[0].shape[:-1]))


def _backup(reward: Array, later: Array, discount: float, terminated: Array) -> Array:
    # Whatever stands after a termination, even NaN, is padding.
    return reward + discount * (1 - terminated) * namespace(reward).where(terminated == 1, 0.0, later)


def _transitions(reward: Any, next_value: Any, terminated: Any, truncated: Any) -> list[Array]:
    reward, next_value = as_array(reward, "reward"), as_array(next_value, "next_value")
    shape = tuple(reward.shape)
    if not shape or shape[-1] == 0 or tuple(next_value.shape) != shape:
        raise WorldgaugeError(
            f"`reward` is shaped {shape} and `next_value` {tuple(next_value.shape)}. Both must be [..., T], "
            "with time last. From T + 1 values, pass value[..., 1:]."
        )
    flags = {}
    for name, flag in (("terminated", terminated), ("truncated", truncated)):
        if isinstance(flag, bool | np.bool_):
            flag = np.broadcast_to((np.arange(shape[-1]) == shape[-1] - 1) & flag, shape)
        flags[name] = as_array(flag, name)
        check_range(flags[name], name, "It is a flag for each transition.", high=1)
    return matching(reward=reward, next_value=next_value, **flags)
