"""Choosing between an operation's kernels and its reference."""

import torch
from torch import Tensor

from gwkernels.ops.dtypes import KERNEL_DTYPES

FEW_NUMBERS = 1 << 25
"""In the wider side of an embedding or a head. bench/test_ops.py times calls on either side."""


def is_brief(x: Tensor, numbers: int, fewest: int = FEW_NUMBERS) -> bool:
    """Whether an eager call is over sooner in PyTorch's own kernels, which C++ launches.

    Ours are launched from Python, which takes longer than the card does for so few numbers.
    """
    if torch.compiler.is_compiling() or numbers >= fewest or x.dtype not in KERNEL_DTYPES:
        return False
    rounds_anyway = torch.is_autocast_enabled("cuda") or x.dtype != torch.float32
    return rounds_anyway or torch.backends.cuda.matmul.fp32_precision != "tf32"


def takes_kernels(x: Tensor) -> bool:
    if not x.is_cuda:
        return False
    from gwkernels.ops.trial import kernels_run  # this imports torch's compiler, which is slow

    return kernels_run(x.device)
