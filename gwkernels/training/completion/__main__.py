"""Train a network of `Forecaster.complete`. The constants here are the shipped weights' recipe."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gwkernels.cli import Report, execute, progress
from gwkernels.files import atomic_path
from gwkernels.forecasting.completion.bridge import OUTPUTS
from gwkernels.forecasting.completion.chirp import Array
from gwkernels.forecasting.completion.estimate import identity
from gwkernels.forecasting.completion.network import Network
from gwkernels.forecasting.forecaster import Forecaster
from gwkernels.training.completion import bridge, mismatch
from gwkernels.training.completion.fitting import fit_network
from gwkernels.training.completion.views import beyond_domain
from gwkernels.training.recipe import Optimizer
from gwkernels.waveforms.binaries import Binaries
from gwkernels.waveforms.shards import read_dataset, read_headers

ROWS = 32
"""Examples are made this many at a time, with one cut."""
ROUGH_SHARE = 0.55
"""Of the main dataset's examples. The other generator's stay as they are, so that a simulation,
which is like neither, is taken for the main one."""
MISMATCH_ROUGH_SHARE = 0.35


def draw(
    make: Callable[..., tuple[Array, ...]], mix: list[tuple[Binaries, float, float]]
) -> list[Array]:
    """The joined fields of examples. `mix` holds binaries, a count, and the rough share of it."""
    rng, drawn = np.random.default_rng(0), []
    with progress("examples", round(sum(count for _, count, _ in mix)), "example") as advance:
        for binaries, count, rough in mix:
            for _ in range(0, round(count), ROWS):
                drawn.append(make(binaries[rng.integers(len(binaries), size=ROWS)], rng, rough))
                advance(ROWS)
    return [np.concatenate(field) for field in zip(*drawn, strict=True)]


def train_bridge(
    main: Binaries, other: Binaries, scale: float, trained_on: dict[str, Any]
) -> Network:
    mix = [(main, scale * 340_000, ROUGH_SHARE), (other, scale * 60_000, 0)]
    examples = bridge.Examples(*draw(bridge.draw_examples, mix))
    loss, sizes = bridge.bridge_loss(examples), [96, 96, 96, OUTPUTS]
    steps, options = round(scale * 50_000), Optimizer(rate=8e-3, weight_decay=0.002)
    return fit_network(examples.features, sizes, loss, steps, options, trained_on)


def train_mismatch(
    main: Binaries, other: Binaries, scale: float, trained_on: dict[str, Any]
) -> Network:
    forecaster = Forecaster.load("compact")
    beyond = beyond_domain(round(scale * 1000), np.random.default_rng(0))
    mix = [
        (main, scale * 45_000, MISMATCH_ROUGH_SHARE),
        (other, scale * 18_000, 0),
        (beyond, scale * 8_000, MISMATCH_ROUGH_SHARE),
    ]
    examples = mismatch.Examples(*draw(partial(mismatch.draw_examples, forecaster), mix))
    loss, sizes = mismatch.mismatch_loss(examples), [64, 64, 64, 1]
    steps, options = round(scale * 4000), Optimizer(rate=5e-3, weight_decay=0.05)
    trained_on = trained_on | {"forecaster": identity(forecaster)}
    return fit_network(examples.features, sizes, loss, steps, options, trained_on)


TRAINERS = {"bridge": train_bridge, "mismatch": train_mismatch}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "network", choices=TRAINERS, help="mismatch learns the shipped bridge's errors"
    )
    parser.add_argument("main", type=Path, help="a dataset from the generator that compact learned")
    parser.add_argument("other", type=Path, help="a dataset from another generator")
    parser.add_argument("output", type=Path, help="the .safetensors file to write")
    parser.add_argument("--scale", type=float, default=1.0, help="of the examples and the steps")


def run(args: argparse.Namespace) -> Report:
    if not args.scale > 0:
        raise ValueError(f"--scale must be positive, got {args.scale}")
    datasets = [args.main, args.other]
    provenance = {"datasets": [read_headers(dataset)[0].provenance for dataset in datasets]}
    binaries, others = map(read_dataset, datasets)
    with atomic_path(args.output) as scratch:  # a bad path shows before the training
        TRAINERS[args.network](binaries, others, args.scale, provenance).save(scratch)
    return Report({"network": str(args.output)}, f"network: {args.output}")


if __name__ == "__main__":
    sys.exit(execute("training.completion.__main__"))
