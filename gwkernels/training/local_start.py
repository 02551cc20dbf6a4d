"""A start for models with one sample per token, in which each head already looks at one lag.

With PyTorch's own initialisation a head spreads over 2450 keys, so the gradient towards the few
that matter is tiny and most of a short run goes by before the decoder reads the encoder at all.
The sinusoid table can give local attention directly, since the sum of cos(w (p - p')) over some
frequencies w peaks at p = p'. Every weight stays trainable.
"""

import numpy as np
import torch
from torch import Tensor

from gwkernels.constants import HEAD_SIZE
from gwkernels.model.layers import SINUSOID_BASE, CrossAttention, SelfAttention
from gwkernels.model.transformer import Transformer

# The longest lag that a head starts at, and the longest scale that it tells apart, in samples.
_ENCODER = (40, 1000)
_DECODER = (20, 60)
_CROSS_LAG = 50
_SHARPNESS = 2.5  # the score that each frequency adds at the lag
_CROSS_FALLOFF = 3.0  # cross-attention starts out falling as this power of the distance


@torch.no_grad()
def start_local(model: Transformer) -> None:
    config = model.config
    if config.embedding != "sinusoid":
        raise ValueError("bad recipe: local_start needs the sinusoid embedding")
    block = config.width // config.channels
    frequencies = SINUSOID_BASE ** (-2 * np.arange((block - 1) // 2) / (block - 1))
    for module in model.modules():
        if isinstance(module, SelfAttention):
            query, key, value = module.qkv.weight.view(3, config.heads, HEAD_SIZE, -1)
            module.qkv.bias.zero_()
            _look_back(query, key, frequencies, *(_DECODER if module.causal else _ENCODER))
        elif isinstance(module, CrossAttention):
            key, value = module.kv.weight.view(2, config.heads, HEAD_SIZE, -1)
            rows = model.encoder_embedding.table[-torch.from_numpy(_lags(config.heads, _CROSS_LAG))]
            # Over all the table's frequencies the sum of cosines falls as the distance's log.
            slope = config.width / 2 / np.log(SINUSOID_BASE)
            key[:, 0] = rows * _CROSS_FALLOFF / slope
            module.query.bias.view(config.heads, HEAD_SIZE)[:, 0] = HEAD_SIZE**0.5
            module.query.weight.view(config.heads, HEAD_SIZE, -1)[:, 0] = 0
        else:
            continue
        value *= 0.2  # values start out carrying the samples rather than the table
        value[..., ::block].normal_(std=1 / config.sample_gain)


def _lags(heads: int, longest: int) -> np.ndarray:
    """Distinct lags from 1, spaced more widely as they grow."""
    return (
        1 + np.arange(heads) + (np.linspace(0, 1, heads) ** 2 * max(longest - heads, 0)).astype(int)
    )


def _look_back(query: Tensor, key: Tensor, frequencies: np.ndarray, lag: int, scale: int) -> None:
    """Set (heads, 16, width) weights so that a key holds 8 sinusoids, and a query their delay."""
    wanted = np.geomspace(1, 1 / scale, HEAD_SIZE // 2)
    size = (_SHARPNESS * HEAD_SIZE**0.5) ** 0.5
    query.zero_()
    key.zero_()
    for slot, pair in enumerate(np.abs(np.log(frequencies / wanted[:, None])).argmin(1)):
        rows, columns = slice(2 * slot, 2 * slot + 2), slice(1 + 2 * pair, 3 + 2 * pair)
        angle = torch.from_numpy(frequencies[pair] * _lags(len(query), lag))
        rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1)
        query[:, rows, columns] = size * rotation.view(-1, 2, 2)
        key[:, rows, columns] = size * torch.eye(2)
