"""Laying an input and its forecast on the output's times, for strain and for modes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gwkernels.arrays import Array, beside, dense, dtype_of, empty_beside, library, zeros_beside
from gwkernels.forecasting.completion.series import Series
from gwkernels.waveforms.interpolation import FINE_TAPS, interpolate

_SAMPLES = {np: 1 << 14, torch: 1 << 20}
"""Made at a time over a piece's rows, on the host and on a card."""
_COPIES = 32
"""Samples that are copied in the time that one is made."""
_SLACK = 0.01
"""An output time this share of a step before the input's first is that time, rounded."""


class Piece(NamedTuple):
    """The forecast of some rows, from their first `kept` samples. Times are in M from the cut."""

    rows: Any
    """Indices, or a slice."""
    kept: int
    end: float
    at: Callable[[Array], Array]
    """From (k,) increasing times to (channels, rows, k) values, or (rows, k) for one channel."""


def join(
    series: Series,
    pieces: Sequence[Piece],
    inputs: Iterable[Array | float | Callable[[slice], Array]],
    channels: int,
    dtype: np.dtype[Any],
) -> tuple[Array, Array]:
    """The output's times and (channels, B, m) values, from each channel's (B, n) input.

    An input that must be made is a function of the rows. Rows with no forecast continue as NaN.
    """
    count, given = series.strain.shape
    ends = (series.lags[piece.kept - 1] + piece.end for piece in pieces)
    times, lags = series.output(max((end for end in ends if end > 0), default=0.0))
    own = series.chosen is None
    joined = empty_beside(series.strain, (channels, count, len(lags) if own else given), dtype)
    most = _SAMPLES[library(joined)]
    for channel, values in zip(joined, inputs, strict=True):
        if callable(values):
            for rows in _blocks(0, count, most // (given // _COPIES + 1)):
                channel[rows, :given] = values(rows)
        else:
            channel[:, :given] = values
    left = np.ones(count, bool)
    for piece in pieces:
        left[piece.rows] = False
    if not own:
        groups = [(piece.rows, piece.kept) for piece in pieces] + [(left, given)] * int(left.any())
        joined = _resampled(series.lags, joined, lags, groups, most)
    if left.any():
        joined[:, left, lags.searchsorted(0, "right") :] = math.nan
    for rows, kept, _, at in pieces:
        cut = series.lags[kept - 1]
        first = lags.searchsorted(cut, "right")
        for block in _blocks(first, len(lags), most // len(left[rows])):
            joined[:, rows, block] = beside(joined, at(lags[block] - cut), dtype)
    return times, joined


def _resampled(
    nodes: Array, values: Array, lags: Array, groups: list[tuple[Any, int]], most: int
) -> Array:
    """Each group's rows up to their cut, from the samples that they keep. The rest is zero."""
    result = zeros_beside(values, (*values.shape[:2], len(lags)), dtype_of(values))
    first = np.searchsorted(lags, nodes[0] - _SLACK * (nodes[1] - nodes[0]))
    for rows, kept in groups:
        own, stop = dense(values[:, rows, :kept]), np.searchsorted(lags, nodes[kept - 1], "right")
        for block in _blocks(first, stop, most // own.shape[1]):
            result[:, rows, block] = interpolate(nodes[:kept], own, lags[block], FINE_TAPS)
    return result


def _blocks(first: Any, stop: Any, width: int) -> Iterator[slice]:
    width = max(1, width)
    return (slice(start, min(start + width, stop)) for start in range(first, stop, width))
