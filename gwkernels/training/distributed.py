"""Training in one process, or in one rank of a `torchrun` job."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

# Imported after a job is joined, this would hold on to the default group. Gloo's threads would then
# outlive the job, and abort the process if they free the last gather while Python is ending.
import torch.distributed.nn.functional
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gwkernels.devices import CPU


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    def replicate(self, module: nn.Module) -> nn.Module:
        """Wrap a module so that its gradients are averaged: by NCCL on GPUs, and Gloo on CPUs."""
        if self.size == 1:
            return module
        # Its own group, so that it does not keep the default one alive.
        group = dist.new_group(backend="nccl" if self.device.type == "cuda" else "gloo")
        return DistributedDataParallel(module, process_group=group)

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values


ALONE = World(CPU)
