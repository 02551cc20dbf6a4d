"""The encoder's dense stages, for inference, on folded weights.

    embed:         x = samples W + table
    finish_layer:  x = norm(x + mixed W);  x = norm(x + feed_forward(x))

Each ends by projecting x for the attention that follows. A program keeps a tile of tokens in
registers throughout and streams the weights from L2, so a token passes through HBM once per stage,
which is the bound.
"""

# A kernel's arguments have no Python types.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gwkernels.ops.triton import columns as tile
from gwkernels.ops.triton.attention import FUSION

Pair = tuple[Tensor, Tensor]
"""A linear layer's or a norm's weight and bias."""


class Shape(NamedTuple):
    tokens: int
    chunk: int
    """The most columns that a loop takes at a time."""
    warps: int


SHAPES = {torch.float16: Shape(64, 32, 4), torch.float32: Shape(32, 16, 4)}
REGISTERS = 224
"""Left to itself, the assembler aims at 128 or at 255, and misses either by a small spill."""


class LayerWeights(NamedTuple):
    attention: tuple[Pair, Pair]
    """The output layer and the norm."""
    branches: list[tuple[Pair, ...]]
    """The ordinary feed-forward's two layers and norm, then any edge-on one's three and norm."""


@triton.jit
def _locate(span, TOKENS: tl.constexpr):
    """This program's span, its 64-bit first token, its tokens from there, and which are live.

    Tiles do not straddle spans. Tokens past a span's end repeat its last.
    """
    tiles = tl.cdiv(span, TOKENS)
    group, within = tl.program_id(0) // tiles, tl.program_id(0) % tiles * TOKENS
    tokens, left = tl.arange(0, TOKENS)[:, None], span - within
    return group, group.to(tl.int64) * span + within, tl.minimum(tokens, left - 1), tokens < left


@triton.jit
def _embed(samples, embedding, start, tokens, length, columns, RANK, WIDTH, CHUNK):
    PADDED: tl.constexpr = (RANK + tile.PART - 1) // tile.PART * tile.PART
    x = tile.zeros(tokens.shape[0], columns)
    positions = ((start % length).to(tl.int32) + tokens) % length
    x = tile.add_loaded(x, embedding[1] + positions * WIDTH, columns)
    samples += start * RANK
    for first in range(0, RANK, CHUNK):
        inputs = first + tl.arange(0, CHUNK)
        chunk = tl.load(samples + tokens * RANK + inputs[None, :], inputs[None, :] < RANK, 0.0)
        x = tile.scatter(x, columns, chunk, inputs, embedding[0], PADDED)
    return x


@triton.jit
def _project(x, columns, layer, out, start, tokens, live, WIDTH, OUTPUTS, CHUNK):
    x = tile.cast(x, layer[0])
    for first in range(0, OUTPUTS, CHUNK):
        outputs = first + tl.arange(0, CHUNK)
        projected = tile.linear(x, columns, outputs, layer, WIDTH)
        tile.store(out + start * OUTPUTS + tokens * OUTPUTS, (outputs,), (projected,), live)


