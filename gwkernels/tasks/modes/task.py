"""What a `modes` model learns: the waveform, the peak, the remnant, and its own error."""

from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gwkernels.engines.base import Engine
from gwkernels.model.transformer import Transformer
from gwkernels.tasks.base import Batch, NonNegative, Positive, Rows, Share
from gwkernels.tasks.draws import Draws
from gwkernels.tasks.modes import inspiral
from gwkernels.tasks.modes.examples import Examples, Flaws
from gwkernels.tasks.modes.inspiral import Anchor, describe, with_peak
from gwkernels.tasks.modes.lags import GAP, HIGHER_LAGS, QUADRUPOLE_LAGS, WINDOW
from gwkernels.tasks.modes.merger import Merger
from gwkernels.tasks.modes.missing import counted_modes, with_ringing
from gwkernels.tasks.modes.splines import FARTHEST
from gwkernels.tasks.modes.target import Target, errors
from gwkernels.tasks.rows import BinaryRows
from gwkernels.waveforms import grid
from gwkernels.waveforms.overlap import power_of
from gwkernels.waveforms.rotations import compose, inverse, turn_vector
from gwkernels.waveforms.shards import Header

OPEN_ENDED = (60.0, 400.0)
"""The usual times from a cut to the peak, in M."""
_LAST_SCORED = 94.0
_SAMPLES, _HELD_OUT_SAMPLES = 20, 48
# The shares of the cuts that are near the peak, usual, far, and about where the grid's input ends.
_CUT_SHARES = (0.1, 0.57, 0.15, 0.18)
_GIVEN_SHARE = 0.15
_MISMATCH_FLOOR = 1e-6
_RINGDOWN_SHARE = 2e-3
_MASS_FACTOR = 5.0  # an error of the remnant's mass counts as so many times that of its spin
_WEIGHTS = {"remnant": 0.05, "distance": 0.01, "guide": 0.1}


@dataclass(frozen=True)
class ModesOptions(Flaws):
    """A recipe's `task` table. docs/training.md explains each key."""

    power: Positive = 0.8
    slack: Share = 0.7
    place: Share = 0.75
    time: NonNegative = 0.08
    judge: NonNegative = 0.002
    coverage: Share = 0.9
    judged_sources: tuple[str, ...] = ()


