"""The networks that the reference models share. All take any number of leading axes."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from worldgauge.zoo.coding import ObservationCoder

SMALLEST_SIDE = 4


def mlp(inputs: int, hidden: int, outputs: int, layers: int = 2) -> nn.Sequential:
    """A perceptron with `layers` hidden layers and a linear output."""
    sizes = [inputs] + [hidden] * layers
    stack = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*stack, nn.Linear(sizes[-1], outputs))


def _planes(coder: ObservationCoder, depth: int) -> list[int]:
    """The channels at each resolution. They double as the side halves."""
    halvings = (coder.side // SMALLEST_SIDE).bit_length() - 1
    return [coder.channels] + [depth * 2**level for level in range(halvings)]


class Encoder(nn.Module):
    """From flat observations to `outputs` numbers: a perceptron on the vector plus convolutions on frames."""

    def __init__(
        self, coder: ObservationCoder, outputs: int, *, hidden: int = 128, layers: int = 2, depth: int = 16
    ) -> None:
        super().__init__()
        self.coder = coder
        self.vector = mlp(coder.vector_size, hidden, outputs, layers) if coder.vector_size else None
        self.frames = None
        if coder.channels:
            planes = _planes(coder, depth)
            stack = [layer for pair in pairwise(planes) for layer in (nn.Conv2d(*pair, 4, 2, 1), nn.SiLU())]
            self.frames = nn.Sequential(
                *stack, nn.Flatten(), nn.Linear(planes[-1] * SMALLEST_SIDE**2, outputs)
            )

    def forward(self, flat: Tensor) -> Tensor:
        vector, frames = self.coder.split(flat)
        encoded = 0 if self.vector is None else self.vector(vector)
        if self.frames is None:
            return encoded
        frames = (frames.reshape(-1, *frames.shape[-3:]) - 0.5).contiguous(memory_format=torch.channels_last)
        return encoded + self.frames(frames).reshape(*flat.shape[:-1], -1)


class Decoder(nn.Module):
    """From `inputs` numbers to flat observations: the encoder's mirror."""

    def __init__(
        self, inputs: int, coder: ObservationCoder, *, hidden: int = 128, layers: int = 2, depth: int = 16
    ) -> None:
        super().__init__()
        self.vector = mlp(inputs, hidden, coder.vector_size, layers) if coder.vector_size else None
        self.seed = self.frames = None
        if coder.channels:
            planes = _planes(coder, depth)[::-1]
            self.seed = nn.Linear(inputs, SMALLEST_SIDE**2 * planes[0])
            pairs = pairwise(planes)
            self.frames = nn.Sequential(
                *(x for p in pairs for x in (nn.SiLU(), nn.ConvTranspose2d(*p, 4, 2, 1)))
            )

    def forward(self, features: Tensor) -> Tensor:
        pieces = [] if self.vector is None else [self.vector(features)]
        if self.seed is not None and self.frames is not None:
            seed = self.seed(features.reshape(-1, features.shape[-1]))
            # Channels stay last in memory, where convolutions on a CPU are fastest.
            frames = self.frames(seed.unflatten(1, (SMALLEST_SIDE, SMALLEST_SIDE, -1)).movedim(-1, 1))
            pieces.append(frames.reshape(*features.shape[:-1], -1) + 0.5)
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)
