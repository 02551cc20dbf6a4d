"""Examples and the loss for the bridge network."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gwkernels.forecasting.completion import bridge
from gwkernels.forecasting.completion.chirp import BASIS, ENVELOPE_TERMS, LAGS, Array, fit_chirp
from gwkernels.forecasting.completion.continuation import FADE
from gwkernels.training.completion.fitting import Loss
from gwkernels.training.completion.views import view
from gwkernels.waveforms import grid
from gwkernels.waveforms.binaries import Binaries

_NEAR = (35.0, 480.0)
_FAR_SHARE = 0.15
_NODES = 8
# A radian of orbital phase, or a factor e in amplitude, costs as much as this many M of peak time.
_M_PER_RADIAN = 20.0


class Examples(NamedTuple):
    features: Array
    time_to_peak: Array
    phase_error: Array
    """(B, nodes) what the Newtonian chirp lacks along the bridge."""
    phase_terms: Array
    envelope_error: Array
    envelope_terms: Array


def draw_examples(binaries: Binaries, rng: np.random.Generator, rough: float) -> Examples:
    """Cut `binaries` at one random time, and fit their chirps."""
    far = np.exp(rng.uniform(*np.log([_NEAR[1], bridge.FARTHEST])))
    left = far if rng.random() < _FAR_SHARE else rng.uniform(*_NEAR)
    lags = np.linspace(FADE[0], max(left + grid.INPUT_END, 0), _NODES)
    seen = view(binaries, np.append(LAGS, lags) - left, rng, rough)
    chirp = fit_chirp(seen.strain[:, :-_NODES])
    passed = np.tile(lags / left, (len(binaries), 1))
    phase, phase_terms, envelope, envelope_terms = bridge.newtonian(
        passed, chirp.frequency() * left
    )

    def beyond(truth: Array, fitted: Array) -> Array:
        """The truth along the bridge, less the constant that a fit leaves to its weights."""
        constant = (truth[:, :-_NODES] - fitted).mean(1, keepdims=True)
        result: Array = truth[:, -_NODES:] - constant - fitted[:, -1:]
        return result

    return Examples(
        bridge.features(chirp),
        np.full(len(binaries), left),
        beyond(seen.phase, chirp.phase @ BASIS) - phase,
        phase_terms,
        beyond(seen.envelope, chirp.envelope @ BASIS[:ENVELOPE_TERMS]) - envelope,
        envelope_terms,
    )


def bridge_loss(examples: Examples) -> Loss:
    """Absolute errors, which count for less the further the peak is."""
    tensors = [torch.from_numpy(field).float() for field in examples[1:]]

    def loss(outputs: Tensor, rows: Tensor) -> Tensor:
        left, phase_error, phase_terms, envelope_error, envelope_terms = (x[rows] for x in tensors)
        time, on_phase, on_envelope = outputs.tensor_split([1, 1 + phase_terms.shape[1]], 1)
        late = time[:, 0] - (left / bridge.TIME_UNIT).log()
        phase = (on_phase[..., None] * phase_terms).sum(1)
        # In use the chirp is built on the estimated time, and its phase grows in proportion.
        phase = phase - phase_error + late[:, None] * phase_terms[:, 1] / bridge.CORRECTION_UNIT
        envelope = (on_envelope[..., None] * envelope_terms).sum(1) - envelope_error
        error = late.abs() * left + _M_PER_RADIAN * (phase.abs() + envelope.abs()).mean(1)
        return (error / (1 + (left / bridge.TIME_UNIT).square())).mean()

    return loss
