"""`Forecaster.complete`: from a caller's series to the joined result, a few rows at a time."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gwkernels.arrays import Array, dtype_of, library, on_host
from gwkernels.forecasting.completion.continuation import Continuation, continue_inspiral
from gwkernels.forecasting.completion.cutting import PAST_PEAK, Cut, Cutter
from gwkernels.forecasting.completion.domain import REACH, reasons
from gwkernels.forecasting.completion.inspiral import READ, Inspiral
from gwkernels.forecasting.completion.placing import place
from gwkernels.forecasting.completion.samples import Samples
from gwkernels.forecasting.completion.series import Series
from gwkernels.forecasting.completion.survey import own_peaks
from gwkernels.forecasting.completion.verdict import Verdict, verdict
from gwkernels.forecasting.inputs import require_standard_grid
from gwkernels.forecasting.joining import join
from gwkernels.forecasting.judgement import doubting_peak
from gwkernels.forecasting.on_grid import GridForecaster
from gwkernels.model.config import ModelConfig
from gwkernels.waveforms import grid
from gwkernels.waveforms.overlap import mismatch

_ROWS = {np: 64, torch: 8192}
"""At a time, on the host and on a card."""


@dataclass(frozen=True)
class Completion(Verdict):
    """An input joined to its forecast."""

    times: Any
    """(m,) the input's times, continued at its rate to 128 M after the (latest) peak."""
    strain: Any
    """(..., m) the input up to `cut_time`, unchanged, and the forecast after it."""


def complete(
    forecaster: GridForecaster,
    series: Series,
    peak_time: Any,
    cut: float | None,
    strict: bool,
    sure: bool = False,
) -> Completion:
    """See `Forecaster.complete`. With `sure`, only what is beyond doubt is outside the domain."""
    config = forecaster.config
    if config.task == "bridge":
        bridge, read = forecaster.engine, READ
    else:
        _check_grid(config)
        bridge, read = forecaster.shipped("bridge")[1], max(READ, -config.times[0])
    bridge, bring, send_back = place(bridge, series.channels, series.result_bytes(REACH))
    series = replace(series, strain=bring(series.strain))
    cutter = Cutter(series, peak_time, cut, REACH)

    def own(series: Series, rows: Any) -> Array:
        return own_peaks(bridge, Samples.of(series.lags, series.strain[rows]))

    def likely(series: Series, rows: Any) -> Array:
        return Inspiral.of(bridge, Samples.of(series.lags, series.strain[rows], READ), None).peak

    pieces = []
    with torch.inference_mode():
        for part in cutter.cuts(_ROWS[library(series.strain)], strict, own, likely):
            lags, strain = part.series.lags, part.series.strain[part.rows]
            samples = Samples.of(lags[: part.kept], strain[:, : part.kept], read)
            source = Inspiral.of(bridge, samples, part.left)
            forecast = continue_inspiral(forecaster, source)
            found = reasons(source, forecast.failure, forecaster.judge.knows_higher_modes, sure)
            surprise = source.peak - source.estimated_peak
            estimate = doubting_peak(forecast.estimate, surprise, source.open_estimate)
            cutter.record(part, found, estimate, source.peak)
            if part.later > PAST_PEAK:
                for name, score in _scores(part, forecast).items():
                    cutter.fields[name][part.rows] = score
            pieces.append(part.piece(forecast.end, forecast.at))
    judged = verdict(cutter.fields, series.shape, strict)

    times, strain = join(series, pieces, [series.strain], 1, dtype_of(series.strain))
    strain = send_back(strain).reshape(*series.shape, len(times))
    return Completion(**judged, times=times, strain=strain)


def _check_grid(config: ModelConfig) -> None:
    """The bridge learned the standard grid, and a result holds the forecast's last value."""
    require_standard_grid(config, "completing a waveform")
    if config.horizon < grid.FORECAST_SAMPLES:
        raise ValueError(
            f"completing a waveform needs the whole ringdown, to {grid.TIMES[-1]:g} M; "
            f"this model has horizon = {config.horizon}, and stops at {config.times[-1]:g} M"
        )


def _scores(cut: Cut[Series], forecast: Continuation) -> dict[str, Array]:
    """Against the input's own samples after the cut."""
    after = np.arange(grid.STEP, min(cut.later, forecast.end), grid.STEP)
    truth = Samples.of(cut.series.lags, cut.series.strain[cut.rows], cut.later).at(
        after - cut.later
    )
    pair = (truth - forecast.offset) / forecast.unit, forecast.oscillation(after)
    return {
        "mismatch": on_host(mismatch(*pair, "time")),
        "mismatch_time_phase": on_host(mismatch(*pair, "time-phase")),
    }
