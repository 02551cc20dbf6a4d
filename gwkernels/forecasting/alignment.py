"""Finding that a file's rows do not end where the grid does, to a few M.

A model's heads see only larger errors. The bridge is slower, so it looks at every row only where a
sample shows that the file as a whole is off.
"""

import numpy as np
import torch

from gwkernels.arrays import Array
from gwkernels.engines.base import Engine
from gwkernels.forecasting.completion.inspiral import READ, Inspiral
from gwkernels.forecasting.completion.placing import place
from gwkernels.forecasting.completion.samples import Samples
from gwkernels.waveforms import grid

ALLOWED = 5.0
"""In M. Codes differ by up to 3 M in where they put the peak."""
_SAMPLE, _ROWS = 15, 64


def mark_misaligned(bridge: Engine, inspiral: Array, reason: Array, estimate: Array) -> None:
    """Put outside the domain those of the (B, n) rows that are still inside it, and are off."""
    rows = np.flatnonzero(reason == "")
    sample = rows[:: max(1, len(rows) // _SAMPLE)]
    if not len(rows) or np.median(np.abs(_lateness(bridge, inspiral[sample]))) <= ALLOWED:
        return
    for some in np.array_split(rows, -(-len(rows) // _ROWS)):
        for row, late in zip(some, _lateness(bridge, inspiral[some]), strict=True):
            if abs(late) > ALLOWED / 2:
                estimate[row] = 1
                reason[row] = (
                    f"off the grid: it ends about {late - grid.INPUT_END:.0f} M before its "
                    f"peak, and not {-grid.INPUT_END:g} M. If that is not known, use `complete`"
                )


@torch.inference_mode()
def _lateness(bridge: Engine, rows: Array) -> Array:
    bridge, bring, _ = place(bridge, [rows], 0)
    samples = Samples.of(grid.STEP * np.arange(rows.shape[1]), bring(rows + 0j), READ)
    return Inspiral.ending(bridge, samples, np.zeros(len(rows)), None).peak + grid.INPUT_END
