"""From a fitted chirp to the time left before the peak, and to the rest of the inspiral.

The bridge network reads the fit and corrects a Newtonian chirp. With u the share of the time to the
peak that has passed, and w = -log(1 - u), its outputs are

    0      the logarithm of the time to the peak
    1..5   phase = b_0 + Omega * time * (8/5) (1 - (1 - u)^(5/8)) (1 + b_1 + b_2 w + ... + b_4 w^3)
    6..8   envelope = w / 4 + a_0 + a_1 w + a_2 w^2

The harmonics keep their fitted weights.
"""

from dataclasses import dataclass

import numpy as np

from gwkernels.forecasting.completion.chirp import ORDERS, POWERS, Array, Chirp, harmonics, rms
from gwkernels.forecasting.completion.network import shipped

OUTPUTS = 9
NEAREST = 60.0
"""A fit ends at least this long before the peak, where the chirp's form stops holding."""
FARTHEST = 3000.0
"""The longest time to the peak that the network has seen."""
TIME_UNIT = 200.0
CORRECTION_UNIT = 0.05

_MID_SPEED = 0.9
_RESIDUAL_FLOOR = 1e-4


def features(chirp: Chirp) -> Array:
    """(B, features), free of distance, polarisation angle, azimuth and handedness."""
    pace = np.abs(chirp.phase[:, 1:2]) + _RESIDUAL_FLOOR
    # One weight for each m, halfway through the window. The stronger sign of m comes first.
    terms = chirp.weights / chirp.amplitude[:, None] * _MID_SPEED**POWERS
    summed = terms @ (ORDERS[:, None, None] == np.outer([1, -1], range(1, 6))).reshape(-1, 10)
    sides = summed.reshape(-1, 2, 5)
    mirrored = np.abs(sides[:, 1, 1]) > np.abs(sides[:, 0, 1])
    strong, weak = np.where(mirrored[:, None, None], sides[:, ::-1], sides).swapaxes(0, 1)
    main = np.abs(strong[:, 1:2]) + _RESIDUAL_FLOOR
    # The sign of m = 1 against m = 3 tells the two spins apart.
    relative = (strong[:, 0] * strong[:, 2] * strong[:, 1].conj() ** 2).real / main[:, 0] ** 4
    return np.column_stack(
        [
            np.log(pace),
            chirp.phase[:, 2:] / pace,
            chirp.envelope[:, 1:],
            np.abs(strong[:, [0, 2, 3, 4]]) / main,
            np.sqrt(np.abs(weak[:, 1:2]) / main),
            relative / np.sqrt(np.abs(relative) + _RESIDUAL_FLOOR),
            np.log(rms(chirp.residual) + _RESIDUAL_FLOOR),
        ]
    )


def newtonian(passed: Array, cycles: Array) -> tuple[Array, Array, Array, Array]:
    """The phase and envelope of a Newtonian chirp, each with the terms that outputs multiply.

    `passed` is u, (B, n), and `cycles` is Omega times the time to the peak, (B,).
    """
    w = -np.log1p(-passed)
    phase = cycles[:, None] * -1.6 * np.expm1(-w / 1.6)
    one = np.ones_like(w)
    phase_terms = np.stack([one, phase, phase * w, phase * w * w, phase * w * w * w], 1)
    return (
        phase,
        CORRECTION_UNIT * phase_terms,
        w / 4,
        CORRECTION_UNIT * np.stack([one, w, w * w], 1),
    )


@dataclass(frozen=True)
class Bridge:
    """Chirps, and what the network expects of them."""

    chirp: Chirp
    features: Array
    outputs: Array

    @classmethod
    def of(cls, chirp: Chirp) -> "Bridge":
        read = features(chirp)
        return cls(chirp, read, shipped("bridge").predict(read))

    @property
    def time_to_peak(self) -> Array:
        """(B,) in M from the window's end."""
        limits = np.log([1 / TIME_UNIT, FARTHEST / TIME_UNIT])
        result: Array = TIME_UNIT * np.exp(self.outputs[:, 0].clip(*limits))
        return result

    def strain(self, lags: Array, time_to_peak: Array) -> Array:
        """The strain with no offset at (B, n) `lags` from the window's end, before the peak."""
        phase, phase_terms, envelope, envelope_terms = newtonian(
            lags / time_to_peak[:, None], self.chirp.frequency() * time_to_peak
        )
        _, on_phase, on_envelope = np.split(self.outputs[:, None], [1, 1 + phase_terms.shape[1]], 2)
        phase += (on_phase @ phase_terms)[:, 0] + self.chirp.phase.sum(1, keepdims=True)
        envelope += (on_envelope @ envelope_terms)[:, 0]
        result: Array = (self.chirp.weights[:, None] @ harmonics(phase, envelope))[:, 0]
        return result
