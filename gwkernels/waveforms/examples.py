"""Built-in example waveforms: SEOBNRv5HM binaries that no shipped model was trained on."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gwkernels.waveforms import grid
from gwkernels.waveforms.modes import project, random_orientations
from gwkernels.waveforms.shards import read_shard

EXAMPLES = Path(__file__).with_name("examples.h5")


def example_waveforms(count: int, seed: int = 0) -> NDArray[np.complex64]:
    """Return (count, 2565) distinct waveforms: the input samples, then the true merger.

    Row i is binary i modulo 32 of `EXAMPLES`, seen from a random direction. A larger count begins
    with the same rows.
    """
    binaries = read_shard(EXAMPLES)[:count]
    inclination, azimuth = random_orientations(np.random.default_rng(seed), count)
    modes = binaries.modes()
    waveforms = np.empty((count, grid.TOTAL_SAMPLES), dtype=np.complex64)
    for binary in range(len(binaries)):
        rows = slice(binary, None, len(binaries))
        own = {label: mode[binary] for label, mode in modes.items()}
        project(own, inclination[rows], azimuth[rows], out=waveforms[rows])
    return waveforms
