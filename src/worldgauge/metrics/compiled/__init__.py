"""Numba kernels for the blocks of a large call. Only such a call imports this, and with it Numba."""

from .frames import ssim_map
from .rows import row_sums
from .samples import crps_of_errors, energy_of_errors

__all__ = ["crps_of_errors", "energy_of_errors", "row_sums", "ssim_map"]
