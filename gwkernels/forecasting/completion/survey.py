"""A first look at strain: whether it already holds its merger, and where that is."""

import numpy as np

from gwkernels.arrays import Array, beside, dtype_of, library, on_host
from gwkernels.engines.base import Engine
from gwkernels.forecasting.completion.inspiral import Inspiral
from gwkernels.forecasting.completion.samples import Samples
from gwkernels.forecasting.judgement import LIKELY
from gwkernels.tasks.bridge.chirp import SHORTEST
from gwkernels.tasks.bridge.merger import NEAREST

# |dh/dt| ignores offsets, and is largest within this many M of the peak from any direction.
_LOUDEST_TO_PEAK = 30.0
# A simulation's first _JUNK M may hold junk radiation that is louder than a later inspiral, but not
# by as much as a merger is louder than what follows its ringdown.
_JUNK, _JUNK_LOUDNESS = 1000.0, 30.0
# An input has rung down when its last _QUIET_SPAN M stay under this share of its loudest.
_QUIET_SPAN, _QUIET_SHARE = 30.0, 0.1
_SLOWEST_MERGER = 0.2  # rad / M
# A loud moment this long before the peak that the chirp leads to is a glitch, and no merger.
_GLITCH_LEAD = 400.0


def own_peaks(engine: Engine, samples: Samples) -> Array:
    """(B,) in M from the last sample, where a row may hold its merger. Otherwise NaN."""
    times, first, rates = samples.times[1:], samples.times[0], 1 / np.diff(samples.times)
    xp = library(samples.strain)
    news = xp.diff(samples.strain)
    news *= beside(news, rates, dtype_of(news))
    activity, each = abs(news), xp.arange(len(news), device=news.device)
    late = int(times.searchsorted(min(first + _JUNK, first * 3 / 4)))
    anywhere, later = activity.argmax(1), late + activity[:, late:].argmax(1)
    early = activity[each, anywhere] > _JUNK_LOUDNESS * activity[each, later]
    index = xp.where(early, anywhere, later)
    loudest, loudness = times[on_host(index)], activity[each, index]
    quiet = xp.amax(activity[:, times.searchsorted(-_QUIET_SPAN) :], 1)
    # A linear polarisation turns fastest a quarter of a cycle from its loudest.
    near = (index[:, None] - xp.arange(12, device=news.device)).clip(min=1)
    turning = abs(news[each[:, None], near] - news[each[:, None], near - 1])
    quick = on_host(xp.amax(turning * beside(news, rates)[near], 1) > _SLOWEST_MERGER * loudness)
    rung_down = on_host(quiet < _QUIET_SHARE * loudness)
    if not (merged := quick | (rung_down & (loudest - first < NEAREST))).any():
        return np.full(len(news), np.nan)

    end = np.maximum(loudest - _LOUDEST_TO_PEAK - NEAREST, min(first + SHORTEST, 0))
    found = Inspiral.ending(engine, samples, end, None)
    credible = (found.judgement.odds < LIKELY) & (end < loudest) & (end - first >= SHORTEST)
    peak = np.where(credible, found.peak, np.where(rung_down, loudest, np.nan))
    latest = np.where(
        rung_down & (peak < loudest + _GLITCH_LEAD), loudest + _LOUDEST_TO_PEAK, np.inf
    )
    return np.where(merged, peak.clip(loudest - _LOUDEST_TO_PEAK, latest), np.nan)
