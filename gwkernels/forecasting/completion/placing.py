"""Where a completion runs. All work on samples is done beside the engine, and a card waits for
none of it on the host. Times, and what is known of each row as a whole, stay on the host."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from gwkernels.arrays import Array, on_host
from gwkernels.engines.base import Engine
from gwkernels.engines.cuda import staging
from gwkernels.engines.routing import Routed
from gwkernels.forecasting.inputs import as_tensor
from gwkernels.native import warn_of_fallback

_SHARE = 0.5
"""Of a card's free memory, that an input from the host and its result may take."""


class Place(NamedTuple):
    engine: Engine
    bring: Callable[[Array], Array]
    """Takes (B, n) samples to where they are worked on."""
    send_back: Callable[[Array], Array]
    """Takes a dense result to where the input was. From a card it may stay a tensor."""


def place(engine: Engine, inputs: Iterable[Array], result_bytes: int) -> Place:
    """For some (B, n) inputs, whose result will have about so many bytes."""
    inputs = list(inputs)
    given_on_card = any(isinstance(x, torch.Tensor) for x in inputs)
    if isinstance(engine, Routed) and not given_on_card:
        engine = engine.for_host_rows(len(inputs[0]))
    device, needed = engine.device, result_bytes + sum(x.nbytes for x in inputs)
    if device.type == "cpu":
        return Place(engine, on_host, on_host)
    if not given_on_card and needed > _SHARE * staging.free_bytes(device):
        warn_of_fallback(
            f"the samples are read and joined on the CPU, which is slower, since {device} has too "
            "little free memory for them. Complete fewer rows at a time"
        )
        return Place(engine, on_host, on_host)
    return Place(
        engine,
        lambda rows: staging.send(as_tensor(rows), device),
        (lambda result: result) if given_on_card else staging.fetch,
    )
