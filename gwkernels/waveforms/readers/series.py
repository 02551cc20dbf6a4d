"""One waveform as a file holds it: strain from one direction, or modes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gwkernels.waveforms.modes import Label, Modes, peak_time, project

MAX_SAMPLES = 20_000_000
"""The longest single waveform that is read."""
MIN_SAMPLES = 2
RUNG_DOWN = 0.5
"""A maximum of the modes' power is the merger if they end with less than this share of it."""
SPLINE_DEGREE = 5

Parameters = tuple[float, float, float]


@dataclass(frozen=True, eq=False)
class Waveform:
    """Finite strain at increasing times, both in the file's own units."""

    times: NDArray[np.float64]
    strain: NDArray[np.complex128]
    """h_plus - 1j * h_cross."""
    peak_time: float | None = None
    """Where the norm of the modes peaks, if the file has modes and they hold the merger."""
    notes: tuple[str, ...] = ()
    """What was dropped or assumed, for the user."""


@dataclass(frozen=True, eq=False)
class Simulation:
    """Modes at increasing times."""

    times: NDArray[np.float64]
    modes: Modes
    notes: tuple[str, ...] = ()
    parameters: Parameters | None = None
    """The mass ratio and the aligned spins of the heavier and the lighter hole, if known."""

    @classmethod
    def cleaned(
        cls,
        times: NDArray[np.float64],
        modes: Modes,
        notes: tuple[str, ...],
        parameters: Parameters | None = None,
    ) -> "Simulation":
        """Check a file's modes, and drop those with m = 0, which no model was trained on."""
        kept = {(ell, m): mode for (ell, m), mode in modes.items() if m != 0}
        if not kept.keys() & {(2, 2), (2, -2)}:
            raise ValueError("it has no (2,2) mode")
        check_series(times, np.asarray(sum(kept.values())))
        if len(kept) < len(modes):
            notes = (*notes, "dropped the m = 0 modes, which carry the memory")
        return cls(times, kept, notes, parameters)

    @cached_property
    def peak_time(self) -> float | None:
        """Where the norm of the modes peaks, or None if they do not hold the merger."""
        power = np.asarray(sum(np.abs(mode) ** 2 for mode in self.modes.values()))
        if power.argmax() == 0 or power[-1] >= RUNG_DOWN * power.max():
            return None
        return peak_time(self.times, self.modes)

    def waveform(self, inclination: float, azimuth: float) -> Waveform:
        strain = project(self.modes, inclination, azimuth).astype(np.complex128, copy=False)
        view = f"seen from inclination {inclination:g} and azimuth {azimuth:g}"
        return Waveform(self.times, strain, self.peak_time, (*self.notes, view))

    def modes_at(self, times: NDArray[np.float64]) -> dict[Label, NDArray[np.complex128]]:
        """The modes at increasing `times`, and zero outside the file's span."""
        resampled = resample(self.times, np.stack(list(self.modes.values()), 1), times)
        return dict(zip(self.modes, resampled.T, strict=True))


def resample(
    times: NDArray[np.float64], values: NDArray[np.complexfloating], targets: NDArray[np.float64]
) -> NDArray[np.complex128]:
    """Interpolate (samples, ...) `values` to increasing `targets`, with zeros outside `times`."""
    from scipy.interpolate import make_interp_spline

    first, last = np.searchsorted(times, targets[[0, -1]])
    near = slice(max(first - 2 * SPLINE_DEGREE, 0), last + 2 * SPLINE_DEGREE)
    spline = make_interp_spline(times[near], values[near], k=SPLINE_DEGREE)
    resampled: NDArray[np.complex128] = np.nan_to_num(spline(targets, extrapolate=False))
    return resampled


def ordered(mass1: float, mass2: float, spin1: float, spin2: float) -> Parameters:
    """A binary's parameters, with the heavier hole first."""
    (light, spin2), (heavy, spin1) = sorted([(mass2, spin2), (mass1, spin1)])
    return float(heavy / light), float(spin1), float(spin2)


def check_length(samples: int) -> None:
    if not MIN_SAMPLES <= samples <= MAX_SAMPLES:
        raise ValueError(
            f"it has too {'few' if samples < MIN_SAMPLES else 'many'} samples, {samples:,}: "
            f"the limit for one waveform is {MAX_SAMPLES:,}"
        )


def check_series(
    times: NDArray[np.float64],
    strain: NDArray[Any],
    place: Callable[[int], str] = "sample {}".format,
) -> None:
    """Refuse a series that is no waveform. `place` names a sample in the file's own terms."""
    check_length(len(times))
    if not (finite := np.isfinite(times) & np.isfinite(strain)).all():
        raise ValueError(f"{place(int(finite.argmin()))} holds NaN or infinity")
    if (stalled := np.diff(times) <= 0).any():
        at = int(stalled.argmax()) + 1
        verb = "repeat" if times[at] == times[at - 1] else "run backwards"
        raise ValueError(
            f"its times {verb} at {place(at)}: {times[at - 1].item()}, then {times[at].item()}"
        )
    if not strain.any():
        raise ValueError("its strain is all zeros")
