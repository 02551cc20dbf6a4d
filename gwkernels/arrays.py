"""Code that is written once for NumPy's arrays on the host and for tensors on a card.

NumPy is the quicker for a few rows, and leaves no torch threads spinning beside an engine's. torch
is imported only once a tensor is met.
"""

from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = Any
"""A NumPy array, or a tensor."""


def library(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else import_module("torch")


def dtype_of(array: Array) -> np.dtype[Any]:
    """NumPy's, in this machine's byte order."""
    if isinstance(array, np.ndarray):
        return array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return np.dtype(str(array.dtype).removeprefix("torch."))


def is_complex(array: Array) -> bool:
    return array.dtype.kind == "c" if isinstance(array, np.ndarray) else array.is_complex()


def on_host(array: Array) -> NDArray[Any]:
    """From a card, this waits for it."""
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def beside(array: Array, values: Array, dtype: DTypeLike | None = None) -> Array:
    """`values` in the library and on the device of `array`. Sending them waits for nothing."""
    if isinstance(array, np.ndarray):
        return on_host(values) if dtype is None else on_host(values).astype(dtype, copy=False)
    if isinstance(values, np.ndarray):
        values = library(array).from_numpy(np.ascontiguousarray(values, dtype))
    kind = values.dtype if dtype is None else _own(array, dtype)
    return values.to(array.device, kind, non_blocking=not array.is_cpu)


def empty_beside(array: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    if isinstance(array, np.ndarray):
        return np.empty(shape, dtype)
    return array.new_empty(shape, dtype=_own(array, dtype))


def zeros_beside(array: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    if isinstance(array, np.ndarray):
        return np.zeros(shape, dtype)
    return array.new_zeros(shape, dtype=_own(array, dtype))


def dense(array: Array) -> Array:
    return np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array.contiguous()


def take(array: Array, indices: Array) -> Array:
    """Along the last axis."""
    if isinstance(array, np.ndarray):
        return array.take(indices, -1)
    return array[..., beside(array, indices)]


def _own(tensor: Array, dtype: DTypeLike) -> Any:
    return getattr(library(tensor), np.dtype(dtype).name)
