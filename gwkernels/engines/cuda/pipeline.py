"""Chunks, streams and CUDA graphs.

A batch that fits one chunk is one graph on the caller's stream, between the two kernels that read
and write the caller's own memory. A larger one alternates between two workspaces, on three streams
that the caller's stream then waits for:

    load     copy, enter 0 | copy, enter 1 |          | copy, enter 2
    encode                 | encode 0      | encode 1 |               | encode 2
    decode                                 | decode 0 | decode 1                 | decode 2

Encoding is bound by arithmetic and decoding by latency, so they can share the card. With input on
the card, the host waits only when the workspaces must grow. With input from elsewhere, it takes
each chunk's results once it has queued two more.
"""

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, cuda

from gwkernels.engines.base import Prediction
from gwkernels.engines.cuda import staging
from gwkernels.engines.cuda.graphs import Graph, capture
from gwkernels.engines.cuda.launches import stage
from gwkernels.engines.cuda.weights import Weights
from gwkernels.engines.cuda.workspace import Workspace, full_wave, row_bytes
from gwkernels.native import warn_of_fallback

SLOTS = 2
GRAPHS_PER_SLOT = 32
MEMORY_SHARE = 0.5
"""Of what is free when the workspaces are made."""

Launch = tuple[Callable[..., None], *tuple[int, ...]]
"""A workspace's method, and its arguments."""


class Streams(NamedTuple):
    load: cuda.Stream
    encode: cuda.Stream
    decode: cuda.Stream


def bucket(rows: int) -> int:
    """Round up to 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    step = 1 << max(0, (rows - 1).bit_length() - 2)
    return -(-rows // step) * step


def _power_of_two_within(rows: int) -> int:
    return 1 << max(0, rows.bit_length() - 1)


class Slot:
    """A workspace and the graphs that point into it."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.released = workspace, cuda.Event()
        self.graphs: OrderedDict[tuple[Launch, ...], Graph] = OrderedDict()

    def run(self, *launches: Launch) -> None:
        """In turn on the current stream, from one graph after the first time."""
        if launches in self.graphs:
            self.graphs.move_to_end(launches)
            self.graphs[launches].replay()
            return

        def launch() -> None:
            for method, *sizes in launches:
                method(*sizes)

        launch()
        if (graph := capture(launch)) is None:
            warn_of_fallback(
                "CUDA voided the capture of a graph, as it does when another thread synchronises "
                "the device. This call ran without the graph, and the next will capture it again"
            )
            return
        self.graphs[launches] = graph
        if len(self.graphs) > GRAPHS_PER_SLOT:
            self.graphs.popitem(last=False)


