"""Stored binaries -> what a user might bring: cut anywhere, and a little unlike their generator."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gwkernels.tasks import extraction
from gwkernels.tasks.base import Share
from gwkernels.tasks.draws import Draws
from gwkernels.tasks.modes.lags import as_tensors
from gwkernels.tasks.modes.merger import TOP
from gwkernels.tasks.rows import BinaryRows
from gwkernels.tasks.stencil import Stencil
from gwkernels.waveforms.modes import Label, labels_up_to
from gwkernels.waveforms.rotations import about_z, compose, normalised, phasor, turn_modes

_LABELS = labels_up_to(TOP)
_TAPS = 6

# What sets a simulation apart from a model. Each size is drawn evenly in its logarithm, from the
# span for a distorted row, for a rough one, or for one that this flaw spoils.
_SIZES = {
    "phase": ((1e-4, 6e-3), (2e-3, 3e-2), (3e-2, 0.5)),
    "amplitude": ((3e-4, 1e-2), (3e-3, 4e-2), None),
    "precession": (None, (5e-3, 1e-1), None),
    "eccentricity": ((3e-5, 8e-3), (5e-4, 2.5e-2), (2.5e-2, 0.15)),
    "modes": ((3e-3, 0.15), (1e-2, 0.2), None),
    "asymmetry": (None, (3e-2, 0.3), None),
    "stray": ((3e-5, 3e-3), (2e-4, 1e-2), (1e-2, 0.2)),
    "drift": (None, (2e-4, 2e-2), None),
    "noise": ((1e-6, 1e-4), (1e-5, 3e-3), (3e-3, 1e-1)),
    "inverse radius": (None, extraction.INVERSE_RADII, None),
    "stretch": (None, (1e-3, 1.5e-2), (0.1, 0.7)),
}
_FAULTS = (*(name for name, spans in _SIZES.items() if spans[2]), "no tilt", "symmetry")
_RADIAL_FREQUENCY = (0.46, 0.64)
# The shares of rough rows that have no asymmetry, and that were extracted at a finite radius.
_ROUGH_SYMMETRIC, _ROUGH_NEAR = 0.2, 0.7


@dataclass(frozen=True)
class Flaws:
    """The shares of rows that get each kind of change."""

    distort: Share = 0.0
    roughen: Share = 0.0
    drop_modes: Share = 0.0
    symmetrise: Share = 0.0
    spoil: Share = 0.0


class Orbit(NamedTuple):
    """At (B, k) times."""

    rotor: Tensor
    modes: Tensor
    """(B, k, modes) in the orbital axes."""
    phase: Tensor


class Examples:
    """Draws each row's flaws once, and then gives its modes at any times of its own."""

    def __init__(self, binaries: BinaryRows, flaws: Flaws, draws: Draws) -> None:
        self._nodes, self._draws = binaries.nodes, draws
        count, fixed = len(binaries), _constants(draws.device)
        phase, tilt = binaries.phase[..., None], binaries.tilt
        tilt = fixed.upright.expand(count, phase.shape[1], 2) if tilt is None else tilt.mT
        # (rows, nodes, series): the phase rides along as one more complex series.
        self._series = torch.view_as_real(torch.cat([phase, tilt, binaries.amplitudes.mT], 2))
        self._spread = _spread(binaries.labels, draws.device)
        self._last_phase = binaries.phase[:, (self._nodes < 0).sum(0, keepdim=True)]

        self.spoilt = draws.chance(flaws.spoil, count)
        faults = draws.integers(len(_FAULTS), count, 1) == fixed.faults
        faults = faults & self.spoilt[:, None]
        own, (no_tilt, asymmetric) = faults[:, : len(_SIZES)], faults[:, len(_SIZES) :].chunk(2, 1)
        grade = draws.uniform((0, 1), count)
        rough, self.flawed = grade < flaws.roughen, grade < flaws.roughen + flaws.distort
        odds = torch.where(rough, _ROUGH_SYMMETRIC, flaws.symmetrise)
        symmetric = (draws.uniform((0, 1), count) < odds) & ~self.spoilt
        self.simplified = symmetric & ~rough
        """The rows whose truth is too easy, as their one large flaw is to have no odd parts."""

        grades = torch.where(own, 2, rough.long()[:, None])
        low, high = (ends.gather(0, grades) for ends in fixed.log_spans)
        drawn = low.lerp(high, draws.uniform((0, 1), *own.shape)).exp().nan_to_num()
        size = dict(zip(_SIZES, (drawn * (self.flawed[:, None] | own)).split(1, 1), strict=True))

        lost = torch.where(symmetric[:, None], 1, size["asymmetry"] * draws.normal(count, 1))
        self._lost, self._unseen = lost[..., None], torch.where(asymmetric, 1, lost)[..., None]
        sizes = torch.stack([size["phase"], size["amplitude"], *[size["precession"]] * 2], 2)
        self._wander = 0.6 * sizes * draws.normal(count, 6, 4)
        self._eccentricity = size["eccentricity"]
        self._radial = draws.uniform(_RADIAL_FREQUENCY, count, 1)
        self._anomaly = draws.angle(count, 1)
        near = size["inverse radius"] * draws.chance(_ROUGH_NEAR, count, 1)
        self._near, self._dimming = extraction.lag_and_dimming(near, draws)
        self._noise = size["noise"][..., None]
        self._drift = size["drift"][..., None] * draws.complex_normal(count, 2, 21)
        self._drift_rates = extraction.DRIFT_FREQUENCY * draws.uniform((-1, 1), count, 1, 2) ** 3
        self.stretch = (size["stretch"] * (2.0 * draws.chance(0.5, count, 1) - 1)).exp()
        """(B, 1): the factor by which a row's total mass is wrong."""
        self._kept_fixed = (~no_tilt | (fixed.orders.abs() >= 2))[:, None].float()
        self._stray = size["stray"][..., None] * draws.complex_normal(count, 3, 21)

        # A mode and its mirror change alike.
        changes = (size["modes"][..., None] * draws.normal(count, 2, len(_LABELS))) @ fixed.changes
        self._factors = torch.complex(1 + changes[:, :1], changes[:, 1:] * fixed.orders.sign())
        kept = draws.chance(0.65, count, len(_LABELS))[:, fixed.mirrors]
        kept = (kept | draws.chance(0.4, count, 1)) & (
            fixed.ells <= 2 + draws.integers(4, count, 1)
        )
        kept = kept | (fixed.main > 0) | ~draws.chance(flaws.drop_modes, count, 1)
        self.kept = kept[:, None].float()
        """(B, 1, modes): whether the input has each mode of the orbital axes."""

    def truth(self, times: Tensor, top: int = TOP) -> Orbit:
        """At (B, k) float64 times from the peak, with the flaws that go on after the cut."""
        return self._orbit(times, top, self._lost)

    def _orbit(self, times: Tensor, top: int, lost: Tensor) -> Orbit:
        values = Stencil.of(self._nodes, times, _TAPS)(self._series).flatten(2)
        count, fixed = len(labels_up_to(top)), _constants(times.device)
        phase, tilt = values[..., 0], _complex(values[..., 2:6])
        even, odd = self._spread[..., : 2 * count]
        modes = _complex(values[..., 6:] @ (even + odd * (1 - lost)))

        early = times.float()
        left = (30 - early.clamp(max=0)) / 300
        turns = left.log()[..., None] * fixed.paces
        wander = torch.cat([turns.cos(), turns.sin()], 2) @ self._wander
        slip, swell, opening, azimuth = wander.unbind(2)
        # The radial motion slows as the orbit tightens, and stops at the merger.
        anomaly = self._radial * (phase - self._last_phase).clamp(max=0) * left**0.13
        eccentricity, anomaly = self._eccentricity * left**0.4, anomaly + self._anomaly
        period = extraction.radian_time(early)
        near = self._near * period
        phase = phase + slip + 2.3 * eccentricity * anomaly.sin() - near / 2
        gain = (swell + 1.4 * eccentricity * anomaly.cos() + self._dimming * period**2).exp()
        tilt = torch.stack([tilt[..., 0], tilt[..., 1] * opening.exp() * phasor(azimuth)], 2)
        factors = self._factors[..., :count] + near[..., None] * fixed.near_lags[:count]
        rotor = compose(normalised(tilt), about_z(phase))
        return Orbit(rotor, modes * factors * gain[..., None], phase)

    def seen(self, times: Tensor, top: int) -> Tensor:
        """(B, k, modes) in fixed axes, with the flaws of the input too."""
        rotor, modes, phase = self._orbit(times, top, self._unseen)
        count, size = modes.shape[2], modes[..., 4:5].abs()
        carrier = phasor(phase)
        stray = torch.stack([torch.ones_like(carrier), carrier, carrier.conj()], 2) * size
        modes = (modes + stray @ self._stray[..., :count]) * self.kept[..., :count]
        noise = _complex(self._draws.uniform((-0.5, 0.5), *times.shape, 2 * count)) * self._noise
        drift = phasor(times.float()[..., None] * self._drift_rates) @ self._drift[..., :count]
        return (turn_modes(rotor, modes) + (noise + drift) * size) * self._kept_fixed[..., :count]


