"""Judging rows on a model's grid: by its own heads, or else by those of the shipped `compact`."""

from collections.abc import Callable

import numpy as np
import torch

from gwkernels.arrays import Array, is_complex
from gwkernels.engines.base import Engine
from gwkernels.forecasting.inputs import as_tensor
from gwkernels.forecasting.judgement import (
    FAILING,
    FAULTS,
    HIGHER_MODES,
    LIKELY,
    ON_GRID_MARGIN,
    PLAIN,
    Judgement,
    fault_odds,
    widened,
)
from gwkernels.model.checkpoint import Checkpoint
from gwkernels.model.config import ModelConfig
from gwkernels.model.lineage import knows_higher_modes
from gwkernels.tasks.heads import HEADS
from gwkernels.waveforms.interpolation import FINE_TAPS, interpolate
from gwkernels.waveforms.overlap import mismatch


class Judge:
    """Its arguments are (B, n) rows, their forecasts, and the heads from the same pass."""

    def __init__(
        self, checkpoint: Checkpoint, compact: Callable[[], tuple[ModelConfig, Engine]]
    ) -> None:
        self._config, self._compact = checkpoint.config, compact
        self._own = self._config.pooled_outputs == HEADS and self._config.channels == 2
        self.knows_higher_modes = knows_higher_modes(checkpoint.trained_on)

    def plain_faults(self, rows: Array, forecast: Array, heads: Array) -> Array | None:
        """Each row's fault, or "", if any has one beyond doubt."""
        heads = heads if self._own else self._second_opinion(rows, forecast, False)[0]
        if self.knows_higher_modes and not (fault_odds(heads) > PLAIN).any():
            return None
        reason = self._faults(Judgement.of(heads, ON_GRID_MARGIN), PLAIN)
        return reason if (reason != "").any() else None

    def __call__(self, rows: Array, forecast: Array, heads: Array) -> tuple[Array, Array]:
        """Each row's reason for being outside the domain, or "", and its estimated mismatch."""
        apart: Array = 0.0
        if not self._own:
            heads, apart = self._second_opinion(rows, forecast, True)
        judgement = Judgement.of(heads, ON_GRID_MARGIN)
        reason = self._faults(judgement, LIKELY)
        reason[(reason == "") & (judgement.estimate >= 1)] = FAILING
        return reason, np.where(reason == "", widened(judgement.estimate, apart), 1)

    def _faults(self, judgement: Judgement, odds: float) -> Array:
        reason = FAULTS[judgement.fault * (judgement.odds > odds)]
        if not self.knows_higher_modes:
            reason[(reason == "") & judgement.higher_modes] = HIGHER_MODES
        return reason

    def _second_opinion(self, rows: Array, forecast: Array, compare: bool) -> tuple[Array, Array]:
        """The heads of `compact` and, to `compare`, the mismatch between the two forecasts."""
        (config, engine), own = self._compact(), self._config
        if len(rows) == 0:
            return np.empty((0, HEADS), np.float32), np.empty(0)
        inspiral, ours = as_tensor(rows).detach(), as_tensor(forecast).detach()
        if (own.step, own.forecast_start) != (config.step, config.forecast_start):
            whole = torch.cat([inspiral, ours], 1)
            nodes = own.times[-whole.shape[1] :]
            times = config.times[config.times <= nodes[-1]]
            if len(times) <= config.input_length:  # it has nothing in common with compact
                return np.full((len(rows), HEADS), np.nan, np.float32), np.zeros(len(rows))
            values = interpolate(nodes, whole.numpy(force=True), times, FINE_TAPS)
            whole = torch.from_numpy(values * (times >= nodes[0]))
            inspiral, ours = whole.tensor_split([config.input_length], 1)
        inspiral = inspiral[:, -config.input_length :]
        given = inspiral if is_complex(rows) else inspiral + 0j
        steps = min(ours.shape[1], config.horizon) if compare else 1
        theirs = engine(given, given[:, :0], steps)
        apart = mismatch(theirs.forecast, ours[:, :steps], "time") if compare else torch.zeros(0)
        return theirs.on_host()[1], apart.numpy(force=True)
