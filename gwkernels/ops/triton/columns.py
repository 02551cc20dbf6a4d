"""Linear layers and norms on a tile of tokens that stays in registers.

Triton's blocks are powers of two, so a tile is a tuple of parts: 80 columns are 32 + 32 + 16. A
tuple of column indices describes the parts. Weights are dense (outputs, inputs). A layer is a
(weight, bias) pair of pointers, and so is a norm.
"""

# A kernel's arguments have no Python types.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

import triton
import triton.language as tl

from gwkernels.constants import NORM_EPS
from gwkernels.ops.triton.attention import product

EPS = tl.constexpr(NORM_EPS)
PART = tl.constexpr(32)
"""Wider parts need more registers."""


@triton.jit
def split_columns(WIDTH: tl.constexpr):
    """Parts of PART columns, and one of 16 if that many are left."""
    parts = ()
    for i in tl.static_range(WIDTH // PART):
        parts += (tl.arange(0, PART) + i * PART,)
    if WIDTH // PART * PART != WIDTH:
        parts += (WIDTH - 16 + tl.arange(0, 16),)
    return parts


@triton.jit
def zeros(ROWS: tl.constexpr, columns):
    tile = ()
    for i in tl.static_range(len(columns)):
        tile += (tl.zeros((ROWS, columns[i].shape[0]), tl.float32),)
    return tile


@triton.jit
def cast(tile, like):
    """To the type that the pointer `like` points to."""
    result = ()
    for i in tl.static_range(len(tile)):
        result += (tile[i].to(like.dtype.element_ty),)
    return result


@triton.jit
def add_loaded(tile, starts, columns):
    """Add what lies at `starts`: one pointer for all tokens, or a (tokens, 1) column of them."""
    result = ()
    for i in tl.static_range(len(tile)):
        result += (tile[i] + tl.load(starts + columns[i][None, :]),)
    return result


@triton.jit
def store(starts, columns, tile, live):
    for i in tl.static_range(len(tile)):
        tl.store(starts + columns[i][None, :], tile[i].to(starts.dtype.element_ty), live)


@triton.jit
def _weights(weight, inputs, outputs, INPUTS):
    return tl.load(weight + outputs[None, :] * INPUTS + inputs[:, None])


@triton.jit
def scatter(tile, columns, chunk, inputs, weight, INPUTS):
    """Add to all of a layer's outputs what the `chunk` of its inputs gives."""
    result = ()
    for i in tl.static_range(len(tile)):
        weights = _weights(weight, inputs, columns[i], INPUTS)
        result += (product(chunk.to(weights.dtype), weights, tile[i]),)
    return result


@triton.jit
def gather(tile, columns, outputs, weight, INPUTS):
    """Some `outputs` of a layer, without the bias, from all of its inputs."""
    total = product(tile[0], _weights(weight, columns[0], outputs, INPUTS))
    for i in tl.static_range(1, len(tile)):
        total = product(tile[i], _weights(weight, columns[i], outputs, INPUTS), total)
    return total


@triton.jit
def linear(tile, columns, outputs, layer, INPUTS):
    return gather(tile, columns, outputs, layer[0], INPUTS) + tl.load(layer[1] + outputs)[None, :]


@triton.jit
def normalize(tile, columns, norm, WIDTH: tl.constexpr):
    total = tl.sum(tile[0], 1)
    for i in tl.static_range(1, len(tile)):
        total += tl.sum(tile[i], 1)
    centred, squares = (), tl.zeros_like(total)
    for i in tl.static_range(len(tile)):
        centred += (tile[i] - (total / WIDTH)[:, None],)
        squares += tl.sum(centred[i] * centred[i], 1)
    scale, scaled = tl.rsqrt(squares / WIDTH + EPS), ()
    for i in tl.static_range(len(tile)):
        scaled += (centred[i] * scale[:, None] * tl.load(norm[0] + columns[i])[None, :],)
    return add_loaded(scaled, norm[1], columns)
