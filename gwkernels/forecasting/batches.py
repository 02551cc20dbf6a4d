"""Forecasting a batch a chunk of rows at a time, with a verdict on each row."""

import time
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gwkernels.forecasting.alignment import mark_misaligned
from gwkernels.forecasting.completion.cutting import SILENT
from gwkernels.forecasting.inputs import ENDS_IN_ZEROS, NOT_FINITE, require_standard_grid
from gwkernels.forecasting.judgement import flag_blunders
from gwkernels.forecasting.on_grid import GridForecaster
from gwkernels.waveforms.overlap import mismatch
from gwkernels.waveforms.readers import Batch


class Refusal(IntEnum):
    """Why a row has no forecast, or a forced one. The values are stored in files."""

    NONE = 0
    NOT_FINITE = 1
    SILENT = 2
    OUT_OF_DOMAIN = 3


class Chunk(NamedTuple):
    rows: slice
    forecast: NDArray[Any]
    """NaN where a row is refused."""
    refusal: NDArray[np.uint8]
    reason: NDArray[np.object_]
    """The refusal in words, or empty."""
    estimated_mismatch: NDArray[np.float64]
    """NaN where a row has no forecast at all."""
    mismatch: NDArray[np.float64]
    """Maximised over time, as far as both last. NaN where there is no forecast or no truth."""
    seconds: float
    """Spent on all but reading."""


def no_forecasts(forecaster: GridForecaster, batch: Batch) -> NDArray[Any]:
    """The (0, horizon) forecast of no rows, or an error if the model cannot read this batch."""
    require_standard_grid(forecaster.config, "a batch")
    return forecaster(batch.split(batch.read(slice(0, 0)))[0])


def forecast_chunks(
    forecaster: GridForecaster, batch: Batch, rows: range, force: bool
) -> Iterator[Chunk]:
    """With `force`, rows outside the domain keep their forecast."""
    bridge = None if batch.on_grid else forecaster.shipped("bridge")[1]
    require_standard_grid(forecaster.config, "a batch")
    size = min(forecaster.engine.rows_per_call, batch.max_rows)
    for first in range(rows.start, rows.stop, size):
        part = slice(first, min(first + size, rows.stop))
        inspiral, truth = batch.split(batch.read(part))
        started = time.perf_counter()
        forecast, estimate, _, reason = forecaster.predict(inspiral)
        if bridge:
            mark_misaligned(bridge, inspiral, reason, estimate)
        scores = np.full(len(forecast), np.nan)
        if truth is not None:
            both = slice(min(truth.shape[1], forecast.shape[1]))
            scores = mismatch(truth[:, both], forecast[:, both], "time").numpy()
            flag_blunders(reason, estimate, scores)
        refusal = np.zeros(len(reason), np.uint8)
        if (outside := reason != "").any():
            refusal[outside] = Refusal.OUT_OF_DOMAIN
            refusal[reason == NOT_FINITE] = Refusal.NOT_FINITE
            refusal[(reason == ENDS_IN_ZEROS) | (reason == SILENT)] = Refusal.SILENT
            estimate[outside & (refusal != Refusal.OUT_OF_DOMAIN)] = np.nan
            if not force:
                forecast[outside], scores[outside] = np.nan, np.nan
        seconds = time.perf_counter() - started
        yield Chunk(part, forecast, refusal, reason, estimate, scores, seconds)
