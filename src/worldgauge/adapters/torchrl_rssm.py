"""TorchRL's RSSM modules. Its `state` is the stochastic part, and its `belief` the recurrent one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import (
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torch import Tensor, nn

from worldgauge.distributions import Categorical, Normal
from worldgauge.errors import ModelError
from worldgauge.models.protocol import Head, Prediction

State = tuple[Tensor, Tensor]


class TorchRLRSSM(nn.Module):
    name = "TorchRL RSSM"

    def __init__(
        self, prior: Any, posterior: Any, encoder: Any, decoder: Any, reward: Any, terminated: Any
    ) -> None:
        super().__init__()
        self.prior, self.posterior, self.encoder = _bare(prior), _bare(posterior), encoder
        self.decoder, self.reward, self.terminated = decoder, reward, terminated
        self.categorical = hasattr(self.prior, "num_classes")
        if not (
            hasattr(self.prior, "rnn_to_prior_projector")
            and hasattr(self.posterior, "obs_rnn_to_post_projector")
            and self.categorical == hasattr(self.posterior, "num_classes")
        ):
            raise ModelError(
                f"from_torchrl got a {type(self.prior).__name__} and a {type(self.posterior).__name__}. Give an "
                "RSSMPrior and an RSSMPosterior, or an RSSMPriorV3 and an RSSMPosteriorV3, in that order."
            )
        if any(nn.parameter.is_lazy(weight) for weight in self.parameters()):
            raise ModelError("The RSSM has lazy layers with no weights yet. Load its trained weights first.")
        prior = self.prior
        self.state_size = prior.num_categoricals * prior.num_classes if self.categorical else prior.state_dim
        if prior.action_state_projector is None:
            self.action_size = prior.rnn.action_projection[0].in_features
        else:
            # A lazy layer that was filled by load_state_dict does not know its in_features.
            self.action_size = prior.action_state_projector[0].weight.shape[1] - self.state_size

    def observe(
        self, state: State | None, action: Tensor, obs: Any, rng: np.random.Generator
    ) -> tuple[State, Prediction]:
        embedding = self._embed(obs)
        belief = self._first_belief(embedding) if state is None else self._step(state, action)[-1]
        *statistics, drawn = self.posterior(belief, embedding)
        return self._predict(drawn, belief, self._latent(self.posterior, statistics))

    def imagine(self, state: State, action: Tensor, rng: np.random.Generator) -> tuple[State, Prediction]:
        *statistics, drawn, belief = self._step(state, action)
        return self._predict(drawn, belief, self._latent(self.prior, statistics))

    def _embed(self, obs: Any) -> Tensor:
        if not isinstance(self.encoder, TensorDictModuleBase):
            return self.encoder(obs)
        inputs = obs if isinstance(obs, Mapping) else {_last(self.encoder.in_keys[0]): obs}
        return _by_keys("encoder", self.encoder, inputs)

    def _first_belief(self, like: Tensor) -> Tensor:
        """As TorchRL's agents start: Dreamer from a belief of zeros, DreamerV3 after one recurrence on zeros."""
        sizes = self.state_size, self.prior.rnn_hidden_dim, self.action_size
        state, belief, action = (like.new_zeros(len(like), size) for size in sizes)
        return self.prior(state, belief, action)[-1] if self.categorical else belief

    def _step(self, state: State, action: Tensor) -> tuple[Tensor, ...]:
        """The prior's statistics, its draw, and the next belief."""
        if action.ndim == 1 and not action.is_floating_point() and self.action_size > 1:
            action = nn.functional.one_hot(action.long(), self.action_size)
        return self.prior(*state, action.reshape(len(action), -1).to(state[0].dtype))

    def _latent(self, module: Any, statistics: list[Tensor]) -> Head:
        if not self.categorical:
            return Normal(statistics[0], std=statistics[1])
        # The modules return their logits as they were before the uniform share was mixed in.
        probs = (1 - module.unimix) * statistics[0].softmax(-1) + module.unimix / module.num_classes
        return Categorical(probs=probs, event_dims=1)

    def _predict(self, state: Tensor, belief: Tensor, latent: Head) -> tuple[State, Prediction]:
        given = {"obs": self.decoder, "reward": self.reward, "terminated": self.terminated}
        heads = {name: _head(name, head, state, belief) for name, head in given.items() if head is not None}
        return (state, belief), Prediction(**heads, latent=latent, features=torch.cat([state, belief], -1))


def _bare(module: Any) -> Any:
    return module.module if isinstance(module, TensorDictModule) else module


def _head(name: str, head: Any, state: Tensor, belief: Tensor) -> Head:
    if isinstance(head, TensorDictModuleBase):
        return _by_keys(f"{name} head", head, {"state": state, "belief": belief})
    return head(state, belief)


def _by_keys(name: str, module: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """Inputs go by name, since a network that joins them would take them in the wrong order without complaint."""
    if any(_last(key) not in inputs for key in module.in_keys):
        raise ModelError(
            f"The {name} reads the keys {module.in_keys}, and can be given {list(inputs)}. Give a function that "
            "calls it instead."
        )
    given = TensorDict({key: inputs[_last(key)] for key in module.in_keys}).auto_batch_size_(1)
    if isinstance(module, ProbabilisticTensorDictSequential):
        return module.get_dist(given).mean  # Dreamer's heads have a made-up scale of 1
    written = (module[-1] if isinstance(module, TensorDictSequential) else module).out_keys
    if len(written) != 1:
        raise ModelError(
            f"The {name} writes the keys {written}. Give a function that returns the one to use."
        )
    return module(given)[written[0]]


def _last(key: str | tuple[str, ...]) -> str:
    """The name in a nested key such as ("next", "state")."""
    return key if isinstance(key, str) else key[-1]
