"""The ELBO, and the training losses that weigh its two terms."""

from typing import Any

from ..arrays import Array, as_array, quietly, together
from ..errors import WorldgaugeError
from .divergence import kl
from .inputs import density_of
from .likelihood import nll


def elbo(likelihood: Any, target: Any, posterior: Any, prior: Any) -> Array:
    """The evidence lower bound, log p(target | z) − KL(posterior ‖ prior). Higher is better.

    `likelihood` is the decoder's distribution at a draw z from the posterior.
    """
    return -beta_loss(likelihood, target, posterior, prior, beta=1.0)


@quietly
def beta_loss(likelihood: Any, target: Any, posterior: Any, prior: Any, *, beta: float) -> Array:
    """NLL + β · KL. A training loss, lower being better: its negative bounds the evidence only for β ≥ 1."""
    reconstruction, divergence = _terms(likelihood, target, posterior, prior, beta=beta)
    return reconstruction + beta * divergence


@quietly
def free_bits_loss(
    likelihood: Any, target: Any, posterior: Any, prior: Any, *, free_nats: float, beta: float = 1.0
) -> Array:
    """NLL + β · max(KL, free_nats), with the floor on each sample's whole KL, as in PlaNet and DreamerV3."""
    reconstruction, divergence = _terms(likelihood, target, posterior, prior, beta=beta, free_nats=free_nats)
    return reconstruction + beta * divergence.clip(free_nats)


def _terms(likelihood: Any, target: Any, posterior: Any, prior: Any, **numbers: Any) -> list[Array]:
    for name, number in numbers.items():
        if shape := tuple(as_array(number, name).shape):
            raise WorldgaugeError(f"`{name}` must be one number, and is shaped {shape}.")
    reconstruction, divergence = nll(density_of(likelihood, "likelihood"), target), kl(posterior, prior)
    if reconstruction.shape != divergence.shape:
        raise WorldgaugeError(
            f"The NLL is shaped {tuple(reconstruction.shape)} and the KL {tuple(divergence.shape)}. Set "
            "event_dims so that each gives one number a sample: 3 for frames, 1 for a vector of latents."
        )
    return together(as_array(reconstruction, "nll"), as_array(divergence, "kl"))
