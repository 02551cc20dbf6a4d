"""What every completion says of a row beside its waveform, and how it refuses one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from gwkernels.arrays import Array
from gwkernels.forecasting.completion.series import Series
from gwkernels.forecasting.inputs import describe
from gwkernels.forecasting.judgement import flag_blunders

NEEDS_MASS = "if its times are in seconds, give the total mass"
HAS_MASS = "if its times are already in M, give no total mass"

# Steps in M outside these, or a whole input shorter than this, suggest other units.
_PLAUSIBLE_STEPS, _PLAUSIBLE_SPAN = (0.02, 200.0), 11.0


@dataclasses.dataclass(frozen=True)
class Verdict:
    """These have the batch's shape, or are plain scalars for one waveform.

    Times are in the caller's units and from the caller's epoch.
    """

    peak_time: Any
    cut_time: Any
    """The time of the last sample that the forecast was made from."""
    in_domain: Any
    reason: Any
    """The likely cause where `in_domain` is false, and otherwise empty."""
    estimated_mismatch: Any
    """Nine in ten forecasts are better than this. It is 1 outside the domain."""
    mismatch: Any
    """Against the input's own samples after the cut, maximised over time. NaN if there are none."""
    mismatch_time_phase: Any
    """The same, maximised over time and phase."""


def verdict(fields: Mapping[str, Array], shape: tuple[int, ...], strict: bool) -> dict[str, Any]:
    """The arguments of `Verdict` from (B,) `fields`, or the refusal of rows outside the domain.

    A row that is known to be outside only from its own merger is marked, and never refused.
    """
    if strict and (fields["reason"] != "").any():
        advice = "Pass strict=False, or --force, to forecast it anyway"
        raise ValueError(f"{refusal(fields['reason'], shape)}. {advice}")
    flag_blunders(fields["reason"], fields["estimated_mismatch"], fields["mismatch"])
    in_domain = fields["reason"] == ""
    found = {field.name: fields[field.name] for field in dataclasses.fields(Verdict)}
    found["in_domain"] = in_domain
    found["estimated_mismatch"] = np.where(in_domain, fields["estimated_mismatch"], 1)
    return {name: x.reshape(shape) if shape else x.item() for name, x in found.items()}


def units_hint(series: Series) -> str:
    """What to add to a reason when the units look wrong."""
    step = -series.lags[0] / len(series.lags)
    if not series.has_mass and (step < _PLAUSIBLE_STEPS[0] or -series.lags[0] < _PLAUSIBLE_SPAN):
        return f"; {NEEDS_MASS}"
    return f"; {HAS_MASS}" if series.has_mass and step > _PLAUSIBLE_STEPS[1] else ""


def refusal(reason: Array, shape: tuple[int, ...]) -> str:
    return f"refused {'; '.join(describe(reason, shape))}"
