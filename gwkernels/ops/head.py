"""The head: a width-1 convolution from tokens to samples, with one set of weights per branch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gwkernels.ops.affine import Affine
from gwkernels.ops.dispatch import is_brief, takes_kernels
from gwkernels.ops.dtypes import working_dtype
from gwkernels.ops.shapes import check_conv_head


def conv_head_reference(
    tokens: Tensor, weight: Tensor, bias: Tensor, edge_on: Tensor | None = None
) -> Tensor:
    """(B, T, W) tokens, (branches, S, W) weight, (branches, S) bias -> (B, T, S).

    Rows marked in the (B,) mask `edge_on` take branch 1, and all others branch 0.
    """
    check_conv_head(tokens, weight, bias, edge_on)
    samples = F.linear(tokens, weight[0], bias[0])
    if edge_on is None:
        return samples
    return torch.where(edge_on[:, None, None], F.linear(tokens, weight[1], bias[1]), samples)


def conv_head(
    tokens: Tensor, weight: Tensor, bias: Tensor, edge_on: Tensor | None = None
) -> Tensor:
    """See `conv_head_reference`."""
    brief = is_brief(tokens, tokens.numel())
    op = conv_head_fused if not brief and takes_kernels(tokens) else conv_head_reference
    return op(tokens, weight, bias, edge_on)


def conv_head_fused(
    tokens: Tensor, weight: Tensor, bias: Tensor, edge_on: Tensor | None = None
) -> Tensor:
    check_conv_head(tokens, weight, bias, edge_on)
    rows = None if edge_on is None else edge_on[:, None].long()
    bias = bias[:1] if edge_on is None and len(bias) > 1 else bias
    dtype = working_dtype("conv_head", tokens, weight, bias)
    return Affine.apply(tokens, weight.to(dtype), edge_on, bias, rows, dtype)
