"""The head: a width-1 convolution from tokens to samples, with one set of weights per branch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def conv_head_reference(
    tokens: Tensor, weight: Tensor, bias: Tensor, edge_on: Tensor | None = None
) -> Tensor:
    """(B, T, W) tokens, (branches, S, W) weight, (branches, S) bias -> (B, T, S).

    Rows marked in the (B,) mask `edge_on` take branch 1, and all others branch 0.
    """
    samples = F.linear(tokens, weight[0], bias[0])
    if edge_on is None:
        return samples
    return torch.where(edge_on[:, None, None], F.linear(tokens, weight[1], bias[1]), samples)
