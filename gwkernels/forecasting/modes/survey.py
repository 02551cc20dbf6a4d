"""A first look at modes: whether they already hold their merger, and where it is."""

from typing import Any

import numpy as np

from gwkernels.arrays import Array, beside, library, on_host
from gwkernels.forecasting.completion.samples import thinned
from gwkernels.forecasting.modes.series import ModeSeries, power, stacked
from gwkernels.waveforms.modes import peak_within

_STEP = 2.0
# Junk radiation may be louder than a later inspiral.
_JUNK, _JUNK_SHARE = 300.0, 0.3
# The news is loudest about 8 M after the peak. It is then quicker than this, and goes on rising in
# frequency as it fades, which after an eccentric orbit's periastron it does not.
_SLOWEST_MERGER = 0.2
_FADED, _RUNG_DOWN = 0.95, 3e-3
# Unlike noise, it is nearly as loud one sample away.
_SMOOTH = 0.6
_ENDING = 30.0
_PEAK_SEARCH = np.array([-45.0, 10.0])


def own_peaks(series: ModeSeries, rows: Any) -> Array:
    """(B,) in M from the last sample, where a row holds its merger. Otherwise NaN."""
    columns = thinned(series.clock.lags, _STEP)
    times, rates = series.clock.lags[columns[1:]], 1 / np.diff(series.clock.lags[columns])
    xp = library(series.clock.strain)
    changes = xp.diff(stacked([series.mode(x, rows, columns) for x in series.modes if x[0] == 2]))
    parts = changes.view(changes.real.dtype)
    size = xp.maximum(xp.amax(parts, (0, 2)), -xp.amin(parts, (0, 2)))
    # So that no amplitude overflows or vanishes when squared.
    parts /= xp.where(size == 0, 1, size)[:, None]
    rates, each = beside(size, rates), xp.arange(len(size), device=size.device)
    loudness = power(changes) * (rates / rates.max()) ** 2
    first = int(np.searchsorted(times, times[0] + min(_JUNK, _JUNK_SHARE * -times[0])))
    loudest = first + loudness[:, first:].argmax(1)

    def frequency(at: Array) -> Array:
        now, before = changes[:, each, at], changes[:, each, at - 1] * rates[at - 1] / rates[at]
        return xp.sqrt(power(now - before) / power(now).clip(1e-30)) * rates[at]

    peak, last = loudness[each, loudest], xp.full_like(loudest, len(times) - 1)
    rung_down = xp.amax(loudness[:, times.searchsorted(-_ENDING) :], 1) < _RUNG_DOWN * peak
    quickening = (frequency(last) > frequency(loudest)) & (loudness[:, -1] < _FADED * peak)
    neighbours = loudness[each, xp.stack([loudest - 1, loudest + 1]).clip(0, len(times) - 1)]
    smooth = xp.amin(neighbours, 0) > _SMOOTH * peak
    merged = rung_down | (quickening & smooth & (frequency(loudest) > _SLOWEST_MERGER))

    peaks = np.full(len(each), np.nan)
    if len(found := np.flatnonzero(on_host(merged))):
        among, about = np.arange(len(series.clock.strain))[rows], times[on_host(loudest)]
        peaks[found] = [_peak_near(series, int(among[k]), about[k]) for k in found]
    return peaks


def _peak_near(series: ModeSeries, row: int, loudest: float) -> float:
    modes = {label: on_host(mode[row]) for label, mode in series.modes.items()}
    try:
        return peak_within(series.clock.lags, modes, *(loudest + _PEAK_SEARCH))
    except ValueError:  # it is no merger, and the row will be refused for what else it is
        return loudest
