"""SEOBNRv5HM, through pyseobnr."""

import numpy as np
from numpy.typing import NDArray

from gwkernels.waveforms.generators.base import (
    FINE_STEP,
    NOMINAL_MASS,
    SECONDS_PER_M,
    starting_frequency,
)
from gwkernels.waveforms.modes import Label, Modes


class SEOBNRv5HM:
    """The effective-one-body model that the shipped weights were trained on."""

    package = "pyseobnr"
    labels: tuple[Label, ...] = ((2, 2), (2, 1), (3, 3), (3, 2), (4, 4), (4, 3), (5, 5))

    def __call__(
        self, q: float, spin1: float, spin2: float, start: float
    ) -> tuple[NDArray[np.float64], Modes]:
        from pyseobnr.generate_waveform import generate_modes_opt

        settings = {
            "M": NOMINAL_MASS,
            "dt": FINE_STEP * SECONDS_PER_M,
            "return_modes": list(self.labels),
        }
        times, modes = generate_modes_opt(
            q, spin1, spin2, starting_frequency(q, start), settings=settings
        )
        # pyseobnr has the opposite sign.
        return times, {(ell, m): -modes[f"{ell},{m}"] for ell, m in self.labels}
