"""The stored form of waveforms: an orbital phase and co-orbital modes on an uneven time axis.

h_lm(t) = amplitude_lm(t) exp(-i m phase(t)), with phase = -arg(h_22) / 2. Both factors are smooth,
also where a mode crosses zero, so a few hundred nodes hold a waveform and it can be evaluated at
any time without aliasing.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gwkernels.waveforms import grid
from gwkernels.waveforms.modes import Label, Modes, peak_time

DEFAULT_START = -5400.0
DEFAULT_END = 150.0
TAPS = 4

# The axis steps by 1 M over the merger, by 2 M around that, and earlier by a share of the time
# left.
_MERGER = (-40.0, 60.0)
_INSPIRAL_END = -120.0
_INSPIRAL_STEP_SHARE = 0.05
_LONGEST_STEP = 64.0
# A source may stop once it is this far past the peak: less than 1e-6 of the ringdown's power is
# left there.
_RUNG_DOWN = 120.0


def time_axis(start: float = DEFAULT_START, end: float = DEFAULT_END) -> NDArray[np.float64]:
    """Return nodes from `start` to `end`, dense where the waveform changes fast."""
    if not (-np.inf < start <= _INSPIRAL_END and _MERGER[1] < end < np.inf):
        raise ValueError(
            f"the time axis must start by {_INSPIRAL_END:g} M and end after {_MERGER[1]:g} M, "
            f"got {start:g}..{end:g} M"
        )
    inspiral = [_INSPIRAL_END]
    while inspiral[-1] > start:
        step = min(-inspiral[-1] * _INSPIRAL_STEP_SHARE, _LONGEST_STEP)
        inspiral.append(inspiral[-1] - step if inspiral[-1] - 1.5 * step > start else start)
    plunge = np.arange(_INSPIRAL_END + grid.STEP, _MERGER[0], grid.STEP)
    ringdown = np.arange(_MERGER[1], end - grid.STEP / 2, grid.STEP)
    return np.concatenate([inspiral[::-1], plunge, np.arange(*_MERGER), ringdown, [end]])


def stencil(
    nodes: NDArray[np.float64], times: NDArray[np.floating], taps: int = TAPS
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The node indices and Lagrange weights that interpolate to `times`: (taps, *times.shape)."""
    first = np.clip(np.searchsorted(nodes, times) - taps // 2, 0, len(nodes) - taps)
    indices = np.add.outer(np.arange(taps), first)
    distances = times - nodes[indices]
    weights = np.ones_like(distances)
    for tap in range(taps):
        for other in range(taps):
            if other != tap:
                weights[tap] *= distances[other] / (distances[other] - distances[tap])
    return indices, weights


def to_coorbital(
    times: NDArray[np.float64], modes: Modes, nodes: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.complex64]]:
    """Re-centre finely sampled modes; return the phase (nodes,) and amplitudes (modes, nodes)."""
    times = times - peak_time(times, modes)
    if times[0] > nodes[0] or times[-1] < min(nodes[-1], _RUNG_DOWN):
        raise ValueError(
            f"the source covers {times[0]:.0f}..{times[-1]:.0f} M, "
            f"not {nodes[0]:g}..{nodes[-1]:g} M"
        )
    indices, weights = stencil(times, np.minimum(nodes, times[-1]))
    phase = -np.unwrap(np.angle(modes[2, 2]))[indices] / 2
    amplitudes = np.stack(
        [mode[indices] * np.exp(1j * m * phase) for (_, m), mode in modes.items()]
    )
    amplitudes = (amplitudes * weights).sum(axis=1) * (nodes <= times[-1])
    phase = (phase * weights).sum(axis=0)
    # Whole orbits are dropped so that the phase is smallest, and float32 most precise, at the
    # merger.
    orbits = np.round(np.interp(0.0, nodes, phase) / (2 * np.pi))
    return phase - 2 * np.pi * orbits, amplitudes.astype(np.complex64)


@dataclass(frozen=True, eq=False)
class Binaries:
    """Waveforms of several binaries on one time axis. Only modes with m >= 0 are held."""

    times: NDArray[np.float64]  # (nodes,) in M
    labels: tuple[Label, ...]
    parameters: NDArray[np.float64]  # (binaries, 3): mass ratio, the heavier's spin, the lighter's
    phase: NDArray[np.float64]  # (binaries, nodes)
    amplitudes: NDArray[np.complex64]  # (binaries, modes, nodes)

    def __len__(self) -> int:
        return len(self.parameters)

    def __getitem__(self, rows: slice | NDArray[np.integer]) -> Self:
        return replace(
            self,
            parameters=self.parameters[rows],
            phase=self.phase[rows],
            amplitudes=self.amplitudes[rows],
        )

    def modes(self, times: NDArray[np.floating] = grid.TIMES) -> dict[Label, NDArray[np.complex64]]:
        """Return each mode as (binaries, samples), at any `times` (samples,) within the axis."""
        if times.min() < self.times[0] or times.max() > self.times[-1]:
            raise ValueError(
                f"the waveforms cover {self.times[0]:g}..{self.times[-1]:g} M, "
                f"not {times.min():g}..{times.max():g} M"
            )
        indices, weights = stencil(self.times, times)
        phase = sum(self.phase.take(i, axis=-1) * w for i, w in zip(indices, weights, strict=True))
        turn = np.exp(-1j * phase).astype(np.complex64)
        turns = [np.ones_like(turn)]
        for _ in range(max(m for _, m in self.labels)):
            turns.append(turns[-1] * turn)
        taps = list(zip(indices, weights.astype(np.float32), strict=True))
        return {
            (ell, m): sum(self.amplitudes[:, k].take(i, axis=-1) * w for i, w in taps) * turns[m]
            for k, (ell, m) in enumerate(self.labels)
        }
