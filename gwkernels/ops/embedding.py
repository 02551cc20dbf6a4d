"""The embedding: a token is a linear map of its samples plus its position's row of a table."""

import torch.nn.functional as F
from torch import Tensor


def embed_reference(
    samples: Tensor, weight: Tensor, table: Tensor, positions: Tensor | None = None
) -> Tensor:
    """(B, T, S) samples, (W, S) weight, (P, W) table -> (B, T, W).

    `positions` is (T,) or (B, T) and defaults to 0, 1, ..., T - 1.
    """
    rows = table[: samples.shape[1]] if positions is None else table[positions]
    return F.linear(samples, weight) + rows
