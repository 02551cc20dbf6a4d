"""Where the peak of an input is, from the last stretch of it that a chirp can be fitted to."""

from dataclasses import dataclass

import numpy as np

from gwkernels.forecasting.completion.bridge import NEAREST, Bridge
from gwkernels.forecasting.completion.chirp import LAGS, Array, fit_chirp
from gwkernels.forecasting.completion.samples import Samples

PAST_PEAK = 10.0
"""An input that runs further than this past its peak, in M, holds its merger."""


@dataclass(frozen=True)
class Timing:
    """The times are (B,), in M from the last sample."""

    bridge: Bridge
    fit_end: Array
    estimate: Array
    """The peak that the fit leads to."""
    peak: Array
    """The peak to forecast with."""
    given: bool

    @classmethod
    def of(cls, samples: Samples, peak: Array, given: bool) -> "Timing":
        """Unless it is `given`, `peak` only keeps the fit away from the merger."""
        peak = np.maximum(peak, -PAST_PEAK)
        end = np.minimum(peak - NEAREST, 0)
        bridge = Bridge.of(fit_chirp(samples.at(end[:, None] + LAGS)))
        estimate = np.maximum(end + bridge.time_to_peak, -PAST_PEAK)
        return cls(bridge, end, estimate, peak if given else estimate, given)
