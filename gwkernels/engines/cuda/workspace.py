"""Static buffers for one chunk of rows, and the launches that take it through the model.

`encode` and `decode` only launch kernels on the current stream, so they can be captured. Rows never
mix, so they may cover more rows than `enter` filled.
"""

import math

import nvtx
import torch
from torch import Tensor, cuda

from gwkernels.constants import FRAME_WINDOW, HEAD_SIZE, NORM_EPS
from gwkernels.engines.base import Prediction
from gwkernels.engines.cuda.weights import Weights
from gwkernels.native import load_extension
from gwkernels.ops.frame import LINEAR_TOLERANCE, NULL_CROSS
from gwkernels.ops.triton.attention import attend
from gwkernels.ops.triton.cross_attention import attend_to_memory, split_memory
from gwkernels.ops.triton.encoder import embed, finish_layer

BLOCKS_PER_SM = 2
"""Of the kernel that bounds decoding: the CUDA decoder, or cross-attention over a long memory."""


def stage(name: str) -> nvtx.annotate:
    """A range for the profilers, as a decorator or a context."""
    return nvtx.annotate(name, domain="gwkernels")


def full_wave(weights: Weights, sms: int) -> int:
    """The rows that fill the card once while decoding."""
    return BLOCKS_PER_SM * sms * (load_extension("cuda").BLOCK_ROWS if weights.short_memory else 1)


def row_bytes(weights: Weights) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in _per_row(weights).values())


def _per_row(weights: Weights) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    config, stored, single = weights.config, weights.dtype, torch.float32
    tokens, cached = config.encoder_tokens, 2 * config.inner * config.decoder_layers
    buffers = {
        "frames": ((load_extension("cuda").FRAME_SIZE,), torch.float64),
        "edge_on": ((), torch.uint8),
        "samples": ((config.input_length, config.channels), single),
        "trail": (((config.decoder_tokens + 1) * config.decoder_patch, config.channels), single),
        "mixed": ((tokens, config.inner), stored),
        "memory": ((tokens, config.width), stored),
        "own_cache": ((config.decoder_tokens, cached), stored),
    }
    if config.encoder_layers > 1 or not weights.low_rank:
        buffers["tokens"] = (tokens, config.width), single
        buffers["qkv"] = (tokens, 3 * config.inner), stored
    if weights.short_memory:
        buffers["memory_cache"] = (tokens, cached), stored
    else:
        buffers["residual"] = (config.width,), single
        buffers["query"] = (config.inner,), single
    return buffers


def _as_real(strain: Tensor) -> Tensor:
    return torch.view_as_real(strain) if strain.is_complex() else strain[..., None]


class Workspace:
    def __init__(self, weights: Weights, capacity: int, sms: int) -> None:
        self.weights, self._sms, config = weights, sms, weights.config
        self.buffers = {
            name: torch.zeros(capacity, *shape, dtype=dtype, device=weights.device)
            for name, (shape, dtype) in _per_row(weights).items()
        }
        if not weights.short_memory:
            shares = max(capacity, BLOCKS_PER_SM * sms)
            for name, size in (("partials", config.inner), ("log_sums", config.heads)):
                self.buffers[name] = self.buffers["query"].new_zeros(shares, size)
        extension = load_extension("cuda")
        arrays = self.buffers | weights.decoder | {"anchor": weights.anchor}
        self._block_rows: int = extension.BLOCK_ROWS
        self._framing = extension.Framing(
            config, arrays, FRAME_WINDOW, LINEAR_TOLERANCE, NULL_CROSS
        )
        self._decoder = extension.Decoder(config, arrays, weights.dtype == torch.float16, NORM_EPS)

    def enter(self, inspiral: Tensor, known: Tensor) -> None:
        """Read the caller's rows where they lie, into the frame."""
        self._framing.enter(_as_real(inspiral), _as_real(known), cuda.current_stream().cuda_stream)

    def encode(self, rows: int) -> None:
        weights, config = self.weights, self.weights.config
        b = {name: x[:rows] for name, x in self.buffers.items()}
        samples = b["samples"].view(rows, config.encoder_tokens, -1)
        by_head = (config.heads, HEAD_SIZE)
        if not weights.low_rank:
            with stage("embed"):
                embed(samples, weights.embedding, b["tokens"], weights.qkv[0], b["qkv"])
        for index, layer in enumerate(weights.layers):
            folded = index == 0 and weights.low_rank
            qkv = weights.qkv_table.expand(rows, -1, -1) if folded else b["qkv"]
            query, key, value = qkv.unflatten(2, (3, *by_head)).unbind(2)
            with stage("attention"):
                low_rank = (samples, weights.qkv_update) if folded else None
                attend(
                    query,
                    key,
                    value,
                    b["mixed"].unflatten(2, by_head),
                    scale=1.0,
                    low_rank=low_rank,
                )
            if index + 1 < config.encoder_layers:
                out, projection, projected = b["tokens"], weights.qkv[index + 1], b["qkv"]
            elif weights.short_memory:
                out, projection, projected = (
                    b["memory"],
                    weights.memory_projection,
                    b["memory_cache"],
                )
            else:
                out, projection, projected = b["memory"], None, None
            source, embedding = (samples, weights.embedding) if folded else (b["tokens"], None)
            with stage("finish layer"):
                finish_layer(
                    b["mixed"], source, embedding, layer, b["edge_on"], out, projection, projected
                )

    def decode(self, rows: int, known: int, steps: int) -> None:
        """`known` and `steps` count tokens."""
        weights, b, stream = self.weights, self.buffers, cuda.current_stream().cuda_stream
        # Fewer rows make a block faster, but each block reads all of the weights at every step.
        blocks = self._sms if weights.short_memory else -(-self._sms // 2)
        job = rows, min(self._block_rows, -(-rows // blocks)), known, steps
        if weights.short_memory:
            self._decoder.decode(*job, stream)
            return
        memory, layers = b["memory"][:rows], weights.memory_weights
        split = split_memory(memory, max(1, BLOCKS_PER_SM * self._sms // rows))
        self._decoder.advance(*job, 0, split.shares, stream)
        for index in range(steps * len(layers)):
            with stage("cross-attention"):
                layer, backwards = layers[index % len(layers)], index % 2 == 1
                attend_to_memory(
                    b["query"], memory, layer, b["partials"], b["log_sums"], split, backwards
                )
            with stage("advance"):
                self._decoder.advance(*job, index + 1, split.shares, stream)

    def leave(self, result: Prediction) -> None:
        """Write the first rows' results in the caller's units."""
        self._framing.leave(_as_real(result.forecast), cuda.current_stream().cuda_stream)
        memory = self.buffers["memory"][: len(result.pooled)]
        torch.mean(memory, 1, dtype=torch.float32, out=result.pooled)
