"""Times that repeat or overlap, as after a simulation's restart: the later rows win."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

SAME_TIME = 1e-4
"""In steps: a restart's times may differ from those that it repeats by their rounding."""
MAX_SHARE = 0.01
"""Times that stall at more than this share of their steps do so for another reason."""
JOINED = "joined restarts: where times repeat, the later rows are kept"

Place = Callable[[int], str]


def overwritten(times: NDArray[np.float64]) -> NDArray[np.bool_]:
    """The rows to whose time a later one goes back."""
    steps = np.diff(times)
    rounding = SAME_TIME * np.median(steps[steps > 0]) if (steps > 0).any() else 0
    earliest_later = np.append(np.minimum.accumulate(times[::-1])[-2::-1], np.inf)
    return np.asarray(times >= earliest_later - rounding)


def joined[Key](
    times: NDArray[np.float64],
    series: Mapping[Key, NDArray[Any]],
    place: Place = "sample {}".format,
) -> tuple[NDArray[np.float64], Mapping[Key, NDArray[Any]], Place, tuple[str, ...]]:
    """The rows that stay, how to name them as the file has them, and a note if any went."""
    steps = np.diff(times)
    if (steps > 0).all() or not np.isfinite(times).all():
        return times, series, place, ()
    differs = np.logical_or.reduce([x[1:] != x[:-1] for x in series.values()])
    stalls = np.flatnonzero((steps < 0) | ((steps == 0) & differs))
    if len(stalls) > max(1, MAX_SHARE * len(steps)):
        cause = (
            "If it has no times, give --sample-rate; if they are another column, --columns"
            if steps.min() < 0
            else "Were they saved with too few digits?"
        )
        raise ValueError(f"{stall(times, stalls[0], place)}, too often for restarts. {cause}")
    for at in stalls[steps[stalls] < 0]:
        # A restart goes on at its usual pace, and a wrong time is followed by a leap.
        usual = steps[max(at - 1, 0) : at + 3 : 3].max()
        if at + 1 == len(steps) or steps[at + 1] > 2 * usual:
            raise ValueError(f"{stall(times, at, place)}, and no restart follows")
    kept = np.flatnonzero(~overwritten(times))
    note = f"{JOINED}, and {len(times) - len(kept):,} earlier ones dropped"
    rest = {key: x[kept] for key, x in series.items()}
    return times[kept], rest, lambda row: place(int(kept[row])), (note,)


def stall(times: NDArray[np.float64], step: int, place: Place) -> str:
    """In words, a step that does not go forward."""
    before, after = times[step : step + 2].tolist()
    verb = "repeat" if before == after else "run backwards"
    return f"its times {verb} at {place(int(step) + 1)}: {before}, then {after}"
