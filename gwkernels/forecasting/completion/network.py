"""The two small networks of completion, and their files.

They run in NumPy: torch's thread pool would hang in a forked worker, and is slower at this size.
"""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from gwkernels.files import atomic_path
from gwkernels.forecasting.completion.chirp import Array
from gwkernels.model.checkpoint import SHIPPED

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Network:
    """A perceptron with SiLU, on features that are first centred and whitened."""

    weights: dict[str, Array]
    """centre, whitening, and linears.K.weight and linears.K.bias for each layer K."""
    trained_on: dict[str, Any]

    def whiten(self, features: Array) -> Array:
        result: Array = (features - self.weights["centre"]) @ self.weights["whitening"]
        return result

    def predict(self, features: Array) -> Array:
        """(B, features) -> (B, outputs), in float64."""
        values = self.whiten(features)
        for layer in range(sum(name.endswith("bias") for name in self.weights)):
            if layer:
                values *= (1 + np.tanh(values / 2)) / 2
            weight, bias = (self.weights[f"linears.{layer}.{part}"] for part in ("weight", "bias"))
            values = values @ weight.T + bias
        return values

    def save(self, path: Path) -> None:
        header = {"format_version": FORMAT_VERSION, "trained_on": self.trained_on}
        with atomic_path(path) as scratch:
            scratch.write_bytes(save(self.weights, {"completion": json.dumps(header)}))

    @classmethod
    def load(cls, path: Path) -> "Network":
        with safe_open(path, "np") as file:
            header = json.loads(file.metadata()["completion"])
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["format_version"] != FORMAT_VERSION:
            raise ValueError(f"{path} has format version {header['format_version']}")
        return cls(weights, header["trained_on"])


@cache
def shipped(name: Literal["bridge", "mismatch"]) -> Network:
    return Network.load(SHIPPED / "completion" / f"{name}.safetensors")
