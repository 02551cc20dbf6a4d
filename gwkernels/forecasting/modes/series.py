"""What a caller passes to `complete` for a model of modes, and how its samples are read."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from gwkernels.arrays import Array, beside, dtype_of, is_complex, library, take, zeros_beside
from gwkernels.forecasting.completion.samples import TAPS
from gwkernels.forecasting.completion.series import Series
from gwkernels.forecasting.inputs import as_samples
from gwkernels.tasks.modes.merger import TOP
from gwkernels.waveforms.clock import Clock
from gwkernels.waveforms.interpolation import stencil
from gwkernels.waveforms.modes import Label, labels_up_to

HIGHEST = 16
"""The highest l that is taken."""
_INTEGER = int | np.integer


@dataclass(frozen=True)
class ModeSeries:
    """Rows of modes on shared times. A missing (l, -m) mirrors its (l, m)."""

    clock: Series
    """The times, the units and the batch's shape, with the (2,2) mode or its mirror."""
    modes: dict[Label, Array]
    """(B, n) each, as they were given."""

    @classmethod
    def of(
        cls, times: Any, modes: Any, total_mass: float | None, output: Clock | None = None
    ) -> "ModeSeries":
        """In place of both, `times` may be an `sxs.WaveformModes`."""
        if modes is None and hasattr(times, "LM"):
            from gwkernels.waveforms.readers.spec import inertial_modes

            times, modes = times.t, inertial_modes(times)
        if not isinstance(modes, Mapping):
            raise ValueError(
                "bad input: this model takes modes, as {(2, 2): h22, ...} or an sxs.WaveformModes, "
                f'and got {type(modes).__name__}. For one direction\'s strain, load "compact"'
            )
        for label in modes:
            pair = isinstance(label, tuple) and len(label) == 2
            if not (pair and all(isinstance(x, _INTEGER) for x in label)):
                raise ValueError(f"bad input: a mode's key must be a pair (l, m), got {label!r}")
            if not max(2, abs(label[1])) <= label[0] <= HIGHEST:
                raise ValueError(
                    f"bad input: expected modes with 2 <= l <= {HIGHEST} and |m| <= l, got {label}"
                )
        if (main := next((x for x in ((2, 2), (2, -2)) if x in modes), None)) is None:
            raise ValueError("bad input: it has no (2, 2) mode")
        arrays = {(int(n), int(m)): as_samples(x, f"mode {n, m}") for (n, m), x in modes.items()}
        for label, mode in arrays.items():
            if mode.shape != arrays[main].shape or dtype_of(mode).char not in "fdFD":
                raise ValueError(
                    f"bad input: mode {label} is {mode.dtype} {tuple(mode.shape)}, and must be "
                    f"complex with the shape of mode {main}, {tuple(arrays[main].shape)}"
                )
            if label[1] and not is_complex(mode):
                raise ValueError(f"bad input: mode {label} must be complex, got {mode.dtype}")
        clock = Series.of(times, arrays[main], total_mass, output)
        return cls(clock, {label: x.reshape(clock.strain.shape) for label, x in arrays.items()})

    @property
    def channels(self) -> Iterable[Array]:
        return self.modes.values()

    def moved(self, move: Callable[[Array], Array]) -> Self:
        modes = {label: move(x) for label, x in self.modes.items()}
        main = modes[2, 2] if (2, 2) in modes else modes[2, -2]
        return replace(self, clock=replace(self.clock, strain=main), modes=modes)

    def trimmed(self, samples: slice) -> Self:
        if (clock := self.clock.trimmed(samples)) is self.clock:
            return self
        return replace(self, clock=clock, modes={k: x[:, samples] for k, x in self.modes.items()})

    @cached_property
    def labels(self) -> frozenset[Label]:
        """Those given, and their mirrors."""
        return frozenset((ell, sign * m) for ell, m in self.modes for sign in (1, -1))

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(*map(dtype_of, self.modes.values()))

    @cached_property
    def top(self) -> int:
        """The highest l of the result."""
        return max(TOP, *(ell for ell, _ in self.modes))

    def mode(self, label: Label, rows: Any, columns: Any) -> Array:
        """Some samples of one of `labels`. `rows` is a slice or indices."""
        ell, m = label
        if label not in self.modes:
            return (-1) ** ell * self.mode((ell, -m), rows, columns).conj()
        mode = self.modes[label]
        if isinstance(rows, slice) and not isinstance(columns, slice):
            return take(mode[rows], columns)
        return mode[rows if isinstance(columns, slice) else rows[:, None], columns]

    def quadrupole(self, rows: Any, columns: Any) -> Array:
        """(modes, B, columns) of those `labels` that have l = 2."""
        return stacked([self.mode(x, rows, columns) for x in self.labels if x[0] == 2])

    def combine(self, rows: Any, columns: Any, weights: Array, top: int) -> Array:
        """The (B, modes) sums of the `columns`' samples with (columns,) real weights."""
        labels, present = labels_up_to(top), self.labels
        sums = self._zeros(len(labels), rows)
        weights = beside(sums, weights, self.dtype)
        for k, label in enumerate(labels):
            if label in present:
                sums[k] = beside(sums, self.mode(label, rows, columns), self.dtype) @ weights
        return sums.T

    def at(self, rows: Any, kept: int, lags: Array, top: int) -> Array:
        """(B, k, modes) at `lags` from the last of the first `kept` samples."""
        nodes, labels, present = self.clock.lags[:kept], labels_up_to(top), self.labels
        indices, weights = stencil(nodes, np.maximum(nodes[-1] + lags, nodes[0]), TAPS)
        samples = self._zeros(len(labels), rows, indices.size)
        columns = beside(samples, indices.reshape(-1))
        for k, label in enumerate(labels):
            if label in present:
                samples[k] = self.mode(label, rows, columns)
        samples = samples.reshape(*samples.shape[:2], *weights.shape)
        samples *= beside(samples, weights)
        return samples.sum(2).swapaxes(0, 1).mT

    def _zeros(self, modes: int, rows: Any, *more: int) -> Array:
        strain = self.clock.strain
        count = len(range(len(strain))[rows] if isinstance(rows, slice) else rows)
        return zeros_beside(strain, (modes, count, *more), np.complex128)


def stacked(modes: list[Array]) -> Array:
    return library(modes[0]).stack(modes)


def power(modes: Array) -> Array:
    """Summed over the first axis."""
    return (modes.real**2 + modes.imag**2).sum(0)
