"""`Forecaster.complete` for a model of modes, a few rows at a time."""

from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gwkernels.arrays import Array, beside, library, on_host
from gwkernels.engines.base import Engine
from gwkernels.forecasting.completion.cutting import PAST_PEAK, Cut, Cutter
from gwkernels.forecasting.completion.placing import place
from gwkernels.forecasting.completion.verdict import Verdict, verdict
from gwkernels.forecasting.joining import join
from gwkernels.forecasting.judgement import Margin, doubting_peak, widened
from gwkernels.forecasting.modes.continuation import Continuation, Inspiral
from gwkernels.forecasting.modes.domain import REACH, reasons
from gwkernels.forecasting.modes.series import ModeSeries
from gwkernels.forecasting.modes.survey import own_peaks
from gwkernels.forecasting.modes.tabulated import MERGER_STEP, Tabulated
from gwkernels.tasks.modes.merger import TOP, Merger
from gwkernels.waveforms import grid
from gwkernels.waveforms.harmonics import harmonic
from gwkernels.waveforms.modes import Label, labels_up_to
from gwkernels.waveforms.overlap import mismatch
from gwkernels.waveforms.rotations import inverse, turn_modes, turn_vector

_ROWS = {np: 128, torch: 4096}
"""At a time on the host and on a card, which bounds the memory."""
# The result's length is known only once all rows are forecast. Those past so many times `_ROWS` are
# then forecast again.
_HELD = 8
_FINE_STEP = 0.95 * MERGER_STEP
"""A result with shorter steps is interpolated."""
_DIRECTIONS = 16
# The estimate learns from binaries that the forecast has seen, averaged over directions. This
# brings it to nine in ten for one direction, on the validation set where it is weakest.
_MARGIN = Margin(1.6, 0.95)
# It knows only the distance from its teachers. The even modes that SEOBNRv5EHM leaves out cost up
# to this mismatch, in nine in ten of NRSur7dq2's validation binaries. Roots of mismatches add.
_TEACHER_ERROR = 1.3e-4


@dataclass(frozen=True)
class ModeCompletion(Verdict):
    """Modes joined to their forecast, in the caller's axes, sign and units.

    Mismatches are means over directions. Fields for each row have the batch's shape.
    """

    times: Any
    """(m,) the input's times, continued at its rate to 128 M after the (latest) peak."""
    modes: dict[Label, Any]
    """(..., m) each: the input up to `cut_time`, unchanged, and the forecast after it."""
    remnant_mass: Any
    """As a share of the total mass."""
    remnant_spin: Any
    """(..., 3), dimensionless."""
    offsets: dict[Label, Any]
    """NumPy's: what does not oscillate in each mode before the cut. Mismatches leave it out."""
    added: tuple[Label, ...]
    """Modes that the input lacks. They are zero up to the cut, and then rise to their forecast."""
    not_forecast: tuple[Label, ...]
    """Those of the input are only faded out, and the others stay zero.

    Any with l = 5 also hold what precession mixes into them from the forecast (5,±5).
    """
    empty: tuple[Label, ...]
    """Those of `not_forecast` that are zero throughout."""


class _Part(NamedTuple):
    """Rows that keep the same number of input samples."""

    cut: Cut[ModeSeries]
    end: float
    """Of the latest forecast, in M from the cut."""
    forecast: Continuation | None


def complete(
    engine: Engine,
    series: ModeSeries,
    peak_time: Any,
    cut: float | None,
    strict: bool,
) -> ModeCompletion:
    """See `Forecaster.complete`."""
    labels, added, not_forecast, empty = _coverage(series.labels)
    result_bytes = len(labels) * series.clock.result_bytes(REACH)
    engine, bring, send_back = place(engine, series.channels, result_bytes)
    series = series.moved(bring)
    cutter, most = Cutter(series, peak_time, cut, REACH), _ROWS[library(series.clock.strain)]
    clock, count, fields = series.clock, len(series.clock.strain), cutter.fields
    fields["remnant_spin"] = np.full((count, 3), np.nan)
    fields["offsets"] = np.full((count, len(labels_up_to(series.top))), np.nan, series.dtype)

    def likely_peaks(series: ModeSeries, rows: Any) -> Array:
        whole = Inspiral.of(engine, series, rows, len(series.clock.lags), None)
        return whole.merger.time_to_peak.numpy(force=True)

    parts, held = [], 0
    with torch.inference_mode():
        for own in cutter.cuts(most, strict, own_peaks, likely_peaks):
            forecast = _forecast(engine, own, cutter)
            parts.append(_Part(own, forecast.end, forecast if held < _HELD * most else None))
            held += len(forecast.source.scale)
    judged = verdict(fields, clock.shape, strict)

    joined_times, joined = _join(engine, series, parts, labels)
    joined = send_back(joined).reshape(len(labels), *clock.shape, len(joined_times))
    offsets = dict(zip(labels_up_to(series.top), fields["offsets"].T, strict=True))
    mass = fields["remnant_mass"].reshape(clock.shape)
    return ModeCompletion(
        **judged,
        times=joined_times,
        modes=dict(zip(labels, joined, strict=True)),
        remnant_mass=mass if clock.shape else mass.item(),
        remnant_spin=fields["remnant_spin"].reshape(*clock.shape, 3),
        offsets={label: offsets[label].reshape(clock.shape) for label in labels},
        added=added,
        not_forecast=not_forecast,
        empty=empty,
    )


