"""The `forecast` command on a batch: a chunk of rows at a time, in bounded memory."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gwkernels.commands.batch_output import TEXT, open_output
from gwkernels.commands.cli import Report, progress
from gwkernels.commands.ranks import Ranks
from gwkernels.forecasting.batches import Chunk, Refusal, forecast_chunks, no_forecasts
from gwkernels.forecasting.forecaster import Forecaster
from gwkernels.forecasting.inputs import describe
from gwkernels.waveforms import grid
from gwkernels.waveforms.readers import Batch


def forecast_batch(
    forecaster: Forecaster,
    batch: Batch,
    name: str,
    output: Path | None,
    plot: Path | None,
    force: bool,
    ranks: Ranks,
) -> Report:
    refusal, mismatches = np.empty(batch.count, np.uint8), np.empty(batch.count)
    reason, estimates = np.empty(batch.count, object), np.empty(batch.count)
    seconds, started = np.zeros(ranks.size), time.perf_counter()
    empty = no_forecasts(forecaster, batch)
    times = forecaster.config.times[forecaster.config.input_length :]
    with (
        open_output(output, batch.count, empty, times) if output else nullcontext() as file,
        progress("forecasting", batch.count, "waveforms") as advance,
    ):
        for rank, chunk in shared_chunks(forecaster, batch, force, ranks):
            refusal[chunk.rows], mismatches[chunk.rows] = chunk.refusal, chunk.mismatch
            reason[chunk.rows], estimates[chunk.rows] = chunk.reason, chunk.estimated_mismatch
            seconds[rank] += chunk.seconds
            if file:
                file.append(chunk.forecast)
            advance(len(chunk.forecast))
        outside = refusal == Refusal.OUT_OF_DOMAIN
        done = (refusal == Refusal.NONE) | (outside & force)
        if batch.count and not done.any():
            advice = ". Pass --force to forecast such rows anyway" if outside.any() else ""
            raise ValueError("; ".join(describe(reason, reason.shape)) + advice)
        columns: dict[str, NDArray[Any]] = {"mismatch": mismatches} if batch.has_merger else {}
        columns |= {"estimated_mismatch": estimates, "reason": reason.astype(TEXT)}
        if file:
            file.finish(refusal, **columns)
    whole = time.perf_counter() - started
    if plot:
        _plot(forecaster, batch, done, name, plot)
    return _report(done, reason, estimates, mismatches, float(seconds.max()), whole)


def shared_chunks(
    forecaster: Forecaster, batch: Batch, force: bool, ranks: Ranks
) -> Iterator[tuple[int, Chunk]]:
    """On the first rank, every chunk in input order, with the rank that forecast it."""

    def work(rows: range) -> list[tuple[int, Chunk]]:
        return [(ranks.rank, chunk) for chunk in forecast_chunks(forecaster, batch, rows, force)]

    for part in ranks.map(work, batch.count, min(forecaster.engine.rows_per_call, batch.max_rows)):
        yield from part


def _plot(
    forecaster: Forecaster, batch: Batch, done: NDArray[np.bool_], name: str, path: Path
) -> None:
    from gwkernels.analysis.figures.style import save
    from gwkernels.analysis.figures.waveform import Curves, forecast_figure

    if not batch.count:
        raise ValueError("the batch is empty, so there is nothing to plot")
    row = int(done.argmax())
    (chunk,) = forecast_chunks(forecaster, batch, range(row, row + 1), force=True)
    inspiral, truth = batch.split(batch.read(chunk.rows))
    times = forecaster.config.times if forecaster.config.task == "strain" else grid.TIMES
    read = inspiral[0, chunk.forecast.shape[1] - len(times) :]
    scored = truth is not None and np.isfinite(chunk.mismatch[0])
    curves = Curves.on_grid(
        times,
        read,
        chunk.forecast[0],
        truth[0] if truth is not None and scored else None,
    )
    save(forecast_figure(curves, f"{name}, row {row}", chunk.mismatch[0] if scored else None), path)


def _report(
    has_forecast: NDArray[np.bool_],
    reason: NDArray[np.object_],
    estimates: NDArray[np.float64],
    mismatches: NDArray[np.float64],
    seconds: float,
    whole: float,
) -> Report:
    done = int(has_forecast.sum())
    refused, forced = len(reason) - done, has_forecast & (reason != "")
    rate = done / seconds if done else 0.0
    data: dict[str, Any] = {
        "waveforms": done,
        "seconds": seconds,
        "waveforms_per_second": rate,
        "whole_seconds": whole,
        "refused": refused,
        "refusals": describe(np.where(has_forecast, "", reason), reason.shape),
        "forced": int(forced.sum()),
        "estimated_mismatch": None,
        "mismatch": None,
    }
    plural = "" if done == 1 else "s"
    lines = [
        f"forecast: {done:,} waveform{plural} in {seconds:.3g} s, {rate:,.0f} waveforms/s; "
        f"{whole:.3g} s with reading and writing"
    ]
    if refused:
        lines.append(f"refused: {refused:,} of {len(reason):,}; {'; '.join(data['refusals'])}")
    if forced.any():
        causes = "; ".join(describe(np.where(forced, reason, ""), reason.shape))
        lines.append(f"OUT OF DOMAIN, forecast anyway: {data['forced']:,}; {causes}")
    if len(trusted := estimates[np.isfinite(estimates) & (reason == "")]):
        data["estimated_mismatch"] = float(np.median(trusted))
        lines.append(f"estimated error: median bound on the mismatch {np.median(trusted):.1e}")
    if len(scored := mismatches[np.isfinite(mismatches)]):
        spread = {"median": np.median(scored), "mean": scored.mean(), "worst": scored.max()}
        data |= {"mismatch": float(spread["median"])}
        data |= {f"{key}_mismatch": float(spread[key]) for key in ("mean", "worst")}
        listed = ", ".join(f"{key} {value:.1e}" for key, value in spread.items())
        lines.append(
            f"mismatch: {f'{scored[0]:.1e}' if len(scored) == 1 else listed} (maximised over time)"
        )
    return Report(data, "\n".join(lines))
