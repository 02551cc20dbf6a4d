"""Which dtype a kernel multiplies in."""

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def working_dtype(op: str, *operands: Tensor) -> torch.dtype:
    """Autocast's if it is on, and otherwise the one that the operands share."""
    dtypes, device = [x.dtype for x in operands], operands[0].device
    if any(x.device != device for x in operands):
        raise ValueError(f"{op}: expected one device, got {[str(x.device) for x in operands]}")
    if any(dtype not in KERNEL_DTYPES for dtype in dtypes):
        raise ValueError(f"{op}: the kernels take float32, float16 or bfloat16, got {dtypes}")
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    if any(dtype != dtypes[0] for dtype in dtypes):
        raise ValueError(f"{op}: expected one dtype outside autocast, got {dtypes}")
    return dtypes[0]
