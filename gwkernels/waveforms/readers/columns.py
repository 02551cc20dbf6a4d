"""Which columns or arrays of a file make the waveform, and how."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gwkernels.waveforms.readers.series import Waveform, check_series

_FORMS: dict[tuple[str, ...], Callable[..., NDArray[np.complex128]]] = {
    ("plus", "cross"): lambda plus, cross: plus - 1j * cross,
    ("strain",): lambda strain: strain,
    ("real", "imag"): lambda real, imag: real + 1j * imag,
    ("amplitude", "phase"): lambda amplitude, phase: amplitude * np.exp(1j * phase),
}
_USUAL_NAMES = {
    "time": r"t|times?|t/m|(sample|gps)times?|(t|time)(s|sec|seconds|m|gps)",
    "plus": r"hp|(h|strain)?(plus|\+)",
    "cross": r"hc|h[x×]|(h|strain)?cross",
    "strain": r"h|strain|h22|waveforms?",
    "real": r"(re|real)(h|h22)?|(h|h22)(re|real)",
    "imag": r"(im|imag)(h|h22)?|(h|h22)(im|imag)",
    "amplitude": r"amp|amplitude",
    "phase": r"phase",
}
UNITS = re.compile(r"\s+[(\[][^)\]]*[)\]]|\[[^\]]*\]|\((s|M|t|rad)\)")
"""A unit or an argument after a name."""


def role_of(name: str) -> str | None:
    """The role that a name such as "h_plus" or "Time (s)" usually has."""
    plain = re.sub(r"[\s_()\"'{}$\\-]", "", UNITS.sub("", name)).lower()
    return next((role for role, usual in _USUAL_NAMES.items() if re.fullmatch(usual, plain)), None)


class Columns(dict[str, str | int]):
    """Each role's column or array: its name, or its position from 0."""

    @classmethod
    def parse(cls, text: str) -> "Columns":
        """Read "time,skip,plus,cross" or "time=t,strain=h"."""
        columns = cls()
        for position, item in enumerate(text.split(",")):
            role, _, name = (part.strip() for part in item.partition("="))
            if role == "skip":
                continue
            if role not in _USUAL_NAMES or role in columns:
                raise ValueError(
                    f"--columns takes {', '.join(_USUAL_NAMES)}, each at most once, and skip; "
                    f"got {role!r} in {text!r}"
                )
            columns[role] = name or position
        if not any(columns.keys() - {"time"} == set(form) for form in _FORMS):
            forms = "; ".join(" and ".join(form) for form in _FORMS)
            raise ValueError(f"--columns needs time and one of: {forms}. Got {text!r}")
        return columns

    @classmethod
    def guess(cls, names: Iterable[str]) -> "Columns":
        """The time and the first whole form of the strain that the usual names give, if any."""
        found: dict[str | None, list[str]] = {}
        for name in names:
            found.setdefault(role_of(name.rpartition("/")[2]) or role_of(name), []).append(name)
        form = next((form for form in _FORMS if set(form) <= found.keys()), ())
        roles = [role for role in ("time", *form) if role in found]
        for role in roles:
            if len(found[role]) > 1:
                raise ValueError(
                    f"{' and '.join(map(repr, found[role][:2]))} could both be the {role}: "
                    f"choose with --columns"
                )
        return cls({role: found[role][0] for role in roles})

    @property
    def has_strain(self) -> bool:
        return bool(self.keys() - {"time"})

    def describe(self) -> str:
        return "read " + ", ".join(
            f"{role} from {repr(key) if isinstance(key, str) else f'column {key + 1}'}"
            for role, key in self.items()
        )


def assemble(
    series: Mapping[str, NDArray[Any]],
    notes: tuple[str, ...],
    place: Callable[[int], str] = "sample {}".format,
) -> Waveform:
    """The waveform made of each role's (samples,) values."""
    for role, values in series.items():
        if np.iscomplexobj(values) != (role == "strain"):
            kind = "complex, h_plus - 1j * h_cross" if role == "strain" else "real"
            raise ValueError(f"its {role} must be {kind}, got {values.dtype}")
    form = next(form for form in _FORMS if set(form) <= series.keys())
    parts = (series[role].astype(np.promote_types(series[role].dtype, float)) for role in form)
    with np.errstate(invalid="ignore"):
        times, strain = series["time"].astype(float), _FORMS[form](*parts).astype(complex)
    check_series(times, strain, place)
    return Waveform(times, strain, notes=notes)