class _Constants(NamedTuple):
    log_spans: Tensor
    """(2 ends, 3 grades, sizes), NaN where a grade has no such flaw."""
    faults: Tensor
    """For each size, and then the two other faults: its index in `_FAULTS`, or -1."""
    upright: Tensor
    paces: Tensor
    near_lags: Tensor
    ells: Tensor
    orders: Tensor
    main: Tensor
    changes: Tensor
    """Gives each mode but the main ones one part of the complex normal draw of its |m|."""
    mirrors: Tensor


@cache
def _constants(device: torch.device) -> _Constants:
    spans = [[span or (np.nan, np.nan) for span in grades] for grades in _SIZES.values()]
    faults = [_FAULTS.index(x) if x in _FAULTS else -1 for x in (*_SIZES, *_FAULTS[-2:])]
    (ells, orders), mirrors = np.array(_LABELS).T, [_LABELS.index((n, abs(m))) for n, m in _LABELS]
    main = (ells == 2) & (abs(orders) == 2)
    arrays = (
        np.log(spans).T,
        np.array(faults),
        np.array([1, 0j]),
        np.array([0.7, 1.4, 2.8]),
        1j * extraction.mode_lags(_LABELS),
        ells,
        orders,
        main,
        0.5**0.5 * np.eye(len(_LABELS))[:, mirrors] * ~main,
    )
    return _Constants._make([*as_tensors(arrays, device), torch.tensor(mirrors, device=device)])


@cache
def _spread(labels: tuple[Label, ...], device: torch.device) -> Tensor:
    """The real matrices from the stored amplitudes to the even and the odd parts of all modes."""
    spread = np.zeros((len(labels), 2, len(_LABELS), 2))
    for k, (ell, m) in enumerate(labels):
        if ell <= TOP:
            spread[k, :, _LABELS.index((ell, m))] = np.eye(2)
            if (ell, -m) not in labels:
                spread[k, :, _LABELS.index((ell, -m))] = (-1) ** ell * np.diag([1, -1])
    signs = [[(-1) ** ell, -((-1) ** ell)] for ell, _ in _LABELS]
    reflected = spread[:, :, [_LABELS.index((ell, -m)) for ell, m in _LABELS]] * signs
    parts = np.reshape([spread + reflected, spread - reflected], (2, 2 * len(spread), -1)) / 2
    return as_tensors([parts], device)[0]


def _complex(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.contiguous().unflatten(-1, (-1, 2)))
