"""What the GPU benchmarks share. Under Triton's interpreter they are a rehearsal: the same code on
the CPU with small models and batches, whose times mean nothing."""

import os
import timeit
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend

from gwkernels.model.checkpoint import Checkpoint
from gwkernels.waveforms.examples import example_waveforms

REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if REHEARSAL else "cuda"
MARKS = [] if REHEARSAL else [pytest.mark.gpu]
BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    **({} if REHEARSAL else {"cuDNN": SDPBackend.CUDNN_ATTENTION}),
    **({} if REHEARSAL else {"efficient": SDPBackend.EFFICIENT_ATTENTION}),
}
EXPS_PER_CYCLE = 16  # of one SM
DISTINCT = 2 if REHEARSAL else 128

if REHEARSAL:
    torch.cuda.current_stream = lambda: SimpleNamespace(cuda_stream=0)


def size(full, rehearsed=2):
    return rehearsed if REHEARSAL else full


@cache
def checkpoint(model):
    if REHEARSAL:
        from gpu_cases import CONFIGS, sharp_checkpoint

        names = {"compact": "patches", "higher-modes": "samples", "quadrupole": "real"}
        return sharp_checkpoint(CONFIGS[names[model]])
    return Checkpoint.load(model)


@cache
def inspirals(model, batch):
    length = checkpoint(model).config.input_length
    distinct = torch.from_numpy(example_waveforms(DISTINCT, 7))[:, 2450 - length : 2450]
    return distinct.to(DEVICE)[torch.arange(batch) % DISTINCT]


def finished(work):
    """`work`, and the wait for the card."""

    def run():
        work()
        if not REHEARSAL:
            torch.cuda.synchronize()

    return run


def best_time(work):
    return min(timeit.repeat(finished(work), number=1, repeat=size(3, 1)))


def peak_bytes(work):
    """On the card, beyond what is there already."""
    if REHEARSAL:
        return 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def exp_bound(scores):
    """Seconds, at the card's highest clock."""
    if REHEARSAL:
        return None
    card = torch.cuda.get_device_properties()
    return scores / (EXPS_PER_CYCLE * card.multi_processor_count * card.clock_rate * 1e3)


def encoder_scores(config):
    return config.encoder_layers * config.heads * config.encoder_tokens**2
