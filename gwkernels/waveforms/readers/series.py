"""One waveform as a file holds it: strain from one direction, or modes."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gwkernels.waveforms.interpolation import FINE_TAPS, interpolate
from gwkernels.waveforms.memory import without_memory
from gwkernels.waveforms.modes import Label, Modes, opposes_lal, peak_time, peak_within, project
from gwkernels.waveforms.readers.metadata import Metadata, Parameters
from gwkernels.waveforms.readers.restarts import Place, stall

MAX_SAMPLES = 20_000_000
"""The longest single waveform that is read."""
MIN_SAMPLES = 2
# The peak of all modes lies this close to that without the memory, whatever that drifts to.
_PEAK_REACH = 40.0
MAX_BYTES = 1 << 30
"""The most that is read whole: one array, one table, or all of a simulation's modes."""
RUNG_DOWN = 0.5
"""A maximum of the modes' power is the merger if they end with less than this share of it."""


@dataclass(frozen=True, eq=False)
class Waveform:
    """Finite strain at increasing times, both in the file's own units."""

    times: NDArray[np.float64]
    strain: NDArray[np.complex128] | NDArray[np.float64]
    """h_plus - 1j * h_cross, or one real polarisation."""
    peak_time: float | None = None
    """Where the norm of the modes peaks, if the file has modes and they hold the merger."""
    notes: tuple[str, ...] = ()
    """What was dropped or assumed, for the user."""
    total_mass: float | None = None
    """In solar masses, if the file gives it and has its times in seconds."""


@dataclass(frozen=True, eq=False)
class Simulation:
    """Finite modes at increasing times: all that the file holds."""

    times: NDArray[np.float64]
    modes: Modes
    notes: tuple[str, ...] = ()
    metadata: Metadata = field(default_factory=Metadata)
    path: Path | None = None
    """What it was read from, which no writer may replace."""

    def __post_init__(self) -> None:
        check_modes(self.times, self.modes)

    @property
    def parameters(self) -> Parameters | None:
        """The mass ratio and the aligned spins of the heavier and the lighter hole, if known."""
        return self.metadata.parameters

    @cached_property
    def oscillating(self) -> Modes:
        """The modes without their memory, on which no model of strain was trained."""
        return without_memory(self.modes)

    @cached_property
    def peak_time(self) -> float | None:
        """Where the norm of the modes peaks, or None if they do not hold the merger."""
        power = np.asarray(sum(np.abs(mode) ** 2 for mode in self.oscillating.values()))
        if power.argmax() == 0 or power[-1] >= RUNG_DOWN * power.max():
            return None
        return peak_time(self.times, self.oscillating)

    def peak_of_all_modes(self) -> float:
        """The same with the memory, as a model of modes defines it. Raises if it has none."""
        if (peak := self.peak_time) is None:
            raise ValueError("it does not hold a merger")
        return peak_within(self.times, self.modes, peak - _PEAK_REACH, peak + _PEAK_REACH)

    def in_lal_sign(self) -> "Simulation":
        """With the overall sign of LAL and the surrogates."""
        if not opposes_lal(self.modes):
            return self
        modes = {label: -mode for label, mode in self.modes.items()}
        return replace(self, modes=modes, notes=(*self.notes, "changed the overall sign to LAL's"))

    def waveform(self, inclination: float, azimuth: float) -> Waveform:
        strain = project(self.oscillating, inclination, azimuth).astype(np.complex128, copy=False)
        notes = [*self.notes]
        if len(self.oscillating) < len(self.modes):
            notes.append("dropped the m = 0 modes, which carry the memory")
        elif any(m == 0 for _, m in self.modes):
            notes.append("took the memory out of the m = 0 modes")
        notes.append(f"seen from inclination {inclination:g} and azimuth {azimuth:g}")
        return Waveform(self.times, strain, self.peak_time, tuple(notes))

    def modes_at(self, times: NDArray[np.float64]) -> dict[Label, NDArray[np.complex128]]:
        """The `oscillating` modes at `times`, and zero outside the file's span."""
        inside = (self.times[0] <= times) & (times <= self.times[-1])
        modes = np.stack(list(self.oscillating.values()))
        resampled = interpolate(self.times, modes, times, FINE_TAPS) * inside
        return dict(zip(self.oscillating, resampled, strict=True))


def check_modes(times: NDArray[np.float64], modes: Modes) -> None:
    if not modes.keys() & {(2, 2), (2, -2)}:
        raise ValueError("it has no (2,2) mode")
    if wrong := [(ell, m) for ell, m in modes if ell < max(2, abs(m))]:
        raise ValueError(f"the strain has no mode (l, m) = {wrong[0]}")
    check_series(times, np.asarray(sum(np.abs(mode) ** 2 for mode in modes.values())))


def check_length(samples: int) -> None:
    if not MIN_SAMPLES <= samples <= MAX_SAMPLES:
        raise ValueError(
            f"it has too {'few' if samples < MIN_SAMPLES else 'many'} samples, {samples:,}: "
            f"the limit for one waveform is {MAX_SAMPLES:,}"
        )


def check_size(what: str, *factors: int) -> None:
    """Refuse what would take the product of the `factors` in bytes."""
    if (size := math.prod(map(int, factors))) > MAX_BYTES:
        raise ValueError(
            f"{what} would take {size:,} bytes: the limit for what is read whole is {MAX_BYTES:,}"
        )


def check_mode_count(modes: int, samples: int) -> None:
    check_length(samples)
    check_size(f"its {modes:,} modes of {samples:,} samples", modes, samples, 16)


def check_series(
    times: NDArray[np.float64], strain: NDArray[Any], place: Place = "sample {}".format
) -> None:
    """Refuse a series that is no waveform. `place` names a sample in the file's own terms."""
    check_length(len(times))
    if not (finite := np.isfinite(times) & np.isfinite(strain)).all():
        raise ValueError(f"{place(int(finite.argmin()))} holds NaN or infinity")
    if (stalled := np.diff(times) <= 0).any():
        raise ValueError(stall(times, int(stalled.argmax()), place))
    if not strain.any():
        raise ValueError("its strain is all zeros")