class ModesTask:
    times = np.array([-OPEN_ENDED[1] - WINDOW - GAP, _LAST_SCORED])
    key_bias: Tensor | None = None

    def __init__(self, options: ModesOptions, device: torch.device) -> None:
        self._options, self._device = options, device
        self._cut_shares = torch.tensor([*accumulate(_CUT_SHARES[:-1]), 1], device=device)
        self._lags = [torch.tensor(x, device=device) for x in (QUADRUPOLE_LAGS, HIGHER_LAGS)]

    def check(self, dataset: Path, header: Header | None) -> None:
        if header is None:
            raise ValueError(f"{dataset} holds projected strain, and this model learns from modes")

    def batch(self, rows: Rows, draws: Draws) -> Batch:
        assert isinstance(rows, BinaryRows)
        count, longest = len(rows), -rows.start - WINDOW - GAP
        far = draws.log_uniform((OPEN_ENDED[1], longest), count)
        near, usual = draws.uniform((-12, OPEN_ENDED[0]), count), draws.uniform(OPEN_ENDED, count)
        on_grid = -grid.INPUT_END * (0.15 * draws.normal(count)).exp()
        kind = draws.choice(self._cut_shares, count)
        left = torch.stack([near, usual, far, on_grid]).gather(0, kind[None])[0]
        # A long dataset is there to show what is too far away.
        left = far if longest > 2 * FARTHEST else left
        given = draws.uniform((0, 1), count) < torch.where(kind == 3, 0.9, _GIVEN_SHARE)
        return self._examples(rows, self._options, left, given & (left < FARTHEST), _SAMPLES, draws)

    def held_out(self, rows: Rows, draws: Draws) -> Batch:
        """Each row twice: open-ended, and cut where the grid's input ends with its peak given."""
        assert isinstance(rows, BinaryRows)
        usual = draws.uniform(OPEN_ENDED, len(rows))
        never, on_grid = (
            torch.zeros_like(usual, dtype=torch.bool),
            torch.full_like(usual, -grid.INPUT_END),
        )
        first, second = (
            self._examples(rows, Flaws(), left, given, _HELD_OUT_SAMPLES, draws)
            for left, given in ((usual, never), (on_grid, ~never))
        )
        return *first, *second

    def loss(self, model: Transformer, batch: Batch) -> Tensor:
        features, anchor, target = unpack(batch)
        outputs = model.heads(model.encode(features))
        with torch.autocast(features.device.type, enabled=False):
            return self.row_losses(Merger(outputs.float(), anchor, target.placed), target).mean()

    def row_losses(self, merger: Merger, target: Target) -> Tensor:
        options, left = self._options, target.time_to_peak

        def robust(squared: Tensor, floor: float = _MISMATCH_FLOOR) -> Tensor:
            return (squared + floor) ** (options.power / 2)

        whole, along, ringdown, guide, shifted = errors(merger, target)
        reached = (left <= FARTHEST) * target.taught
        waveform = robust(whole - options.slack * along + _RINGDOWN_SHARE * ringdown)
        waveform = (waveform + _WEIGHTS["guide"] * guide) / (1 + (left / 800).square()).sqrt()
        late = (merger.estimated_time_to_peak + 40).log() - (left + 40).log()
        late = late * (left + 40) / (40 * (1 + (left / 500).square()))
        mass, spin = merger.remnant
        missed = torch.cat([mass[:, None], spin], 1) - target.remnant.nan_to_num()
        missed = torch.cat([_MASS_FACTOR * missed[:, :1], missed[:, 1:]], 1)
        remnant = robust((missed * target.remnant.isfinite()).square().sum(1))
        distance = robust((merger.log_amplitude - target.log_amplitude).square(), 1e-4)
        scalars = options.time * (robust(late.square()) + 2 * late.abs()) * target.given.isnan()
        scalars = scalars + _WEIGHTS["remnant"] * remnant + _WEIGHTS["distance"] * distance
        # A spoilt row is allowed no large shift, so that an estimate of 1 means a spoilt input.
        error = (whole - along).detach()
        error = torch.where(target.taught > 0, error.minimum(shifted), error)
        error = torch.where(left <= FARTHEST, error.clamp(1e-8, 1), 1)
        # The pinball loss, which a quantile minimises.
        excess = error.log() - merger.log_mismatch
        judged = excess * (options.coverage - 1.0 * (excess < 0))
        judged = judged * target.judged
        return waveform * reached + scalars * target.taught + options.judge * judged

    def validate(self, engine: Engine, held_out: Batch) -> dict[str, Tensor]:
        """Mismatches here are averaged over all directions, and shifted in time to first order."""
        found, half = {}, len(held_out) // 2
        for name, batch in (("mismatch", held_out[:half]), ("given_mismatch", held_out[half:])):
            features, anchor, target = unpack(batch)
            merger = Merger(engine.encode(features), anchor, target.given)
            whole, along, *_ = errors(merger, target)
            found[name] = whole - along
            if name == "mismatch":
                found["peak_error"] = (merger.time_to_peak - target.time_to_peak).abs()
        return found

    def _examples(
        self,
        rows: BinaryRows,
        flaws: Flaws,
        left: Tensor,
        given: Tensor,
        samples: int,
        draws: Draws,
    ) -> Batch:
        """Cut each row `left` before its peak."""
        rows, options, count = with_ringing(rows), self._options, len(rows)
        examples = Examples(rows, flaws, draws)
        stretch = examples.stretch.double()
        cut = (rows.start + (WINDOW + GAP) * stretch).maximum(-left[:, None])
        low, high = (cut + stretch * lags for lags in self._lags)
        features, anchor = describe(examples.seen(low, 2), examples.seen(high, inspiral.TOP))
        # One sample at random from each of several spans, which are shortest about the peak.
        first, last = (cut.clamp(min=-FARTHEST) / 40).asinh(), np.arcsinh(_LAST_SCORED / 40)
        share = torch.arange(samples, device=self._device) + draws.uniform((0, 1), count, samples)
        warped = first + (last - first) * share / samples
        times = 40 * warped.sinh()
        truth = examples.truth(times)
        before = examples.truth(torch.cat([cut, times - 1], 1), 2)

        counted = counted_modes(rows, examples)
        power = (power_of(truth.modes) * counted).sum(2) + 1e-20
        weights = power * warped.float().cosh()
        remnant = power.new_full((count, 4), torch.nan) if rows.remnant is None else rows.remnant
        spin = turn_vector(inverse(anchor.attitude), remnant[:, 1:])
        to_peak = (-cut / stretch)[:, 0].float()
        taught = ~examples.spoilt & (rows.source not in options.judged_sources)
        placed = taught & draws.chance(options.place, count)
        # An open-ended row is judged only if it is not placed, so those that never are count less.
        judged = torch.where(given, 1, torch.where(taught, ~placed, 1 - options.place))
        target = Target(
            given=torch.where(given, to_peak, torch.nan),
            placed=torch.where(given | placed, to_peak, torch.nan),
            time_to_peak=to_peak,
            taught=taught.float(),
            judged=judged * ~examples.simplified,
            log_amplitude=before.modes[:, 0, 4].abs().log(),
            remnant=torch.cat([remnant[:, :1], spin], 1),
            times=(times / stretch).float(),
            weights=weights / weights.sum(1, keepdim=True),
            rotor=compose(inverse(anchor.attitude)[:, None], truth.rotor),
            log_size=power.log() / 2 - anchor.amplitude.abs().log()[:, None],
            modes=truth.modes * power.rsqrt()[..., None],
            frequency=truth.phase - before.phase[:, 1:],
            counted=counted,
        )
        return with_peak(features, target.given), *anchor, *target


def unpack(batch: Batch) -> tuple[Tensor, Anchor, Target]:
    features, *rest = batch
    split = len(Anchor._fields)
    return features, Anchor(*rest[:split]), Target(*rest[split:])
