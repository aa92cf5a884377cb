"""Gradient steps."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from worldgauge.errors import ModelError


class Optimiser:
    """Adam with clipped gradients. Over `steps`, if given, the rate falls along a cosine to a twentieth."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        learning_rate: float,
        *,
        steps: int | None = None,
        clip: float = 100.0,
    ) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._adam = torch.optim.AdamW(self._parameters, learning_rate, weight_decay=0, fused=True)
        self._rate, self._steps, self._clip = learning_rate, steps, clip
        self._taken = 0

    def step(self, loss: Tensor) -> float:
        """Take one step down `loss`, and give its value. Only these parameters get gradients."""
        if not math.isfinite(value := loss.item()):
            raise ModelError(
                f"Training diverged: the loss is {value} at step {self._taken}. Lower the learning rate."
            )
        if self._steps:
            cosine = math.cos(math.pi * min(1, self._taken / self._steps))
            self._adam.param_groups[0]["lr"] = self._rate * (0.525 + 0.475 * cosine)
        loss.backward(inputs=self._parameters)
        torch.nn.utils.clip_grad_norm_(self._parameters, self._clip, foreach=True)
        self._adam.step()
        self._adam.zero_grad()
        self._taken += 1
        return value
