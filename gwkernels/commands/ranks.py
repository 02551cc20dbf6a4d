"""Joining a `torchrun` job, and splitting rows over its ranks."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gwkernels.training.distributed import World


@dataclass(frozen=True)
class Ranks:
    """The default is a process on its own."""

    rank: int = 0
    size: int = 1

    def device(self, asked: str | None) -> str | None:
        """Make this rank's own GPU the current one, which None and "cuda" then stand for."""
        import torch

        if self.size > 1 and asked in (None, "cuda") and torch.cuda.is_available():
            own, count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
            if own >= count:
                raise ValueError(
                    f"local rank {own} has no GPU of its own: torch sees {count} CUDA devices. "
                    "Start fewer ranks, or use --device cpu."
                )
            torch.cuda.set_device(own)
        return asked

    def map[T](self, work: Callable[[range], T], count: int, most: int) -> Iterator[T]:
        """Deal out `count` rows in turn, in parts of at most `most`. Every rank must run this out.

        The first rank yields all results in input order, and the others yield nothing.
        """
        import torch.distributed as dist

        step = [max(1, min(most, -(-count // self.size)))]
        if self.size > 1:  # ranks on unlike cards may have come to different sizes
            _exchange(dist.broadcast_object_list, step, 0)
        for index, first in enumerate(range(0, count, step[0])):
            owner = index % self.size
            if owner == self.rank:
                result = work(range(first, min(first + step[0], count)))
                if owner == 0:
                    yield result
                else:
                    _exchange(dist.send_object_list, [result], 0)
            elif self.rank == 0:
                yield _exchange(dist.recv_object_list, [None], owner)


def _exchange(operation: Callable[..., object], box: list[Any], peer: int) -> Any:
    """A rank that fails says why and leaves, which closes its connections and frees the others."""
    try:
        operation(box, peer)
    except RuntimeError:
        raise ConnectionError("another rank has stopped: see its message") from None
    return box[0]


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    """Join torchrun's job, if there is one. Results travel between hosts' memories, by Gloo."""
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks()
        return
    import torch.distributed as dist

    dist.init_process_group("gloo")
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()


@contextmanager
def join_world(device: str | None) -> Iterator["World"]:
    """The same, for training. Each rank takes its own GPU."""
    import torch

    from gwkernels.engines import resolve_device
    from gwkernels.training.distributed import World  # which must precede the job

    with join_ranks() as ranks:
        chosen = resolve_device(ranks.device(device))
        if chosen.type == "cuda":
            torch.cuda.set_device(chosen)
        yield World(chosen, ranks.rank, ranks.size)
