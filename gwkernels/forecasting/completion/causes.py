"""Reasons to refuse an input that hold for strain and for modes. Times are in M."""

from collections.abc import Callable

import numpy as np

from gwkernels.arrays import Array

COARSEST_STEP = 5.1
"""At the input's end: the ringdown's (2,2) mode then still has two samples a cycle."""

# Earlier steps may be longer, as the period is: it grows as the time left to the power 3/8.
_PERIOD_SCALE = 200.0
_REACH_SLACK, _LENGTH_SLACK = 1.04, 1.0
_SURPRISE, _SURPRISE_SHARE = 30.0, 0.03

Cause = tuple[Array, Callable[[int], str]]
"""The rows that it holds for, or one value for all, and its words for a row."""


def first_causes(causes: list[Cause], rows: int) -> list[str]:
    """For each row, the first cause that holds in its own words, or ""."""
    found = [""] * rows
    for bad, words in reversed(causes):
        if bad.any():
            for row in np.flatnonzero(np.broadcast_to(bad, rows)).tolist():
                found[row] = words(row)
    return found


def too_short(length: Array, needed: float) -> Cause:
    """`length` is (B,)."""
    return (
        length < needed - _LENGTH_SLACK,
        lambda row: f"too short: it has {length[row]:.4g} M of inspiral, and needs {needed:g} M",
    )


def coarse_sampling(times: Array, read: float) -> Cause:
    """`times` end at zero, and the last `read` M of them count."""
    times = times[max(int(np.searchsorted(times, -read)) - 1, 0) :]
    lags, steps = -times[1:], np.diff(times)
    allowed = COARSEST_STEP * (1 + lags / _PERIOD_SCALE) ** (3 / 8)
    worst = np.argmax(steps / allowed)
    return (
        steps[worst] > allowed[worst],
        lambda _: (
            f"too coarsely sampled: it has a step of {steps[worst]:.3g} M at "
            f"{abs(lags[worst]):.0f} M before its end, and the limit is {allowed[worst]:.2g} M"
        ),
    )


def too_far(expected: Array, reach: float) -> Cause:
    return (
        expected > reach * _REACH_SLACK,
        lambda row: (
            f"too far from the merger: it ends about {round(expected[row], -2):.0f} M before the "
            f"peak, and the limit is {reach:g} M"
        ),
    )


def misplaced_peak(given: Array, expected: Array) -> Cause:
    surprise = given - expected
    return (
        np.abs(surprise) > _SURPRISE + _SURPRISE_SHARE * given,
        lambda row: (
            f"the peak is not where it is said to be: the inspiral leads to one "
            f"{abs(surprise[row]):.0f} M {'earlier' if surprise[row] > 0 else 'later'}"
        ),
    )
