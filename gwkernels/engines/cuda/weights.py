"""The folded weights on the card, in the layouts that the kernels read."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gwkernels.engines.packing import pack
from gwkernels.model.checkpoint import Checkpoint
from gwkernels.ops.frame import anchor_weights
from gwkernels.ops.triton.columns import PART
from gwkernels.ops.triton.encoder import LayerWeights, Pair

IN_LOOP_RANK = 2
"""Up to this many numbers per token, encoder attention builds Q, K and V as it goes."""
SHORT_MEMORY = 256
"""Up to this many encoder tokens, the decoder's own kernel attends to cached keys and values."""
TILE = 16
FLOATS_PER_LOAD = 4


class Weights:
    """Matrices that meet tensor cores are in `dtype`. All else is float32."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        config = self.config = checkpoint.config
        self.device, self.dtype, self._arrays = device, dtype, pack(checkpoint)
        self.low_rank = config.encoder_patch * config.channels <= IN_LOOP_RANK
        self.short_memory = config.encoder_tokens <= SHORT_MEMORY
        self.anchor = torch.view_as_real(anchor_weights()).to(device)
        self._load_encoder()
        self._load_cross_attention()
        self.decoder = {
            name: self._for_decoder(name, x)
            for name, x in self._arrays.items()
            if name.startswith(("decoder", "head")) and ".kv." not in name
        }
        del self._arrays

    def _load_encoder(self) -> None:
        arrays, layers = self._arrays, range(self.config.encoder_layers)
        if self.low_rank:
            by_head = (3, self.config.heads, -1)
            self.qkv_update = self._matrix(arrays["encoder_qkv.weight"].T.unflatten(1, by_head))
            self.qkv_table = self._matrix(arrays["encoder_qkv.table"])
        weight = arrays["encoder_embedding.weight"]
        weight = self._matrix(F.pad(weight, (0, -weight.shape[1] % PART.value)))
        self.embedding = weight, self._upload(arrays["encoder_embedding.table"])
        self.qkv = [self._pair(f"encoder.{i}.self_attention.qkv") for i in layers]
        self.layers = [self._layer(f"encoder.{i}") for i in layers]

    def _load_cross_attention(self) -> None:
        names = [f"decoder.{i}.cross_attention.kv" for i in range(self.config.decoder_layers)]
        weights = [self._arrays[f"{name}.weight"] for name in names]
        if self.short_memory:  # one projection fills every layer's cache
            biases = torch.cat([self._arrays[f"{name}.bias"] for name in names])
            self.memory_projection = self._matrix(torch.cat(weights)), self._upload(biases)
        else:
            halves = (weight.chunk(2) for weight in weights)
            self.memory_weights = [(self._matrix(k.T), self._matrix(v)) for k, v in halves]

    def _layer(self, name: str) -> LayerWeights:
        def mlp(branch: str, depth: int) -> tuple[Pair, ...]:
            parts = [*(f"linears.{i}" for i in range(depth)), "norm"]
            return tuple(self._pair(f"{name}.feed_forward.{branch}.{part}") for part in parts)

        return LayerWeights(
            (self._pair(f"{name}.self_attention.out"), self._pair(f"{name}.self_attention.norm")),
            [mlp("ordinary", 2), *([mlp("edge_on", 3)] if self.config.edge_on_branch else [])],
        )

    def _pair(self, name: str) -> Pair:
        weight, bias = self._arrays[f"{name}.weight"], self._arrays[f"{name}.bias"]
        return (self._matrix if weight.ndim == 2 else self._upload)(weight), self._upload(bias)

    def _for_decoder(self, name: str, x: Tensor) -> Tensor:
        """See `Linear` in csrc/cuda/kernels.h."""
        if x.ndim != 2 or not name.endswith(".weight"):
            return self._upload(x)
        if name.startswith("decoder.") and self.dtype == torch.float16:
            return self._matrix(x.unfold(0, TILE, TILE).unfold(1, TILE, TILE))
        return self._upload(F.pad(x, (0, -x.shape[1] % FLOATS_PER_LOAD)).T)

    def _matrix(self, x: Tensor) -> Tensor:
        stored = x.to(self.dtype)
        if not stored.isfinite().all():
            raise ValueError('these weights overflow float16: use precision="float32"')
        return self._upload(stored)

    def _upload(self, x: Tensor) -> Tensor:
        return x.contiguous().to(self.device)
