"""Streams, events and graphs with no GPU, in place of `torch.cuda` and the driver in the engine.

Work is queued, and runs only when the host waits for it, in a random order that keeps nothing but
the order within a stream and the waits on events. So a missing wait gives a wrong result.
"""

import random
from collections import deque
from contextlib import contextmanager, nullcontext
from functools import wraps
from itertools import count
from types import SimpleNamespace

import torch

from gwkernels.engines.cuda import engine, graphs, pipeline, staging, sweeps, workspace

APART = torch.device("cpu", 0)
"""No tensor says that it is on this device, so an engine on it stages all input as the host's."""


class FakeDriver:
    """libcuda, as ctypes calls it. `held` is what has been made and not yet destroyed."""

    def __init__(self, cuda):
        self.cuda, self.held, self.handles = cuda, {}, count(10**6)

    def give(self, pointer, handle, thing):
        pointer._obj.value, self.held[handle] = handle, thing
        return 0

    def destroy(self, handle):
        del self.held[handle.value]
        return 0

    cuStreamDestroy_v2 = cuGraphDestroy = cuGraphExecDestroy = destroy

    def cuStreamCreate(self, pointer, flags):
        stream = self.cuda.Stream()
        return self.give(pointer, stream.cuda_stream, stream)

    def cuStreamBeginCapture_v2(self, stream, mode):
        self.held[stream.value].capture = []
        return 0

    def cuStreamEndCapture(self, stream, pointer):
        stream = self.held[stream.value]
        steps, stream.capture = stream.capture, None
        return 901 if stream.void else self.give(pointer, next(self.handles), steps)

    def cuGraphInstantiateWithFlags(self, pointer, graph, flags):
        return self.give(pointer, next(self.handles), self.held[graph.value])

    def cuGraphLaunch(self, graph, stream):
        self.cuda.replays += 1
        self.cuda.streams[stream.value or 0].queue.extend(self.held[graph.value])
        return 0

    def cuGetErrorString(self, status, pointer):
        return 0


class FakeCuda:
    def __init__(self, sms, seed=0):
        fake = self
        self.card = SimpleNamespace(name="host", major=9, minor=0, multi_processor_count=sms)
        self.free_bytes, self.host_waits, self.replays = 2**40, 0, 0
        self.streams, self.random = [], random.Random(seed)

        class Stream:
            def __init__(self, device=None, priority=0):
                self.queue, self.capture = deque(), None
                self.cuda_stream, self.void = len(fake.streams), False
                fake.streams.append(self)

            def put(self, step):
                """A step returns False while it has to wait."""
                if self.capture is not None:
                    fake.while_capturing()
                if self.void:
                    raise RuntimeError("operation failed due to a previous error during capture")
                (self.queue if self.capture is None else self.capture).append(step)

            def wait_event(self, event):
                mark = event.mark
                self.put(lambda: mark.reached)

            def wait_stream(self, other):
                event = Event()
                event.record(other)
                self.wait_event(event)

        class Event:
            mark = SimpleNamespace(reached=True)

            def record(self, stream):
                mark = self.mark = SimpleNamespace(reached=False)
                stream.put(lambda: setattr(mark, "reached", True))

            def synchronize(self):
                fake.host_waits += not self.mark.reached
                while not self.mark.reached:
                    fake.advance()

        self.Stream, self.Event, self.driver = Stream, Event, FakeDriver(self)
        self.current = Stream()

    def ExternalStream(self, handle):
        return self.streams[handle]

    def while_capturing(self):
        """For a test to replace with what another thread does."""

    def synchronize(self):
        """As in CUDA, this voids every capture that is under way."""
        for stream in self.streams:
            stream.void = stream.capture is not None

    def advance(self):
        """Let one stream run as far as it can."""
        stream = self.random.choice([stream for stream in self.streams if stream.queue])
        while stream.queue and stream.queue[0]() is not False:
            stream.queue.popleft()

    def finish_current_stream(self):
        while self.current.queue:
            self.advance()

    @contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous

    def current_stream(self, device=None):
        return self.current

    def device(self, device):
        return nullcontext()

    def get_device_properties(self, device):
        return self.card

    def mem_get_info(self, device):
        return self.free_bytes, self.free_bytes

    def memory_reserved(self, device):
        return 0

    memory_allocated = memory_reserved

    def install(self, monkeypatch, space=workspace.Workspace):
        """Queue the methods of the workspace class `space` instead of running them."""

        def queued(method):
            return wraps(method)(lambda *args: self.current.put(lambda: method(*args)))

        for name in ("enter", "encode", "decode", "leave"):
            monkeypatch.setattr(space, name, queued(getattr(space, name)))
        monkeypatch.setattr(pipeline, "Workspace", space)
        for module in (engine, graphs, pipeline, staging, sweeps, workspace):
            monkeypatch.setattr(module, "cuda", self)
        monkeypatch.setattr(graphs, "_driver", lambda: self.driver)
        monkeypatch.setattr(staging, "pinned_like", lambda x: x.new_full(x.shape, torch.nan))
        monkeypatch.setattr(staging, "copy_later", queued(staging.copy_later))

    def wait_after_calls(self, monkeypatch):
        """As reading a result on a GPU does."""
        call = pipeline.Pipeline.__call__

        def waited(*args):
            result = call(*args)
            self.finish_current_stream()
            return result

        monkeypatch.setattr(pipeline.Pipeline, "__call__", waited)
