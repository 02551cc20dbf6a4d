"""The two small networks of completion, and their files."""

import json
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor, nn

from gwkernels.files import atomic_path
from gwkernels.forecasting.completion.chirp import Array
from gwkernels.model.checkpoint import SHIPPED

FORMAT_VERSION = 1
FOLDER = SHIPPED / "completion"


class Network(nn.Module):
    """A perceptron with SiLU, on features that are first centred and whitened."""

    centre: Tensor
    whitening: Tensor

    def __init__(self, sizes: list[int], trained_on: dict[str, Any]) -> None:
        super().__init__()
        self.sizes, self.trained_on = sizes, trained_on
        self.register_buffer("centre", torch.zeros(sizes[0], dtype=torch.float64))
        self.register_buffer("whitening", torch.eye(sizes[0], dtype=torch.float64))
        self.linears = nn.ModuleList(map(nn.Linear, sizes, sizes[1:]))

    def whiten(self, features: Array) -> Tensor:
        return ((torch.from_numpy(features) - self.centre) @ self.whitening).float()

    def forward(self, whitened: Tensor) -> Tensor:
        *inner, last = self.linears
        for linear in inner:
            whitened = nn.functional.silu(linear(whitened))
        outputs: Tensor = last(whitened)
        return outputs

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def predict(self, features: Array) -> Array:
        """(B, features) -> (B, outputs), in float64."""
        return self.forward(self.whiten(features)).double().numpy()

    def save(self, path: Path) -> None:
        header = {
            "format_version": FORMAT_VERSION,
            "sizes": self.sizes,
            "trained_on": self.trained_on,
        }
        with atomic_path(path) as scratch:
            scratch.write_bytes(save(self.state_dict(), {"completion": json.dumps(header)}))

    @classmethod
    def load(cls, path: Path) -> "Network":
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["completion"])
            weights = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header["format_version"] != FORMAT_VERSION:
            raise ValueError(f"{path} has format version {header['format_version']}")
        with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random stream
            network = cls(header["sizes"], header["trained_on"])
        network.load_state_dict(weights, assign=True)
        return network


@cache
def shipped(name: Literal["bridge", "mismatch"]) -> Network:
    return Network.load(FOLDER / f"{name}.safetensors")
