"""Rows of strain on shared times, which can be read at any time in between."""

from dataclasses import dataclass

import numpy as np

from gwkernels.arrays import Array, dense, take
from gwkernels.waveforms.interpolation import interpolate

TAPS = 6
"""The interpolation's width, and so the fewest samples that can be read."""
_FINEST_STEP = 1.0


def thinned(times: Array, step: float) -> Array:
    """The indices of the last sample in each `step`, but of enough samples to interpolate."""
    lags = times - times[-1]
    # The margin is so that rounding cannot put two samples that are a step apart in one bin.
    bins = np.ceil(lags / min(step, -lags[0] / (2 * TAPS)) - 0.01)
    kept = np.flatnonzero(np.append(bins[:-1] != bins[1:], True))
    return kept if len(kept) >= TAPS else np.arange(len(lags))


@dataclass(frozen=True)
class Samples:
    times: Array
    """(n,) in M. The last one is zero."""
    strain: Array
    """(B, n) complex, on the host or on a card."""

    @classmethod
    def of(cls, times: Array, strain: Array, span: float = np.inf) -> "Samples":
        """The last `span` M, with at most one sample for each M.

        Finer steps add nothing at these frequencies, and interpolating them would amplify noise.
        """
        first = max(int(times.searchsorted(times[-1] - span)) - TAPS, 0)
        lags, strain = times[first:] - times[-1], strain[:, first:]
        if (lags[1:] - lags[:-1] < _FINEST_STEP).any():
            kept = thinned(lags, _FINEST_STEP)
            lags, strain = lags[kept], take(strain, kept)
        return cls(lags, dense(strain))

    def at(self, times: Array) -> Array:
        """At (k,) or (B, k) times. Outside its span, a row holds its first or last value."""
        return interpolate(self.times, self.strain, times, TAPS)
