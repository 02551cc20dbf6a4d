"""Taking the memory out of a simulation's m = 0 modes, for the models of strain.

While the orbit's axis is z, those modes hold little else. A tilted orbit puts a part of its (2,2)
mode there too, which must stay: at 30 degrees that is 15% of its amplitude.
"""

import numpy as np
from numpy.typing import NDArray

from gwkernels.waveforms.modes import Modes

# A tilt of b radians gives the l = 2 modes an asymmetry of about 2 b^2 of their power. Below this,
# it has put under 1e-3 of the amplitude in the (2,0) mode.
_TILTED = 2e-3
_CYCLE = 2 * np.pi
_FEWEST_CYCLES = 4


def without_memory(modes: Modes) -> Modes:
    """The modes with m != 0 and, if the orbit is tilted, what oscillates in the others."""
    turning = {(ell, m): mode for (ell, m), mode in modes.items() if m}
    if len(turning) == len(modes) or not _tilted(turning):
        return turning
    phase = _phase([mode for (ell, _), mode in turning.items() if ell == 2])
    if phase[-1] < _FEWEST_CYCLES * _CYCLE:
        return turning
    return {
        (ell, m): mode if m else mode - _slow(phase, mode).astype(mode.dtype)
        for (ell, m), mode in modes.items()
    }


def _tilted(modes: Modes) -> bool:
    pairs = [(modes[2, m], modes[2, -m].conj()) for m in (1, 2) if {(2, m), (2, -m)} <= {*modes}]
    odd, even = (sum(_power(np.diff(a + sign * b)).sum() for a, b in pairs) for sign in (-1, 1))
    return bool(odd > _TILTED * even)


def _phase(quadrupole: list[NDArray[np.complexfloating]]) -> NDArray[np.float64]:
    """Roughly that of the (2,2) mode in the orbital axes. It rises from zero."""
    change = sum(_power(np.diff(mode)) for mode in quadrupole)
    level = sum(_power(mode[1:] + mode[:-1]) for mode in quadrupole)
    return np.append(0, 2 * np.arctan2(np.sqrt(change), np.sqrt(level)).cumsum())


def _slow(phase: NDArray[np.float64], mode: NDArray[np.complexfloating]) -> NDArray[np.complex128]:
    """Its mean over a cycle, taken twice. That goes on as a line over the first and last cycle."""
    slow = mode.astype(np.complex128)
    for _ in range(2):
        area = np.append(0, ((slow[1:] + slow[:-1]) * (np.diff(phase) / 2)).cumsum())
        after, before = (np.interp(phase + x * _CYCLE / 2, phase, area) for x in (1, -1))
        slow = (after - before) / _CYCLE
    for edge, outwards in ((_CYCLE, -1), (phase[-1] - _CYCLE, 1)):
        last, inner = np.interp([edge, edge - outwards * _CYCLE], phase, slow)
        beyond = (phase - edge) * (outwards / _CYCLE)
        slow = np.where(beyond > 0, last + (last - inner) * beyond, slow)
    return slow


def _power(values: NDArray[np.complexfloating]) -> NDArray[np.float64]:
    """In double precision, in which no physical amplitude vanishes when it is squared."""
    power: NDArray[np.float64] = np.square(np.abs(values), dtype=np.float64)
    return power
