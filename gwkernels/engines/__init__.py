"""Engines run a checkpoint on a device."""

import torch

from gwkernels.engines.base import Engine
from gwkernels.model.checkpoint import Checkpoint

PRECISIONS = {"native": ("mixed", "float32"), "reference": ("mixed", "float32", "float64")}


def create_engine(
    checkpoint: Checkpoint,
    device: str | torch.device | None = None,
    backend: str | None = None,
    precision: str | None = None,
) -> Engine:
    """The default is the native engine at its own default precision, on a GPU if there is one."""
    backend = "native" if backend is None else backend
    if backend not in PRECISIONS:
        raise ValueError(f"backend must be one of {tuple(PRECISIONS)}, got {backend!r}")
    if precision is not None and precision not in PRECISIONS[backend]:
        choices = PRECISIONS[backend]
        raise ValueError(f"the {backend} backend's precisions are {choices}, got {precision!r}")
    device = resolve_device(device)
    if backend == "reference":
        from gwkernels.engines.reference import ReferenceEngine

        return ReferenceEngine(checkpoint, device, precision)
    if device.type == "cuda":
        from gwkernels.engines.cuda import CudaEngine

        return CudaEngine(checkpoint, device, precision)
    from gwkernels.engines.cpu import CpuEngine

    return CpuEngine(checkpoint, precision)


def resolve_device(device: str | torch.device | None) -> torch.device:
    """The CPU, or a CUDA device with its index. The default is the current GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise ValueError(f"device must be cpu, cuda or cuda:N, got {str(device)!r}")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device {device} is not available: torch sees {count} CUDA devices")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())
