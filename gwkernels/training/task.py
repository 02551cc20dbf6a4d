"""A task says what a model learns. The loop knows nothing else about waveforms."""

from collections.abc import Callable
from importlib import import_module
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gwkernels.model.checkpoint import Checkpoint
from gwkernels.model.transformer import Transformer
from gwkernels.ops import Ops
from gwkernels.training.recipe import Recipe

TASKS = {"forecast": "gwkernels.training.forecast_task:ForecastTask"}
"""The values of a recipe's `task.name`. Each class takes the recipe and the device."""


class Task(Protocol):
    times: NDArray[np.float64]
    """The times, in M, at which the task wants each waveform."""
    ops: Ops
    """What the model runs on while it trains."""

    def batch(self, strain: Tensor, rng: np.random.Generator) -> tuple[Tensor, ...]:
        """Turn (rows, len(times)) complex strain into the arguments of `loss`."""

    def loss(self, model: Transformer, batch: tuple[Tensor, ...]) -> Tensor:
        """A mean over the rows, which uses every parameter. It may be compiled."""

    def validate(self, checkpoint: Checkpoint, strain: Tensor) -> dict[str, Tensor]:
        """Errors as a user would meet them, one per row. The first one steers the run."""


def make_task(recipe: Recipe, device: torch.device) -> Task:
    name = recipe.task.get("name", "forecast")
    if not isinstance(name, str) or name not in TASKS:
        raise ValueError(f"bad recipe: task.name {name!r} is not one of {', '.join(TASKS)}")
    module, attribute = TASKS[name].split(":")
    kind: Callable[[Recipe, torch.device], Task] = getattr(import_module(module), attribute)
    return kind(recipe, device)
