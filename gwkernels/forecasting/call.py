"""One call of `complete`: the caller's types become plain arrays, and the result gets them back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from gwkernels.arrays import Array, dense, is_complex
from gwkernels.forecasting.completion.completer import Completion
from gwkernels.forecasting.inputs import as_clock, as_samples, bad_input
from gwkernels.waveforms.clock import Clock
from gwkernels.waveforms.libraries import TimeSeries

if TYPE_CHECKING:
    from gwkernels.forecasting.modes.completer import ModeCompletion


@dataclass(frozen=True)
class PairCompletion(Completion):
    """For h_plus and h_cross as series. `times` and `strain` are arrays."""

    plus: Any
    """A series of the caller's kind."""
    cross: Any


class Call:
    """Its attributes are the arguments, with times in M or, where there is a mass, in seconds."""

    def __init__(
        self, times: Any, strain: Any, total_mass: Any, peak_time: Any, output_times: Any
    ) -> None:
        self._pair: tuple[TimeSeries, TimeSeries] | None = None
        self._time_unit: Any = None
        self._given: Any  # the strain or the modes as they came, unless they are a pair
        with bad_input():
            self.total_mass = _in_unit(total_mass, "solMass", "total_mass")
            if strain is None and isinstance(times, Mapping):
                self.times, self._given = self._shared_clock(*times.values()), times
            elif (first := TimeSeries.of(times)) is None:
                self._time_unit = times.unit if _is_quantity(times) else None
                self.times, self._given = self._plain_times(times, "times"), strain
            elif strain is None:
                self.times, self._given = self._shared_clock(times), times
            else:
                self.times, self._given = self._shared_clock(times, strain), None
                self._pair = first, _series(strain)
            self.strain = _plain(self._given) if self._pair is None else _combined(*self._pair)
            self.peak_time = self._plain_times(peak_time, "peak_time")
            self.output_times = self._output_clock(output_times)

    def _shared_clock(self, *series: Any) -> Clock:
        clocks = [_series(x).clock() for x in series]
        if not clocks or any(not np.array_equal(x.times, clocks[0].times) for x in clocks):
            raise ValueError("expected series with the same start, step and length")
        if self.total_mass is None:
            raise ValueError(
                "a series has times in seconds, so it needs total_mass, in solar masses"
            )
        return clocks[0]

    def _output_clock(self, times: Any) -> Clock | None:
        if times is None:
            return None
        try:
            if TimeSeries.of(times):
                return self._shared_clock(times)
            return as_clock(self._plain_times(times, "times"))
        except ValueError as error:
            raise ValueError(f"output_times: {error}") from None

    def _plain_times(self, times: Any, name: str) -> Any:
        """A bare number is in the unit of the input's times."""
        if times is not None and self._time_unit is not None and not _is_quantity(times):
            times = np.asarray(times, np.float64) * self._time_unit
        if self.total_mass is None and _is_quantity(times) and times.unit.is_equivalent("s"):
            raise ValueError(f"{name} has the unit {times.unit}, so total_mass is needed")
        return _in_unit(times, self._unit, name)

    @property
    def _unit(self) -> str:
        return "" if self.total_mass is None else "s"

    def completion(self, result: Completion) -> Completion:
        if self._pair is not None:
            clock, strain = self._clock(result), result.strain
            plus, cross = map(
                lambda x, part: x.like(part.copy(), clock), self._pair, (strain.real, -strain.imag)
            )
            return PairCompletion(**vars(self._with_times(result)), plus=plus, cross=cross)
        strain = result.strain if is_complex(self.strain) else dense(result.strain.real)
        strain = self._like(self._given, result)(strain)
        return replace(self._with_times(result), strain=strain)

    def mode_completion(self, result: "ModeCompletion") -> "ModeCompletion":
        kinds = (self._given or {}).values()
        given = next((x for x in kinds if isinstance(x, torch.Tensor)), next(iter(kinds), None))
        like = self._like(given, result)
        spin = like(result.remnant_spin) if isinstance(given, torch.Tensor) else result.remnant_spin
        modes = {label: like(x) for label, x in result.modes.items()}
        return replace(self._with_times(result), modes=modes, remnant_spin=spin)

    def _clock(self, result: Any) -> Clock:
        """Of the result's samples."""
        if self.output_times is not None:
            return self.output_times
        return replace(as_clock(self.times), times=result.times)

    def _like(self, given: Any, result: Any) -> Callable[[Array], Any]:
        if isinstance(given, torch.Tensor):
            return lambda x: torch.as_tensor(x).to(given.device)
        if series := TimeSeries.of(given):
            clock = self._clock(result)
            return lambda x: series.like(x, clock)
        return (lambda x: x << given.unit) if _is_quantity(given) else lambda x: x

    def _with_times(self, result: Any) -> Any:
        if self._time_unit is not None:
            scale = self._time_unit.to(self._unit)
            names = ("times", "peak_time", "cut_time")
            return replace(
                result, **{x: getattr(result, x) / scale * self._time_unit for x in names}
            )
        given = self._given.values() if isinstance(self._given, Mapping) else [self._given]
        if tensors := [x for x in given if isinstance(x, torch.Tensor)]:
            return replace(result, times=torch.from_numpy(result.times).to(tensors[0].device))
        return result


def _is_quantity(values: Any) -> bool:
    return hasattr(type(values), "to_value") and hasattr(type(values), "unit")


def _in_unit(values: Any, unit: str, name: str) -> Any:
    if not _is_quantity(values):
        return values
    if not values.unit.is_equivalent(unit):
        raise ValueError(f"{name} has the unit '{values.unit}', which does not convert to '{unit}'")
    return values.to_value(unit)


def _series(values: Any) -> TimeSeries:
    if (series := TimeSeries.of(values)) is None:
        kind = type(values).__name__
        raise ValueError(f"with no array of times, expected PyCBC, GWpy or LAL series, got {kind}")
    return series


def _plain(strain: Any) -> Any:
    if isinstance(strain, Mapping):
        return {label: _plain(x) for label, x in strain.items()}
    if series := TimeSeries.of(strain):
        return series.values()
    return strain if strain is None else as_samples(strain, "strain")


def _combined(plus: TimeSeries, cross: TimeSeries) -> NDArray[Any]:
    real, imaginary = plus.values(), cross.values()
    if real.dtype.kind != "f" or imaginary.dtype.kind != "f":
        raise ValueError(f"h_plus and h_cross must be real, got {real.dtype} and {imaginary.dtype}")
    return real - 1j * imaginary
