"""The one interface that every engine has."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Prediction(NamedTuple):
    forecast: Tensor
    """(B, steps), in the input's dtype and units. It begins with the known samples."""
    pooled: Tensor
    """(B, width) float32: the mean of the encoder's tokens."""


class Engine(Protocol):
    """The frame, the encoder and the decoding loop, for any batch size in bounded memory."""

    backend: str
    precision: str
    device: torch.device

    @property
    def description(self) -> str:
        """What runs, for people: the backend, the hardware and the precision."""

    @property
    def rows_per_call(self) -> int:
        """A batch size that keeps the engine busy, for callers that show progress."""

    def __call__(self, inspiral: Tensor, known: Tensor, steps: int) -> Prediction:
        """Forecast `steps` samples, at most the config's horizon, onto the input's device.

        `inspiral` is (B, n) on any device, with B > 0, n within the config's lengths and a unit
        stride along n. It is complex for two channels and real for one, in single or double
        precision. `known` is (B, k) and alike: the k < steps samples that follow, in whole decoder
        tokens. A row that is not finite, or is silent under the frame, gives NaN, and only there.
        """
