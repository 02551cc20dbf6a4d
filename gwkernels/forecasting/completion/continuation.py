"""The forecast of an inspiral, joined to it.

        input          | bridge         | model (known samples first, if the input reaches them)
    ---------------- cut ----------- -100 M ------ peak ------ 128 M

The network `bridge` forecasts all from the cut on. Where the caller's model is to make the merger,
it reads the input and the bridge on its grid. Neither sees an offset, which is added with the join.
"""

from dataclasses import dataclass

import numpy as np

from gwkernels.arrays import Array, beside, library, on_host, zeros_beside
from gwkernels.forecasting.completion.inspiral import AT_CUT, NUDGE, Inspiral
from gwkernels.forecasting.completion.model_merger import through_model
from gwkernels.forecasting.judgement import FAULTS, widened
from gwkernels.forecasting.on_grid import GridForecaster
from gwkernels.tasks.bridge.merger import FARTHEST
from gwkernels.tasks.heads import Fault
from gwkernels.waveforms import grid
from gwkernels.waveforms.interpolation import FINE_TAPS, interpolate, interpolate_even
from gwkernels.waveforms.overlap import mismatch

_MARGIN = FINE_TAPS // 2
"""Nodes before the cut, and after the forecast's end."""
_FIRST_NODES: Array = grid.STEP * np.arange(-_MARGIN, _MARGIN)
_TO_CUT = interpolate(_FIRST_NODES, np.eye(FINE_TAPS, dtype=complex), AT_CUT, FINE_TAPS)
"""From a curve's first nodes to its values at AT_CUT."""
# The join closes a gap over this many radians of the (2,2) mode. It mends a kink within a few M,
# since noise in the input's slope would otherwise grow into a large swing.
_GAP_RADIANS, _KINK_SPAN = 3.0, 3.0
# Memory rises by at most this share of the amplitude over a window, and more is some other drift. A
# rise under so many times the fit's residual is the fit's own error.
_LARGEST_RISE, _DOUBT = 0.25, 2.5
# From an anchor's mean frequency f: that at the cut over f, and the window's mean |dh/dt|^2 over
# the square of f times its rms.
_FINAL_FREQUENCY, _WINDOW_FLUX = 1.2, 0.95
_LAST = slice(_MARGIN - 2, _MARGIN + 1)
"""The nodes that end at the cut."""
# There, as shares of the forecast's power: a taper's misfit is over the first, and it leaves under
# the second.
_ASTRAY, _FADED = 0.1, 0.3
_REACHED = NUDGE - grid.INPUT_END
_LINEAR_TOLERANCE = 1e-5
_TINY = 1e-30


@dataclass(frozen=True)
class Continuation:
    """B forecasts. Times are in M from the last input sample."""

    nodes: Array
    curve: Array
    """(B, nodes), with no offset, in the inspiral's `unit`."""
    unit: Array
    offset: Array
    kink: Array
    """(B, 1) each. The last is the input's slope at the cut, less the curve's."""
    estimate: Array
    failure: Array
    """(B,) a fault at the input's end, or why the caller's model left a row to the bridge."""
    end: float
    """Where the latest forecast ends."""

    def at(self, times: Array) -> Array:
        """(B, k) strain at (k,) times after the cut, with the input's value and slope there."""
        return self.oscillation(times) * self.unit + self.offset

    def oscillation(self, times: Array) -> Array:
        """The same in `unit`, less the offset at the cut, which would flatter an overlap."""
        result = interpolate_even(self.curve, (times - self.nodes[0]) / grid.STEP, FINE_TAPS)
        near = times[: times.searchsorted(5 * _KINK_SPAN)]
        result[:, : len(near)] += self.kink * beside(
            result, near * np.exp(-np.square(near / _KINK_SPAN))
        )
        return result


