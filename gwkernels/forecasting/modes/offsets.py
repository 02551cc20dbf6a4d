"""What does not oscillate in an input's modes: constant offsets, and the memory, which grows.

Both are read through a Blackman-Harris window, into which little of the orbit leaks.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gwkernels.arrays import Array, beside, library
from gwkernels.forecasting.completion.samples import thinned
from gwkernels.forecasting.modes.series import ModeSeries, power
from gwkernels.tasks.modes.lags import WINDOW, as_tensors
from gwkernels.waveforms.harmonics import harmonic
from gwkernels.waveforms.modes import labels_up_to
from gwkernels.waveforms.rotations import towards, turn_modes

MEMORY_RATE = (5 / (6 * np.pi)) ** 0.5 / 7
"""For a circular orbit, the (2,0) mode grows at this times |d h_22 / dt|^2, with h as r h / M."""

_HARMONICS = np.array([0.35875, -0.48829, 0.14128, -0.01168])
# An eccentric orbit's (2,0) mode swings slowly, so its growth is read over more input if there is.
_LONGEST = 2400.0
_FLUX_STEP = 6.0


def mean_offset(series: ModeSeries, rows: Any, kept: int) -> Array:
    """(B, modes): the mean over the span that the network reads."""
    columns = _last(series.clock.lags[:kept], WINDOW)
    window, _ = _window(series.clock.lags[columns])
    return series.combine(rows, columns, window, series.top)


def growth(series: ModeSeries, rows: Any, kept: int, scale: Array) -> tuple[Array, Array]:
    """The (B, 5) mean slope of the l = 2 modes, and the (B,) mean of |d h_22 / dt|^2.

    The modes are first multiplied by the (B,) `scale`.
    """
    columns = _last(series.clock.lags[:kept], _LONGEST)
    lags = series.clock.lags[columns]
    window, slope = _window(lags)
    few = thinned(lags, _FLUX_STEP)
    changes = library(scale).diff(series.quadrupole(rows, columns.start + few)) * scale[:, None]
    weights = np.add.reduceat(window, few)[:-1] / (2 * np.diff(lags[few]) ** 2)
    flux = power(changes) @ beside(scale, weights)
    return series.combine(rows, columns, slope, 2) * scale[:, None], flux


def memory_rate(news: Tensor) -> Tensor:
    """The rate of the memory's modes, from the (..., modes) rate of r h / M, in any axes.

    Each is sqrt((l - 2)! / (l + 2)!) times that multipole of the flux (Favata, arXiv:0812.0069).
    """
    seen, multipoles = _sphere(math.isqrt(news.shape[-1] + 4) - 1, news.device)
    strain = news @ seen
    return (strain * strain.conj()) @ multipoles


@cache
def _sphere(top: int, device: torch.device) -> list[Tensor]:
    """From modes to the strain in enough directions, and from the flux in those to its memory."""
    cosines, weights = np.polynomial.legendre.leggauss(3 * top // 2 + 1)
    azimuths = np.linspace(0, 2 * np.pi, 3 * top + 1, endpoint=False)
    polar, azimuth = (x.reshape(-1) for x in np.meshgrid(np.arccos(cosines), azimuths))
    labels = labels_up_to(top)
    seen = np.array([harmonic(*label, polar, azimuth) for label in labels])
    # The flux along z alone leaves these, and that along another direction the same, turned there.
    along_z = [
        (m == 0) * ((2 * n + 1) / (4 * np.pi) / math.perm(n + 2, 4)) ** 0.5 for n, m in labels
    ]
    plane = np.sin(polar) * np.exp(1j * azimuth)
    rotors = towards(torch.tensor(np.column_stack([plane.real, plane.imag, np.cos(polar)])))
    turned = turn_modes(rotors, torch.tensor(along_z, dtype=torch.complex128)).numpy()
    areas = np.tile(weights, len(azimuths)) * 2 * np.pi / len(azimuths)
    return as_tensors([seen, turned * areas[:, None]], device)


def accumulate(times: Tensor, rates: Tensor) -> Tensor:
    """The integrals of (B, k, modes) rates from the first of (B, k) times."""
    steps = (rates[:, 1:] + rates[:, :-1]) * (times.diff() / 2)[..., None]
    return torch.nn.functional.pad(steps.cumsum(1), (0, 0, 1, 0))


def _last(lags: Array, span: float) -> slice:
    return slice(min(int(np.searchsorted(lags, lags[-1] - span)), len(lags) - 3), len(lags))


def _window(lags: Array) -> tuple[Array, Array]:
    """The weights of a mean, and of a mean slope."""
    frequencies = 2 * np.pi * np.arange(len(_HARMONICS)) / (lags[-1] - lags[0])
    angles, spacing = np.outer(lags - lags[0], frequencies), np.convolve(np.diff(lags), [1, 1])
    window, slope = (
        np.cos(angles) @ _HARMONICS * spacing,
        np.sin(angles) @ (frequencies * _HARMONICS),
    )
    window /= window.sum()
    slope = slope * spacing - window * (slope * spacing).sum()
    return window, slope / (slope @ lags)
