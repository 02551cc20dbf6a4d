"""Train a network of `Forecaster.complete`. The constants here are the shipped weights' recipe."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gwkernels.cli import progress
from gwkernels.forecasting.completion.bridge import OUTPUTS
from gwkernels.forecasting.completion.chirp import Array
from gwkernels.forecasting.completion.estimate import identity
from gwkernels.forecasting.completion.network import Network
from gwkernels.forecasting.forecaster import Forecaster
from gwkernels.training.completion import bridge, mismatch
from gwkernels.training.completion.fitting import fit_network
from gwkernels.training.recipe import Optimizer
from gwkernels.waveforms.shards import read_dataset, read_headers

ROWS = 32
"""Examples are made this many at a time, with one cut."""
ROUGH_SHARE = 0.55
"""Of the main dataset's examples. The other generator's stay as they are, so that a simulation,
which is like neither, is taken for the main one."""


def draw(
    make: Callable[..., tuple[Array, ...]], datasets: list[Path], counts: list[int]
) -> list[Array]:
    """The joined fields of `counts` examples from the main dataset and from the other."""
    rng, drawn = np.random.default_rng(0), []
    with progress("examples", sum(counts), "example") as advance:
        for dataset, count, rough in zip(datasets, counts, (ROUGH_SHARE, 0), strict=True):
            binaries = read_dataset(dataset)
            for _ in range(0, count, ROWS):
                drawn.append(make(binaries[rng.integers(len(binaries), size=ROWS)], rng, rough))
                advance(ROWS)
    return [np.concatenate(field) for field in zip(*drawn, strict=True)]


def train_bridge(datasets: list[Path], scale: float, trained_on: dict[str, Any]) -> Network:
    counts = [round(scale * count) for count in (340_000, 60_000)]
    examples = bridge.Examples(*draw(bridge.draw_examples, datasets, counts))
    loss, sizes = bridge.bridge_loss(examples), [96, 96, 96, OUTPUTS]
    steps, options = round(scale * 50_000), Optimizer(rate=8e-3, weight_decay=0.002)
    return fit_network(examples.features, sizes, loss, steps, options, trained_on)


def train_mismatch(datasets: list[Path], scale: float, trained_on: dict[str, Any]) -> Network:
    forecaster = Forecaster.load("compact")
    make = partial(mismatch.draw_examples, forecaster)
    counts = [round(scale * count) for count in (70_000, 30_000)]
    examples = mismatch.Examples(*draw(make, datasets, counts))
    loss, trained_on = (
        mismatch.mismatch_loss(examples),
        trained_on | {"forecaster": identity(forecaster)},
    )
    steps, options = round(scale * 5000), Optimizer(rate=5e-3, weight_decay=0.05)
    return fit_network(examples.features, [48, 48, 48, 1], loss, steps, options, trained_on)


def main(argv: list[str]) -> None:
    trainers = {"bridge": train_bridge, "mismatch": train_mismatch}
    parser = argparse.ArgumentParser("python -m gwkernels.training.completion", description=__doc__)
    parser.add_argument(
        "network", choices=trainers, help="mismatch learns the shipped bridge's errors"
    )
    parser.add_argument("main", type=Path, help="a dataset from the generator that compact learned")
    parser.add_argument("other", type=Path, help="a dataset from another generator")
    parser.add_argument("output", type=Path, help="the .safetensors file to write")
    parser.add_argument("--scale", type=float, default=1.0, help="of the examples and the steps")
    args = parser.parse_args(argv)
    datasets = [args.main, args.other]
    provenance = {"datasets": [read_headers(dataset)[0].provenance for dataset in datasets]}
    trainers[args.network](datasets, args.scale, provenance).save(args.output)


if __name__ == "__main__":
    main(sys.argv[1:])