class Pipeline:
    """Runs any number of rows from any device, and gives the results on that device.

    An encoder-only model's samples come as `inspiral`, with no known samples and no steps.
    """

    def __init__(self, weights: Weights) -> None:
        self.weights, self.device = weights, weights.device
        self._sms = cuda.get_device_properties(self.device).multi_processor_count
        self.largest_chunk = full_wave(weights, self._sms)
        self.chunk = 0
        self.slots: list[Slot] = []
        # Decoding is a chain of short kernels, which must not queue behind the encoder's long one.
        self._streams = Streams(*(cuda.Stream(self.device, priority) for priority in (0, 0, -1)))
        self._lock, self._idle = threading.Lock(), cuda.Event()
        # The allocator knows only the stream that made a buffer, not those that still use it.
        weakref.finalize(self, self._idle.synchronize).atexit = False

    def __call__(self, inspiral: Tensor, known: Tensor, steps: int) -> Prediction:
        rows, largest = len(inspiral), self.largest_chunk
        if inspiral.device != self.device:
            fitting = staging.STAGING_BYTES // (inspiral.nbytes // rows)
            largest = min(largest, _power_of_two_within(fitting))
        downloads: deque[staging.Download] = deque()
        # What is kept between calls must not be made of inference tensors.
        with torch.inference_mode(False):
            with self._lock, cuda.device(self.device):
                caller = cuda.current_stream()
                caller.wait_event(self._idle)  # the last call may have come from another stream
                result = Prediction.empty(self.weights.config, inspiral, steps)
                try:
                    if rows <= (size := self._reserve(rows, largest)):
                        self._run(self.slots[0], None, inspiral, known, result, downloads)
                    else:
                        self._overlap(caller, size, inspiral, known, result, downloads)
                finally:
                    self._idle.record(caller)
            for download in downloads:
                download.finish()
        return result

    def _overlap(
        self,
        caller: cuda.Stream,
        size: int,
        inspiral: Tensor,
        known: Tensor,
        result: Prediction,
        downloads: deque[staging.Download],
    ) -> None:
        self._streams.load.wait_stream(caller)
        try:
            for index, first in enumerate(range(0, len(inspiral), size)):
                rows, slot = slice(first, first + size), self.slots[index % SLOTS]
                self._run(
                    slot, self._streams, inspiral[rows], known[rows], result.rows(rows), downloads
                )
                if len(downloads) > SLOTS:
                    downloads.popleft().finish()
        finally:
            for stream in self._streams:
                caller.wait_stream(stream)

    def _run(
        self,
        slot: Slot,
        streams: Streams | None,
        inspiral: Tensor,
        known: Tensor,
        result: Prediction,
        downloads: deque[staging.Download],
    ) -> None:
        """Queue one chunk: with no `streams`, on the current one."""
        workspace, config = slot.workspace, self.weights.config
        rows, steps = min(bucket(len(inspiral)), self.chunk), result.forecast.shape[1]
        launches: list[Launch] = [(workspace.encode, rows)]
        if steps:
            patch = config.decoder_patch
            launches.append((workspace.decode, rows, known.shape[1] // patch, -(-steps // patch)))
        with cuda.stream(streams.load) if streams else nullcontext():
            if staged := inspiral.device != self.device:
                with stage("copy"):
                    inspiral, known = (staging.upload(x, self.device) for x in (inspiral, known))
            if streams:
                streams.load.wait_event(slot.released)
            with stage("enter frame"):
                workspace.enter(inspiral, known)
        if streams:
            streams.encode.wait_stream(streams.load)
            with cuda.stream(streams.encode), stage("encode"):
                slot.run(launches.pop(0))
            streams.decode.wait_stream(streams.encode)
        with cuda.stream(streams.decode) if streams else nullcontext():
            if launches:
                with stage("decode" if streams else "encode and decode"):
                    slot.run(*launches)
            # Memory is made on the one stream that uses it, so that it may be freed at once.
            on_card = Prediction.empty(config, inspiral, steps) if staged else result
            with stage("leave frame"):
                workspace.leave(on_card)
            if streams:
                slot.released.record(streams.decode)
            if staged:
                downloads.append(staging.Download(on_card, result))

    def _reserve(self, rows: int, largest: int) -> int:
        """A chunk's rows, after growing the workspaces for this batch as free memory allows."""
        wanted = min(bucket(rows), largest)
        if wanted > self.chunk and (chunk := min(wanted, self._affordable_rows())) > self.chunk:
            self._start_over(chunk)
        size = min(self.chunk, largest)
        try:
            while len(self.slots) < (1 if rows <= size else SLOTS):
                self.slots.append(Slot(Workspace(self.weights, self.chunk, self._sms)))
        except torch.OutOfMemoryError:  # someone else took it: the next call must look again
            self._start_over(0)
            raise
        return size

    def _start_over(self, chunk: int) -> None:
        self._idle.synchronize()
        self.slots, self.chunk = [], chunk

    def _affordable_rows(self) -> int:
        """A power of two, so that small changes in free memory do not remake the workspaces."""
        config, free = self.weights.config, staging.free_bytes(self.device)
        copy = config.input_length * config.channels * torch.float64.itemsize
        rows = int(MEMORY_SHARE * free) // (SLOTS * (row_bytes(self.weights) + copy))
        return _power_of_two_within(rows)
