"""The encoder's dense stages, for inference, on folded weights.

    embed:         x = samples W + table
    finish_layer:  x = norm(x + mixed W);  x = norm(x + feed_forward(x))

Each ends by projecting x for the attention that follows. A program keeps a tile of tokens in
registers throughout and streams the weights from L2, so a token passes through HBM once per stage,
which is the bound.
"""

# A kernel's arguments have no Python types.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gwkernels.ops.triton import columns as tile

Pair = tuple[Tensor, Tensor]
"""A linear layer's or a norm's weight and bias."""


class Shape(NamedTuple):
    tokens: int
    part: int
    """The widest part of a tile."""
    chunk: int
    """The most columns that a loop takes at a time."""
    warps: int


SHAPES = {torch.float16: Shape(64, 128, 32, 4), torch.float32: Shape(32, 32, 16, 4)}
EMBEDDING_STEP = max(shape.chunk for shape in SHAPES.values())


class LayerWeights(NamedTuple):
    attention: tuple[Pair, Pair]
    """The output layer and the norm."""
    ordinary: tuple[Pair, ...]
    """Two layers and the norm."""
    edge_on: tuple[Pair, ...] | None
    """Three layers and the norm."""


@triton.jit
def _locate(span, TOKENS: tl.constexpr):
    """Tiles do not straddle spans. Tokens past a span's end repeat its last, and are not live."""
    tiles = tl.cdiv(span, TOKENS)
    group = tl.program_id(0) // tiles
    within = tl.program_id(0) % tiles * TOKENS + tl.arange(0, TOKENS)[:, None]
    return group, group.to(tl.int64) * span + tl.minimum(within, span - 1), within < span


@triton.jit
def _project(x, columns, layer, out, tokens, live, WIDTH, OUTPUTS, CHUNK):
    x = tile.cast(x, layer[0])
    for first in range(0, OUTPUTS, CHUNK):
        outputs = first + tl.arange(0, CHUNK)
        projected = tile.linear(x, columns, outputs, layer, WIDTH)
        tile.store(out + tokens * OUTPUTS, (outputs,), (projected,), live)


