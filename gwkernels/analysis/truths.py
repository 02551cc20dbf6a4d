"""A dataset's or a simulation's binaries as the truth: their parameters, and modes at any time."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gwkernels.analysis.domains import Values, traits_of
from gwkernels.analysis.selection import Selection
from gwkernels.forecasting.modes.domain import SHORTEST
from gwkernels.model.config import ModelConfig
from gwkernels.waveforms.binaries import Binaries
from gwkernels.waveforms.interpolation import FINE_TAPS, interpolate
from gwkernels.waveforms.modes import Modes
from gwkernels.waveforms.parameters import ALIGNED, PRECESSING, named_columns
from gwkernels.waveforms.readers import Simulation
from gwkernels.waveforms.readers.metadata import Metadata

RUNG_DOWN_TIME = 60.0
"""A simulation may end this long after its peak, in M."""


class Group(NamedTuple):
    """Binaries that share their modes and length. Times are in M from the peak."""

    names: list[str]
    parameters: Values
    """(binaries, 3): q, and both spins along z. Here and below, NaN where unknown."""
    traits: Values
    """(binaries, 3), as in `TRAITS`."""
    remnants: Values
    """(binaries, 4): the mass, and the spin in the modes' axes."""
    simulated: bool
    modes: Callable[[slice, Values], Modes] | str
    """Some of the binaries, and times -> each mode as (binaries, samples). Or why there is none."""
    start: float = np.nan
    end: float = np.nan
    """The modes are zero after this."""


def needed_span(config: ModelConfig, selection: Selection) -> tuple[float, float]:
    """The least that a truth must cover."""
    if selection.completes:
        return selection.cuts[1] - SHORTEST, RUNG_DOWN_TIME
    times = config.times
    return times[config.input_length - config.min_input_length], min(times[-1], RUNG_DOWN_TIME)


def shard_group(name: str, binaries: Binaries, needed: tuple[float, float]) -> Group:
    def columns(*wanted: str) -> Values:
        return named_columns(binaries.parameters, binaries.parameter_names, wanted)

    q, eccentricity = columns("q", "eccentricity").T
    traits = traits_of(q, columns(*PRECESSING[1:]).reshape(-1, 2, 3), eccentricity)
    remnants = np.full((len(q), 4), np.nan) if binaries.remnant is None else binaries.remnant
    # A source that stops within the axis is stored as zeros from there on.
    made = binaries.times[binaries.amplitudes.any(1).all(0)]
    start, end = binaries.times[0], made.max(initial=0)
    if reason := _too_short(start, end, needed):
        raise ValueError(f"{name} cannot be scored with this model: {reason}")
    return Group(
        [f"{name}, binary {index}" for index in range(len(binaries))],
        columns(*ALIGNED),
        traits,
        remnants,
        False,
        lambda part, times: binaries[part].modes(times),
        start,
        end,
    )


def simulation_group(
    name: str, simulation: Simulation, config: ModelConfig, needed: tuple[float, float]
) -> Group:
    """A model of modes gets all modes, and a strain model gets them without their memory."""
    parameters = np.array([simulation.parameters or (np.nan,) * 3])
    known = _traits(simulation.metadata), _remnant(simulation.metadata)
    group = Group([name], parameters, *known, True, "it does not hold a merger")
    if (peak := simulation.peak_time) is None:
        return group
    if config.task == "strain" and not config.frame:  # such weights know one sign only
        simulation = simulation.in_lal_sign()
    modes = simulation.modes if config.task == "modes" else simulation.oscillating
    if config.task == "modes":
        try:
            peak = simulation.peak_of_all_modes()
        except ValueError as error:
            return group._replace(modes=str(error))
    nodes = simulation.times - peak
    if reason := _too_short(nodes[0], nodes[-1], needed):
        return group._replace(modes=reason)
    stack = cache(lambda: np.stack(list(modes.values()))[:, None])

    def resampled(_: slice, times: Values) -> Modes:
        values = interpolate(nodes, stack(), times, FINE_TAPS) * (times <= nodes[-1])
        return dict(zip(modes, values, strict=True))

    return group._replace(modes=resampled, start=nodes[0], end=nodes[-1])


def _too_short(start: float, end: float, needed: tuple[float, float]) -> str:
    if start <= needed[0] and end >= needed[1]:
        return ""
    spans = f"{start:.0f}..{end:.0f} M about its peak, not {needed[0]:g}..{needed[1]:g} M"
    return f"it is too short: it covers {spans}"


def _traits(metadata: Metadata) -> Values:
    eccentricity = np.array([metadata.eccentricity], float)
    if metadata.masses is None or metadata.spins is None:
        return np.array([[np.nan, np.nan, *eccentricity]])
    order = np.argsort(-metadata.masses)
    heavy, light = metadata.masses[order, None]
    spins = metadata.spins[None, order]
    return traits_of(heavy / light, spins, eccentricity, metadata.orbital_axis)


def _remnant(metadata: Metadata) -> Values:
    spin = (None,) * 3 if metadata.remnant_spin is None else metadata.remnant_spin
    return np.array([[metadata.remnant_mass, *spin]], float)
