"""The `forecast` command on a batch: a chunk of rows at a time, in bounded memory."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gwkernels.analysis.batch_output import Refusal, open_output
from gwkernels.cli import Report, progress
from gwkernels.forecasting.forecaster import Forecaster
from gwkernels.forecasting.inputs import name_rows
from gwkernels.model.config import FRAME_WINDOW
from gwkernels.waveforms.overlap import mismatch
from gwkernels.waveforms.readers import Batch

CAUSES = {
    Refusal.NOT_FINITE: "NaN or infinity in the input",
    Refusal.SILENT: f"all zeros in the input's last {FRAME_WINDOW} samples",
}


class Chunk(NamedTuple):
    rows: slice
    forecast: NDArray[Any]
    """NaN where a row is refused."""
    refusal: NDArray[np.uint8]
    mismatch: NDArray[np.float64]
    """Maximised over time. NaN where there is no forecast or no truth."""
    seconds: float
    """Spent on forecasting alone."""


def forecast_batch(
    forecaster: Forecaster, batch: Batch, name: str, output: Path | None, plot: Path | None
) -> Report:
    refusal, mismatches = np.empty(batch.count, np.uint8), np.empty(batch.count)
    seconds = 0.0
    empty = forecaster(batch.split(batch.read(slice(0, 0)))[0])  # also checks the rows' shape
    with (
        open_output(output, batch.count, empty) if output else nullcontext() as file,
        progress("forecasting", batch.count, "waveforms") as advance,
    ):
        for chunk in forecast_chunks(forecaster, batch, range(batch.count)):
            refusal[chunk.rows], mismatches[chunk.rows] = chunk.refusal, chunk.mismatch
            seconds += chunk.seconds
            if file:
                file.append(chunk.forecast)
            advance(len(chunk.forecast))
        if batch.count and refusal.all():
            raise ValueError("; ".join(describe_refusals(refusal)))
        if file:
            file.finish(refusal, mismatches if batch.has_merger else None)
    if plot:
        _plot(forecaster, batch, refusal, name, plot)
    return _report(refusal, mismatches, seconds)


def forecast_chunks(forecaster: Forecaster, batch: Batch, rows: range) -> Iterator[Chunk]:
    size = forecaster.engine.rows_per_call
    for first in range(rows.start, rows.stop, size):
        part = slice(first, min(first + size, rows.stop))
        inspiral, truth = batch.split(batch.read(part))
        started = time.perf_counter()
        try:
            forecast, refusal = _forecast_good_rows(forecaster, inspiral)
        except ValueError as error:
            raise ValueError(f"counting from row {first}: {error}" if first else error) from None
        seconds = time.perf_counter() - started
        if truth is None:
            scores = np.full(len(forecast), np.nan)
        else:
            scores = mismatch(truth, forecast, "time").numpy()
        yield Chunk(part, forecast, refusal, scores, seconds)


def describe_refusals(refusal: NDArray[np.uint8]) -> list[str]:
    marked = {cause: torch.from_numpy(refusal == code) for code, cause in CAUSES.items()}
    return [f"{name_rows(x, refusal.shape)}: {cause}" for cause, x in marked.items() if x.any()]


def _forecast_good_rows(
    forecaster: Forecaster, inspiral: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[np.uint8]]:
    refusal = np.zeros(len(inspiral), np.uint8)
    try:
        return forecaster(inspiral), refusal
    except ValueError:  # only a chunk with a bad row pays for the search
        read = inspiral[:, -forecaster.config.input_length :]
        refusal[~read[:, -FRAME_WINDOW:].any(1)] = Refusal.SILENT
        refusal[~np.isfinite(read).all(1)] = Refusal.NOT_FINITE
        if not refusal.any():
            raise
    forecast = np.full((len(inspiral), forecaster.config.horizon), np.nan, inspiral.dtype)
    forecast[refusal == 0] = forecaster(inspiral[refusal == 0])
    return forecast, refusal


def _plot(
    forecaster: Forecaster, batch: Batch, refusal: NDArray[np.uint8], name: str, path: Path
) -> None:
    from gwkernels.analysis.figures.style import save
    from gwkernels.analysis.figures.waveform import Curves, forecast_figure

    if not batch.count:
        raise ValueError("the batch is empty, so there is nothing to plot")
    row = int(refusal.argmin())
    (chunk,) = forecast_chunks(forecaster, batch, range(row, row + 1))
    inspiral, truth = batch.split(batch.read(chunk.rows))
    read = inspiral[0, -forecaster.config.input_length :]
    scored = truth is not None and np.isfinite(chunk.mismatch[0])
    curves = Curves.on_grid(
        read, chunk.forecast[0], truth[0] if truth is not None and scored else None
    )
    save(forecast_figure(curves, f"{name}, row {row}", chunk.mismatch[0] if scored else None), path)


def _report(refusal: NDArray[np.uint8], mismatches: NDArray[np.float64], seconds: float) -> Report:
    refused = int(np.count_nonzero(refusal))
    done = len(refusal) - refused
    rate = done / seconds if done else 0.0
    data: dict[str, Any] = {
        "waveforms": done,
        "seconds": seconds,
        "waveforms_per_second": rate,
        "refused": refused,
        "refusals": describe_refusals(refusal),
        "mismatch": None,
    }
    plural = "" if done == 1 else "s"
    lines = [f"forecast: {done:,} waveform{plural} in {seconds:.3g} s, {rate:,.0f} waveforms/s"]
    if refused:
        lines.append(f"refused: {refused:,} of {len(refusal):,}; {'; '.join(data['refusals'])}")
    if len(scored := mismatches[np.isfinite(mismatches)]):
        spread = {"median": np.median(scored), "mean": scored.mean(), "worst": scored.max()}
        data |= {"mismatch": float(spread["median"])}
        data |= {f"{key}_mismatch": float(spread[key]) for key in ("mean", "worst")}
        listed = ", ".join(f"{key} {value:.1e}" for key, value in spread.items())
        lines.append(
            f"mismatch: {f'{scored[0]:.1e}' if len(scored) == 1 else listed} (maximised over time)"
        )
    return Report(data, "\n".join(lines))