@triton.jit(do_not_specialize=["span"])
def embed_kernel(
    samples, embedding, out, projection, projected, span, length,
    RANK: tl.constexpr, PADDED: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr, PART: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    _, tokens, live = _locate(span, TOKENS)
    columns = tile.split_columns(WIDTH, PART)
    x = tile.zeros(TOKENS, columns)
    for first in range(0, PADDED, CHUNK):
        inputs = first + tl.arange(0, CHUNK)
        chunk = tl.load(samples + tokens * RANK + inputs[None, :], inputs[None, :] < RANK, 0.0)
        x = tile.scatter(x, columns, chunk, inputs, embedding[0], PADDED)
    x = tile.add_loaded(x, embedding[1] + tokens % length * WIDTH, columns)
    tile.store(out + tokens * WIDTH, columns, x, live)
    _project(x, columns, projection, projected, tokens, live, WIDTH, OUTPUTS, CHUNK)


@triton.jit
def _add_mlp(x, columns, source, source_columns, first_layer, last_layer, INPUTS, HIDDEN, CHUNK):
    """x + last(relu(first(source))), with one chunk of the hidden units at a time."""
    source = tile.cast(source, first_layer[0])
    for first in range(0, HIDDEN, CHUNK):
        units = first + tl.arange(0, CHUNK)
        hidden = tl.maximum(tile.linear(source, source_columns, units, first_layer, INPUTS), 0.0)
        x = tile.scatter(x, columns, hidden, units, last_layer[0], HIDDEN)
    return tile.add_loaded(x, last_layer[1], columns)


@triton.jit
def _ordinary(x, columns, weights, WIDTH, HIDDEN, CHUNK):
    x = _add_mlp(x, columns, x, columns, weights[0], weights[1], WIDTH, HIDDEN, CHUNK)
    return tile.normalize(x, columns, weights[2], WIDTH)


@triton.jit
def _edge_on(x, columns, weights, WIDTH, HIDDEN, CHUNK):
    units, source, hidden = tile.split_columns(HIDDEN, CHUNK), tile.cast(x, weights[0][0]), ()
    for i in tl.static_range(len(units)):
        hidden += (tl.maximum(tile.linear(source, columns, units[i], weights[0], WIDTH), 0.0),)
    x = _add_mlp(x, columns, hidden, units, weights[1], weights[2], HIDDEN, HIDDEN, CHUNK)
    return tile.normalize(x, columns, weights[3], WIDTH)


@triton.jit(do_not_specialize=["span"])
def finish_layer_kernel(
    mixed, source, embedding, attention, ordinary, special, edge_on, out, projection, projected,
    span, length,
    RANK: tl.constexpr, WIDTH: tl.constexpr, INNER: tl.constexpr, HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr, TOKENS: tl.constexpr, PART: tl.constexpr, CHUNK: tl.constexpr,
    HIDDEN_CHUNK: tl.constexpr,
):  # fmt: skip
    group, tokens, live = _locate(span, TOKENS)
    columns = tile.split_columns(WIDTH, PART)
    x = tile.zeros(TOKENS, columns)
    for first in range(0, INNER, CHUNK):
        inputs = first + tl.arange(0, CHUNK)
        chunk = tl.load(mixed + tokens * INNER + inputs[None, :])
        x = tile.scatter(x, columns, chunk, inputs, attention[0][0], INNER)
    x = tile.add_loaded(x, attention[0][1], columns)

    if RANK == 0:
        x = tile.add_loaded(x, source + tokens * WIDTH, columns)
    else:
        x = tile.add_loaded(x, embedding[1] + tokens % length * WIDTH, columns)
        for i in tl.static_range(RANK):
            sample, updated = tl.load(source + tokens * RANK + i), ()
            for j in tl.static_range(len(x)):
                updated += (
                    x[j] + sample * tl.load(embedding[0] + i * WIDTH + columns[j][None, :]),
                )
            x = updated
    x = tile.normalize(x, columns, attention[1], WIDTH)

    if special is None:
        x = _ordinary(x, columns, ordinary, WIDTH, HIDDEN, HIDDEN_CHUNK)
    elif tl.load(edge_on + group) != 0:
        x = _edge_on(x, columns, special, WIDTH, HIDDEN, HIDDEN_CHUNK)
    else:
        x = _ordinary(x, columns, ordinary, WIDTH, HIDDEN, HIDDEN_CHUNK)
    tile.store(out + tokens * WIDTH, columns, x, live)
    if projection is not None:
        _project(x, columns, projection, projected, tokens, live, WIDTH, OUTPUTS, CHUNK)


def embed(
    samples: Tensor, embedding: Pair, out: Tensor, projection: Pair, projected: Tensor
) -> None:
    """(B, T, rank) samples -> (B, T, width) `out`, and its projection.

    `embedding` is the (width, rank) weight, padded to whole `EMBEDDING_STEP`s, and the table.
    """
    (batch, length, rank), (width, padded) = samples.shape, embedding[0].shape
    shape, outputs = SHAPES[projected.dtype], len(projection[0])
    embed_kernel[(triton.cdiv(batch * length, shape.tokens),)](
        samples, embedding, out, projection, projected, batch * length, length,
        RANK=rank, PADDED=padded, WIDTH=width, OUTPUTS=outputs, TOKENS=shape.tokens,
        PART=shape.part, CHUNK=math.gcd(shape.chunk, outputs), num_warps=shape.warps,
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

    `source` is the layer's input, and may be `out`. With `embedding`, a (rank, width) weight and
    the table, it is the samples from which that input is rebuilt.
    """
    (batch, length, inner), hidden = mixed.shape, len(weights.ordinary[0][0])
    shape, outputs = SHAPES[mixed.dtype], 0 if projection is None else len(projection[0])
    groups, span = (1, batch * length) if weights.edge_on is None else (batch, length)
    finish_layer_kernel[(groups * triton.cdiv(span, shape.tokens),)](
        mixed, source, embedding, *weights, edge_on, out, projection, projected, span, length,
        RANK=0 if embedding is None else source.shape[2], WIDTH=out.shape[2], INNER=inner,
        HIDDEN=hidden, OUTPUTS=outputs, TOKENS=shape.tokens, PART=shape.part,
        CHUNK=math.gcd(shape.chunk, inner), HIDDEN_CHUNK=math.gcd(shape.chunk, hidden),
        num_warps=shape.warps,
    )  # fmt: skip
