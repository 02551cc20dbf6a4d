"""From a network's heads to each row's error estimate and its likely fault, in words."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gwkernels.tasks.heads import HEADS, LOG_TYPICAL, LOG_UNIT, LOGIT_UNIT, Fault

Array = NDArray[Any]

LIKELY, PLAIN = 2.0, 9.0
"""The log odds of a fault at which a row is marked, and at which the plain call refuses it."""
FAILING = (
    "forecasts of such inputs fail: it may be no binary black hole, or have the wrong total mass, "
    "or q > 20, or a spin > 0.95"
)
"""The reason of a row whose estimate reaches 1."""
HIGHER_MODES = "higher modes: this model knows the (2,2) mode alone, so use compact"

BLUNDER_MISMATCH, BLUNDER_RATIO = 0.03, 10.0
"""A blunder is accepted, and its mismatch is over the first and over so many times its estimate."""
_UNRELATED = 0.3
# For nine in ten validation binaries: the squared error of an estimated peak, in M, over the
# open-ended estimate; and the mismatch that a peak costs which is given 1 M off.
_PEAK_DOUBT, _PEAK_COST = 150.0, 2e-3

_WORDS = {
    Fault.NONE: "",
    Fault.NOISE: "noise, or a glitch",
    Fault.NO_CHIRP: "its frequency does not rise: it is a plain sinusoid, or runs backwards",
    Fault.NOT_STRAIN: "its amplitude grows too fast for strain: it may be the news, Psi4, or a "
    "lone higher mode",
    Fault.TAPERED: "its end is tapered, or zeroed: cut it before that",
    Fault.WRONG_MASS: "it chirps too fast or too slowly: the total mass is wrong, or the step",
    Fault.OFF_GRID: "off the grid: it does not end 102 M before its peak. If it holds its merger, "
    "slice it first, and if the peak is not known, use `complete`",
    Fault.OFFSET: "a constant offset: subtract it, or use `complete`",
}
FAULTS = np.array([_WORDS[fault] for fault in Fault], object)
"""Each `Fault` in words."""

# A model of the (2,2) mode is tenfold worse where this share of the power is in other modes.
_HIGHER_SHARE = 4e-3


class Margin(NamedTuple):
    """From the heads' own estimate, which knows only their teachers, to the one that is given."""

    factor: float
    """For small ones."""
    failing: float
    """The one that becomes 1."""

    def __call__(self, own: Array) -> Array:
        widened: Array = self.factor * own / (1 + (self.factor - 1 / self.failing) * own)
        return np.minimum(widened, 1)


# These bring eight in ten of other generators' validation binaries under the estimate. A decoder's
# heads learn its error when it is fed the truth, which is too small. A bridge's fail where
# they say that the phase is lost.
ON_GRID_MARGIN, BRIDGE_MARGIN = Margin(5, 0.2), Margin(3.5, 0.45)


class Judgement(NamedTuple):
    """(B,) each. A row with NaN heads has no fault."""

    fault: Array
    """The likeliest, but for `Fault.NONE`."""
    odds: Array
    """Its log odds against none."""
    estimate: Array
    higher_modes: Array

    @classmethod
    def of(cls, heads: Array, margin: Margin) -> "Judgement":
        own, share = np.exp(np.minimum(LOG_UNIT * heads[:, :2].T.astype(float) + LOG_TYPICAL, 0))
        fault = 1 + heads[:, 3:HEADS].argmax(1)
        return cls(fault, fault_odds(heads), margin(own), share > _HIGHER_SHARE)


def fault_odds(heads: Array) -> Array:
    odds: Array = LOGIT_UNIT * (heads[:, 3:HEADS].max(1) - heads[:, 2])
    return odds


def blunders(estimate: Array, mismatch: Array) -> Array:
    found: Array = (mismatch > BLUNDER_MISMATCH) & (mismatch > BLUNDER_RATIO * estimate)
    return found


def flag_blunders(reason: Array, estimate: Array, mismatch: Array) -> None:
    """Put outside the domain the rows whose own merger shows a blunder, or is another kind's."""
    unrelated = mismatch > np.maximum(estimate, _UNRELATED)
    for row in np.flatnonzero(blunders(estimate, mismatch) | unrelated):
        reason[row] = reason[row] or (
            f"its own merger is not the one forecast: the mismatch is {mismatch[row]:.2g}, and the "
            f"estimate was {estimate[row]:.1e}. It may be no binary black hole"
        )
        estimate[row] = 1


def doubting_peak(estimate: Array, surprise: Array, open_estimate: Array) -> Array:
    """Allow for a given peak that lies `surprise` M from the one that the inspiral leads to.

    What the open-ended forecast's own error explains costs nothing.
    """
    unexplained = np.maximum(np.square(surprise) - _PEAK_DOUBT * open_estimate, 0)
    return np.where(unexplained > 0, widened(estimate, _PEAK_COST * unexplained), estimate)


def widened(estimate: Array, further: Array | float) -> Array:
    """The root of a mismatch is a distance, and so the roots of two bound that of both."""
    result: Array = np.minimum(np.sqrt(estimate) + np.sqrt(np.maximum(further, 0)), 1) ** 2
    return result
