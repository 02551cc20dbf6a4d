"""Which binaries a dataset holds: rows of (mass ratio, heavier spin, lighter spin)."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from gwkernels.waveforms.grid import MAX_MASS_RATIO, MAX_SPIN

_LOW = np.array([1.0, -MAX_SPIN, -MAX_SPIN])
_HIGH = np.array([MAX_MASS_RATIO, MAX_SPIN, MAX_SPIN])

# The papers' training steps in mass ratio and spin. Validation and test points alternate between
# those points.
_PAPER_STEPS = {"2025": (0.1, 0.02, 0.02), "2022": (0.08, 0.012, 0.012)}
# Each split's first point and its stride, in training steps.
_SPLITS = {"train": (0.0, 1), "validation": (0.5, 2), "test": (1.5, 2)}

_EQUAL_MASS_STRIDE = 32
# `sobol-faces` is 1 / (1 - this) times denser than uniform at each face of the domain.
_FACE_PULL = 0.7

SOBOL = ("sobol", "sobol-faces", "sobol-corners")
SAMPLINGS = (*SOBOL, *(f"{paper}-{split}" for paper in _PAPER_STEPS for split in _SPLITS))


def _paper_grid(paper: str, split: str) -> NDArray[np.float64]:
    first, stride = _SPLITS[split]
    axes = [
        np.minimum(np.arange(low + first * step, high + step / 100, stride * step), high)
        for low, high, step in zip(_LOW, _HIGH, _PAPER_STEPS[paper], strict=True)
    ]
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 3)


def _sobol(sampling: str, count: int, seed: int) -> NDArray[np.float64]:
    from scipy.stats import qmc

    unit = qmc.Sobol(4, rng=seed).random_base2((count - 1).bit_length())[:count]
    unit, equal_mass = unit[:, :3], unit[:, 3] < 1 / _EQUAL_MASS_STRIDE
    if sampling == "sobol-faces":
        unit = unit - _FACE_PULL * np.sin(2 * np.pi * unit) / (2 * np.pi)
    if sampling != "sobol":
        unit[equal_mass, 0] = 0.0
    if sampling == "sobol-corners":
        corners = np.array(list(product((0.0, 1.0), repeat=3)))
        unit = np.concatenate([corners, unit])[:count]
    parameters: NDArray[np.float64] = _LOW + unit * (_HIGH - _LOW)
    return parameters


def sample(sampling: str, count: int | None, seed: int) -> NDArray[np.float64]:
    """Return (binaries, 3) parameters. A larger `count` begins with the same rows.

    A paper's grid is shuffled, so that every shard spans the domain; `count=None` takes all of it.
    """
    if sampling not in SAMPLINGS:
        raise ValueError(f"unknown sampling {sampling!r}: choose from {', '.join(SAMPLINGS)}")
    if sampling in SOBOL:
        if count is None:
            raise ValueError(f"the sampling {sampling} needs a count")
        return _sobol(sampling, count, seed)
    points = _paper_grid(*sampling.split("-"))
    if count is not None and count > len(points):
        raise ValueError(
            f"the grid {sampling} has {len(points)} binaries, fewer than the {count} asked for"
        )
    return np.random.default_rng(seed).permutation(points)[:count]
