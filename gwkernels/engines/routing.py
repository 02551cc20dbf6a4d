"""A GPU's engine that leaves a few rows from the host to the CPU's, which is done sooner."""

from typing import Any

from torch import Tensor

from gwkernels.engines.base import Engine, Prediction
from gwkernels.engines.fallback import Wrapped
from gwkernels.model.checkpoint import Checkpoint

HOST_PRODUCTS = 50_000_000
"""The multiply-adds that one core does in about the half millisecond of the shortest GPU call.
bench/test_gpu_variants.py times both engines on either side of it."""


def host_rows(checkpoint: Checkpoint) -> int:
    """The most rows that the CPU takes. A token meets each weight of its side once."""
    config = checkpoint.config
    tokens = {"encoder": config.encoder_tokens, "decoder": config.decoder_tokens}
    products = 2 * config.encoder_layers * config.inner * config.encoder_tokens**2
    for name, weight in checkpoint.weights.items():
        side = "encoder" if ".kv." in name else name.partition(".")[0].removesuffix("_embedding")
        products += weight.numel() * tokens.get(side, 1)
    return HOST_PRODUCTS // products


class Routed(Wrapped):
    """It has the attributes of the GPU's engine."""

    def __init__(self, gpu: Engine, cpu: Engine, rows: int) -> None:
        self._engine, self._cpu, self._rows = gpu, cpu, rows

    @property
    def description(self) -> str:
        rows = "1 row" if self._rows == 1 else f"up to {self._rows} rows"
        return f"{self._engine.description}; for {rows} from the host, {self._cpu.description}"

    def __call__(self, inspiral: Tensor, *job: Any, **options: Any) -> Prediction:
        return self._for(inspiral)(inspiral, *job, **options)

    def encode(self, samples: Tensor) -> Tensor:
        return self._for(samples).encode(samples)

    def for_host_rows(self, count: int) -> Engine:
        return self._cpu if count <= self._rows else self._engine

    def _for(self, rows: Tensor) -> Engine:
        return self.for_host_rows(len(rows)) if rows.is_cpu else self._engine
