"""The overlap of many forecasts. The slow row is the size of the 2025 paper's test set."""

import pytest
import torch

from gwkernels import Forecaster
from gwkernels.waveforms import grid
from gwkernels.waveforms.examples import example_waveforms
from gwkernels.waveforms.overlap import MAXIMISE, overlap

DISTINCT = 1000


@pytest.fixture(scope="module")
def pairs():
    strain = torch.from_numpy(example_waveforms(DISTINCT))
    inspiral, truth = strain.tensor_split([grid.INPUT_SAMPLES], 1)
    return truth, Forecaster.load()(inspiral)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("rows", "maximise"),
    [*((40_000, x) for x in MAXIMISE), pytest.param(840_000, "time", marks=pytest.mark.slow)],
)
def test_overlap(measure, pairs, device, rows, maximise):
    truth, forecast = (x.to(device).repeat(rows // DISTINCT, 1) for x in pairs)

    def work():
        return overlap(truth, forecast, maximise).cpu()

    assert work().median() > 0.99
    measure(work, group=f"overlap, maximise={maximise}, {rows:,} forecasts, {device}", rows=rows)
