"""Which samples of each row a forecast is made from, for strain and for modes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from gwkernels.arrays import Array, library, on_host, take
from gwkernels.forecasting.completion.samples import TAPS
from gwkernels.forecasting.completion.series import Series
from gwkernels.forecasting.completion.verdict import refusal, units_hint
from gwkernels.forecasting.inputs import NOT_FINITE
from gwkernels.forecasting.joining import Piece
from gwkernels.waveforms import grid

PAST_PEAK = 10.0
"""An input that runs further than this past its peak, in M, holds its merger."""
SILENT = "the input is constant, or all zeros"
RINGDOWN_ONLY = "no inspiral: it begins at its merger"

_FARTHEST, _NO_INSPIRAL = 3000.0, 60.0
_ENDS, _INNER = np.array([0, -1]), np.array([1, -2])
_INPUT_SAMPLES = 1 << 19
"""Read at a time, which bounds the memory."""


class Channels(Protocol):
    """Strain, or modes."""

    @property
    def clock(self) -> Series:
        """With the channel that tells padding from signal."""

    @property
    def channels(self) -> Iterable[Array]: ...

    def trimmed(self, samples: slice) -> Self: ...


type Peaks[S] = Callable[[S, Any], Array]
"""Of some rows, in M from the last sample."""


class Cut[S: Channels](NamedTuple):
    """Rows that keep the same samples."""

    series: S
    """Without the padding."""
    rows: Any
    """Indices, or a slice."""
    first: int
    """How many samples of padding come before it."""
    kept: int
    left: Array | None
    """The given times from the cut to the peak, in M."""

    @property
    def later(self) -> float:
        """How far the input goes on after the cut, in M."""
        return -float(self.series.clock.lags[self.kept - 1])

    def piece(self, end: float, at: Callable[[Array], Array]) -> Piece:
        return Piece(self.rows, self.first + self.kept, end, at)


class Cutter[S: Channels]:
    """Cuts the rows of a series, and gathers the `fields` of their `Verdict`."""

    def __init__(self, series: S, peak_time: Any, cut: float | None, reach: float) -> None:
        if cut is not None and not (np.ndim(cut) == 0 and -_FARTHEST <= cut <= 0):
            raise ValueError(
                f"cut must be in M from the peak, {-reach:g} to 0 in the domain, got {cut}"
            )
        self._series, self._cut, count = series, cut, len(series.clock.strain)
        self._given = None if peak_time is None else _given_peaks(peak_time, series.clock)
        self.fields = defaultdict(lambda: np.full(count, np.nan), reason=np.full(count, "", object))

    def cuts(self, most: int, strict: bool, own: Peaks[S], likely: Peaks[S]) -> Iterator[Cut[S]]:
        """Of at `most` so many rows. `own` finds mergers or gives NaN, and `likely` forecasts."""
        clock, reason = self._series.clock, self.fields["reason"]
        size = max(1, min(most, most * _INPUT_SAMPLES // (128 * len(clock.lags))))
        for start in range(0, len(reason), size):
            chunk = slice(start, start + size)
            spans = self._signals(chunk)
            if (reason[chunk] != "").any() and (strict or not clock.shape):
                raise ValueError(refusal(reason, clock.shape))
            for (first, stop), rows in spans.items():
                series = self._series.trimmed(slice(first, stop))
                given = None if self._given is None else self._given[rows] - clock.lags[stop - 1]
                kept = self._kept(series, rows, given, own, likely)
                for count in sorted(set(kept.tolist())):
                    same, lag = kept == count, series.clock.lags[count - 1]
                    left = None if given is None else given[same] - lag
                    yield Cut(series, _compact(rows[same]), first, count, left)

    def record(self, cut: Cut[S], reasons: list[str], estimate: Array, to_peak: Array) -> None:
        clock, rows, fields = cut.series.clock, cut.rows, self.fields
        fields["reason"][rows] = [
            earlier or (reason and reason + units_hint(clock))
            for earlier, reason in zip(fields["reason"][rows], reasons, strict=True)
        ]
        left = to_peak.astype(float) if cut.left is None else cut.left
        fields["estimated_mismatch"][rows] = estimate
        fields["cut_time"][rows] = clock.times[cut.kept - 1]
        fields["peak_time"][rows] = clock.times[cut.kept - 1] + clock.unit * left

    def _signals(self, chunk: slice) -> dict[tuple[int, int], Array]:
        """The usable rows, by where their signal starts and stops. The others get their reason."""
        strain, reason = self._series.clock.strain[chunk], self.fields["reason"][chunk]
        xp = library(strain)
        # A sum is finite only if each term is, and is much the quicker test.
        with np.errstate(all="ignore"):
            sums = sum(x[chunk].sum(1) for x in self._series.channels)
        ends, inner = take(strain, _ENDS), take(strain, _INNER)
        doubtful = on_host(~xp.isfinite(sums) | ((ends == 0) | (ends == inner)).any(1))
        rows, length = np.arange(chunk.start, chunk.start + len(strain)), strain.shape[1]
        if not doubtful.any():
            return {(0, length): rows}
        spans = np.tile([0, length], (len(rows), 1))
        padding = [(_padding(x), -_padding(x[::-1])) for x in on_host(strain[doubtful])]
        spans[doubtful] += padding
        reason[spans[:, 1] - spans[:, 0] < TAPS] = SILENT
        for channel in self._series.channels:
            finite = on_host(xp.isfinite(channel[rows[doubtful]]).all(1))
            reason[np.flatnonzero(doubtful)[~finite]] = NOT_FINITE
        rows, spans = rows[reason == ""], spans[reason == ""]
        return {x: rows[(spans == x).all(1)] for x in sorted(set(map(tuple, spans.tolist())))}

    def _kept(
        self, series: S, rows: Array, given: Array | None, own: Peaks[S], likely: Peaks[S]
    ) -> Array:
        lags, cut = series.clock.lags, self._cut
        peak = own(series, _compact(rows)) if given is None else given
        self.fields["reason"][rows[peak - lags[0] < _NO_INSPIRAL]] = RINGDOWN_ONLY
        if cut is not None and np.isnan(peak).any():
            peak = np.where(np.isnan(peak), likely(series, _compact(rows)), peak)
        merged = np.where(peak < -PAST_PEAK, grid.FORECAST_START, np.inf)
        kept: Array = np.searchsorted(lags, peak + (merged if cut is None else cut), "right")
        return np.maximum(kept, TAPS)


def _padding(row: Array) -> int:
    """How many samples at its start are zeros, or repeat one value."""
    differs = row != row[0]
    run = int(differs.argmax()) if differs.any() else len(row)
    return run if run > 1 or row[0] == 0 else 0


def _compact(rows: Array) -> Any:
    """A slice where one will do, since it takes no copy."""
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else rows


def _given_peaks(peak_time: Any, series: Series) -> Array:
    """(B,) in M from the last sample."""
    try:
        times = np.broadcast_to(np.asarray(peak_time, np.float64), series.shape).reshape(-1)
    except (TypeError, ValueError):
        raise ValueError(f"peak_time must be a number, or have shape {series.shape}") from None
    peaks: Array = (times - series.times[-1]) / series.unit
    if not (inside := (peaks > series.lags[0]) & (peaks <= _FARTHEST)).all():
        raise ValueError(
            f"peak_time is {times[~inside][0]}, but must lie after the input's start and at most "
            f"{_FARTHEST:g} M after its end, on its own times {series.times[0]}..{series.times[-1]}"
        )
    return peaks
