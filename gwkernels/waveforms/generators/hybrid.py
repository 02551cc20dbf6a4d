"""Eccentric binaries whose merger is that of simulations.

What eccentricity does to a waveform is taken from SEOBNRv5EHM, as the difference from its own
circular binary, and given to NRSur7dq2's circular one. The three are aligned at their peaks. Islam
(arXiv:2403.15506) makes eccentric modes from circular ones in a like way.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gwkernels.waveforms.binaries import GENERIC_TAPS, to_coorbital
from gwkernels.waveforms.generators.base import FINE_STEP, Run, Source
from gwkernels.waveforms.generators.nrsur7dq2 import NRSur7dq2
from gwkernels.waveforms.generators.seobnrv5 import SEOBNRv5EHM
from gwkernels.waveforms.modes import Modes
from gwkernels.waveforms.parameters import ECCENTRIC, GENERIC

_LEAD = 10.0


class EccentricNRSur7dq2(Source):
    parts = (SEOBNRv5EHM, NRSur7dq2)
    labels = tuple((ell, m) for ell, m in NRSur7dq2.labels if m >= 0)
    names = ECCENTRIC
    limits = NRSur7dq2.limits._replace(eccentricity=GENERIC.eccentricity)
    start = NRSur7dq2.start
    earliest = NRSur7dq2.earliest + _LEAD
    rung_down = NRSur7dq2.rung_down
    longest_step = SEOBNRv5EHM.longest_step

    def warm_up(self) -> None:
        SEOBNRv5EHM().warm_up()

    def __call__(self, binary: Sequence[float], start: float) -> Run:
        q, spin1, spin2, *_ = binary
        start -= _LEAD
        times = np.arange(self.rung_down + FINE_STEP, start, -FINE_STEP, dtype=float)[::-1]
        eccentric, circular = (SEOBNRv5EHM()(x, start) for x in (binary, (*binary[:3], 0, 0)))
        simulated = NRSur7dq2()((q, 0, 0, spin1, 0, 0, spin2), start)
        # Its fits leave a trace of the asymmetry that only precessing binaries have.
        even = {
            (ell, m): (simulated.modes[ell, m] + (-1) ** ell * simulated.modes[ell, -m].conj()) / 2
            for ell, m in self.labels
        }
        phase, modes = self._slow(eccentric, times, None)
        (lost, taken), (gained, given) = (
            self._slow(run, times, modes) for run in (circular, simulated._replace(modes=even))
        )
        phase, swell = phase + gained - lost, modes[2, 2].real / taken[2, 2].real
        joined = {
            label: (modes.get(label, 0) + swell * (given[label] - taken.get(label, 0)))
            * np.exp(-1j * label[1] * phase)
            for label in self.labels
        }
        return Run(times, joined, eccentric.remnant, parameters=eccentric.parameters)

    def _slow(
        self, run: Run, times: NDArray[np.float64], like: Modes | None
    ) -> tuple[NDArray[np.float64], Modes]:
        """The orbital phase and the modes without it. `like` settles the half-turn left free."""
        phase, rows, _ = to_coorbital(run.times, run.modes, times, None, GENERIC_TAPS, times[-1])
        modes = dict(zip(run.modes, rows, strict=True))
        if like and sum(np.vdot(x, modes[k]).real for k, x in like.items() if k[1] % 2) < 0:
            return phase + np.pi, {k: (-1) ** k[1] * x for k, x in modes.items()}
        return phase, modes
