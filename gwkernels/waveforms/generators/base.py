"""The interface of a waveform source, and what the sources share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gwkernels.waveforms.binaries import DEFAULT_START, LONGEST_STEP, RUNG_DOWN, time_axis
from gwkernels.waveforms.grid import SOLAR_MASS_SECONDS
from gwkernels.waveforms.modes import Label, Modes, labels_up_to, stacked
from gwkernels.waveforms.parameters import ALIGNED, GENERIC

# Fine enough to place the peak and to resolve the (5,5) ringdown, which a 2 M step aliases.
FINE_STEP = 0.5
# Some sources want physical units. The modes do not depend on the mass that is chosen.
NOMINAL_MASS = 50.0
SECONDS_PER_M = NOMINAL_MASS * SOLAR_MASS_SECONDS

# The leading-order chirp time is too long at high aligned spin; this covers that for q <= 8 and
# spins up to 0.8.
_DURATION_MARGIN = 1.3
_KINK_NODES = np.append(np.arange(-24, 10, 0.5), np.arange(-8, 2, 0.25))


class Run(NamedTuple):
    """One binary as a source makes it."""

    times: NDArray[np.float64]
    """In M, from the source's own origin."""
    modes: Modes
    """r h_lm / M with LAL's sign, in the order of the source's labels."""
    remnant: Sequence[float] = (np.nan,) * 4
    """Its share of the total mass, and its spin in the fixed axes."""
    tilt: NDArray[np.complex128] | None = None
    """(2, samples): the rotor of the axes that the modes are in, if the binary precesses."""
    parameters: Sequence[float] | None = None
    """Those that it has, if they can only be aimed at."""


class Source(ABC):
    """A model of binaries."""

    package: str
    """The distribution that computes it."""
    parts: tuple[type["Source"], ...] = ()
    """The sources that it is made from, if it has no package of its own."""
    helpers: tuple[str, ...] = ("lalsimulation", "lalinference")
    """The modules of lalsuite that it needs, if only for `fits`."""
    preparation: tuple[str, ...] = ()
    """The commands without which pip cannot build its package."""
    labels: tuple[Label, ...]
    """Its modes in the orbital axes."""
    names: tuple[str, ...] = ALIGNED
    """Its parameters."""
    limits = GENERIC
    start = DEFAULT_START
    """A dataset's first time, unless another is asked for."""
    earliest = -np.inf
    """The earliest that can be asked for."""
    rung_down = RUNG_DOWN
    """It must reach this time after the peak, in M."""
    longest_step = LONGEST_STEP
    """Between stored nodes, in M."""
    kinked = False
    """Whether its axes turn abruptly where its ringdown is attached, just before the peak."""

    @classmethod
    def nodes(cls, start: float, end: float) -> NDArray[np.float64]:
        """The time axis that holds its modes to a mismatch of 1e-7."""
        if start < cls.earliest:
            raise ValueError(
                f"{cls.__name__} cannot start before {cls.earliest:g} M, got {start:g} M"
            )
        axis = time_axis(start, end, cls.longest_step)
        return np.union1d(axis, _KINK_NODES) if cls.kinked else axis

    def warm_up(self) -> None:  # noqa: B027
        """What one process must do before several use it."""

    @abstractmethod
    def __call__(self, binary: Sequence[float], start: float) -> Run:
        """Make a binary's waveform, from at least `-start` before its peak."""


def mirrored(labels: Sequence[Label]) -> tuple[Label, ...]:
    return (*labels, *((ell, -m) for ell, m in labels))


def starting_frequency(q: float, start: float) -> float:
    """Return an orbital frequency, times M, that the binary has before the time `start`."""
    eta = q / (1 + q) ** 2
    return float(0.11 * (5 / (_DURATION_MARGIN * -start * eta)) ** 0.375)


def aligned_frequency(q: float, start: float) -> float:
    """The same for a circular binary with aligned spins: the margin is too small for less time."""
    return starting_frequency(q, min(start, DEFAULT_START))


def in_orbital_axes(modes: Modes, labels: Sequence[Label]) -> tuple[Modes, NDArray[np.complex128]]:
    """Finely sampled modes in fixed axes -> some of them in axes that follow the orbit's plane.

    Also returns those axes' tilt.
    """
    import torch

    from gwkernels.waveforms.orbit import orbital_axis, transported
    from gwkernels.waveforms.rotations import inverse, turn_modes

    top = max(ell for ell, _ in labels)
    fixed = torch.from_numpy(stacked(modes, top))
    unit = fixed[:, :5] / fixed[:, :5].norm(dim=1, keepdim=True).clamp(min=1e-300)
    axis = orbital_axis(unit[1:], unit[:-1])
    # A ringdown may turn the other way, and the axes must not flip with it.
    axis[1:] *= torch.where((axis[1:] * axis[:-1]).sum(1) < 0, -1, 1).cumprod(0)[:, None]
    tilt = transported(torch.cat([axis[:1], axis]))
    turned = dict(zip(labels_up_to(top), turn_modes(inverse(tilt), fixed).numpy().T, strict=True))
    return {label: turned[label] for label in labels}, tilt.numpy().T
