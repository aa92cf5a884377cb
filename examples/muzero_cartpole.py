"""An adapter for a trained MuZero that somebody else wrote. It has no decoder: only reward, value and policy.

The model is from Werner Duvaud's muzero-general (github.com/werner-duvaud/muzero-general, MIT), with the
weights saved as an .npz of the state dict. With them in the folder $WORLDGAUGE_TEST_DATA/muzero-cartpole:

    worldgauge evaluate examples/muzero_cartpole.py:model --env CartPole-v1
"""

import os
from pathlib import Path

import numpy as np

import worldgauge as wg

ACTIONS = 2
BINS = np.arange(-10, 11)


def rescale(state):
    low, high = state.min(1, keepdims=True), state.max(1, keepdims=True)
    return (state - low) / np.maximum(high - low, 1e-5)


def scalar(logits):
    return wg.TwoHot(logits, BINS, transform="muzero", interpolate="transformed")


class CartPoleMuZero:
    """The state is the rescaled hidden vector. Each observation is encoded afresh, with no memory."""

    name = "muzero-cartpole"
    discount = 0.997

    def __init__(self, weights):
        with np.load(weights) as arrays:
            self.weights = dict(arrays)

    def observe(self, state, action, obs, rng):
        state = rescale(self.linear("representation", 0, obs))
        return state, self.predict(state)

    def imagine(self, state, action, rng):
        one_hot = np.eye(ACTIONS, dtype=state.dtype)[action]
        raw = self.network("dynamics_encoded_state", np.hstack([state, one_hot]))
        state = rescale(raw)
        return state, self.predict(state, reward=scalar(self.network("dynamics_reward", raw)))

    def predict(self, state, reward=None):
        return wg.Prediction(
            reward=reward,
            value=scalar(self.network("prediction_value", state)),
            policy=wg.Categorical(logits=self.network("prediction_policy", state)),
            features=state,
        )

    def network(self, name, inputs):
        hidden = self.linear(name, 0, inputs)
        return self.linear(name, 2, np.where(hidden > 0, hidden, np.expm1(np.minimum(hidden, 0))))

    def linear(self, name, layer, inputs):
        key = f"{name}_network.module.{layer}"
        return inputs @ self.weights[f"{key}.weight"].T + self.weights[f"{key}.bias"]


def model():
    return CartPoleMuZero(Path(os.environ["WORLDGAUGE_TEST_DATA"], "muzero-cartpole", "weights.npz"))
