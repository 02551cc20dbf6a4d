"""Whether modes lie in the generic domain, and the likely cause if they do not."""

import numpy as np

from gwkernels.arrays import Array, beside, library, on_host
from gwkernels.forecasting.completion.causes import (
    Cause,
    coarse_sampling,
    first_causes,
    misplaced_peak,
    too_far,
    too_short,
)
from gwkernels.forecasting.completion.samples import thinned
from gwkernels.forecasting.modes.continuation import Inspiral
from gwkernels.forecasting.modes.series import power
from gwkernels.tasks.modes.lags import GAP, WINDOW
from gwkernels.waveforms.parameters import GENERIC

REACH = 2000.0
"""An input must end within this many M of its peak."""
SHORTEST = WINDOW + GAP

# Limits lie a little outside what the training binaries reach.
_NOISE = 0.01
_NOISE_SAMPLES, _NOISE_ORDER = 72, 8
_SLOWEST, _STEADY = 0.008, 4e-3
_CIRCULAR = 0.03
_STRAIN_POWERS = (1.3, 2.1)
_RIPPLE, _RIPPLE_PER_M = 0.28, 5e-5
# From further out than this, the phase at the merger may be lost also for a binary in the domain.
_PHASE_HORIZON = 450.0


def reasons(source: Inspiral, estimate: Array) -> list[str]:
    """Why each row is outside the domain, or ""."""
    lags = source.series.clock.lags[: source.kept]
    lags, anchor = lags - lags[-1], source.merger.anchor
    tensors = anchor.turned, anchor.rise, anchor.ripple, anchor.power
    turned, rise, ripple, exponent = (x.numpy(force=True) for x in tensors)
    left, expected = (x.time_to_peak.numpy(force=True) for x in (source.merger, source.open_ended))
    noise, circular = _noise(source), ripple < _CIRCULAR
    allowed = _RIPPLE + _RIPPLE_PER_M * np.fmin(expected, REACH)
    advice = f"the total mass is wrong, or q > {GENERIC.mass_ratio:g}, or a spin > {GENERIC.spin}"
    causes: list[Cause] = [
        too_short(np.full(len(estimate), -lags[0]), SHORTEST),
        coarse_sampling(lags, SHORTEST),
        (
            ~(noise < _NOISE),
            lambda row: (
                f"noise, or a glitch: {min(noise[row], 1):.0%} of its amplitude is broadband"
            ),
        ),
        (
            turned < _SLOWEST * WINDOW,
            lambda row: (
                "too far from the merger, or a slow sinusoid: its orbital frequency is only "
                f"{turned[row] / WINDOW:.2g} rad / M"
            ),
        ),
        (
            circular & (rise < _STEADY),
            lambda _: "its frequency does not rise: it is a plain sinusoid, or runs backwards",
        ),
        (
            circular & (exponent > _STRAIN_POWERS[1]),
            lambda _: "its amplitude grows too fast for strain: it may be the news, or Psi4",
        ),
        (
            circular & (exponent < _STRAIN_POWERS[0]),
            lambda _: "its amplitude does not grow as an inspiral's does: it may be tapered",
        ),
        (
            ~(ripple < allowed),
            lambda row: (
                f"too eccentric, or no inspiral: its frequency swings by {ripple[row]:.0%}, and "
                f"the limit is {allowed[row]:.0%}"
            ),
        ),
        too_far(expected, REACH),
        misplaced_peak(left, expected),
        (
            ~(estimate < 1) & ~(left > _PHASE_HORIZON),
            lambda _: f"forecasts of such inputs fail: modes may be missing or spoilt, or {advice}",
        ),
    ]
    return first_causes(causes, len(estimate))


def _noise(source: Inspiral) -> Array:
    """(B,) the rms of the white noise at the end of the l = 2 modes, over that of their signal.

    High differences all but remove a smooth signal. They are divided, since steps may be uneven.
    """
    series, lags = source.series, source.series.clock.lags[: source.kept]
    first = min(int(np.searchsorted(lags, lags[-1] - SHORTEST)), len(lags) - 2)
    columns = first + thinned(lags[first:], 1.0)[-_NOISE_SAMPLES:]
    if len(columns) <= _NOISE_ORDER:
        return np.zeros(len(source.scale))
    modes = series.quadrupole(source.rows, columns) * source.scale[:, None]
    weights, lags = np.eye(len(columns)), lags[columns, None]
    for order in range(1, _NOISE_ORDER + 1):
        weights = (weights[1:] - weights[:-1]) / (lags[order:] - lags[:-order])
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    signal = power(modes - modes.mean(2, keepdims=True)).mean(1)
    parts = library(modes).stack([modes.real, modes.imag]) @ beside(modes, weights).T
    return np.sqrt(on_host((parts**2).sum((0, 1)).mean(1) / signal.clip(1e-300)))
