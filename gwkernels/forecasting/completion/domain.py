"""Whether strain lies in the domain, and the likely cause if it does not."""

import numpy as np

from gwkernels.arrays import Array
from gwkernels.forecasting.completion.causes import (
    Cause,
    coarse_sampling,
    first_causes,
    misplaced_peak,
    too_far,
    too_short,
)
from gwkernels.forecasting.completion.inspiral import Inspiral
from gwkernels.forecasting.judgement import FAILING, FAULTS, HIGHER_MODES, LIKELY, PLAIN
from gwkernels.tasks.bridge.chirp import LONGEST, SHORTEST

REACH = 1000.0
"""An input must end within this many M of its peak."""

# From further out than this, the phase at the merger may be lost also for a binary in the domain.
_PHASE_HORIZON = 450.0
# The log odds at which a fault is named, if the forecast would fail anyway.
_SUSPECT = -2.0


def reasons(source: Inspiral, failure: Array, knows_higher_modes: bool, sure: bool) -> list[str]:
    """Why each row is outside the domain, or ""."""
    judgement = source.judgement
    failing = ~(judgement.estimate < 1) & (not sure)
    faulty = judgement.odds > np.where(failing, _SUSPECT, PLAIN if sure else LIKELY)
    causes: list[Cause] = [
        too_short(source.end - source.samples.times[0], SHORTEST),
        coarse_sampling(source.samples.times, LONGEST),
        (faulty, lambda row: FAULTS[judgement.fault[row]]),
        too_far(source.estimated_peak, REACH),
        misplaced_peak(source.peak, source.estimated_peak),
        (failing & ~(source.peak > _PHASE_HORIZON), lambda _: FAILING),
        (judgement.higher_modes & (not knows_higher_modes), lambda _: HIGHER_MODES),
        (failure != "", lambda row: failure[row]),
    ]
    return first_causes(causes, len(source.peak))
