"""Decoding all steps at once, for a long memory.

Step by step, each of 115 tokens would read the whole memory from HBM. A sweep is the teacher-forced
pass on a guess of the forecast, and reads it once. Its output is the next guess. The decoder is
causal, so the only guess that a sweep leaves unchanged is the step-by-step result.

Most sweeps read only the last NEAR_KEYS keys, and take the others' share of each softmax from the
last whole sweep, if any. That changes how soon a row settles and not where: only a whole sweep can
settle it. Each row has its own plan, on the device. One that has not settled after the last sweep
is left to the step-by-step decoder.
"""

import torch
from torch import Tensor, cuda

from gwkernels.constants import HEAD_SIZE
from gwkernels.engines.cuda.launches import self_attention, stage
from gwkernels.engines.cuda.weights import PROPOSAL, Weights
from gwkernels.model.config import ModelConfig
from gwkernels.native import load_extension
from gwkernels.ops.triton.dense import finish_layer

MOST_SWEEPS = 40
NEAR_KEYS = 128
WHOLE_EVERY = 8
TOLERANCE = 1e-3
"""A row has settled when no sample moves by more than this share of its largest. That is one unit
in the last place of float16, and twice the noise that rounding leaves."""
CLOSE = 5e-3
"""From here on, all of a row's sweeps are whole."""


def sweep_buffers(config: ModelConfig) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    tokens, layers, half = config.decoder_tokens, config.decoder_layers, torch.float16
    by_head = (tokens, config.heads, HEAD_SIZE)
    buffers = {
        "plans": ((), torch.uint8),
        "residual": ((tokens, config.width), torch.float32),
        "query": (by_head, half),
        "attended": (by_head, half),
        "proposals": ((tokens, PROPOSAL), torch.float32),
    }
    for i in range(layers):
        buffers |= {
            f"far_mean.{i}": (by_head, half),
            f"far_log_sum.{i}": ((config.heads, tokens), torch.float32),
        }
    if layers > 1:
        buffers["own_qkv"] = (tokens, 3, config.heads, HEAD_SIZE), half
    return buffers


class Sweeps:
    def __init__(self, weights: Weights, buffers: dict[str, Tensor]) -> None:
        self._weights, self._buffers, config, b = weights, buffers, weights.config, buffers
        extension, guess = load_extension("cuda"), b["trail"][:, :-1]
        self._planner = extension.Sweeps(config, b, TOLERANCE, CLOSE)
        self._attentions = []
        caches = b["memory_cache"].unflatten(2, (-1, 2, config.heads, HEAD_SIZE)).unbind(2)
        for i, cache in enumerate(caches):
            source, start = (b["own_qkv"], None) if i else (guess, weights.decoder_start)
            cross = {name: b[name] for name in ("query", "plans")}
            cross |= {name: b[f"{name}.{i}"] for name in ("far_mean", "far_log_sum")}
            cross |= {"key": cache[:, :, 0], "value": cache[:, :, 1], "out": b["attended"]}
            self._attentions += [
                self_attention(source, start, b["attended"], causal=True, plans=b["plans"]),
                extension.Attention(cross, far_keys=config.encoder_tokens - NEAR_KEYS),
            ]

    def run(self, rows: int, known: int, steps: int) -> None:
        """From the trail's known tokens, to the rest of the trail and the plans."""
        job, stream = (rows, known, steps), cuda.current_stream().cuda_stream
        b = {name: x[:rows] for name, x in self._buffers.items()}
        self._planner.begin(*job, stream)
        for i in range(self._weights.config.decoder_layers):  # no far keys, until a whole sweep
            b[f"far_mean.{i}"].zero_()
            b[f"far_log_sum.{i}"].fill_(-torch.inf)
        # Each sweep makes at least one more token right: once on stale far keys, and once on fresh.
        for index in range(min(MOST_SWEEPS, 2 * (steps - known + 1))):
            with stage("sweep"):
                self._sweep(b, rows, stream)
                self._planner.end(*job, (index + 1) % WHOLE_EVERY == 0, stream)

    def _sweep(self, b: dict[str, Tensor], rows: int, stream: int) -> None:
        weights = self._weights
        for i, (layer, projection) in enumerate(weights.sweep):
            first, last = i == 0, i + 1 == len(weights.sweep)
            self._attentions[i].run(rows, stream)
            finish_layer(
                b["attended"].flatten(2),
                b["trail" if first else "residual"],
                layer,
                b["edge_on"],
                None if last else b["residual"],
                projection,
                b["proposals" if last else "own_qkv" if i % 2 else "query"],
                weights.decoder_start.embedding if first else None,
                b["plans"],
            )
