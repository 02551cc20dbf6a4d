"""What a `bridge` learns: the strain after a cut, the peak, and its own error and input's fault."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gwkernels.engines.base import Engine
from gwkernels.model.transformer import Transformer
from gwkernels.tasks.base import Batch, NonNegative, Positive, Rows, Share
from gwkernels.tasks.bridge import chirp
from gwkernels.tasks.bridge.chirp import LAGS, LONGEST, SAMPLES, SHORTEST
from gwkernels.tasks.bridge.inspiral import Anchor
from gwkernels.tasks.bridge.merger import FARTHEST, NEAREST, Merger
from gwkernels.tasks.bridge.ops import fastest_ops
from gwkernels.tasks.draws import Draws
from gwkernels.tasks.heads import Fault, Labels, heads_loss
from gwkernels.tasks.judging import Judging
from gwkernels.tasks.modes.task import OPEN_ENDED
from gwkernels.tasks.projection import Augment, Projector
from gwkernels.tasks.rows import BinaryRows
from gwkernels.tasks.sight import Sight
from gwkernels.waveforms import grid
from gwkernels.waveforms.shards import Header

_LAST_SCORED = 94.0
_TARGETS, _HELD_OUT = 32, 96
_GROUP = 8
"""Rows that share their times."""
# The shares of the cuts that are far, and near the peak. The others are usual.
_FAR, _NEAR = 0.14, 0.04
_GIVEN_ON_GRID = 0.9
_ABOUT_GRID = (99.0, 104.0)
"""Times to the peak: the grid's, and those of a whole waveform that is cut by default."""
_GIVEN_SHARE, _DRIFT_SHARE = 0.12, 0.15
# Over the strain's rms: a memory's or an integration's drift over the window, and white noise.
_DRIFT, _NOISE = (3e-3, 0.15), (3e-5, 3e-3)
_MISMATCH_FLOOR = 1e-6
_RINGDOWN_SHARE, _SIZE_SHARE = 2e-3, 0.1
_GUIDE, _SMALL_DRIFT = 0.1, 0.5
_NUDGE = 0.5
# A sound row's mismatch when its phase is lost, since a shift in time still aligns the loudest
# cycles. So an estimate of 1 means a spoilt input.
_LOST = 0.45


@dataclass(frozen=True)
class BridgeOptions(Judging):
    """A recipe's `task` table. docs/training.md explains each key."""

    power: Positive = 0.8
    slack: Share = 0.7
    place: Share = 0.7
    time: NonNegative = 0.15
    shorten: Share = 0.2
    on_grid: Share = 0.0


class Target(NamedTuple):
    """Each row's truth, in its anchor's units."""

    given: Tensor
    """The time to the peak as the network is told it, or NaN."""
    placed: Tensor
    """The same as its splines are told it. The truth there spares them the estimate's errors."""
    time_to_peak: Tensor
    times: Tensor
    weights: Tensor
    """(B, k): the time that each sample stands for, over the forecast's energy."""
    values: Tensor
    slopes: Tensor
    phase: Tensor
    log_size: Tensor


class Errors(NamedTuple):
    """(B,) each, with the two peaks aligned."""

    whole: Tensor
    """The mismatch."""
    along: Tensor
    """The part of it that a shift in time would remove, to first order."""
    rest: Tensor
    """The errors of the size and of the faint ringdown."""
    guide: Tensor
    """The phase's drift, which still pulls on errors of many radians."""


class _Cuts(NamedTuple):
    """(groups, 1) each."""

    left: Tensor
    """The time to the peak."""
    window: Tensor
    told: Tensor
    """The share of the group that is given its peak."""


