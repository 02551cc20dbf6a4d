"""What reading a simulation's waves at a finite radius does to them, roughly."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gwkernels.tasks.draws import Draws
from gwkernels.tasks.modes.baseline import after_peak
from gwkernels.waveforms.modes import Label

INVERSE_RADII = (1 / 600, 1 / 50)
"""In 1 / M."""
DRIFT_FREQUENCY = 0.035
"""The highest of the slow errors that integrating Psi4 leaves, in rad / M."""


def mode_lags(labels: Sequence[Label]) -> NDArray[np.float64]:
    """At a radius r a mode lags by (l - 1) (l + 2) / (2 m Omega r): the part beyond the orbit's."""
    return np.clip([m and ((n - 1) * (n + 2) / m - m) / 2 for n, m in labels], -1.5, 1.5)


def radian_time(times: Tensor) -> Tensor:
    """1 / Omega at times from the peak, for a typical binary."""
    return 3.7 + 23 * (after_peak(-times) / 300) ** 0.42


def lag_and_dimming(inverse_radius: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    """Times `radian_time` and its square, twice the orbit's lag and the log amplitude's change.

    A gauge, or a correction for the radius, may leave any part of either.
    """
    lag = inverse_radius * (0.6 + 0.5 * draws.normal(*inverse_radius.shape))
    return lag, 0.3 * inverse_radius.square() * draws.normal(*inverse_radius.shape)
