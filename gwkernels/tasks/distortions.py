"""The flaws that set other codes' waveforms apart from a teacher's, on a `Sight`'s nodes.

Envelopes are (rows, 2 top + 1, nodes), and are changed in place. Sizes are (rows, 1).
"""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from gwkernels.tasks import extraction
from gwkernels.tasks.draws import Draws
from gwkernels.tasks.rows import BinaryRows
from gwkernels.waveforms.modes import Label
from gwkernels.waveforms.rotations import normalised, phasor

# For a strength of 1.
_STRAY_MODES = 4e-3  # relative to the (2,2) mode, at each m
_WANDER = (1.5e-3, 4e-3)  # of the phase and the log amplitude, at each of three paces
# Of the m = 1 modes' frequency, in so many of the rough rows. Frequency-domain models have it.
_DETUNING, _DETUNED_SHARE = 0.06, 0.35
_RADIAL_FREQUENCY = (0.6, 0.9)  # over the orbital one
# Of a run at a finite radius. All are relative, and log-uniform in these spans.
_TILT_WANDER, _DRIFT, _CLOCK_ERROR = (5e-3, 0.1), (1e-3, 4e-2), (1e-3, 1.5e-2)


def distort(
    nodes: Tensor,
    phase: Tensor,
    envelopes: Tensor,
    strength: Tensor,
    rough: Tensor,
    eccentricity: Tensor,
    draws: Draws,
) -> Tensor:
    """Give `envelopes` what sets a simulation apart from a model, and return the new phase."""
    count, top = len(phase), envelopes.shape[1] // 2
    # A stray mode is as polarised as the (2,2), so that edge-on rows stay linear.
    stray = (_STRAY_MODES * strength * draws.complex_normal(count, top + 1))[..., None]
    direct, mirror = envelopes[:, top + 2, None].clone(), envelopes[:, top - 2, None].clone()
    envelopes[:, top:].addcmul_(stray, direct)
    envelopes[:, : top + 1].addcmul_(stray.flip(1).conj(), mirror)

    detuned = draws.chance(_DETUNED_SHARE, count, 1) & rough
    detune(phase, envelopes, _DETUNING * strength * detuned, draws)

    waves = _slow_waves(nodes)
    slip, swell = (size * strength * draws.normal(count, len(waves)) @ waves for size in _WANDER)
    anomaly = draws.uniform(_RADIAL_FREQUENCY, count, 1) * phase + draws.angle(count, 1)
    envelopes *= (1 + swell + 1.5 * eccentricity * anomaly.cos()).to(envelopes.dtype)[:, None]
    return phase + slip + 2 * eccentricity * anomaly.sin()


def detune(phase: Tensor, envelopes: Tensor, detuning: Tensor, draws: Draws) -> None:
    top, slipping = envelopes.shape[1] // 2, phasor(detuning * draws.normal(len(phase), 1) * phase)
    envelopes[:, top + 1] *= slipping
    envelopes[:, top - 1] *= slipping.conj()


def extract(binaries: BinaryRows, rows: slice, draws: Draws) -> BinaryRows:
    """Make some rows like short simulations whose waves were read at a finite radius."""
    count, nodes = rows.stop - rows.start, binaries.nodes.float()
    radii = draws.log_uniform(extraction.INVERSE_RADII, count, 1)
    (lag, dimming), period = extraction.lag_and_dimming(radii, draws), extraction.radian_time(nodes)
    lags = _mode_lags(binaries.labels, draws.device) * (lag * period)[:, None]
    amplitudes, phase = binaries.amplitudes.clone(), binaries.phase.clone()
    amplitudes[rows] *= phasor(lags) * (dimming * period.square()).exp()[:, None]
    rate = phase[rows].diff() / nodes.diff()
    clock = draws.log_uniform(_CLOCK_ERROR, count, 1) * draws.normal(count, 1).sign()
    phase[rows] += clock * nodes * torch.cat([rate[:, :1], rate], 1) - lag * period / 2
    if (tilt := binaries.tilt) is not None:
        tilt, waves = tilt.clone(), _slow_waves(nodes)
        sizes = 0.6 * draws.log_uniform(_TILT_WANDER, count, 1)
        opening, azimuth = (sizes * draws.normal(count, len(waves)) @ waves for _ in range(2))
        tilt[rows, 1] *= opening.exp() * phasor(azimuth)
        tilt[rows] = normalised(tilt[rows].mT).mT
    return replace(binaries, phase=phase, amplitudes=amplitudes, tilt=tilt)


def drift(nodes: Tensor, envelopes: Tensor, draws: Draws) -> None:
    """Add what is slower than the orbit."""
    count, top = len(envelopes), envelopes.shape[1] // 2
    size = draws.log_uniform(_DRIFT, count, 1) * envelopes[:, top - 2 : top + 3 : 4].abs().sum(1)
    rates = extraction.DRIFT_FREQUENCY * draws.uniform((-1, 1), count, 3, 1) ** 3
    envelopes[:, top] += size * (phasor(rates * nodes) * draws.complex_normal(count, 3, 1)).sum(1)


def _slow_waves(nodes: Tensor) -> Tensor:
    log_left = (30 - nodes.clamp(max=0)).log()
    turns = torch.stack([0.7 * log_left, 1.4 * log_left, 2.8 * log_left])
    return torch.cat([turns.cos(), turns.sin()])


@cache
def _mode_lags(labels: tuple[Label, ...], device: torch.device) -> Tensor:
    return torch.tensor(extraction.mode_lags(labels)[:, None], dtype=torch.float32, device=device)
