"""Fitting the end of an input, and running the network `bridge` on the fit."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gwkernels.arrays import Array, beside, dtype_of, library
from gwkernels.engines.base import Engine
from gwkernels.forecasting.completion.cutting import PAST_PEAK
from gwkernels.forecasting.completion.samples import Samples
from gwkernels.forecasting.judgement import BRIDGE_MARGIN, Judgement
from gwkernels.tasks.bridge import chirp
from gwkernels.tasks.bridge.inspiral import Anchor
from gwkernels.tasks.bridge.merger import NEAREST, estimated_time_to_peak
from gwkernels.tasks.bridge.ops import Ops, ops_for
from gwkernels.tasks.heads import HEADS

# The window leaves out so much of the input's start if it can, since that may be junk radiation.
_JUNK = 250.0
READ = chirp.LONGEST + _JUNK + NEAREST + PAST_PEAK
"""How much of an input counts, in M."""
NUDGE = 1e-2
AT_CUT = np.array([-NUDGE, 0])
"""The times that give a value and a slope at the last sample."""
# The window's times move with its end. Those at the cut follow, and stay.
_LAGS, _MOVES = (np.append(x, 0 * AT_CUT) for x in (chirp.LAGS, np.ones(chirp.SAMPLES)))
_STAYS = np.append(0 * chirp.LAGS, AT_CUT)


@dataclass(frozen=True)
class Inspiral:
    """B rows. Arrays are (B,), and times are in M from the last sample.

    What is read from the strain lies beside it, and the other arrays are on the host.
    """

    samples: Samples
    at_cut: Array
    """(B, 2): the strain at AT_CUT."""
    end: Array
    """Of the window that is fitted."""
    window: Array
    last: Array
    """The strain at `end`, which was taken from it before the fit."""
    unit: Array
    """What it was then divided by."""
    ops: Ops
    fit: chirp.Chirp
    anchor: Anchor
    outputs: Tensor
    """The network's."""
    estimated_peak: Array
    peak: Array
    """The one to forecast with."""
    judgement: Judgement
    open_estimate: Array
    """The estimated mismatch with no peak given."""

    @classmethod
    def of(cls, engine: Engine, samples: Samples, peak: Array | None) -> "Inspiral":
        """`peak` is given, or else estimated. A fit that ends too near to it is made again."""
        if peak is not None:
            return cls.ending(engine, samples, _clear_of(peak), peak)
        whole = cls.ending(engine, samples, np.zeros(len(samples.strain)), None)
        end = _clear_of(whole.peak)
        return cls.ending(engine, samples, end, None) if end.any() else whole

    @classmethod
    def ending(cls, engine: Engine, samples: Samples, end: Array, peak: Array | None) -> "Inspiral":
        window = (end - samples.times[0] - _JUNK).clip(chirp.SHORTEST, chirp.LONGEST)
        if (end == end[0]).all():
            read = samples.at(end[0] * _MOVES + window[0] * _LAGS + _STAYS)
        else:
            parts = end[:, None], _MOVES, window[:, None], _LAGS, _STAYS
            ends, moves, windows, lags, stays = (beside(samples.strain, x) for x in parts)
            read = samples.at(ends * moves + windows * lags + stays)
        # An offset goes before the precision does, and no amplitude overflows when squared.
        last, at_cut = read[:, chirp.SAMPLES - 1], read[:, chirp.SAMPLES :]
        strain = read[:, : chirp.SAMPLES] - last[:, None]
        unit = library(read).amax(abs(strain), 1).clip(float(np.finfo(dtype_of(read)).tiny))
        seen = torch.as_tensor(beside(read, strain / unit[:, None], np.complex64))
        # The network that is not told the peak checks a given one.
        given = [*([] if peak is None else [peak - end]), end * np.nan]
        lengths = _on(engine.device, np.array([window, *given]).T)
        ops = ops_for(engine)
        fit, anchor, inputs = ops.describe(seen.to(engine.device), lengths[:, :1], lengths[:, 1:])
        outputs, ways = engine.encode(inputs), len(given)
        found = outputs[:, : HEADS + 1].numpy(force=True)
        estimate = end + estimated_time_to_peak(found[ways - 1 :: ways])
        read_in = samples, at_cut, end, window, last, unit
        peaks = estimate, estimate if peak is None else peak
        both = Judgement.of(found, BRIDGE_MARGIN)
        judged = Judgement(*(x[::ways] for x in both)), both.estimate[ways - 1 :: ways]
        return cls(*read_in, ops, fit, anchor, outputs[::ways], *peaks, *judged)

    @property
    def offset(self) -> Array:
        """(B, 2): what does not oscillate at the window's end, and its rise over the window."""
        found = self.own(self.fit.offset) * self.own(self.fit.size) * self.unit[:, None]
        found[:, 0] += self.last
        return found

    def own(self, values: Array) -> Array:
        """Beside the strain."""
        return beside(self.unit, values)

    def forecast(self, from_peak: Array) -> Array:
        """The network's, at (B, k) times from each row's `peak`, in `unit` and with no offset."""
        left, times = (_on(self.outputs.device, x) for x in (self.peak - self.end, from_peak))
        return self.own(self.ops.synthesise(self.outputs, self.anchor, left, times))


def _on(device: torch.device, times: Array) -> Tensor:
    return torch.as_tensor(beside(times, times, np.float32)).to(device, non_blocking=True)


def _clear_of(peak: Array) -> Array:
    end: Array = np.minimum(np.maximum(peak, -PAST_PEAK) - NEAREST, 0)
    return end