class BridgeTask:
    times = np.array([-FARTHEST - LONGEST, _LAST_SCORED + 1])
    key_bias: Tensor | None = None

    def __init__(self, options: BridgeOptions, projector: Projector, device: torch.device) -> None:
        self._options, self._projector, self._device = options, projector, device
        self._ops = fastest_ops(device)
        self._lags = torch.tensor(LAGS, dtype=torch.float32, device=device)

    def check(self, dataset: Path, header: Header | None) -> None:
        if header is None:
            raise ValueError(f"{dataset} holds projected strain, and this model learns from modes")
        self._projector.check(dataset, header)

    def batch(self, rows: Rows, draws: Draws) -> Batch:
        assert isinstance(rows, BinaryRows)
        groups, longest = -(-len(rows) // _GROUP), -rows.start - LONGEST
        kind = draws.uniform((0, 1), groups, 1)
        left = draws.uniform((NEAREST - 5, OPEN_ENDED[1] + 10), groups, 1)
        left = torch.where(kind < _NEAR, draws.uniform((-12, NEAREST), groups, 1), left)
        # A long dataset is there to show what is too far away.
        far = kind > (1 - _FAR) * (longest < 4 * FARTHEST)
        left = torch.where(far, draws.log_uniform((OPEN_ENDED[1], longest), groups, 1), left)
        on_grid = draws.chance(self._options.on_grid * (longest < 4 * FARTHEST), groups, 1)
        left = torch.where(on_grid, draws.uniform(_ABOUT_GRID, groups, 1), left)
        told = torch.where(on_grid, _GIVEN_ON_GRID, _GIVEN_SHARE)
        window = draws.uniform((1.3 * SHORTEST - 0.3 * LONGEST, LONGEST), groups, 1).clamp(SHORTEST)
        window = torch.where(draws.chance(self._options.shorten, groups, 1), window, LONGEST)
        cuts, sight = _Cuts(left, window, told), self._projector(rows, draws)
        return self._examples(sight, rows.source, cuts, self._options, _TARGETS, draws)

    def held_out(self, rows: Rows, draws: Draws) -> Batch:
        """Each row twice: open-ended, and cut where the grid's input ends with its peak given."""
        assert isinstance(rows, BinaryRows)
        sight = replace(self._projector, augment=Augment())(rows, draws)
        left = draws.uniform(OPEN_ENDED, len(rows), 1)
        zero = torch.zeros_like(left)
        first, second = (
            self._examples(sight, "", _Cuts(cut, zero + LONGEST, told), None, _HELD_OUT, draws)
            for cut, told in ((left, zero), (zero - grid.INPUT_END, zero + 1))
        )
        return *first, *second

    def loss(self, model: Transformer, batch: Batch) -> Tensor:
        features, anchor, target, labels = unpack(batch)
        options, left = self._options, target.time_to_peak
        outputs = model.heads(model.encode(features))

        def robust(squared: Tensor) -> Tensor:
            return (squared + _MISMATCH_FLOOR) ** (options.power / 2)

        with torch.autocast(features.device.type, enabled=False):
            merger = Merger(outputs.float(), anchor, target.placed)
            whole, along, rest, guide = errors(merger, target)
            waveform = robust(whole - options.slack * along + rest) + _GUIDE * guide
            waveform = waveform * (left <= FARTHEST) * (1 + (left / 600).square()).rsqrt()
            late = (merger.estimated_time_to_peak + 40).log() - (left + 40).log()
            late = late * (left + 40) / (40 * (1 + (left / 500).square()))
            timing = options.time * (robust(late.square()) + late.abs()) * target.given.isnan()
            error = torch.where(labels.fault > 0, whole - along, (whole - along).clamp(max=_LOST))
            error = torch.where(left <= FARTHEST, error, 1)
            # A forecast that is placed at a peak which it was not told is better than in use.
            error = torch.where(target.placed.isfinite() & target.given.isnan(), torch.nan, error)
            judged = heads_loss(merger.heads, error, labels, options.coverage)
            return ((waveform + timing) * labels.taught + options.judge * judged).mean()

    def validate(self, engine: Engine, held_out: Batch) -> dict[str, Tensor]:
        """Mismatches here are shifted in time to first order."""
        found, half = {}, len(held_out) // 2
        for name, batch in (("mismatch", held_out[:half]), ("given_mismatch", held_out[half:])):
            features, anchor, target, _ = unpack(batch)
            merger = Merger(engine.encode(features), anchor, target.given)
            whole, along, *_ = errors(merger, target)
            found[name] = whole - along
            if name == "mismatch":
                found["peak_error"] = (merger.time_to_peak - target.time_to_peak).abs()
        return found

    def _examples(
        self,
        sight: Sight,
        source: str,
        cuts: _Cuts,
        options: BridgeOptions | None,
        count: int,
        draws: Draws,
    ) -> Batch:
        """With no options, rows stay clean."""
        left, window, told = cuts
        # One sample at random from each of several spans, which are shortest about the peak.
        first, last = (-left.clamp(max=FARTHEST) / 40).asinh(), np.arcsinh(_LAST_SCORED / 40)
        share = torch.arange(count, device=self._device) + draws.uniform((0, 1), len(left), count)
        warped = first + (last - first) * share / count
        later = 40 * warped.sinh()
        times = torch.cat([window * self._lags - left, later - _NUDGE, later, later + _NUDGE], 1)
        strain, slow = sight.at(times), _slow(sight).at(torch.cat([-left, later], 1))
        group = torch.arange(len(sight), device=self._device) % len(left)
        left, window, rows = left[group, 0], window[group], len(sight)
        labels = (options or Judging()).label(
            strain, sight, times[group], SAMPLES, Fault.WRONG_MASS, source, draws
        )
        seen = strain[:, :SAMPLES]
        given = placed = (draws.uniform((0, 1), rows) < told[group, 0]) & (left < FARTHEST)
        if options:
            sizes = seen[:, -1:].abs() + seen[:, -8:-7].abs()
            drift = draws.log_uniform(_DRIFT, rows, 1) * draws.chance(_DRIFT_SHARE, rows, 1)
            noise = draws.log_uniform(_NOISE, rows, 1) * draws.chance(_DRIFT_SHARE, rows, 1)
            # It grows as the memory does, and is zero at the cut.
            memory = (1 - window * self._lags / (left[:, None] + 40)) ** -0.25 - 1
            drift = drift * draws.complex_normal(rows, 1) * (3 * memory)
            seen = seen + sizes * (drift + noise * draws.complex_normal(rows, SAMPLES))
            placed = draws.chance(options.place, rows)
        told = torch.where(given, left, torch.nan)
        _, anchor, features = self._ops.describe(seen, window, told[:, None])
        truth = torch.where(anchor.mirrored, strain[:, SAMPLES:].conj(), strain[:, SAMPLES:])
        before, values, after = (truth / (anchor.scale + 1e-6)).chunk(3, 1)
        weights = warped.cosh()[group]
        target = Target(
            given=told,
            placed=torch.where(given | placed, left, torch.nan),
            time_to_peak=left,
            times=later[group],
            weights=weights / ((weights * _power(values)).sum(1, keepdim=True) + 1e-9),
            values=values,
            slopes=after - before,
            phase=slow.real[:, 1:] - slow.real[:, :1],
            log_size=slow.imag[:, 1:] - (anchor.scale.abs() + 1e-6).log(),
        )
        return features, *anchor, *target, *labels


def errors(merger: Merger, target: Target) -> Errors:
    values, phase, size = merger.at(target.times)
    weights, error = target.weights, values - target.values
    squared, power = _power(error), (2 * target.log_size).exp()
    shift = ((error * target.slopes.conj()).real * weights).sum(1)
    along = shift.square() / ((_power(target.slopes) * weights).sum(1) + 1e-9)
    # A doubtful phase would otherwise shrink the amplitude.
    shrunk = ((size + 1e-6).log() - target.log_size).square()
    relative = (squared / (power + 1e-7)).clamp(max=4) + shrunk
    rest = _SIZE_SHARE * (shrunk * power * weights).sum(1) + _RINGDOWN_SHARE * relative.mean(1)
    guide = (((phase - target.phase).abs() - _SMALL_DRIFT).relu() * power * weights).sum(1)
    return Errors((squared * weights).sum(1) / 2, along / 2, rest / 2, guide)


def _slow(sight: Sight) -> Sight:
    """One whose strain is the phase that a fit would find, plus i times its envelopes' log norm."""
    top, envelopes = sight.top, sight.envelopes
    jones = torch.stack([envelopes[:, top + 2], envelopes[:, top - 2].conj()], 1)
    log_size = (_power(envelopes).sum(1) + 1e-14).log() / 2
    both = torch.complex(sight.phase - chirp.transport(jones) / 2, log_size)
    return replace(sight, envelopes=both[:, None])


def _power(values: Tensor) -> Tensor:
    return values.real.square() + values.imag.square()


def unpack(batch: Batch) -> tuple[Tensor, Anchor, Target, Labels]:
    features, *rest = batch
    anchor, labels = len(Anchor._fields), -len(Labels._fields)
    return features, Anchor(*rest[:anchor]), Target(*rest[anchor:labels]), Labels(*rest[labels:])
