"""Scores of forecasts, as pure functions of NumPy arrays, PyTorch tensors or JAX arrays.

Each gives one value for each sample. Over a sample's event axes NLL and KL are summed, in nats, and MSE and
CRPS are averaged. Shapes must match, and a NaN in gives a NaN out.
"""

from ..distributions.transforms import muzero_inverse, muzero_transform, symexp, symlog
from .accumulator import Accumulator
from .curves import Calibration, brier, calibration, ece, miscalibration_area
from .divergence import DynamicsScores, dynamics_scores, has_closed_kl, kl, kl_monte_carlo
from .ensembles import variance_split
from .frames import feature_distance, moving_pixels, psnr, ssim
from .likelihood import entropy, nll
from .objectives import beta_loss, elbo, free_bits_loss
from .point import cosine_distance, mae, mse, rmse, wrap_angle
from .proper import crps, energy_score
from .ranks import pit
from .recalibration import fit_isotonic, fit_variance_factor
from .returns import lambda_returns, n_step_returns
from .utility import unrolled_loss

__all__ = [
    "Accumulator",
    "Calibration",
    "DynamicsScores",
    "beta_loss",
    "brier",
    "calibration",
    "cosine_distance",
    "crps",
    "dynamics_scores",
    "ece",
    "elbo",
    "energy_score",
    "entropy",
    "feature_distance",
    "fit_isotonic",
    "fit_variance_factor",
    "free_bits_loss",
    "has_closed_kl",
    "kl",
    "kl_monte_carlo",
    "lambda_returns",
    "mae",
    "miscalibration_area",
    "moving_pixels",
    "mse",
    "muzero_inverse",
    "muzero_transform",
    "n_step_returns",
    "nll",
    "pit",
    "psnr",
    "rmse",
    "ssim",
    "symexp",
    "symlog",
    "unrolled_loss",
    "variance_split",
    "wrap_angle",
]