def continue_inspiral(forecaster: GridForecaster, source: Inspiral) -> Continuation:
    unit, peak = source.unit[:, None], np.minimum(source.peak, FARTHEST)
    xp, own, (offset, rise) = library(unit), source.own, source.offset.T[..., None]
    end = float(peak.max() + grid.TIMES[-1])
    nodes = grid.STEP * np.arange(-_MARGIN, max(end, 0) / grid.STEP + _MARGIN)
    curve = source.forecast(own(nodes) - own(peak[:, None]))
    linear = own(source.fit.linear)
    if (flat := abs(linear[:, 0]) > 1 - _LINEAR_TOLERANCE).any():
        curve[flat] = (curve[flat] + linear[flat] * curve[flat].conj()) / 2

    estimate, failure = source.judgement.estimate, np.full(len(peak), "", object)
    if source.end.any():
        misfit, faded = _unread_end(source, curve, offset)
        estimate, failure[faded] = np.maximum(estimate, misfit.clip(max=1)), FAULTS[Fault.TAPERED]
    # Before the grid's input ends, the bridge is as good as the shipped compact would be after it.
    other = forecaster.checkpoint.preset != "compact"
    if forecaster.config.task == "strain" and (rows := other | (peak <= _REACHED)).any():
        theirs, refused = through_model(forecaster, source, rows, nodes, curve[rows])
        failure[rows] = np.where(refused == "", failure[rows], refused)
        if other:
            apart = mismatch(curve[:, _MARGIN:], theirs[:, _MARGIN:], "time").numpy(force=True)
            estimate = widened(estimate, np.nan_to_num(apart, nan=1))
        curve[rows] = beside(
            curve, xp.where(xp.isfinite(theirs), theirs, curve[rows]), np.complex64
        )

    frequency = 2 * own(source.anchor.turned) / own(source.anchor.span)
    curve += _memory(source, curve, rise / unit, frequency)
    start = beside(curve, curve[:, :FINE_TAPS], np.complex128)
    lacking = (source.at_cut - offset) / unit - xp.einsum("bn,nk->bk", start, own(_TO_CUT))
    angle = _FINAL_FREQUENCY * frequency * beside(curve, nodes, np.float32)
    curve += lacking[:, 1:] * (xp.cos(angle) * xp.exp(-xp.square(angle / _GAP_RADIANS)))
    kink = xp.diff(lacking) / NUDGE
    return Continuation(nodes, curve, unit, offset, kink, estimate, failure, end)


def _unread_end(source: Inspiral, curve: Array, offset: Array) -> tuple[Array, Array]:
    """How far the input's last samples are from their forecast, and whether they fade away.

    Near the peak the network's window ends before the input does, so its heads have not seen them.
    """
    given = (source.samples.at(_FIRST_NODES[_LAST]) - offset) / source.unit[:, None]
    ours = curve[:, _LAST]
    parts = given - ours, given, ours, curve[:, :FINE_TAPS]
    apart, theirs, own, usual = (on_host((abs(x) ** 2).mean(1)) for x in parts)
    misfit = np.where(source.end < 0, apart / (usual + _TINY), 0)
    return misfit, (misfit > _ASTRAY) & (theirs < _FADED * own)


def _memory(source: Inspiral, curve: Array, rise: Array, frequency: Array) -> Array:
    """The offset's (B, 1) `rise` over the window, carried on in step with the radiated energy."""
    xp, size, residual = (
        library(curve),
        source.own(source.fit.size),
        source.own(source.fit.residual),
    )
    doubt = xp.square(_DOUBT * size * abs(residual)).mean(1, keepdims=True)
    power = xp.square(abs(rise))
    rise = rise * power / (power + doubt + _TINY)
    rise /= (abs(rise) / (_LARGEST_RISE * size)).clip(min=1)
    energy = zeros_beside(curve, curve.shape, np.float32)
    energy[:, 1:] = xp.square(abs(curve[:, 1:] - curve[:, :-1])).cumsum(1) / grid.STEP
    within = xp.square(size * frequency) * source.own(source.window[:, None]) * _WINDOW_FLUX + _TINY
    return rise * ((energy - energy[:, _MARGIN, None]) / within)
