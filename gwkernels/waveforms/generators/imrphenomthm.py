"""IMRPhenomTHM, through lalsuite."""

import numpy as np
from numpy.typing import NDArray

from gwkernels.waveforms.generators.base import (
    FINE_STEP,
    NOMINAL_MASS,
    SECONDS_PER_M,
    starting_frequency,
)
from gwkernels.waveforms.modes import Label, Modes


class IMRPhenomTHM:
    """A phenomenological model: the quickest source, and the easiest to install."""

    package = "lalsuite"
    labels: tuple[Label, ...] = ((2, 2), (2, 1), (3, 3), (4, 4), (5, 5))

    def __call__(
        self, q: float, spin1: float, spin2: float, start: float
    ) -> tuple[NDArray[np.float64], Modes]:
        import lal
        import lalsimulation

        lighter = NOMINAL_MASS * lal.MSUN_SI / (1 + q)
        distance = NOMINAL_MASS * lal.MRSUN_SI  # r = M, so the strain is r h / M
        hertz = starting_frequency(q, start) / (np.pi * SECONDS_PER_M)
        step = FINE_STEP * SECONDS_PER_M
        chain = lalsimulation.SimIMRPhenomTHM_Modes(
            q * lighter, lighter, spin1, spin2, distance, step, hertz, hertz, 0.0, lal.CreateDict()
        )
        series = {
            label: lalsimulation.SphHarmTimeSeriesGetMode(chain, *label) for label in self.labels
        }
        times = float(series[2, 2].epoch) / SECONDS_PER_M + FINE_STEP * np.arange(
            series[2, 2].data.length
        )
        # Copied, because LAL frees the samples with the chain.
        return times, {label: mode.data.data.copy() for label, mode in series.items()}
