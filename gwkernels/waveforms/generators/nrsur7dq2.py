"""NRSur7dq2 (Blackman et al., arXiv:1705.07089), a surrogate of precessing SXS simulations."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from gwkernels.waveforms.generators import fits
from gwkernels.waveforms.generators.base import FINE_STEP, Run, Source, in_orbital_axes
from gwkernels.waveforms.modes import labels_up_to
from gwkernels.waveforms.parameters import PRECESSING, Limits

_SPAN = (-4500.0, 100.0)
_LEAD = 20.0


class NRSur7dq2(Source):
    """The spins are those at its first time, -4500 M."""

    package = "NRSur7dq2"
    preparation = (
        "pip install 'setuptools<75' wheel numpy",
        "pip install --no-build-isolation --no-deps NRSur7dq2",
    )
    labels = labels_up_to(4)
    names = PRECESSING
    limits = Limits(2.0, 0.8, 0.0)
    start = -4400.0
    earliest = _SPAN[0] + _LEAD
    rung_down = 95.0  # its own peak is up to 4 M before ours
    longest_step = 14.0

    def __call__(self, binary: Sequence[float], start: float) -> Run:
        q, *spins = binary
        times = np.arange(
            max(start - _LEAD, _SPAN[0]), _SPAN[1] + FINE_STEP / 2, FINE_STEP, dtype=float
        )
        vectors = np.reshape(spins, (2, 3))
        modes, tilt = in_orbital_axes(_load()(q, *vectors, t=times), self.labels)
        frequency = fits.chirp(q, spins[2], spins[5], _SPAN[0])(_SPAN[0])
        return Run(times, modes, fits.remnant(q, spins[:3], spins[3:], frequency), tilt)


@cache
def _load() -> Any:
    import NRSur7dq2

    return NRSur7dq2.NRSurrogate7dq2()
