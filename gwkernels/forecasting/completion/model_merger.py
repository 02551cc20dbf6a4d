"""Letting a model on the grid make the merger, from an input and the bridge after it."""

import numpy as np

from gwkernels.arrays import Array, beside, dtype_of, library, on_host
from gwkernels.forecasting.completion.inspiral import NUDGE, Inspiral
from gwkernels.forecasting.completion.samples import TAPS
from gwkernels.forecasting.on_grid import GridForecaster
from gwkernels.tasks.bridge.merger import FARTHEST
from gwkernels.waveforms.interpolation import FINE_TAPS, interpolate

_FADE = 20.0
"""In M: the bridge sets out from the input's last value, and returns to its own over this long."""


def through_model(
    forecaster: GridForecaster, source: Inspiral, rows: Array, nodes: Array, bridge: Array
) -> tuple[Array, Array]:
    """The `bridge` of some rows, at `nodes` from the cut, with the model's merger.

    That is NaN where the model cannot take a row, and the second result says why.
    """
    config, samples, unit = forecaster.config, source.samples, source.unit[rows, None]
    length, peak = config.input_length, np.minimum(source.peak[rows, None], FARTHEST)
    xp, own = library(unit), source.own
    times, offset = own(peak) + own(config.times), source.offset[rows, :1]
    strain = (interpolate(samples.times, samples.strain[rows], times, TAPS) - offset) / unit
    strain[times < samples.times[0] - config.step / 2] = 0
    gap = (samples.strain[rows, -1:] - offset) / unit - bridge[:, nodes == 0]
    late = slice(int(np.searchsorted(config.times, -peak.max())), None)
    joined = bridge + gap * own(np.exp(-np.square(nodes / _FADE)))
    after = interpolate(nodes, joined, times[:, late], FINE_TAPS)
    strain[:, late] = xp.where(times[:, late] > NUDGE, after, strain[:, late])

    known = np.minimum(on_host((times[:, length:] <= 0).sum(1)), config.horizon - 1)
    known -= known % config.decoder_patch
    failure = np.full(len(strain), "", object)
    for count in set(known.tolist()):
        same = known == count
        # Weights with no frame know one amplitude only.
        given = strain[same, : length + count] * unit[same]
        merger, _, _, reason = forecaster.predict(given[:, :length], given[:, length:])
        strain[same, length:] = beside(strain, merger / unit[same], dtype_of(strain))
        failure[same] = np.where(on_host(xp.isfinite(merger[:, -1])), "", reason)
    return interpolate(config.times, strain, own(nodes) - own(peak), FINE_TAPS), failure
