"""The latent dynamics scores as a PyTorch module."""

import torch

from . import metrics
from .distributions import Normal
from .metrics.inputs import matching

__all__ = ["WorldModelEvaluator"]


class WorldModelEvaluator(torch.nn.Module):
    """Three differentiable scalars for a model with diagonal Gaussian latents. It has no state."""

    def forward(
        self,
        prior_mu: torch.Tensor,
        prior_logvar: torch.Tensor,
        posterior_mu: torch.Tensor,
        posterior_logvar: torch.Tensor,
        target_z: torch.Tensor,
    ) -> metrics.DynamicsScores:
        """The MSE of the prior mean, the prior's NLL of the target, and KL(posterior ‖ prior).

        All five arguments have one shape, [..., D]. The MSE is the mean over every element. The NLL and KL
        are in nats, summed over the last axis and averaged over the rest.
        """
        matching(
            prior_mu=prior_mu,
            prior_logvar=prior_logvar,
            posterior_mu=posterior_mu,
            posterior_logvar=posterior_logvar,
            target_z=target_z,
        )
        prior, posterior = (
            Normal(prior_mu, logvar=prior_logvar),
            Normal(posterior_mu, logvar=posterior_logvar),
        )
        mse, nll, kl = metrics.dynamics_scores(prior, posterior, target_z)
        return metrics.DynamicsScores(mse.mean(), nll.mean(), kl.mean())
