"""Running the network on modes that end before their peak, and joining its forecast to them.

The join keeps the input's value and slope at the cut. What the forecast lacks there is a constant
offset, which stays, and a rest, which turns with the orbit and fades. Modes that the network does
not give are all rest.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gwkernels.arrays import Array, beside, dense, is_complex, library
from gwkernels.engines.base import Engine
from gwkernels.forecasting.modes import offsets
from gwkernels.forecasting.modes.series import ModeSeries
from gwkernels.tasks.modes import inspiral
from gwkernels.tasks.modes.lags import HIGHER_LAGS, QUADRUPOLE_LAGS
from gwkernels.tasks.modes.merger import TOP, Merger
from gwkernels.tasks.modes.splines import END, FARTHEST
from gwkernels.waveforms.interpolation import interpolate
from gwkernels.waveforms.modes import labels_up_to
from gwkernels.waveforms.rotations import compose, inverse, turn_modes

FADE = 25.0
"""In M: the rest fades as a Gaussian of this width."""
_KINK_SPAN = 3.0
_NUDGE = 0.25
_JOIN_LAGS = _NUDGE * np.array([-2.0, -1.0, 0.0])
_SLOPE = np.array([1, -4, 3]) / (2 * _NUDGE)
_GAUSSIAN_END = 4.5
# An input has memory if it grows at between these multiples of the rate that its flux gives.
_MEMORY_RATIOS = (0.4, 2.5)
# It is integrated on times that are even in the arcsinh of their ratio to _WARP.
_MEMORY_NODES, _WARP = 96, 20.0
_LAST_WARPED = float(np.arcsinh(END / _WARP))


@dataclass(frozen=True)
class Inspiral:
    """The first `kept` samples of some rows, and what the network makes of them."""

    series: ModeSeries
    rows: Any
    kept: int
    scale: Array
    """(B,) what brings the modes to about unit size."""
    merger: Merger
    open_ended: Merger
    """The same with no peak given."""

    @classmethod
    def of(
        cls, engine: Engine, series: ModeSeries, rows: Any, kept: int, given: Array | None
    ) -> "Inspiral":
        """`given` is each row's time from the cut to the peak."""
        quadrupole = series.at(rows, kept, QUADRUPOLE_LAGS, 2)
        higher = series.at(rows, kept, HIGHER_LAGS, inspiral.TOP)
        scale = 1 / library(higher).amax(abs(quadrupole[:, -8:] - quadrupole[:, -1:]), (1, 2)).clip(
            1e-300
        )
        features, anchor = inspiral.describe(
            *(_tensor(x * scale[:, None, None], engine.device) for x in (quadrupole, higher))
        )

        def forecast(left: Array) -> Merger:
            times = _tensor(left, engine.device)
            return Merger(engine.encode(inspiral.with_peak(features, times)), anchor, times)

        open_ended = forecast(np.full(len(scale), np.nan))
        merger = open_ended if given is None else forecast(given)
        return cls(series, rows, kept, scale, merger, open_ended)


class _Join(NamedTuple):
    """(B, 1, modes) each: what a forecast lacks at the cut."""

    offset: Tensor
    """In the caller's axes."""
    rest: Tensor
    """In the orbital axes, over the amplitude."""
    kink: Tensor
    """The slope that is still lacking with those two, in the orbital axes, over the amplitude."""


