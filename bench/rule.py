"""The worst mismatch of a model's default precision against float64, over many rows.

Binaries are seen from seeded random directions, every eighth edge-on. The native float32 engine
finds the worst rows, and the float64 reference scores them. The exit status is 1 beyond 5e-6.
With `--refusals`, it instead makes the plain call on those rows, which must refuse none.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch

from gwkernels import Forecaster
from gwkernels.engines.rule import ALLOWED, RULE
from gwkernels.model.presets import PRESETS
from gwkernels.waveforms.examples import EXAMPLES
from gwkernels.waveforms.modes import project, random_orientations
from gwkernels.waveforms.overlap import mismatch
from gwkernels.waveforms.shards import read_dataset

BLOCK = 1024
RESCORED = 8


def blocks(dataset, config, count, rng):
    """Up to BLOCK rows at a time, from each binary in turn."""
    binaries, times = read_dataset(dataset), config.times[: config.input_length]
    times, each = times[times >= binaries.times[0]], min(BLOCK, -(-count // len(binaries)))
    together = BLOCK // each
    for first in range(0, count, together * each):
        chosen = np.arange(first // each, first // each + together) % len(binaries)
        inclination, azimuth = random_orientations(rng, together * each)
        inclination[::8] = np.pi / 2
        angles = (x.reshape(together, each) for x in (inclination, azimuth))
        strain = project(binaries[chosen].modes(times), *angles).reshape(-1, len(times))
        yield strain[: count - first]


def refusals(args):
    forecaster, rng = Forecaster.load(args.model, args.device), np.random.default_rng(args.seed)
    rows = refused = 0
    for dataset in args.data:
        for block in blocks(dataset, PRESETS["compact"], -(-args.rows // len(args.data)), rng):
            rows += len(block)
            try:
                forecaster(block)
            except ValueError as error:
                refused += 1
                print(error)
    print(f"{rows:,} rows: {refused} calls were refused")
    return int(refused > 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a preset or a checkpoint")
    parser.add_argument("--data", type=Path, nargs="+", default=[EXAMPLES], help="datasets")
    parser.add_argument("--rows", type=int, default=100_000, help="shared among the datasets")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--refusals", action="store_true")
    args = parser.parse_args()
    if args.refusals:
        return refusals(args)
    mixed, single, exact = (
        Forecaster.load(args.model, args.device, *how)
        for how in (("native", "mixed"), ("native", "float32"), ("reference", "float64"))
    )
    print(mixed.engine.description)
    rng, worst = np.random.default_rng(args.seed), []
    for dataset in args.data:
        errors, suspects = [], []
        for rows in blocks(dataset, mixed.config, -(-args.rows // len(args.data)), rng):
            forecast = mixed(rows, strict=False)
            error = mismatch(single(rows, strict=False).astype(complex), forecast).numpy()
            errors.append(error)
            top = error.argsort()[-RESCORED:]
            suspects += zip(error[top], rows[top], forecast[top], strict=True)
            suspects = sorted(suspects, key=lambda suspect: suspect[0])[-RESCORED:]
        _, rows, forecast = map(np.stack, zip(*suspects, strict=True))
        worst.append(mismatch(exact(rows.astype(complex), strict=False), forecast).max())
        errors = np.concatenate(errors)
        median, high = np.quantile(errors, [0.5, 0.999])
        print(
            f"{dataset.name}: {len(errors):,} rows, median {median:.1e}, 99.9% under {high:.1e}, "
            f"worst {worst[-1]:.1e}, a margin of {RULE / worst[-1]:.1f}"
        )
    return int(not torch.stack(worst).max() <= ALLOWED)


if __name__ == "__main__":
    sys.exit(main())
