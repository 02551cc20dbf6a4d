"""The interface of a waveform source, and what the sources share."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from gwkernels.waveforms.grid import SOLAR_MASS_SECONDS
from gwkernels.waveforms.modes import Label, Modes

# Fine enough to place the peak and to resolve the (5,5) ringdown, which a 2 M step aliases.
FINE_STEP = 0.5
# Some sources want physical units. The modes do not depend on the mass that is chosen.
NOMINAL_MASS = 50.0
SECONDS_PER_M = NOMINAL_MASS * SOLAR_MASS_SECONDS

# The leading-order chirp time is too long at high aligned spin; this covers that over the whole
# domain.
_DURATION_MARGIN = 1.3


class Source(Protocol):
    """A model of aligned-spin binaries."""

    package: str  # the distribution that computes it
    labels: tuple[Label, ...]  # its modes, m >= 0

    def __call__(
        self, q: float, spin1: float, spin2: float, start: float
    ) -> tuple[NDArray[np.float64], Modes]:
        """Return times in M and the modes r h_lm / M in the order of `labels`, with LAL's sign.

        They begin at least `-start` before the peak. The origin of the times is the source's own.
        """


def starting_frequency(q: float, start: float) -> float:
    """Return an orbital frequency, times M, that the binary has before the time `start`."""
    eta = q / (1 + q) ** 2
    return float(0.11 * (5 / (_DURATION_MARGIN * -start * eta)) ** 0.375)
