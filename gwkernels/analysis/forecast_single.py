"""The `forecast` command on one waveform."""

import time
from pathlib import Path

import numpy as np

from gwkernels.analysis.batch_output import open_output
from gwkernels.cli import Report
from gwkernels.forecasting.forecaster import Forecaster
from gwkernels.waveforms import grid
from gwkernels.waveforms.overlap import mismatch
from gwkernels.waveforms.readers import Waveform
from gwkernels.waveforms.readers.series import resample


def forecast_single(
    forecaster: Forecaster, waveform: Waveform, name: str, output: Path | None, plot: Path | None
) -> Report:
    if waveform.peak_time is None:
        raise ValueError("the time of the peak is not known: the input needs modes and a merger")
    times = waveform.times - waveform.peak_time
    strain = resample(times, waveform.strain, grid.TIMES)
    inspiral = strain[: grid.INPUT_SAMPLES][times[0] <= grid.INPUT_TIMES]
    truth = strain[grid.INPUT_SAMPLES :]
    started = time.perf_counter()
    forecast = forecaster(inspiral)
    seconds = time.perf_counter() - started
    score = mismatch(truth, forecast, "time").item()
    if output:
        with open_output(output, 1, forecast[None][:0]) as file:
            file.append(forecast[None])
            file.finish(np.zeros(1, np.uint8), np.array([score]))
    if plot:
        from gwkernels.analysis.figures.style import save
        from gwkernels.analysis.figures.waveform import Curves, forecast_figure

        save(forecast_figure(Curves.on_grid(inspiral, forecast, truth), name, score), plot)
    data = {
        "waveforms": 1,
        "seconds": seconds,
        "waveforms_per_second": 1 / seconds,
        "peak_time": waveform.peak_time,
        "mismatch": score,
    }
    lines = [
        f"forecast: 1 waveform in {seconds:.3g} s, {1 / seconds:,.0f} waveforms/s",
        f"peak: t = {waveform.peak_time:.1f} M",
        f"mismatch: {score:.1e} (maximised over time)",
    ]
    return Report(data, "\n".join(lines))
