"""Examples and the loss for the mismatch network."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gwkernels.forecasting.completion.chirp import Array
from gwkernels.forecasting.completion.continuation import continue_inspiral
from gwkernels.forecasting.completion.estimate import TYPICAL_MISMATCH, symptoms
from gwkernels.forecasting.completion.samples import Samples
from gwkernels.forecasting.completion.timing import Timing
from gwkernels.forecasting.forecaster import Forecaster
from gwkernels.training.completion.fitting import Loss
from gwkernels.training.completion.views import view
from gwkernels.waveforms import grid
from gwkernels.waveforms.binaries import Binaries
from gwkernels.waveforms.overlap import mismatch

COVERAGE = 0.9

_CUTS = (-425.0, 8.0)
_SHORT_SHARE = 0.4
_GIVEN_SHARE = 0.25
# Half of the given peaks are exact. The others are off by this many M, as conventions differ.
_GIVEN_ERROR = 4.0


class Examples(NamedTuple):
    features: Array
    mismatch: Array


def draw_examples(
    forecaster: Forecaster,
    binaries: Binaries,
    rng: np.random.Generator,
    rough: float,
) -> Examples:
    """Cut `binaries` at one random time, complete them, and score the result."""
    cut, start = rng.uniform(*_CUTS), grid.INPUT_START - grid.STEP
    if rng.random() < _SHORT_SHARE:
        start *= rng.uniform(forecaster.config.min_input_length / grid.INPUT_SAMPLES, 1)
    before = -np.arange(0, cut - start, grid.STEP)[::-1]
    after = np.arange(grid.STEP, grid.TIMES[-1] - cut, grid.STEP)
    strain = view(binaries, cut + np.append(before, after), rng, rough).strain
    samples = Samples(before, strain[:, : len(before)].astype(np.complex128))
    given = rng.random() < _GIVEN_SHARE
    error = rng.normal(0, _GIVEN_ERROR, len(strain)) * rng.integers(2, size=len(strain))
    timing = Timing.of(samples, given * error - cut, given)
    forecast = continue_inspiral(forecaster, samples, timing)
    scores = mismatch(strain[:, len(before) :], forecast.at(after), "time").numpy()
    return Examples(symptoms(samples, timing, forecast.gap), scores)


def mismatch_loss(examples: Examples) -> Loss:
    """The pinball loss, which a quantile minimises."""
    target = torch.from_numpy(np.log(examples.mismatch / TYPICAL_MISMATCH)).float()

    def loss(outputs: Tensor, rows: Tensor) -> Tensor:
        excess = target[rows] - outputs[:, 0]
        return (excess * (COVERAGE - (excess < 0).float())).mean()

    return loss
