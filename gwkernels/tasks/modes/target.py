"""The truth that a forecast of modes is trained towards, and its errors against it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gwkernels.tasks.modes.merger import TOP, Merger
from gwkernels.waveforms.overlap import power_of
from gwkernels.waveforms.rotations import compose, inverse, phasor, turn_modes

_SMALL_DRIFT = 0.25  # of a rotor: half a radian


class Target(NamedTuple):
    """Each row's truth. Rotors and amplitudes count from its anchor's."""

    given: Tensor
    """The time to the peak as the network is told it, or NaN."""
    placed: Tensor
    """The same as its splines are told it. The truth there spares them the estimate's errors."""
    time_to_peak: Tensor
    taught: Tensor
    """Whether the forecast learns from it."""
    judged: Tensor
    """How much the error estimate does."""
    log_amplitude: Tensor
    remnant: Tensor
    """(B, 4), NaN if it is not known."""
    times: Tensor
    weights: Tensor
    """(B, k): each sample's share of the forecast's power."""
    rotor: Tensor
    log_size: Tensor
    """(B, k): of the norm of the modes."""
    modes: Tensor
    """(B, k, modes) of norm one, in the axes of `rotor`."""
    frequency: Tensor
    counted: Tensor
    """(B, 1, modes): how much each mode's error counts."""


class Errors(NamedTuple):
    """(B,) each, with the two peaks aligned, and averaged over all directions."""

    whole: Tensor
    """The mismatch."""
    along: Tensor
    """The part of it that a shift in time would remove, to first order."""
    ringdown: Tensor
    """The same as `whole`, but with every sample counting equally."""
    guide: Tensor
    """How far the axes drift from the true ones, which still pulls on errors of many radians."""
    shifted: Tensor
    """The mismatch at the best shift in time, also for errors of radians. It has no gradient."""


def errors(merger: Merger, target: Target) -> Errors:
    rotor, level, modes = merger.at(target.times)
    astray = compose(inverse(target.rotor), rotor)
    modes = turn_modes(astray, modes)
    # Size and shape are compared apart, or a doubtful phase would shrink the amplitude.
    size = (power_of(modes) * target.counted).sum(2).sqrt()
    unit = modes * (merger.anchor.amplitude.sign()[:, None] / size)[..., None]
    shape, swell = unit - target.modes, level + size.log() - target.log_size
    squared = (power_of(shape) * target.counted).sum(2) + swell.square()
    orders = torch.cat([torch.arange(-n, n + 1, device=modes.device) for n in range(2, TOP + 1)])
    slope = target.modes * (orders * target.counted * target.frequency[..., None])
    shift = ((shape * slope.conj()).imag.sum(2) * target.weights).sum(1)
    along = shift.square() / (power_of(slope).sum(2) * target.weights).sum(1)
    drift = (power_of(astray - astray[:, :1]).sum(2) + 1e-6).sqrt()
    guide = ((drift - _SMALL_DRIFT).relu() * target.weights).sum(1)
    whole, shifted = (squared * target.weights).sum(1) / 2, _shifted(unit, swell, orders, target)
    return Errors(whole, along / 2, squared.mean(1) / 2, guide, shifted)


@torch.no_grad()
def _shifted(unit: Tensor, swell: Tensor, orders: Tensor, target: Target) -> Tensor:
    """A shift is linear in the orbital phase and the log size, where it is not in the modes."""
    products = unit[..., :5] * target.modes[..., :5].conj()
    lead = (products[..., 4] + products[..., 0].conj()).angle()
    steps = (lead.diff(prepend=0 * lead[:, :1]) + math.pi).remainder(2 * math.pi) - math.pi
    lead = steps.cumsum(1) / 2
    rest = power_of(unit * phasor(-orders * lead[..., None]) - target.modes) * target.counted
    order = (power_of(target.modes) * target.counted * orders.square()).sum(2).sqrt()
    growth = target.log_size.diff() / target.times.diff().clamp(min=1e-3)
    error = torch.stack([order * lead, swell])
    slope = torch.stack([-order * target.frequency, torch.cat([growth[:, :1], growth], 1)])
    shift = (error * slope * target.weights).sum((0, 2)) / (slope**2 * target.weights).sum((0, 2))
    squared = (error - shift[:, None] * slope).square().sum(0) + rest.sum(2)
    return -(-(squared * target.weights).sum(1) / 2).expm1()
