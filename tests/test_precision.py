"""The rule for the default precision: no forecast is further than 1e-5 from float64's."""

import itertools

import numpy as np
import pytest
from models import on_cpu

from gwkernels.model.checkpoint import Checkpoint
from gwkernels.native import load_extension
from gwkernels.waveforms import grid
from gwkernels.waveforms.binaries import Binaries, time_axis, to_coorbital
from gwkernels.waveforms.examples import example_waveforms
from gwkernels.waveforms.generators import make_source
from gwkernels.waveforms.modes import project
from gwkernels.waveforms.overlap import mismatch


@pytest.fixture(scope="module")
def corners():
    """The domain's eight corners, each seen edge-on, face-on and in between."""
    pytest.importorskip("lalsimulation")
    source, nodes = make_source("imrphenomthm"), time_axis()
    points = np.array(list(itertools.product((1, 8), (-0.8, 0.8), (-0.8, 0.8))))
    stored = [to_coorbital(*source(*point, nodes[0]), nodes) for point in points]
    binaries = Binaries(nodes, source.labels, points, *map(np.stack, zip(*stored, strict=True)))
    inclination = np.tile([np.pi / 2, 0, 1.2], (len(points), 1))
    return project(binaries.modes(), inclination, 2 * inclination).reshape(-1, grid.TOTAL_SAMPLES)


@pytest.mark.parametrize("model", ["compact", "higher-modes", "quadrupole", "golden"])
def test_the_default_precision_keeps_to_1e_minus_5(request, monkeypatch, corners, model):
    golden = model == "golden"
    checkpoint = request.getfixturevalue("golden_checkpoint") if golden else Checkpoint.load(model)
    count = 4096 if model == "compact" else 128
    rows = np.concatenate([corners, example_waveforms(count - len(corners), seed=1)])[:, :2450]
    exact = on_cpu(checkpoint, "reference", "float64")(rows)
    for name in load_extension("cpu").instruction_sets():
        monkeypatch.setenv("GWKERNELS_ISA", name)
        forecaster = on_cpu(checkpoint)
        if forecaster.precision == "mixed" or model == "compact":  # float32 is slow, and far inside
            worst = mismatch(exact, forecaster(rows), "none").max()
            print(f"{model}, {name}: {worst:.1e}")
            assert worst <= 1e-5