@triton.jit(do_not_specialize=["span"])
def embed_kernel(
    samples, embedding, out, projection, projected, span, length,
    RANK: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    _, start, tokens, live = _locate(span, TOKENS)
    columns = tile.split_columns(WIDTH)
    x = _embed(samples, embedding, start, tokens, length, columns, RANK, WIDTH, CHUNK)
    tile.store(out + start * WIDTH + tokens * WIDTH, columns, x, live)
    _project(x, columns, projection, projected, start, tokens, live, WIDTH, OUTPUTS, CHUNK)


@triton.jit
def _feed_forward(x, columns, mlp, WIDTH, HIDDEN, CHUNK):
    """Takes a chunk of the last hidden layer at a time.

    With two hidden layers, the first is computed again for each chunk: keeping it would spill.
    """
    source = tile.cast(x, mlp[0][0])
    for first in range(0, HIDDEN, CHUNK):
        units = first + tl.arange(0, CHUNK)
        if len(mlp) == 3:
            hidden = tile.linear(source, columns, units, mlp[0], WIDTH)
        else:
            middle = tile.add_loaded(tile.zeros(x[0].shape[0], (units,)), mlp[1][1], (units,))
            for inner in range(0, HIDDEN, CHUNK):
                below = inner + tl.arange(0, CHUNK)
                active = tl.maximum(tile.linear(source, columns, below, mlp[0], WIDTH), 0.0)
                middle = tile.scatter(middle, (units,), active, below, mlp[1][0], HIDDEN)
            hidden = middle[0]
        x = tile.scatter(x, columns, tl.maximum(hidden, 0.0), units, mlp[len(mlp) - 2][0], HIDDEN)
    x = tile.add_loaded(x, mlp[len(mlp) - 2][1], columns)
    return tile.normalize(x, columns, mlp[len(mlp) - 1], WIDTH)


@triton.jit(do_not_specialize=["span"])
def finish_layer_kernel(
    mixed, source, embedding, attention, mlp, edge_on, out, projection, projected, span, length,
    INNER, HIDDEN,
    RANK: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, TOKENS: tl.constexpr,
    CHUNK: tl.constexpr, HIDDEN_CHUNK: tl.constexpr, BRANCH: tl.constexpr,
):  # fmt: skip
    """INNER and HIDDEN are run-time numbers, since their loops would spill if unrolled."""
    group, start, tokens, live = _locate(span, TOKENS)
    if edge_on is not None:  # noqa: SIM102 (decided at compile time)
        if tl.load(edge_on + group) != BRANCH:
            return
    columns = tile.split_columns(WIDTH)
    if embedding is None:
        source += start * WIDTH
        x = tile.add_loaded(tile.zeros(TOKENS, columns), source + tokens * WIDTH, columns)
    else:
        x = _embed(source, embedding, start, tokens, length, columns, RANK, WIDTH, CHUNK)
    for first in range(0, INNER, CHUNK):
        inputs = first + tl.arange(0, CHUNK)
        chunk = tl.load(mixed + start * INNER + tokens * INNER + inputs[None, :])
        x = tile.scatter(x, columns, chunk, inputs, attention[0][0], INNER)
    x = tile.add_loaded(x, attention[0][1], columns)
    x = tile.normalize(x, columns, attention[1], WIDTH)

    x = _feed_forward(x, columns, mlp, WIDTH, HIDDEN, HIDDEN_CHUNK)
    tile.store(out + start * WIDTH + tokens * WIDTH, columns, x, live)
    if projection is not None:
        _project(x, columns, projection, projected, start, tokens, live, WIDTH, OUTPUTS, CHUNK)


def embed(
    samples: Tensor, embedding: Pair, out: Tensor, projection: Pair, projected: Tensor
) -> None:
    """(B, T, rank) samples -> (B, T, width) `out`, and its projection.

    `embedding` is the (width, rank) weight, padded with zeros to whole parts, and the table.
    """
    (batch, length, rank), width = samples.shape, out.shape[2]
    shape, outputs = SHAPES[projected.dtype], len(projection[0])
    embed_kernel[(triton.cdiv(batch * length, shape.tokens),)](
        samples, embedding, out, projection, projected, batch * length, length,
        RANK=rank, WIDTH=width, OUTPUTS=outputs, TOKENS=shape.tokens,
        CHUNK=math.gcd(shape.chunk, outputs), maxnreg=REGISTERS, num_warps=shape.warps, **FUSION,
    )  # fmt: skip


def finish_layer(
    mixed: Tensor,
    source: Tensor,
    embedding: Pair | None,
    weights: LayerWeights,
    edge_on: Tensor,
    out: Tensor,
    projection: Pair | None,
    projected: Tensor | None,
) -> None:
    """(B, T, inner) `mixed`, attention's output -> (B, T, width) `out`, and its projection.

    `source` is the layer's input, and may be `out`. With `embedding`, it is the samples from which
    that input is rebuilt.
    """
    (batch, length, inner), branched = mixed.shape, len(weights.branches) > 1
    shape, outputs = SHAPES[mixed.dtype], 0 if projection is None else len(projection[0])
    groups, span = (batch, length) if branched else (1, batch * length)
    # A launch per branch, whose programs skip the other's rows.
    for branch, mlp in enumerate(weights.branches):
        hidden = len(mlp[0][0])
        finish_layer_kernel[(groups * triton.cdiv(span, shape.tokens),)](
            mixed, source, embedding, weights.attention, mlp, edge_on if branched else None,
            out, projection, projected, span, length, inner, hidden,
            RANK=source.shape[2], WIDTH=out.shape[2], OUTPUTS=outputs, TOKENS=shape.tokens,
            CHUNK=math.gcd(shape.chunk, inner), HIDDEN_CHUNK=math.gcd(shape.chunk, hidden),
            BRANCH=branch, maxnreg=REGISTERS, num_warps=shape.warps, **FUSION,
        )  # fmt: skip
