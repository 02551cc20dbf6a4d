"""Streams, events and graphs with no GPU, standing in for `torch.cuda` in the engine.

Work is queued, and runs only when the host waits for it, in a random order that keeps nothing but
the order within a stream and the waits on events. So a missing wait gives a wrong result.
"""

import random
from collections import deque
from contextlib import contextmanager, nullcontext
from functools import wraps
from types import SimpleNamespace

from gwkernels.engines.cuda import engine, pipeline, sweeps, workspace


class FakeCuda:
    def __init__(self, sms, seed=0):
        fake = self
        self.card = SimpleNamespace(name="host", major=9, minor=0, multi_processor_count=sms)
        self.free_bytes, self.host_waits, self.replays = 2**40, 0, 0
        self.streams, self.random = [], random.Random(seed)

        class Stream:
            cuda_stream = 0

            def __init__(self, device=None, priority=0):
                self.queue, self.capture = deque(), None
                fake.streams.append(self)

            def put(self, step):
                """A step returns False while it has to wait."""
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

        class CUDAGraph:
            def capture_begin(self, capture_error_mode):
                assert fake.current is not fake.streams[0], "the default stream cannot be captured"
                self.steps = fake.current.capture = []

            def capture_end(self):
                assert fake.current.capture is self.steps
                fake.current.capture = None

            def replay(self):
                fake.replays += 1
                fake.current.queue.extend(self.steps)

        self.Stream, self.Event, self.CUDAGraph = Stream, Event, CUDAGraph
        self.current = Stream()

    def advance(self):
        """Let one stream run as far as it can."""
        stream = self.random.choice(self.streams)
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

    def current_stream(self):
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
        for module in (engine, pipeline, sweeps, workspace):
            monkeypatch.setattr(module, "cuda", self)
        pipeline._shared_by_engines.cache_clear()

    def wait_after_calls(self, monkeypatch):
        """As reading a result on a GPU does."""
        call = pipeline.Pipeline.__call__

        def waited(*args):
            result = call(*args)
            self.finish_current_stream()
            return result

        monkeypatch.setattr(pipeline.Pipeline, "__call__", waited)
