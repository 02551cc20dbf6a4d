"""One decoding step's cross-attention over a long memory, with no cache of keys and values.

With M a row's (S, width) memory, head h gives softmax(M (Wk_h^T q_h)) M Wv_h^T. So the key weights
fold into the query, the value weights come after the sum, and the heads are the rows of one
product. A step reads M once, half of what K and V would take, and HBM bounds it.

A program takes one share of a row's memory. The decoder merges the shares by their log-sums.
"""

# A kernel's arguments have no Python types.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gwkernels.constants import HEAD_SIZE
from gwkernels.ops.triton import columns as tile
from gwkernels.ops.triton.attention import FUSION, HEAD, product, softmax_step
from gwkernels.ops.triton.encoder import SHAPES

MAX_HEADS = tl.constexpr(16)
KEYS = {torch.float16: 64, torch.float32: 32}


class Split(NamedTuple):
    shares: int
    span: int
    """Tokens per share, in whole tiles. No share is empty."""


def split_memory(memory: Tensor, most: int) -> Split:
    length, keys = memory.shape[1], KEYS[memory.dtype]
    span = keys * triton.cdiv(length, keys * most)
    return Split(triton.cdiv(length, span), span)


@triton.jit(do_not_specialize=["splits", "span", "backwards"])
def cross_attention_kernel(
    query, memory, key_weight, value_weight, partials, log_sums, length, splits, span, backwards,
    WIDTH: tl.constexpr, INNER: tl.constexpr, KEYS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    share = tl.program_id(0).to(tl.int64)
    row, start = share // splits, tl.program_id(0) % splits * span
    stop = tl.minimum(start + span, length)
    columns, heads = tile.split_columns(WIDTH), tl.arange(0, MAX_HEADS)

    folded = tile.zeros(MAX_HEADS, columns)
    for first in range(0, INNER, CHUNK):
        inner = first + tl.arange(0, CHUNK)
        chunk = tl.load(query + row * INNER + inner)
        by_head = tl.where(heads[:, None] == inner[None, :] // HEAD, chunk[None, :], 0.0)
        folded = tile.scatter(folded, columns, by_head, inner, key_weight, INNER)
    folded = tile.cast(folded, memory)

    mixed, total = tile.zeros(MAX_HEADS, columns), tl.zeros((MAX_HEADS,), tl.float32)
    top, tiles = total - float("inf"), tl.cdiv(stop - start, KEYS)
    memory += row * length * WIDTH
    for index in range(tiles):
        tokens = start + tl.where(backwards != 0, tiles - 1 - index, index) * KEYS
        tokens += tl.arange(0, KEYS)
        scores, parts = tl.zeros((MAX_HEADS, KEYS), tl.float32), ()
        for i in tl.static_range(len(columns)):
            at = memory + tokens[:, None] * WIDTH + columns[i][None, :]
            parts += (tl.load(at, tokens[:, None] < stop, 0.0),)
            scores = product(folded[i], tl.trans(parts[i]), scores)
        scores = tl.where(tokens[None, :] < stop, scores, -float("inf"))
        weights, decay, top, total = softmax_step(scores, top, total, 1.0)
        weights, summed = weights.to(memory.dtype.element_ty), ()
        for i in tl.static_range(len(columns)):
            summed += (product(weights, parts[i], mixed[i] * decay[:, None]),)
        mixed = summed

    mean = ()
    for i in tl.static_range(len(columns)):
        mean += (mixed[i] / total[:, None],)
    mean = tile.cast(mean, memory)
    for first in range(0, INNER, CHUNK):
        inner = first + tl.arange(0, CHUNK)
        every = tile.gather(mean, columns, inner, value_weight, WIDTH)
        own = tl.where(heads[:, None] == inner[None, :] // HEAD, every, 0.0)
        tl.store(partials + share * INNER + inner, tl.sum(own, 0))
    tl.store(
        log_sums + share * (INNER // HEAD) + heads, top + tl.log2(total), heads < INNER // HEAD
    )


def attend_to_memory(
    query: Tensor,
    memory: Tensor,
    weights: tuple[Tensor, Tensor],
    partials: Tensor,
    log_sums: Tensor,
    split: Split,
    backwards: bool,
) -> None:
    """(B, inner) query, (B, S, width) memory -> (B * splits, inner) and (B * splits, heads).

    `weights` are the (width, inner) key weights and the (inner, width) value weights. Going
    `backwards` on every other call begins with the tokens that the last call left in L2.
    """
    (batch, length, width), inner = memory.shape, log_sums.shape[1] * HEAD_SIZE
    shape = SHAPES[memory.dtype]
    cross_attention_kernel[(batch * split.shares,)](
        query, memory, *weights, partials, log_sums, length, *split, int(backwards),
        WIDTH=width, INNER=inner, KEYS=KEYS[memory.dtype],
        CHUNK=math.gcd(shape.chunk, inner), num_warps=shape.warps, **FUSION,
    )  # fmt: skip
