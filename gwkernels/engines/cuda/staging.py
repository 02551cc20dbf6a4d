"""Rows on their way between the host and the card, through pinned memory.

The driver copies pageable memory on one thread, at a tenth of the bus's speed, and makes the host
wait. Here torch's threads fill a pinned buffer, and the card reads it while they fill the next.
torch keeps freed buffers, and reuses one only when the copies queued on it are done.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, cuda

from gwkernels.arrays import dtype_of

STAGING_BYTES = 64 << 20
"""The most input in a chunk from the host. bench/test_gpu_variants.py times other sizes."""


def upload(rows: Tensor, device: torch.device) -> Tensor:
    """A copy that is ready in the order of the current stream."""
    _fill(uploaded := torch.empty(rows.shape, dtype=rows.dtype, device=device), rows)
    return uploaded


def send(rows: Tensor, device: torch.device) -> Tensor:
    """`upload` for any number of (B, n) rows, which are left alone if they are there already."""
    if not (rows.is_cpu and rows.numel()):
        return rows.to(device)
    uploaded = torch.empty(rows.shape, dtype=rows.dtype, device=device)
    count = max(1, STAGING_BYTES // rows[0].nbytes)
    for target, source in zip(uploaded.split(count), rows.split(count), strict=True):
        _fill(target, source)
    return uploaded


def fetch(source: Tensor) -> NDArray[Any]:
    """A dense tensor of any size. NumPy asks for huge pages, which are the quicker to fill."""
    result, count = np.empty(source.shape, dtype_of(source)), STAGING_BYTES // source.itemsize
    downloads: deque[Download] = deque()
    for first in range(0, result.size, count):
        part = slice(first, first + count)
        target = torch.from_numpy(result.reshape(-1)[part])
        downloads.append(Download([source.view(-1)[part]], [target]))
        if len(downloads) > 1:
            downloads.popleft().finish()
    for download in downloads:
        download.finish()
    return result


def free_bytes(device: torch.device) -> int:
    """With what torch holds and does not use."""
    cached = cuda.memory_reserved(device) - cuda.memory_allocated(device)
    return cuda.mem_get_info(device)[0] + cached


def _fill(target: Tensor, rows: Tensor) -> None:
    rows = rows.detach()
    if not (rows.is_contiguous() and rows.is_pinned()):
        rows = pinned_like(rows).copy_(rows)
    copy_later(target, rows)


class Download:
    """Results that follow the current stream's work off the card."""

    def __init__(self, source: Sequence[Tensor], target: Sequence[Tensor]) -> None:
        self._pinned, self._target = [pinned_like(x) for x in source], target
        for pinned, x in zip(self._pinned, source, strict=True):
            copy_later(pinned, x)
        self._arrived = cuda.Event()
        self._arrived.record(cuda.current_stream(source[0].device))

    def finish(self) -> None:
        """Wait for them, and fill the target."""
        self._arrived.synchronize()
        for x, pinned in zip(self._target, self._pinned, strict=True):
            x.copy_(pinned)


def pinned_like(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True)


def copy_later(target: Tensor, source: Tensor) -> None:
    target.copy_(source, non_blocking=True)
