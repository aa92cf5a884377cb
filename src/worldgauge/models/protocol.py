"""What a world model is to us: a state and two ways to step it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any, Protocol

import numpy as np

State = Any
"""Any nest of arrays (dicts, lists, tuples, dataclasses), opaque to us except for its leading batch axis."""

Head = Any
"""An array (a point forecast), a distribution (ours or one of `torch.distributions`), or None."""


@dataclass(frozen=True)
class Prediction:
    """What a model says after one step. Every head has a leading batch axis; fill the ones you have.

    `reward`, `terminated` and `q` describe the transition just made, and the others the new state.
    """

    obs: Head = None
    """The observation, shaped like the data's. A dict of heads where observations are dicts."""
    reward: Head = None
    terminated: Head = None
    """The probability that the episode ended here, or a Bernoulli."""
    value: Head = None
    q: Head = None
    policy: Head = None
    latent: Head = None
    """From `observe` the posterior, from `imagine` the prior."""
    features: Head = None
    """The whole state as one array, for probes."""

    def heads(self) -> Iterator[tuple[str, Head]]:
        """The filled heads by name."""
        return ((name, head) for name in HEADS if (head := getattr(self, name)) is not None)

    def map(self, function: Callable[[Head], Head]) -> "Prediction":
        """Apply `function` to each filled head, and to each entry of a dict of heads."""
        return Prediction(
            **{
                name: {key: function(part) for key, part in head.items()}
                if isinstance(head, dict)
                else function(head)
                for name, head in self.heads()
            }
        )


HEADS = tuple(field.name for field in fields(Prediction))


class WorldModel(Protocol):
    """The two methods that every check needs. `docs/models.md` lists the optional ones."""

    def observe(
        self, state: State, action: Any, obs: Any, rng: np.random.Generator
    ) -> tuple[State, Prediction]:
        """Take in `obs`, which `action` led to. `state` and `action` are None at an episode's start."""
        ...

    def imagine(self, state: State, action: Any, rng: np.random.Generator) -> tuple[State, Prediction]:
        """Predict what `action` leads to, without seeing it."""
        ...
