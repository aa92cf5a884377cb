"""Scores of forecasts, as pure functions of NumPy arrays, PyTorch tensors or JAX arrays.

Each gives one value for each sample. Over a sample's event axes NLL and KL are summed, in nats, and MSE and
CRPS are averaged. Shapes must match, and a NaN in gives a NaN out.
"""

from ..distributions.transforms import muzero_inverse, muzero_transform, symexp, symlog
from .curves import miscalibration_area
from .divergence import beta_loss, dynamics_scores, elbo, free_bits_loss, has_closed_kl, kl, kl_monte_carlo
from .frames import feature_distance, moving_pixels, psnr, ssim
from .likelihood import entropy, nll, variance_split
from .point import cosine_distance, mae, mse, rmse, wrap_angle
from .proper import crps, energy_score
from .ranks import pit

__all__ = [
    "beta_loss",
    "cosine_distance",
    "crps",
    "dynamics_scores",
    "elbo",
    "energy_score",
    "entropy",
    "feature_distance",
    "free_bits_loss",
    "has_closed_kl",
    "kl",
    "kl_monte_carlo",
    "mae",
    "miscalibration_area",
    "moving_pixels",
    "mse",
    "muzero_inverse",
    "muzero_transform",
    "nll",
    "pit",
    "psnr",
    "rmse",
    "ssim",
    "symexp",
    "symlog",
    "variance_split",
    "wrap_angle",
]
