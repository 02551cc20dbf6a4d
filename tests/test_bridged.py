"""A bridge on the grid: the plain call, `predict` and a batch file."""

import h5py
import numpy as np
import pytest
import torch
from generic_binaries import binaries
from hypothesis import given
from hypothesis import strategies as st

from gwkernels import Forecaster
from gwkernels.commands.cli import execute
from gwkernels.forecasting import bridged
from gwkernels.forecasting.judgement import blunders
from gwkernels.waveforms import grid
from gwkernels.waveforms.examples import EXAMPLES, example_waveforms
from gwkernels.waveforms.modes import project, random_orientations
from gwkernels.waveforms.overlap import mismatch
from gwkernels.waveforms.shards import read_shard

INSPIRALS, MERGERS = np.split(example_waveforms(32), [grid.INPUT_SAMPLES], 1)


@pytest.fixture(scope="module")
def bridge():
    return Forecaster.load("bridge", "cpu")


def test_aligned_binaries_are_forecast_within_their_estimates(bridge):
    result = bridge.predict(INSPIRALS)
    errors = mismatch(MERGERS, result.forecast, "time").numpy()
    assert (
        errors.mean() < mismatch(MERGERS, Forecaster.load(device="cpu")(INSPIRALS), "time").mean()
    )
    assert result.in_domain.all()
    assert np.mean(errors < result.estimated_mismatch) >= 0.9
    assert np.median(result.estimated_mismatch) < 1e-3
    np.testing.assert_array_equal(bridge(INSPIRALS), result.forecast)


@pytest.mark.parametrize("source", ["seobnrv5phm", "seobnrv5ehm", "nrsur7dq2"])
def test_generic_binaries_are_forecast_from_a_short_input(bridge, source):
    angles = random_orientations(np.random.default_rng(0), 4, 8)
    strain = project(binaries(source).modes(grid.TIMES[-615:]), *angles)
    result = bridge.predict(strain[..., :500])
    errors = mismatch(strain[..., 500:], result.forecast, "time").numpy()
    assert np.median(errors) < 2e-3
    assert np.mean(errors < result.estimated_mismatch) >= 0.9


@given(st.floats(-20, 20), st.floats(0, 6.3), st.booleans(), st.floats(0, 3))
def test_symmetries_and_an_offset(bridge, decades, angle, mirrored, offset):
    def change(x):
        return 10**decades * np.exp(1j * angle) * (x.conj() if mirrored else x)

    rows = INSPIRALS[:3].astype(complex)
    changed = bridge(change(rows + offset)) - change(offset + 0j * MERGERS[:3].astype(complex))
    assert mismatch(change(bridge(rows)), changed).max() < 1e-5


def test_shapes_and_types_come_back_in_kind(bridge, monkeypatch):
    whole = bridge(INSPIRALS[:6])
    monkeypatch.setattr(bridged, "_ROWS", 4)
    result = bridge.predict(torch.from_numpy(INSPIRALS[:6]).view(2, 3, -1))
    assert (result.forecast.dtype, result.reason.shape) == (torch.complex64, (2, 3))
    assert mismatch(whole, result.forecast.flatten(0, 1)).max() < 1e-7
    assert bridge.predict(INSPIRALS[0]).in_domain is True
    assert bridge(INSPIRALS[:0].astype(complex)).shape == (0, 115)
    assert bridge(INSPIRALS[0].astype(complex)).dtype == complex


@pytest.mark.parametrize("late", [-20, -10, -4, 4, 10, 20])
def test_a_row_off_the_grid_is_no_blunder(bridge, late):
    angles = random_orientations(np.random.default_rng(0), 32, 1)
    strain = project(read_shard(EXAMPLES).modes(grid.TIMES + late), *angles)[:, 0]
    result = bridge.predict(strain[:, :-115])
    errors = mismatch(strain[:, -115:], result.forecast, "time").numpy()
    assert np.median(errors) > 0.01
    assert not blunders(result.estimated_mismatch, errors).any()
    assert np.mean(errors < result.estimated_mismatch) >= 0.8


def test_bad_rows_are_marked_or_named(bridge):
    rows = INSPIRALS[:4].copy()
    rows[1, -9], rows[2] = np.nan, 0
    rows[3] = np.random.default_rng(0).normal(size=rows.shape[1])
    result = bridge.predict(rows)
    assert result.in_domain.tolist() == [True, False, False, False]
    assert np.isfinite(result.forecast).all(1).tolist() == [True, False, False, True]
    assert np.isnan(bridge.predict(rows[1]).forecast).all()
    with pytest.raises(ValueError, match=r"row 1: NaN.*row 2: .* all zeros"):
        bridge(rows, strict=False)
    with pytest.raises(ValueError, match="refused row 1: "):
        bridge(rows[::3])
    assert np.isfinite(bridge(rows[::3], strict=False)).all()
    with pytest.raises(ValueError, match="refused rows 0, 1"):
        bridge(example_waveforms(2))


def test_what_needs_a_decoder_is_refused(bridge):
    with pytest.raises(ValueError, match="no decoder"):
        bridge(INSPIRALS, MERGERS[:, :10])
    with pytest.raises(ValueError, match="no gradient"):
        bridge(torch.from_numpy(INSPIRALS).requires_grad_())
    with pytest.raises(ValueError, match="no module"):
        bridge.module()
    with pytest.raises(ValueError, match="n >= 301"):
        bridge(INSPIRALS[:, -300:])


def test_the_command_takes_a_batch_file(bridge, tmp_path):
    rows = INSPIRALS[:4].copy()
    rows[1, -1], rows[2] = np.inf, 0
    np.save(tmp_path / "in.npy", rows)
    files = "--output", tmp_path / "out.h5", "--plot", tmp_path / "out.png"
    arguments = tmp_path / "in.npy", "--model", "bridge", "--device", "cpu", *files
    assert execute("forecast", list(map(str, arguments))) == 0
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["refusal"][:].tolist() == [0, 1, 2, 0]
        np.testing.assert_array_equal(file["times"], grid.TIMES[-115:])
        assert mismatch(file["forecast"][::3], bridge(rows[::3])).max() < 1e-7
