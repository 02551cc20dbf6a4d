"""Stored modes -> a `Sight` from a random direction, with the changes that make a model robust."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gwkernels.tasks import distortions
from gwkernels.tasks.base import NonNegative, Share
from gwkernels.tasks.draws import Draws
from gwkernels.tasks.rows import BinaryRows
from gwkernels.tasks.sight import Sight, envelopes_of
from gwkernels.waveforms.modes import Label
from gwkernels.waveforms.rotations import compose, inverse, phasor
from gwkernels.waveforms.shards import Header

# The spans in which a row's strength is log-uniform, for `distort`, `roughen` and `extract`.
_DISTORTED, _ROUGH, _EXTRACTED = (0.1, 1.0), (1.0, 6.0), (0.3, 4.0)
_MODE_ERROR = 0.1  # relative, on each mode but the (2,2), and at most for a strength of 2
_ECCENTRICITY = 1.5e-3  # for a strength of 1
_LEFT_ECCENTRICITY = (1e-3, 2.5e-2)  # of `extract`
_LONE_DETUNING = 0.25  # of `detune`
_TOP = 5


@dataclass(frozen=True)
class View:
    """Which modes are seen, and from where. Empty means all modes, or random directions."""

    modes: tuple[tuple[int, int], ...] = ()
    inclinations: tuple[float, ...] = ()
    edge_on: Share = 0.0


@dataclass(frozen=True)
class Augment:
    """The shares of rows that get each change, and the rms of a shift in M."""

    quadrupole_only: Share = 0.0
    drop_modes: Share = 0.0
    distort: Share = 0.0
    roughen: Share = 0.0
    detune: Share = 0.0
    extract: Share = 0.0
    one_polarisation: Share = 0.0
    shift: Share = 0.0
    shift_size: NonNegative = 1.5


@dataclass(frozen=True)
class Projector:
    """Draws a direction and the changes to the modes of each binary. Its task applies `shift`."""

    view: View
    augment: Augment

    def check(self, dataset: Path, header: Header) -> None:
        if missing := sorted({(2, 2), *self.view.modes} - set(header.labels)):
            raise ValueError(f"{dataset} has no mode {missing[0]}: it has {header.labels}")

    def __call__(self, binaries: BinaryRows, draws: Draws) -> Sight:
        count, augment = len(binaries), self.augment
        strength = torch.where(
            draws.chance(augment.roughen, count, 1),
            draws.log_uniform(_ROUGH, count, 1),
            draws.log_uniform(_DISTORTED, count, 1) * draws.chance(augment.distort, count, 1),
        )
        rough, eccentricity = strength > _ROUGH[0], _ECCENTRICITY * strength
        if near := round(augment.extract * count):
            # The first rows may be one polarisation, and a task may spoil the last.
            rows = slice(first := (count - near) // 2, first + near)
            strength[rows], rough[rows] = draws.log_uniform(_EXTRACTED, near, 1), False
            eccentricity[rows] = draws.log_uniform(_LEFT_ECCENTRICITY, near, 1)
            binaries = distortions.extract(binaries, rows, draws)
        view = self._rotors(count, draws)[:, None]
        if binaries.tilt is not None:
            view = compose(inverse(binaries.tilt.mT), view)
        modes = self._modes(binaries.amplitudes, binaries.labels, strength, draws)
        envelopes = envelopes_of(modes, view, max(_TOP, *(m for _, m in modes)))
        nodes, phase = binaries.nodes, binaries.phase
        if augment.distort or augment.roughen or near:
            flaws = strength, rough, eccentricity
            phase = distortions.distort(nodes.float(), phase, envelopes, *flaws, draws)
        if augment.detune:
            detuning = _LONE_DETUNING * draws.chance(augment.detune, count, 1)
            distortions.detune(binaries.phase, envelopes, detuning, draws)
        if near:
            distortions.drift(nodes.float(), envelopes[rows], draws)
        if alone := round(augment.one_polarisation * count):
            turned = envelopes[:alone] * phasor(draws.angle(alone, 1, 1))
            envelopes[:alone] = (turned + turned.flip(1).conj()) / 2
        return Sight(nodes, binaries.taps, phase, envelopes)

    def _rotors(self, count: int, draws: Draws) -> Tensor:
        half, azimuth = draws.uniform((-1, 1), count).acos() / 2, draws.angle(count)
        if angles := self.view.inclinations:
            chosen, azimuth = draws.integers(len(angles), count), 0 * azimuth
            for index, angle in enumerate(angles):
                half = torch.where(chosen == index, math.radians(angle) / 2, half)
        half = torch.where(draws.chance(self.view.edge_on, count), math.pi / 4, half)
        turn = phasor(azimuth / 2)
        return torch.stack([half.cos() * turn.conj(), half.sin() * turn], 1)

    def _modes(
        self, amplitudes: Tensor, labels: tuple[Label, ...], strength: Tensor, draws: Draws
    ) -> dict[Label, Tensor]:
        """Those that are seen, with their mirrors. A mode and its mirror change alike."""
        count, pairs = len(amplitudes), sorted({(ell, abs(m)) for ell, m in labels})
        factors = 1 + _MODE_ERROR * strength.clamp(max=2) * draws.complex_normal(count, len(pairs))
        dropped = draws.chance(self.augment.drop_modes, count, 1) & draws.chance(
            0.5, *factors.shape
        )
        factors = factors * ~(dropped | draws.chance(self.augment.quadrupole_only, count, 1))
        modes = {}
        for (ell, m), mode in zip(labels, amplitudes.unbind(1), strict=True):
            pair = ell, abs(m)
            if self.view.modes and pair not in self.view.modes:
                continue
            if pair != (2, 2) and self.augment != Augment():
                factor = factors[:, pairs.index(pair), None]
                mode = mode * (factor if m > 0 else factor.conj() if m else factor.real)
            modes[ell, m] = mode
            if (ell, -m) not in labels:
                mirror = mode.conj_physical()
                modes[ell, -m] = mirror.neg_() if ell % 2 else mirror
        return modes
