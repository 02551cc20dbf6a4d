"""TensorBoard logs.

They are written by the caller's thread. `SummaryWriter` uses one of its own, where a full disk
shows as a stray traceback instead of an error that stops the run.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


@contextmanager
def event_log(folder: Path, start: int) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """Yield `write(step, scalars)`. What an earlier invocation logged after `start` is hidden."""
    folder.mkdir(exist_ok=True)
    path = folder / f"events.out.tfevents.{time.time_ns()}"
    with path.open("wb", buffering=0) as file:
        records = RecordWriter(file)

        def record(**fields: Any) -> None:
            try:
                records.write(Event(wall_time=time.time(), **fields).SerializeToString())
            except OSError as error:
                raise OSError(
                    f"cannot write {path}: {error.strerror}. The last checkpoint is intact"
                ) from None

        def write(step: int, scalars: dict[str, float]) -> None:
            values = [Summary.Value(tag=tag, simple_value=x) for tag, x in scalars.items()]
            record(step=step, summary=Summary(value=values))

        record(file_version="brain.Event:2")
        record(step=start + 1, session_log=SessionLog(status=SessionLog.START))
        yield write