def _continuation(engine: Engine, cut: Cut[ModeSeries]) -> Continuation:
    return Continuation(Inspiral.of(engine, cut.series, cut.rows, cut.kept, cut.left))


def _forecast(engine: Engine, cut: Cut[ModeSeries], cutter: Cutter[ModeSeries]) -> Continuation:
    """Forecast and judge some rows, and fill in their fields."""
    forecast, rows, fields = _continuation(engine, cut), cut.rows, cutter.fields
    merger, open_ended = forecast.source.merger, forecast.source.open_ended
    estimate, to_peak = _estimate(merger), merger.time_to_peak.numpy(force=True)
    found = reasons(forecast.source, estimate)
    if cut.left is not None:
        surprise = to_peak - open_ended.time_to_peak.numpy(force=True)
        estimate = doubting_peak(estimate, surprise, _estimate(open_ended))
    cutter.record(cut, found, estimate, to_peak)
    mass, spin = merger.remnant
    spin = turn_vector(merger.anchor.attitude, spin / spin.norm(dim=1, keepdim=True).clamp(min=1))
    fields["remnant_mass"][rows] = mass.numpy(force=True)
    fields["remnant_spin"][rows] = spin.numpy(force=True)
    fields["offsets"][rows] = on_host(forecast.offset)
    if cut.later > PAST_PEAK:
        fields["mismatch"][rows], fields["mismatch_time_phase"][rows] = _score(forecast)
    return forecast


def _estimate(merger: Merger) -> Array:
    own = merger.log_mismatch.clamp(max=0).exp().numpy(force=True)
    return widened(_MARGIN(own), _TEACHER_ERROR)


def _score(forecast: Continuation) -> tuple[Array, Array]:
    """Against the input's own modes after the cut, less the offset there."""
    source = forecast.source
    series, top = source.series, source.series.top
    lag, scale = series.clock.lags[source.kept - 1], source.scale[:, None, None]
    after = np.arange(grid.STEP, min(-lag, forecast.end), grid.STEP)
    truth = series.at(source.rows, len(series.clock.lags), lag + after, top)
    present = [label in series.labels for label in labels_up_to(top)]
    both = (
        library(truth).stack([truth * scale, forecast.at(after)]) - forecast.offset[:, None] * scale
    )
    # The directions are fixed in the orbital axes, so the caller's do not matter.
    axes = inverse(source.merger.anchor.attitude)[:, None]
    turned = turn_modes(axes, beside(axes, both * beside(both, np.array(present)), np.complex64))
    true, ours = (turned @ beside(axes, _harmonics(top))).mT
    over_time, over_both = mismatch(true, ours, "time"), mismatch(true, ours, "time-phase")
    return on_host(over_time.mean(1)), on_host(over_both.mean(1))


@cache
def _harmonics(top: int) -> Array:
    """(modes, directions), for directions that are spread evenly over the sphere."""
    steps = np.arange(_DIRECTIONS) + 0.5
    angles = np.arccos(1 - 2 * steps / _DIRECTIONS), np.pi * (1 + 5**0.5) * steps
    return np.array([harmonic(*label, *angles) for label in labels_up_to(top)], np.complex64)


@lru_cache
def _coverage(given: frozenset[Label]) -> tuple[tuple[Label, ...], ...]:
    """All modes of the result, and those that are added, not forecast, and empty."""
    odd = bool(given & {(2, 1), (3, 3)})
    signed = odd or (4, 4) in given

    def forecast(ell: int, m: int) -> bool:
        if ell > TOP or (ell == TOP and abs(m) < TOP):
            return False
        return odd if m % 2 else signed or m % 4 == 2

    every = sorted({*labels_up_to(TOP), *given})
    added = tuple(label for label in every if label not in given and forecast(*label))
    not_forecast = tuple(label for label in every if not forecast(*label))
    # Precession mixes a forecast (5,±5) into the other modes of l = 5.
    empty = tuple(x for x in not_forecast if x not in given and not (odd and x[0] == TOP))
    return tuple(every), added, not_forecast, empty


@torch.inference_mode()
def _join(
    engine: Engine, series: ModeSeries, parts: list[_Part], labels: tuple[Label, ...]
) -> tuple[Array, Array]:
    """The times and the (labels, B, m) modes. Rows with no forecast continue as NaN."""
    every, whole = labels_up_to(series.top), slice(None)
    columns = whole if len(every) == len(labels) else list(map(every.index, labels))

    @lru_cache(1)
    def forecast(index: int) -> Continuation:
        return parts[index].forecast or _continuation(engine, parts[index].cut)

    tabulated = lru_cache(1)(lambda index: Tabulated.of(forecast(index)))

    def at(index: int, times: Array) -> Array:
        own, fine = forecast(index), np.ptp(times) < _FINE_STEP * (len(times) - 1)
        unit = beside(scale := own.source.scale, 1 / scale[:, None], np.finfo(series.dtype).dtype)
        values = tabulated(index).at(times) if fine else own.at(times).mT.swapaxes(0, 1)
        return values[columns] * unit

    pieces = [x.cut.piece(x.end, partial(at, k)) for k, x in enumerate(parts)]
    inputs = (partial(series.mode, x, columns=whole) if x in series.labels else 0 for x in labels)
    return join(series.clock, pieces, inputs, len(labels), series.dtype)
