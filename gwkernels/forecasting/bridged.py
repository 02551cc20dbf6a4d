"""A bridge on the grid: `complete`, with the peak where the grid has it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gwkernels.arrays import Array, beside, dtype_of, empty_beside, library, on_host
from gwkernels.engines.gradients import needs_gradient
from gwkernels.forecasting.completion.completer import complete
from gwkernels.forecasting.completion.inspiral import READ
from gwkernels.forecasting.completion.samples import TAPS
from gwkernels.forecasting.completion.series import Series
from gwkernels.forecasting.inputs import OVERFLOWED, Shape, as_array, as_rows
from gwkernels.forecasting.on_grid import Forecast, GridForecaster, Plain
from gwkernels.tasks.bridge.chirp import SHORTEST
from gwkernels.waveforms import grid

_LENGTHS = int(SHORTEST / grid.STEP) + 1, int(READ / grid.STEP) + TAPS
_ROWS = 4096
"""At a time, which bounds the memory."""


def predict(forecaster: GridForecaster, inspiral: Any, known: Any) -> Forecast:
    merger, estimate, reason, shape = _complete(forecaster, inspiral, known, False)
    return Forecast.shaped(_placed(merger, inspiral), estimate, reason, shape)


def plain(forecaster: GridForecaster, inspiral: Any, known: Any, strict: bool) -> Plain:
    merger, _, reason, shape = _complete(forecaster, inspiral, known, True)
    failed = ~on_host(library(merger).isfinite(merger[:, -1]))
    reason[failed & (reason == "")] = OVERFLOWED
    return Plain(
        _placed(merger, inspiral),
        np.where(failed, reason, "") if failed.any() else None,
        reason if strict and (reason != "").any() else None,
        shape,
    )


def _placed(merger: Array, inspiral: Any) -> Array:
    return torch.as_tensor(merger).to(inspiral.device) if isinstance(inspiral, Tensor) else merger


def _complete(
    forecaster: GridForecaster, inspiral: Any, known: Any, sure: bool
) -> tuple[Array, Array, Array, Shape]:
    """The (B, ...) forecasts, estimates and reasons, and the batch's shape."""
    if known is not None:
        raise ValueError("a bridge has no decoder for known samples: give them to its `complete`")
    if needs_gradient(inspiral):
        raise ValueError("a bridge gives no gradient: detach the inspiral, or load compact")
    rows, shape = as_rows(as_array(inspiral), 2, *_LENGTHS)
    count, length = rows.shape
    times = grid.TIMES[grid.INPUT_SAMPLES - length : grid.INPUT_SAMPLES]
    merger = empty_beside(rows, (count, grid.FORECAST_SAMPLES), dtype_of(rows))
    merger[:] = np.nan
    estimate, reason = np.empty(count), np.empty(count, object)
    for first in range(0, count, _ROWS):
        part = slice(first, first + _ROWS)
        done = complete(forecaster, Series.of(times, rows[part], None), 0.0, None, False, sure)
        later = done.strain[:, length : length + grid.FORECAST_SAMPLES]
        merger[part, : later.shape[1]] = beside(merger, later)
        estimate[part], reason[part] = done.estimated_mismatch, done.reason
    return merger, estimate, reason, shape
