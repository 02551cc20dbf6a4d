"""Turning what users pass into rows for an engine, and saying what is wrong with it.

Data on the CPU is handled as NumPy arrays. Data on a GPU, or that needs a gradient, stays a tensor.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gwkernels.arrays import Array, beside, is_complex, library, on_host
from gwkernels.constants import FRAME_WINDOW
from gwkernels.engines.gradients import needs_gradient
from gwkernels.model.config import ModelConfig
from gwkernels.waveforms import grid
from gwkernels.waveforms.clock import Clock
from gwkernels.waveforms.readers.series import MAX_SAMPLES, check_length

UNFRAMED_AMPLITUDES = (1e-3, 10.0)
"""The span of max |h| that counts as r h / M. In the domain it lies between 0.01 and 0.3."""
NULL_POLARISATION = 1e-6
"""A polarisation this much weaker than the other is rounding noise, and is forecast as zero."""
ROWS_NAMED = 5
NOT_FINITE = "NaN or infinity in the input"
ENDS_IN_ZEROS = f"all zeros in the last {FRAME_WINDOW} samples"
OVERFLOWED = "the forecast overflowed, so the input is far from any inspiral"
_DTYPES = (torch.complex64, torch.complex128, torch.float32, torch.float64)

Shape = tuple[int, ...]


def unmasked(values: Any, name: str) -> NDArray[Any]:
    """`np.asarray`, which on its own would drop a mask."""
    if type(values) is not np.ndarray and np.ma.is_masked(values):  # np.ma is slow to import
        raise ValueError(f"{name} has masked samples")
    return np.asarray(values)


def as_samples(values: Any, name: str) -> Array:
    """An argument of `complete`. Strain on a card stays there."""
    if (shape := np.shape(values)) and shape[-1] > MAX_SAMPLES:
        check_length(shape[-1])
    if needs_gradient(values):
        warnings.warn(
            f"{name} requires a gradient, and `complete` gives none: call the forecaster on the "
            "grid, or detach it",
            stacklevel=2,
        )
    if not isinstance(values, Tensor):
        return unmasked(values, name)
    stays = not values.is_cpu and values.dtype in _DTYPES
    return values.detach().resolve_conj().resolve_neg() if stays else on_host(values)


def as_clock(times: Any) -> Clock:
    return times if isinstance(times, Clock) else Clock.of(on_host(as_samples(times, "times")))


@contextmanager
def bad_input() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"bad input: {error}") from None


def as_array(values: Any, name: str = "inspiral") -> Array:
    if isinstance(values, Tensor):
        if values.dtype in _DTYPES:
            if not needs_gradient(values):
                if values.is_cpu:
                    return values.numpy(force=True)
                values = values.detach()
            return values.resolve_conj().resolve_neg()
    elif (values := unmasked(values, name)).dtype.char in "fdFD":
        return values
    raise ValueError(f"{name} must be single or double precision, got {values.dtype}")


def as_tensor(rows: Array) -> Tensor:
    """(B, n) rows as an engine takes them: a view where their layout allows."""
    if isinstance(rows, Tensor):
        return rows if rows.stride(1) == 1 else rows.contiguous()
    (across, along), size = rows.strides, rows.itemsize
    if along != size or across < 0 or across % size or not rows.dtype.isnative:
        rows = rows.astype(rows.dtype.newbyteorder("="), order="C")
    if rows.flags.writeable:
        return torch.from_numpy(rows)
    with warnings.catch_warnings(action="ignore"):  # torch warns, but nothing writes to it
        return torch.from_numpy(rows)


def as_rows(strain: Array, channels: int, fewest: int, most: int) -> tuple[Array, Shape]:
    """The samples that a model reads, as (B, n), and the shape of the batch."""
    if channels == 2 and not is_complex(strain):
        raise ValueError(f"inspiral must be complex, h_plus - 1j * h_cross, got {strain.dtype}")
    if strain.ndim == 0 or strain.shape[-1] < fewest:
        raise ValueError(
            f"inspiral has too few samples: expected shape (..., n) with time last and "
            f"n >= {fewest}, got {tuple(strain.shape)}"
        )
    return _flatten(strain[..., -most:]), tuple(strain.shape[:-1])


def check_known(prefix: Array, rows: Array, shape: Shape, config: ModelConfig) -> Array:
    """Known samples as (B, k), in the library and the dtype and on the device of `rows`."""
    if is_complex(prefix) != is_complex(rows):
        raise ValueError(f"known is {prefix.dtype}, but inspiral is {rows.dtype}")
    if prefix.ndim == 0 or prefix.shape[:-1] != shape:
        raise ValueError(f"known must have shape {(*shape, 'k')}, got {tuple(prefix.shape)}")
    if prefix.shape[-1] % config.decoder_patch or prefix.shape[-1] >= config.horizon:
        raise ValueError(
            f"known must hold a multiple of {config.decoder_patch} samples, and fewer than "
            f"{config.horizon}, got {prefix.shape[-1]}"
        )
    return beside(rows, as_tensor(_flatten(prefix)).to(as_tensor(rows[:0])))


def prepare(inspiral: Any, known: Any, config: ModelConfig) -> tuple[Array, Array, Shape]:
    """A caller's arguments as (B, n) rows and their (B, k) known samples, and the batch's shape."""
    require_grid(config)
    strain = as_array(inspiral)
    rows, shape = as_rows(strain, config.channels, config.min_input_length, config.input_length)
    if known is None:
        return rows, rows[:, :0], shape
    if needs_gradient(known):
        rows = as_tensor(rows)
    return rows, check_known(as_array(known, "known"), rows, shape, config), shape


def null_polarisations(parts: Array, known: Array) -> Array:
    """A (2 B,) mask, from B rows' real parts and then their imaginary parts."""
    xp = library(parts)
    size = xp.amax(abs(parts[:, -FRAME_WINDOW:]), 1).reshape(2, parts.shape[0] // 2)
    null = (size < NULL_POLARISATION * xp.amax(size, 0)).flatten()
    return null & xp.isfinite(parts).all(1) & xp.isfinite(known).all(1)


def require_grid(config: ModelConfig) -> None:
    if config.task != "strain":
        lacks = "module" if config.task == "bridge" else "grid"
        raise ValueError(f"the model {config.task} has no {lacks}: call its `complete`")


def require_standard_grid(config: ModelConfig, user: str) -> None:
    """Refuse a model whose samples are not among the standard grid's. Its lengths are free."""
    if (config.step, config.forecast_start) != (grid.STEP, grid.FORECAST_START):
        raise ValueError(
            f"{user} needs a model on the standard grid, with step = {grid.STEP:g} and "
            f"forecast_start = {grid.FORECAST_START:g}; this one has step = {config.step:g} and "
            f"forecast_start = {config.forecast_start:g}"
        )


def odd_amplitudes(rows: Array) -> NDArray[Any]:
    """(B,) reasons, or "", for weights with no frame, which know one amplitude only."""
    low, high = UNFRAMED_AMPLITUDES
    reason = np.full(len(rows), "", object)
    size = on_host(library(rows).amax(abs(rows), 1))
    for row in np.flatnonzero(((size < low) | (size > high)) & np.isfinite(size)):
        reason[row] = (
            f"wrong amplitude: it is {size[row]:.1e}, but these weights have no frame and need "
            f"r h / M, with a maximum between {low:g} and {high:g}"
        )
    reason[size == 0] = ENDS_IN_ZEROS
    return reason


def unusable_rows(rows: Array) -> tuple[Array, Array]:
    """Which inputs have no forecast, as (B,) masks: those not finite, and those ending in zeros."""
    return ~library(rows).isfinite(rows).all(1), (rows[:, -FRAME_WINDOW:] == 0).all(1)


def failures(rows: Array, known: Array, failed: NDArray[np.bool_]) -> NDArray[Any]:
    """(B,) reasons, or "", why the `failed` rows have no finite forecast."""
    not_finite, silent = unusable_rows(rows[failed])
    masks = not_finite | ~library(rows).isfinite(known[failed]).all(1), silent
    reason = np.full(len(rows), "", object)
    found = list(map(on_host, masks))
    reason[failed] = np.select(found, [NOT_FINITE, ENDS_IN_ZEROS], OVERFLOWED)
    return reason


def describe(reason: NDArray[Any], shape: Shape) -> list[str]:
    """A line for each kind of (B,) `reason`: the rows that have it, and the first one's details."""
    kinds, given = np.full(len(reason), "", object), reason != ""
    kinds[given] = [text.partition(":")[0] for text in reason[given]]
    masks = (kinds == kind for kind in dict.fromkeys(kinds[given]))
    return [f"{name_rows(rows, shape)}: {reason[rows.argmax()]}" for rows in masks]


def name_rows(bad: Array, shape: Shape) -> str:
    """'rows 3, 7', by their indices in the caller's batch."""
    if not shape:
        return "inspiral"
    found = library(bad).argwhere(bad.reshape(shape)).tolist()
    names = ", ".join(str(i[0] if len(i) == 1 else tuple(i)) for i in found[:ROWS_NAMED])
    more = f" and {len(found) - ROWS_NAMED} more" if len(found) > ROWS_NAMED else ""
    return f"{'row' if len(found) == 1 else 'rows'} {names}{more}"


def _flatten(strain: Array) -> Array:
    return strain.reshape(math.prod(strain.shape[:-1]), strain.shape[-1])
