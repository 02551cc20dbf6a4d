"""What a completer is given: strain on shared times, their units, and the output's times."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gwkernels.arrays import Array, dtype_of, is_complex
from gwkernels.forecasting.completion.samples import TAPS
from gwkernels.forecasting.inputs import as_clock, as_samples, bad_input
from gwkernels.waveforms import grid
from gwkernels.waveforms.clock import Clock
from gwkernels.waveforms.readers.series import MAX_SAMPLES

# Steps are even if the last _RECENT_STEPS differ by less than this share, or by rounding.
_EVEN_TOLERANCE = 1e-3
_RECENT_STEPS = 16
# In solar masses: from the lightest primordial black holes to ten times the heaviest known.
_MASSES = (1e-20, 1e12)
_SOLAR_MASS_KG = 1.988409870698051e30


@dataclass(frozen=True)
class Series:
    """Rows of strain on shared times."""

    times: Array
    """(n,) float64, in the caller's units and from the caller's epoch."""
    lags: Array
    """(n,) the same in M, from the last sample."""
    unit: float
    """One M in the caller's units."""
    has_mass: bool
    strain: Array
    """(B, n) complex, on the host or on a card."""
    shape: tuple[int, ...]
    """The batch's shape as the caller gave it."""
    chosen: tuple[Array, Array] | None
    """The times and the lags of the output, if the caller chose them."""

    @classmethod
    def of(
        cls, times: Any, strain: Any, total_mass: float | None, output: Clock | None = None
    ) -> "Series":
        """`times` is an array or a `Clock`. One real polarisation is taken as seen edge-on."""
        unit = time_unit(total_mass)
        with bad_input():
            if isinstance(strain, Mapping) or hasattr(times, "LM"):
                raise ValueError(
                    'this model takes one direction\'s strain. For modes, load "modes"'
                )
            clock, strain = as_clock(times), as_samples(strain, "strain")
            count = len(clock.times)
            if dtype_of(strain).char not in "fdFD":
                raise ValueError(
                    "strain must be complex, h_plus - 1j * h_cross, or one real polarisation, in "
                    f"single or double precision, got {strain.dtype}"
                )
            if strain.shape[-1:] != (count,):
                raise ValueError(
                    f"strain must have shape (..., {count}), got {tuple(strain.shape)}"
                )
            if count < TAPS:
                raise ValueError(f"it is too short: {count} samples")
        elapsed = clock.since(clock.epoch)
        lags, chosen = (elapsed - elapsed[-1]) / unit, None
        if output is not None:
            chosen = output.times.copy(), (output.since(clock.epoch) - elapsed[-1]) / unit
        rows = (strain if is_complex(strain) else strain + 0j).reshape(-1, count)
        shape = tuple(strain.shape[:-1])
        return cls(clock.times, lags, unit, total_mass is not None, rows, shape, chosen)

    @property
    def clock(self) -> Self:
        return self

    @property
    def channels(self) -> list[Array]:
        return [self.strain]

    def trimmed(self, samples: slice) -> Self:
        """Only to be read, and not to be joined to."""
        if samples.stop - samples.start == len(self.lags):
            return self
        lags = self.lags[samples] - self.lags[samples.stop - 1]
        return replace(self, times=self.times[samples], lags=lags, strain=self.strain[:, samples])

    def result_bytes(self, reach: float) -> int:
        """At most about so many, for one channel whose peak is `reach` M after its end."""
        recent = self.lags[-_RECENT_STEPS - 1 :]
        further = (reach + grid.TIMES[-1]) * len(recent) / -recent[0]
        chosen = 0 if self.chosen is None else len(self.chosen[0])
        return int(self.strain.nbytes * (1 + (chosen or further) / len(self.lags)))

    def output(self, until: float) -> tuple[Array, Array]:
        """The times and the lags of the output, for a forecast that ends at the lag `until`."""
        if self.chosen is None:
            further = self.extension(until)
            times = np.append(self.times, self.times[-1] + self.unit * further)
            return times, np.append(self.lags, further)
        times, lags = self.chosen
        if len(self.strain) and (lags[-1] < self.lags[0] or lags[0] > until):
            raise ValueError(
                f"output_times, {times[0]}..{times[-1]}, miss the waveform, which on its own times "
                f"spans {self.times[0]}..{self.times[-1] + self.unit * until}"
            )
        return times, lags

    def extension(self, until: float) -> Array:
        """The lags of further samples up to `until`, at the rate with which the input ends."""
        steps = np.diff(self.lags[-_RECENT_STEPS - 1 :])
        rounding = np.spacing(np.abs(self.times[-1])) / self.unit
        step = steps.mean()
        if abs(self.lags[0] / (1 - len(self.lags)) - step) <= _EVEN_TOLERANCE * step + rounding:
            step = self.lags[0] / (1 - len(self.lags))  # the whole span averages the rounding away
        elif np.ptp(steps) > _EVEN_TOLERANCE * step + 2 * rounding:
            step = min(np.median(steps), grid.STEP)  # the inspiral's steps may miss the ringdown
        if until > MAX_SAMPLES * step:
            raise ValueError(
                f"the forecast would have {until / step:.2g} samples at this rate, and the limit "
                f"is {MAX_SAMPLES:,}. If the times are in seconds, give the total mass"
            )
        result: Array = step * np.arange(1, math.ceil(until / step) + 1)
        return result


def time_unit(total_mass: float | None) -> float:
    """One M in the caller's units."""
    if total_mass is None:
        return 1.0
    low, high = _MASSES
    if not (np.ndim(total_mass) == 0 and low <= total_mass <= high):
        in_kg = np.ndim(total_mass) == 0 and high < total_mass <= high * _SOLAR_MASS_KG
        hint = f". If that is in kg, give {total_mass / _SOLAR_MASS_KG:.6g}" if in_kg else ""
        raise ValueError(
            f"total_mass must be a number of solar masses, from {low:g} to {high:g}, got "
            f"{total_mass}{hint}"
        )
    return float(total_mass) * grid.SOLAR_MASS_SECONDS
