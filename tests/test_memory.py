"""What the models of strain are given of a simulation's m = 0 modes."""

import numpy as np
import pytest
import torch
from generic_binaries import binaries
from hypothesis import given
from hypothesis import strategies as st

from gwkernels.waveforms.examples import EXAMPLES
from gwkernels.waveforms.modes import labels_up_to, project, stacked
from gwkernels.waveforms.readers import Simulation
from gwkernels.waveforms.rotations import about_vector, turn_modes
from gwkernels.waveforms.shards import read_shard

TIMES = np.arange(-1100.0, 95.0)


def with_memory(modes):
    """It grows with the radiated energy, to a fifth of the peak."""
    energy = np.cumsum(sum(abs(np.gradient(mode)) ** 2 for mode in modes.values()))
    size = np.sqrt(sum(abs(mode) ** 2 for mode in modes.values()).max() / 2)
    return modes | {(2, 0): modes.get((2, 0), 0j) + 0.2 * size * (1 + energy / energy[-1])}


def error(modes, end):
    """Of the strain, over the last 200 M of a run that stops at `end`."""
    kept = end >= TIMES
    run = Simulation(TIMES[kept], {k: x[kept] for k, x in with_memory(modes).items()})
    ours, truth = run.waveform(1.2, 0.4).strain[-200:], project(modes, 1.2, 0.4)[kept][-200:]
    return np.sum(abs(ours - truth) ** 2) / np.sum(abs(truth) ** 2) / 2


@given(tilt=st.floats(0, 1.2), end=st.sampled_from([-300, -100, 95]))
def test_a_tilted_orbit_keeps_its_strain_and_loses_its_memory(tilt, end):
    upright = stacked({k: x[0] for k, x in read_shard(EXAMPLES)[:1].modes(TIMES).items()}, 5)
    turned = turn_modes(about_vector(torch.tensor([tilt, 0, 0])), torch.from_numpy(upright))
    assert error(dict(zip(labels_up_to(5), turned.numpy().T, strict=True)), end) < 2e-4


@pytest.mark.parametrize("source", ["seobnrv5phm", "nrsur7dq2"])
def test_a_precessing_orbit_does_too(source):
    stored = binaries(source)
    for row in range(len(stored)):
        assert error({k: x[row] for k, x in stored.modes(TIMES).items()}, 95) < 1e-3


def test_an_upright_orbit_loses_its_m_0_modes_whole():
    modes = {k: x[0] for k, x in read_shard(EXAMPLES)[:1].modes(TIMES).items()}
    modes |= {(ell, -m): (-1) ** ell * x.conj() for (ell, m), x in modes.items()}
    assert Simulation(TIMES, with_memory(modes)).oscillating.keys() == modes.keys()
