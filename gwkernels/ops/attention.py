"""Scaled dot-product attention for heads of 16."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gwkernels.ops import cuda_attention
from gwkernels.ops.dispatch import is_brief, takes_kernels
from gwkernels.ops.dtypes import working_dtype
from gwkernels.ops.operators import operator
from gwkernels.ops.shapes import INT32_LIMIT, check_attention

# Over more keys, PyTorch's backward pass sums with atomics, and so differs from run to run.
_FEW_KEYS, _FEW_NUMBERS = 64, 1 << 20


def attention_reference(
    query: Tensor, key: Tensor, value: Tensor, causal: bool = False, key_bias: Tensor | None = None
) -> Tensor:
    """(B, T, H, 16) query, (B, S, H, 16) key and value -> (B, T, H, 16). Causal needs S = T.

    `key_bias` (S,) is added to every score of a key. It is finite and constant, and not for causal
    attention.
    """
    check_attention(query, key, value, causal, key_bias)
    bias = None if key_bias is None else key_bias.to(query.dtype)[None]
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, bias, is_causal=causal).transpose(1, 2)


def attention(
    query: Tensor, key: Tensor, value: Tensor, causal: bool = False, key_bias: Tensor | None = None
) -> Tensor:
    """Self-attention, full or causal, and cross-attention: see `attention_reference`."""
    one_tile = key_bias is None and key.ndim == 4 and key.shape[1] <= _FEW_KEYS
    brief = one_tile and is_brief(query, query.numel(), _FEW_NUMBERS)
    op = attention_fused if not brief and takes_kernels(query) else attention_reference
    return op(query, key, value, causal, key_bias)


def attention_fused(
    query: Tensor, key: Tensor, value: Tensor, causal: bool = False, key_bias: Tensor | None = None
) -> Tensor:
    check_attention(query, key, value, causal, key_bias)
    bias = None if key_bias is None else key_bias.float().contiguous()
    dtype = working_dtype("attention", query, key, value)
    return Attention.apply(query.to(dtype), key.to(dtype), value.to(dtype), causal, bias)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, causal: bool, key_bias: Tensor | None
    ) -> Tensor:
        out, log_sum = _forward(query, key, value, key_bias, causal)
        ctx.save_for_backward(query, key, value, key_bias, out, log_sum)
        ctx.causal = causal
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, key_bias, out, log_sum = ctx.saved_tensors
        return *_backward(query, key, value, key_bias, out, log_sum, d_out, ctx.causal), None, None


def _dense_heads(x: Tensor) -> Tensor:
    """The kernels need a head's numbers adjacent, and 32-bit offsets from one token to another."""
    return x if x.stride(3) == 1 and x.shape[1] * x.stride(1) < INT32_LIMIT else x.contiguous()


def _allocate(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _size = query.shape
    return query.new_empty(query.shape), query.new_empty(batch, heads, tokens, dtype=torch.float32)


@operator("attention", _allocate)
def _forward(
    query: Tensor, key: Tensor, value: Tensor, key_bias: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor]:
    from gwkernels.ops.triton import attention as triton

    out, log_sum = _allocate(query)
    query, key, value = map(_dense_heads, (query, key, value))
    kernels = cuda_attention if cuda_attention.suits_forward(query, key) else triton
    with torch.cuda.device_of(query):
        kernels.attend(query, key, value, out, causal=causal, key_bias=key_bias, log_sum=log_sum)
    return out, log_sum


def _allocate_gradients(
    query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


@operator("attention_backward", _allocate_gradients)
def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_bias: Tensor | None,
    out: Tensor,
    log_sum: Tensor,
    d_out: Tensor,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    from gwkernels.ops.triton import attention_backward as triton

    gradients = _allocate_gradients(query, key, value)
    query, key, value = map(_dense_heads, (query, key, value))
    out, log_sum, d_out = (x.contiguous() for x in (out, log_sum, d_out))
    kernels = cuda_attention if cuda_attention.suits_backward(query, key, causal) else triton
    with torch.cuda.device_of(query):
        kernels.attend_backward(query, key, value, out, log_sum, d_out, gradients, causal, key_bias)
    return gradients
