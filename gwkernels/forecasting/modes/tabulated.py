"""A forecast of modes on a few hundred nodes, from which finer times are interpolated."""

from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch

from gwkernels.arrays import Array, beside, dense
from gwkernels.forecasting.modes.continuation import Continuation
from gwkernels.waveforms.interpolation import FINE_TAPS, stencil

MERGER_STEP = 1.0
"""In M. It resolves the ringdown of the (5,5) mode."""
_INSPIRAL_STEP, _MERGER_LEAD = 2.0, 30.0
# The join mends a kink within a few M. Its stencils are one-sided, and must give the slope too.
_JOIN = np.append(np.arange(0, 2, 0.25), np.arange(2, 9.0))
_RUN = 12
"""Nodes whose times share one product of matrices, which is then mostly not zeros."""


class Tabulated(NamedTuple):
    nodes: Array
    """In M from the cut."""
    values: Array
    """(modes, B, nodes)"""

    @classmethod
    def of(cls, forecast: Continuation) -> Self:
        first = _JOIN[-1] + MERGER_STEP
        inspiral = np.arange(first, forecast.first_peak - _MERGER_LEAD, _INSPIRAL_STEP)
        later = first + _INSPIRAL_STEP * len(inspiral)
        merger = np.arange(later, forecast.end + FINE_TAPS * MERGER_STEP, MERGER_STEP)
        nodes = np.concatenate([_JOIN, inspiral, merger])
        return cls(nodes, dense(forecast.at(nodes).mT.swapaxes(0, 1)))

    def at(self, times: Array) -> Array:
        """(modes, B, k) at (k,) increasing times. After the last node, its value is held."""
        indices, weights = stencil(self.nodes, times.clip(max=self.nodes[-1]), FINE_TAPS)
        edges = [0, *(np.flatnonzero(np.diff(indices[0] // _RUN)) + 1), len(times)]
        values = torch.as_tensor(self.values).flatten(0, 1)
        result = values.new_empty(len(values), len(times))
        for start, stop in pairwise(edges):
            low, high = indices[0, start], indices[-1, stop - 1] + 1
            band = np.zeros((high - low, stop - start), np.complex64)
            np.put_along_axis(band, indices[:, start:stop] - low, weights[:, start:stop], 0)
            torch.mm(values[:, low:high], beside(values, band), out=result[:, start:stop])
        return beside(self.values, result).reshape(*self.values.shape[:2], len(times))