class Continuation:
    """B forecasts in the caller's axes, times the input's `scale`. Times are in M from the cut."""

    def __init__(self, source: Inspiral) -> None:
        self.source, self._merger, self._anchor = source, source.merger, source.merger.anchor
        self.top = source.series.top
        self._device = self._merger.outputs.device
        self._left = self._merger.time_to_peak.clamp(max=FARTHEST)[:, None]
        self._join: _Join | None = None

    @cached_property
    def offset(self) -> Array:
        """(B, modes): what does not oscillate in the input, in its own units."""
        return offsets.mean_offset(self.source.series, self.source.rows, self.source.kept)

    @property
    def first_peak(self) -> float:
        return float(self._left.nan_to_num().min())

    @property
    def end(self) -> float:
        """Where the latest forecast ends."""
        return float(self._left.max()) + END - 2

    def at(self, times: Array) -> Array:
        """(B, k, modes) complex64 at (k,) increasing times."""
        # The cut rides along, since a second pass over the splines would cost more.
        after = _tensor(np.append(_JOIN_LAGS, times), self._device)
        parts = [x.tensor_split([len(_JOIN_LAGS)], 1) for x in self._orbit(after)]
        (_, rotor), (_, size), (_, modes) = parts
        join = self._join = self._join or self._joined(*(at_cut for at_cut, _ in parts))
        near = after[len(_JOIN_LAGS) :, None][: np.searchsorted(times, _GAUSSIAN_END * FADE)]
        fade, bend = (-(near / FADE).square()).exp(), near * (-(near / _KINK_SPAN).square()).exp()
        modes[:, : len(near)] += join.rest * fade + join.kink * bend
        fixed = turn_modes(rotor, modes.mul_(size))
        result = beside(self.source.scale, fixed.add_(join.offset))
        if (memory := self._memory) is not None:
            nodes = np.linspace(0, 1, _MEMORY_NODES)
            first, left = (beside(result, x) for x in (_warp(-self._left), self._left))
            warped = library(result).arcsinh((beside(result, times) - left) / _WARP)
            share = (warped - first) / (_LAST_WARPED - first)
            result[..., : memory.shape[1]] += interpolate(nodes, memory, share, 4).mT
        return result

    def _joined(self, rotor: Tensor, size: Tensor, modes: Tensor) -> _Join:
        """From the forecast at `_JOIN_LAGS`."""
        series, rows, kept = self.source.series, self.source.rows, self.source.kept
        mean = self.offset[:, None]
        given = self._scaled(series.at(rows, kept, _JOIN_LAGS, self.top) - mean)
        lacking = turn_modes(inverse(rotor), given) - modes * size
        # What has m = 0 in the orbital axes does not turn, and its mean lags behind the memory.
        still = [label[1] == 0 and label in series.labels for label in labels_up_to(self.top)]
        held = lacking[:, -1:] * beside(lacking, np.array(still))
        rest = (lacking - held) / size
        kink = (rest * _tensor(_SLOPE, self._device)[:, None]).sum(1, keepdim=True)
        return _Join(self._scaled(mean) + turn_modes(rotor[:, -1:], held), rest[:, -1:], kink)

    def _orbit(self, after: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The orbital axes, the (B, k, 1) amplitude, and the modes in those over it."""
        rotor, level, modes = self._merger.at(after - self._left)
        if self.top > TOP:
            modes = torch.nn.functional.pad(
                modes, (0, len(labels_up_to(self.top)) - modes.shape[2])
            )
        size = self._anchor.amplitude[:, None] * level.exp()
        return compose(self._anchor.attitude[:, None], rotor), size[..., None], modes

    @cached_property
    def _memory(self) -> Array | None:
        """Its (B, modes, nodes) growth since the cut, for inputs that have it."""
        source, anchor = self.source, self._anchor
        slope, flux = offsets.growth(source.series, source.rows, source.kept, source.scale)
        # From the modes as they are scaled here to r h / M.
        physical = self._merger.log_amplitude.exp() / anchor.amplitude.abs()
        ratios = _tensor(slope / (offsets.MEMORY_RATE * flux[:, None].clip(1e-30)), self._device)
        ratios = ratios / physical[:, None]
        if not (ratios.norm(dim=1) > _MEMORY_RATIOS[0]).any():  # then it has none in any axes
            return None
        ratio = turn_modes(inverse(anchor.attitude), ratios)[:, 2].real
        found = (_MEMORY_RATIOS[0] < ratio.abs()) & (ratio.abs() < _MEMORY_RATIOS[1])
        first = _warp(-self._left)
        share = torch.linspace(0, 1, _MEMORY_NODES, dtype=torch.float32, device=self._device)
        after = _WARP * (first + (_LAST_WARPED - first) * share).sinh() + self._left
        rotor, size, modes = self._orbit(torch.cat([after - _NUDGE, after + _NUDGE], 1))
        earlier, later = turn_modes(rotor, modes[..., : len(labels_up_to(TOP))] * size).chunk(2, 1)
        grown = offsets.accumulate(after, offsets.memory_rate((later - earlier) / (2 * _NUDGE)))
        grown = grown * torch.where(found, ratio.sign() * physical, 0)[:, None, None]
        return beside(source.scale, grown.mT.contiguous())

    def _scaled(self, modes: Array) -> Tensor:
        return _tensor(modes * self.source.scale[:, None, None], self._device)


def _warp(times: Tensor) -> Tensor:
    return (times / _WARP).asinh()


def _tensor(array: Array, device: torch.device) -> Tensor:
    single = dense(beside(array, array, np.complex64 if is_complex(array) else np.float32))
    return torch.as_tensor(single).to(device, non_blocking=True)
