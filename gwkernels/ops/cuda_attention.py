"""Launching csrc/cuda's attention, which beats Triton's on many keys in 16-bit numbers.

The functions mirror those of the same names in `ops/triton`, and the log-sums pass between them.
"""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gwkernels.constants import ATTENTION_SCALE, MANY_KEYS
from gwkernels.native import EngineError, load_extension

MANY_HEADS = 64
"""Over the whole batch. In the backward pass a head takes one SM, so fewer leave most idle."""
PIECE = 8
"""Numbers in one aligned load."""


def suits_forward(query: Tensor, key: Tensor) -> bool:
    return query.itemsize == 2 and key.shape[1] > MANY_KEYS and query.numel() > 0 and _is_built()


def suits_backward(query: Tensor, key: Tensor, causal: bool) -> bool:
    return not causal and len(query) * query.shape[2] >= MANY_HEADS and suits_forward(query, key)


def attend(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, *, causal: bool, log_sum: Tensor
) -> None:
    kernel = _bind(causal, query=query, key=key, value=value, out=out, log_sum=log_sum)
    kernel.run(len(out), torch.cuda.current_stream().cuda_stream)


def attend_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sum: Tensor,
    d_out: Tensor,
    gradients: tuple[Tensor, Tensor, Tensor],
    causal: bool,
) -> None:
    extension, (batch, heads, queries) = load_extension("cuda"), log_sum.shape
    padded = queries + -queries % extension.GRADIENT_STAGE
    arrays = dict(zip(("d_query", "d_key", "d_value"), gradients, strict=True), d_out=d_out)
    arrays["scratch"] = log_sum.new_empty(batch, heads, padded, extension.GRADIENT_SCRATCH)
    kernel = _bind(causal, query=query, key=key, value=value, out=out, log_sum=log_sum, **arrays)
    kernel.run_backward(torch.cuda.current_stream().cuda_stream)


def _bind(causal: bool, **arrays: Tensor) -> Any:
    for name in arrays.keys() & {"query", "key", "value", "d_out"}:
        x = arrays[name]
        if any(step % PIECE for step in (x.data_ptr() // x.itemsize, *x.stride()[:3])):
            arrays[name] = x.clone(memory_format=torch.contiguous_format)
    arrays = {name: x.detach() for name, x in arrays.items()}
    return load_extension("cuda").Attention(arrays, causal, scale=ATTENTION_SCALE)


@cache
def _is_built() -> bool:
    try:
        load_extension("cuda")
    except EngineError as error:
        warnings.warn(f"attention takes Triton's slower kernels: {error}", stacklevel=1)
        return False
    return True
