"""NRHybSur3dq8, through gwsurrogate: the source of both papers."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from gwkernels.waveforms.generators.base import FINE_STEP, Run, Source
from gwkernels.waveforms.modes import Label

FILE_NAME = "NRHybSur3dq8.h5"
URL = f"https://zenodo.org/record/3348115/files/{FILE_NAME}"
CHECKSUM = "md5:b42cd577f497b1db3da14f1e4ee0ccd1"

# The papers read the surrogate this far past its own peak, which lies within a few M of ours.
_END = 130.0
_LEAD = 20.0


def download() -> Path:
    """Fetch the data file (213 MB) into the user's cache, unless a verified copy is there."""
    import pooch

    return Path(pooch.retrieve(URL, CHECKSUM, fname=FILE_NAME, path=pooch.os_cache("gwkernels")))


@cache
def _load(path: Path) -> Any:
    import gwsurrogate

    try:
        return gwsurrogate.LoadSurrogate(str(path))
    except Exception as error:  # gwsurrogate raises bare Exception
        raise OSError(f"{path} is not a usable NRHybSur3dq8 data file: {error}") from error


class NRHybSur3dq8(Source):
    """The hybridised numerical-relativity surrogate, read from its data file."""

    package = "gwsurrogate"
    helpers = ()
    labels: tuple[Label, ...] = (
        *((2, m) for m in (2, 1, 0)),
        *((3, m) for m in (3, 2, 1, 0)),
        *((4, m) for m in (4, 3, 2)),
        (5, 5),
    )

    def __init__(self, path: Path) -> None:
        # gwsurrogate picks the model by the file's name, and downloads when given anything but a
        # path to one.
        if path.name != FILE_NAME:
            raise ValueError(f"the surrogate's data file must be named {FILE_NAME}, got {path}")
        if not path.is_file():
            raise FileNotFoundError(f"there is no surrogate data file at {path}")
        self.path = path.absolute()

    def __call__(self, binary: Sequence[float], start: float) -> Run:
        q, spin1, spin2 = binary
        times = np.arange(start - _LEAD, _END, FINE_STEP, dtype=float)
        _, modes, _ = _load(self.path)(q, [0, 0, spin1], [0, 0, spin2], times=times, f_low=0)
        return Run(times, {label: modes[label] for label in self.labels})
