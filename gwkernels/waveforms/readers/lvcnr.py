"""The LVCNR layout (arXiv:1703.01076): each mode's amplitude and phase as a spline's nodes.

`sxs` reads only those files that also hold the optional times, so the splines are evaluated here.
"""

import re
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from gwkernels.waveforms.readers.metadata import FORECAST, Metadata, forecast_note
from gwkernels.waveforms.readers.series import Simulation, check_mode_count
from gwkernels.waveforms.readers.stored import real_array

STEP = 0.5
"""In M: about ten samples to a cycle of the (4,4) ringdown."""
MAX_DEGREE = 9

_AMPLITUDE = re.compile(r"amp_l(\d+)_m(-?\d+)")


def recognises(file: h5py.File) -> bool:
    return isinstance(file.get("amp_l2_m2"), h5py.Group)


def read(file: h5py.File) -> Simulation:
    start, end = _nodes(file["amp_l2_m2"])[0][[0, -1]]
    matches = list(filter(None, map(_AMPLITUDE.fullmatch, file)))
    check_mode_count(len(matches), count := int((end - start) / STEP) + 1)
    times = start + STEP * np.arange(count)
    modes: dict[tuple[int, int], Any] = {}
    for match in matches:
        ell, m = map(int, match.groups())
        amplitude, phase = (_spline(file[f"{x}_l{ell}_m{m}"], times) for x in ("amp", "phase"))
        modes[ell, m] = amplitude * np.exp(1j * phase)
    notes = [f"read LVCNR modes up to l = {max(modes)[0]}, every {STEP:g} M"]
    if (cut := file.attrs.get(f"{FORECAST}_start_time")) is not None:
        notes.append(forecast_note(cut))
    return Simulation(times, modes, tuple(notes), Metadata.of_lvcnr(dict(file.attrs), float(start)))


def _nodes(group: h5py.Group) -> list[NDArray[np.float64]]:
    """A spline's times and values. Older files have other names for them."""
    return [
        real_array(group[name]) for name in (("knots", "data") if "knots" in group else ("X", "Y"))
    ]


def _spline(group: h5py.Group, times: NDArray[np.float64]) -> NDArray[np.float64]:
    from scipy.interpolate import make_interp_spline

    if not 0 <= (degree := int(real_array(group["deg"]))) <= MAX_DEGREE:
        raise ValueError(f"its {group.name} has degree {degree}: the limit is {MAX_DEGREE}")
    spline = make_interp_spline(*_nodes(group), k=degree)
    values: NDArray[np.float64] = np.nan_to_num(spline(times, extrapolate=False))
    return values
