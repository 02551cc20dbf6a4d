"""A first look at an input: roughly where its peak is, and whether it already holds it."""

from typing import NamedTuple

import numpy as np

from gwkernels.forecasting.completion.bridge import NEAREST, Bridge
from gwkernels.forecasting.completion.chirp import LAGS, WINDOW, Array, fit_chirp, rms
from gwkernels.forecasting.completion.samples import Samples

# |dh/dt| ignores offsets, and is largest within _LOUDEST_TO_PEAK of the peak from any direction.
_LOUDEST_TO_PEAK = 30.0
# A simulation's first _JUNK M may hold junk radiation that is louder than a later inspiral, but not
# by as much as a merger is louder than what follows its ringdown.
_JUNK = 1000.0
_JUNK_LOUDNESS = 30.0
# An input has rung down when its last _QUIET_SPAN M stay under this share of its loudest.
_QUIET_SPAN = 30.0
_QUIET_SHARE = 0.1
# A fit that says where the peak is leaves less than this over, and its frequency rises by this.
_CREDIBLE_RESIDUAL = 0.1
_CREDIBLE_GROWTH = 1.2
# A loud moment this long before the peak that the chirp leads to is a glitch, and no merger.
_GLITCH_LEAD = 400.0


class Survey(NamedTuple):
    peak: Array
    """(B,) in M from the last sample. Infinite where nothing places it."""
    ringdown_only: Array
    """(B,) whether a row begins at its merger."""


def survey(samples: Samples) -> Survey:
    """Fit the chirp that ends safely before the loudest moment, and ask where it leads."""
    times = samples.times[1:]
    first = samples.times[0]
    activity = np.abs(np.diff(samples.strain)) / np.diff(samples.times)
    late = np.searchsorted(times, min(first + _JUNK, first / 4))
    loudness = activity.max(1)
    early = loudness > _JUNK_LOUDNESS * activity[:, late:].max(1)
    loudest = times[np.where(early, activity.argmax(1), late + activity[:, late:].argmax(1))]
    quiet = activity[:, times > -_QUIET_SPAN].max(1)
    rung_down = quiet < _QUIET_SHARE * np.where(early, loudness, activity[:, late:].max(1))

    end = np.maximum(loudest - _LOUDEST_TO_PEAK - NEAREST, min(first + WINDOW, 0))
    chirp = fit_chirp(samples.at(end[:, None] + LAGS))
    fits = rms(chirp.residual) < _CREDIBLE_RESIDUAL
    peak = np.where(chirp.growth > _CREDIBLE_GROWTH, end + Bridge.of(chirp).time_to_peak, np.inf)
    peak = np.where(fits, peak, np.where(rung_down, loudest, np.inf))
    latest = np.where(
        rung_down & (peak < loudest + _GLITCH_LEAD), loudest + _LOUDEST_TO_PEAK, np.inf
    )
    peak = peak.clip(loudest - _LOUDEST_TO_PEAK, latest)
    return Survey(peak, rung_down & (loudest - first < NEAREST))
