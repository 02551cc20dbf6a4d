"""The embedding: a token is a linear map of its samples plus its position's row of a table."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from gwkernels.ops.affine import Affine
from gwkernels.ops.dispatch import is_brief, takes_kernels
from gwkernels.ops.dtypes import working_dtype
from gwkernels.ops.shapes import check_embed


def embed_reference(
    samples: Tensor, weight: Tensor, table: Tensor, positions: Tensor | None = None
) -> Tensor:
    """(B, T, S) samples, (W, S) weight, (P, W) table -> (B, T, W).

    `positions` is (T,) or (B, T) and defaults to 0, 1, ..., T - 1.
    """
    check_embed(samples, weight, table, positions)
    rows = table[: samples.shape[1]] if positions is None else table[positions]
    return F.linear(samples, weight) + rows


def embed(
    samples: Tensor, weight: Tensor, table: Tensor, positions: Tensor | None = None
) -> Tensor:
    """See `embed_reference`. On a GPU, a position outside the table gives NaN."""
    numbers = math.prod(samples.shape[:2]) * max((0, *weight.shape))
    brief = positions is None and is_brief(samples, numbers)
    op = embed_fused if not brief and takes_kernels(samples) else embed_reference
    return op(samples, weight, table, positions)


def embed_fused(
    samples: Tensor, weight: Tensor, table: Tensor, positions: Tensor | None = None
) -> Tensor:
    check_embed(samples, weight, table, positions)
    rows = None if positions is None else torch.atleast_2d(positions).to(table.device)
    dtype = working_dtype("embed", samples, weight, table)
    result = torch.promote_types(dtype, table.dtype)
    return Affine.apply(samples, weight.to(dtype)[None], None, table, rows, result)
