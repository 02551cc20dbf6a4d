"""Scaled dot-product attention for heads of 16."""

import torch.nn.functional as F
from torch import Tensor


def attention_reference(query: Tensor, key: Tensor, value: Tensor, causal: bool = False) -> Tensor:
    """(B, T, H, 16) query, (B, S, H, 16) key and value -> (B, T, H, 16). Causal needs S = T."""
    by_head = (x.transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(*by_head, is_causal=causal).transpose(1, 2)
