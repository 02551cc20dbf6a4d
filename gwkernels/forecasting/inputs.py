"""Turning what users pass into rows for an engine, and saying what is wrong with it."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gwkernels.model.config import FRAME_WINDOW, ModelConfig

UNFRAMED_AMPLITUDES = (1e-3, 10.0)
"""The span of max |h| that counts as r h / M. In the domain it lies between 0.01 and 0.3."""
ROWS_NAMED = 5
_DTYPES = (torch.complex64, torch.complex128, torch.float32, torch.float64)

Shape = tuple[int, ...]


def as_rows(inspiral: Any, config: ModelConfig) -> tuple[Tensor, Shape]:
    """The samples that the model reads as (B, n), a view where possible, and the batch's shape."""
    strain = _as_tensor(inspiral, "inspiral")
    if config.channels == 2 and not strain.is_complex():
        raise ValueError(f"inspiral must be complex, h_plus - 1j * h_cross, got {strain.dtype}")
    if strain.ndim == 0 or strain.shape[-1] < config.min_input_length:
        raise ValueError(
            f"inspiral has too few samples: expected shape (..., n) with time last and "
            f"n >= {config.min_input_length}, got {tuple(strain.shape)}"
        )
    if strain.shape[-1] > config.input_length:
        strain = strain[..., -config.input_length :]
    return _flatten(strain), tuple(strain.shape[:-1])


def check_known(known: Any, rows: Tensor, shape: Shape, config: ModelConfig) -> Tensor:
    """`known` as (B, k), in the dtype and on the device of `rows`."""
    prefix = _as_tensor(known, "known")
    if prefix.is_complex() != rows.is_complex():
        raise ValueError(f"known is {prefix.dtype}, but inspiral is {rows.dtype}")
    if prefix.ndim == 0 or prefix.shape[:-1] != shape:
        raise ValueError(f"known must have shape {(*shape, 'k')}, got {tuple(prefix.shape)}")
    if prefix.shape[-1] % config.decoder_patch or prefix.shape[-1] >= config.horizon:
        raise ValueError(
            f"known must hold a multiple of {config.decoder_patch} samples, and fewer than "
            f"{config.horizon}, got {prefix.shape[-1]}"
        )
    return _flatten(prefix.to(rows))


def check_unframed(rows: Tensor, shape: Shape) -> None:
    """Weights with no frame know one amplitude only."""
    low, high = UNFRAMED_AMPLITUDES
    size = torch.linalg.vector_norm(rows, math.inf, 1)
    if (silent := size == 0).any():
        raise ValueError(f"{_name(silent, shape)}: all zeros")
    if (odd := ((size < low) | (size > high)) & size.isfinite()).any():
        raise ValueError(
            f"{_name(odd, shape)}: amplitude {size[odd][0]:.1e}, but these weights have no frame "
            f"and need r h / M, with a maximum between {low:g} and {high:g}"
        )


def explain_failure(rows: Tensor, known: Tensor, forecast: Tensor, shape: Shape) -> str:
    """Why some rows of `forecast` are not finite."""
    causes = {
        "NaN or infinity in the input": ~(rows.isfinite().all(1) & known.isfinite().all(1)),
        f"all zeros in the last {FRAME_WINDOW} samples": (rows[:, -FRAME_WINDOW:] == 0).all(1),
    }
    found = [f"{_name(bad, shape)}: {cause}" for cause, bad in causes.items() if bad.any()]
    overflow = f"{_name(~forecast.isfinite().all(1), shape)}: the forecast overflowed"
    return "; ".join(found) or f"{overflow}, so the input is far from any inspiral"


def _as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        tensor = values.detach().resolve_conj().resolve_neg()
    else:
        if np.ma.is_masked(values):
            raise ValueError(f"{name} has masked samples")
        array = np.asarray(values)
        if array.dtype.char not in "fdFD":
            raise ValueError(f"{name} must be single or double precision, got {array.dtype}")
        if not array.dtype.isnative or any(s < 0 or s % array.itemsize for s in array.strides):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        if array.flags.writeable:
            return torch.from_numpy(array)
        with warnings.catch_warnings(action="ignore"):  # torch warns, but nothing writes to it
            return torch.from_numpy(array)
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"{name} must be single or double precision, got {tensor.dtype}")
    return tensor


def _flatten(strain: Tensor) -> Tensor:
    rows = (
        strain
        if strain.ndim == 2
        else strain.reshape(math.prod(strain.shape[:-1]), strain.shape[-1])
    )
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _name(bad: Tensor, shape: Shape) -> str:
    """'rows 3, 7', by their indices in the caller's batch."""
    if not shape:
        return "inspiral"
    found = bad.reshape(shape).nonzero().tolist()
    names = ", ".join(str(i[0] if len(i) == 1 else tuple(i)) for i in found[:ROWS_NAMED])
    more = f" and {len(found) - ROWS_NAMED} more" if len(found) > ROWS_NAMED else ""
    return f"{'row' if len(found) == 1 else 'rows'} {names}{more}"
