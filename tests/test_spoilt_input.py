"""Input that could give a confident wrong forecast gets a right one, or a refusal by cause."""

import numpy as np
import pytest
import torch

from gwkernels import Forecaster
from gwkernels.commands.cli import execute
from gwkernels.forecasting.judgement import blunders
from gwkernels.waveforms import grid
from gwkernels.waveforms.examples import EXAMPLES, example_waveforms
from gwkernels.waveforms.modes import project
from gwkernels.waveforms.overlap import mismatch
from gwkernels.waveforms.shards import read_shard

WAVEFORMS = example_waveforms(32).astype(complex)
INSPIRALS = WAVEFORMS[:, : grid.INPUT_SAMPLES]
BINARIES = read_shard(EXAMPLES)
BLUNDER = 0.03


@pytest.fixture(scope="module")
def forecaster():
    return Forecaster.load("compact", "cpu")


def until(cut):
    kept = cut >= grid.TIMES
    return grid.TIMES[kept], WAVEFORMS[:, kept]


def errors(result, cut):
    """Against the examples' own mergers, after `cut`."""
    after = np.flatnonzero((cut < grid.TIMES) & (grid.TIMES < 90))
    return mismatch(WAVEFORMS[:, after], result.strain[:, after], "time").numpy()


def assert_same(result, clean, first=0):
    count = len(clean.times)
    np.testing.assert_array_equal(result.peak_time, clean.peak_time)
    np.testing.assert_array_equal(result.estimated_mismatch, clean.estimated_mismatch)
    np.testing.assert_allclose(result.times[first : first + count], clean.times)
    np.testing.assert_allclose(result.strain[..., first : first + count], clean.strain, atol=1e-9)


@pytest.mark.parametrize(("cut", "zeros"), [(-200, 1), (-200, 30), (-200, 900), (-36, 3)])
def test_zeros_after_the_inspiral_are_as_none(forecaster, cut, zeros):
    times, strain = until(cut)
    longer = times[0] + grid.STEP * np.arange(len(times) + zeros)
    result = forecaster.complete(longer, np.pad(strain[:4], [(0, 0), (0, zeros)]))
    assert_same(result, forecaster.complete(times, strain[:4]))
    assert np.isnan(result.mismatch).all()


def test_each_row_of_a_padded_batch_has_its_own_end(forecaster):
    times, strain = until(-100)
    ends = [len(times), len(times) - 40, len(times) - 7]
    padded = np.stack([np.pad(strain[0, :n], (0, len(times) - n), "edge") for n in ends])
    result = forecaster.complete(times, padded)
    assert result.cut_time.tolist() == [-100, -182, -116]
    assert abs(result.peak_time).max() < 2


def test_zeros_before_the_signal_are_no_input(forecaster):
    times, strain = until(-200)
    signal = times > -1500
    result = forecaster.complete(times, strain[0] * signal)
    assert_same(result, forecaster.complete(times[signal], strain[0, signal]), np.sum(~signal))
    with pytest.raises(ValueError, match=r"too short: it has 49\d M"):
        forecaster.complete(times, strain[0] * (times > -700))


def test_padded_modes_are_as_without():
    times, model = np.arange(-1000.0, -200), Forecaster.load("modes", "cpu")
    modes = {label: mode[3] for label, mode in BINARIES.modes(times).items()}
    clean = model.complete(times, modes)
    result = model.complete(np.arange(-1020.0, -180), {k: np.pad(x, 20) for k, x in modes.items()})
    assert (result.peak_time, result.cut_time) == (clean.peak_time, clean.cut_time)
    np.testing.assert_allclose(result.modes[2, 2][20:], clean.modes[2, 2], atol=1e-9)


def tapers():
    def hann(count):
        return lambda x: x * np.append(np.ones(len(x) - count), np.hanning(2 * count)[count:])

    def by_pycbc(values):
        series = pytest.importorskip("pycbc.types").TimeSeries(values, delta_t=1)
        return series.taper_timeseries("end").numpy()

    def by_gwpy(values):
        return pytest.importorskip("gwpy.timeseries").TimeSeries(values).taper("right").value

    return {**{f"{2 * n} M": hann(n) for n in (5, 20, 60, 160)}, "pycbc": by_pycbc, "gwpy": by_gwpy}


@pytest.mark.parametrize("taper", tapers().values(), ids=tapers())
def test_a_taper_is_refused_as_one(forecaster, taper):
    times, strain = until(-150)
    tapered = np.array([taper(x.real.copy()) + 1j * taper(x.imag.copy()) for x in strain])
    result = forecaster.complete(times, tapered, strict=False)
    assert np.mean(["tapered" in reason for reason in result.reason]) >= 0.9
    assert (errors(result, -150)[result.in_domain] < BLUNDER).all()


@pytest.mark.parametrize("cut", [-40, -20, -4])
@pytest.mark.parametrize("width", ["10 M", "40 M"])
def test_a_taper_after_the_networks_window_is_no_blunder(forecaster, width, cut):
    times, strain = until(cut)
    assert forecaster.complete(times, strain).in_domain.all()
    result = forecaster.complete(times, np.array(list(map(tapers()[width], strain))), strict=False)
    assert np.mean(["tapered" in reason for reason in result.reason]) >= 0.7
    assert not blunders(result.estimated_mismatch, errors(result, cut)).any()


@pytest.mark.parametrize("kind", ["news", "psi4", "lone (3,2)"])
def test_what_is_not_strain_is_refused(forecaster, kind):
    times = np.arange(-2000.0, -150)
    modes = BINARIES.modes(times)
    modes = {(3, 2): modes[3, 2]} if kind.startswith("lone") else modes
    given = project(modes, np.full((32, 1), 0.7), np.zeros((32, 1)))[:, 0].astype(complex)
    given = np.diff(given, ("lone (3,2)", "news", "psi4").index(kind))
    result = forecaster.complete(times[: given.shape[1]], given, strict=False)
    assert not result.in_domain.any()
    assert np.mean(["Psi4" in reason for reason in result.reason]) >= 0.8


def test_a_wrong_total_mass_is_refused_or_covered(forecaster):
    times, strain = until(-200)
    seconds = times * 60 * grid.SOLAR_MASS_SECONDS
    result = forecaster.complete(seconds, strain, total_mass=90, strict=False)
    assert np.mean(errors(result, -200) < result.estimated_mismatch) >= 0.8
    assert any("total mass" in reason for reason in result.reason)


def test_the_output_says_that_the_estimate_assumes_the_mass(tmp_path, capsys):
    times, strain = until(-200)
    np.savez(tmp_path / "in.npz", t=times * 60 * grid.SOLAR_MASS_SECONDS, h=strain[0])
    assert execute("forecast", [str(tmp_path / "in.npz"), "--total-mass", "60"]) == 0
    assert "nine times in ten, if the total mass is right" in capsys.readouterr().out


def test_a_blunder_that_the_inputs_own_merger_shows_is_flagged(forecaster, command, tmp_path):
    odd = WAVEFORMS[:2].copy()
    odd[1] *= np.exp(1j * np.interp(grid.TIMES, (-80, 0), (0, 2.5)))
    result = forecaster.complete(grid.TIMES, odd, peak_time=0)
    assert result.in_domain.tolist() == [True, False]
    assert result.estimated_mismatch[1] == 1
    assert "its own merger is not the one forecast" in result.reason[1]

    np.savez(tmp_path / "one.npz", t=grid.TIMES, h=odd[1])
    _, report = command("forecast", tmp_path / "one.npz", "--peak-time", 0)
    assert (report["in_domain"], report["reason"]) == (False, result.reason[1])
    np.save(tmp_path / "batch.npy", odd)
    _, report = command("forecast", tmp_path / "batch.npy")
    assert report["refusals"][0].startswith("row 1: its own merger")


@pytest.mark.parametrize("late", [-20, -10, 10, 20])
def test_a_batch_file_that_is_off_the_grid_is_refused(command, tmp_path, late):
    np.save(tmp_path / "in.npy", WAVEFORMS[:, : grid.INPUT_SAMPLES - late // 2])
    status, message = command("forecast", tmp_path / "in.npy")
    assert status == 1
    assert "rows 0, 1, 2, 3, 4 and 27 more: off the grid" in message


def test_rows_with_an_offset_are_refused(forecaster):
    given = INSPIRALS + 0.1 * abs(INSPIRALS[:, -100:]).max(1, keepdims=True)
    assert all("offset" in reason for reason in forecaster.predict(given).reason)


def test_the_plain_call_refuses_what_is_plainly_no_inspiral_on_the_grid(forecaster):
    noise = np.random.default_rng(0).normal(size=(8, 2450, 2)) @ [1, 1j]
    for given, cause in ((WAVEFORMS[:8], "off the grid.*slice it"), (noise, "noise")):
        with pytest.raises(ValueError, match=rf"rows 0, 1, 2, 3, 4 and 3 more: {cause}.*strict=F"):
            forecaster(given)
        forced, judged = forecaster(given, strict=False), forecaster.predict(given)
        np.testing.assert_array_equal(forced, judged.forecast)
        assert not judged.in_domain.any()
        assert (judged.estimated_mismatch == 1).all()


def test_predict_raises_for_no_row(forecaster):
    given = INSPIRALS[:4].copy()
    given[1, -3], given[2] = np.nan, 0
    result = forecaster.predict(torch.from_numpy(given.reshape(2, 2, -1)))
    assert result.in_domain.tolist() == [[True, False], [False, True]]
    assert "NaN" in result.reason[0, 1]
    assert "all zeros" in result.reason[1, 0]
    assert result.forecast.isnan().all(2).tolist() == [[False, True], [True, False]]
    alone = forecaster.predict(given[3])
    assert (alone.estimated_mismatch, alone.reason) == (result.estimated_mismatch[1, 1], "")


def test_a_model_with_no_heads_is_judged_by_compact_and_its_distance_from_it(forecaster):
    model = Forecaster.load("higher-modes", "cpu")
    with pytest.raises(ValueError, match="off the grid"):
        model(WAVEFORMS[0])
    ours, theirs = (x.predict(INSPIRALS[:3]) for x in (forecaster, model))
    apart = mismatch(ours.forecast, theirs.forecast, "time").numpy()
    np.testing.assert_allclose(
        theirs.estimated_mismatch**0.5, ours.estimated_mismatch**0.5 + apart**0.5
    )


def test_quadrupole_refuses_higher_modes():
    model = Forecaster.load("quadrupole", "cpu")
    modes = BINARIES[:4].modes(grid.INPUT_TIMES)
    angles = np.ones((4, 1)), np.zeros((4, 1))
    assert model.predict(project({(2, 2): modes[2, 2]}, *angles)).in_domain.all()
    with pytest.raises(ValueError, match="higher modes"):
        model(project(modes, *angles))
    with pytest.raises(ValueError, match="higher modes"):
        model.complete(grid.INPUT_TIMES, project(modes, *angles))


def test_evaluate_counts_an_eccentric_run_by_the_models_own_domain(command, test_data):
    run = test_data / "nr" / "SXS_BBH_2595" / "Strain_N2.h5"
    for model, part in (("compact", "core"), ("higher-modes", "outside the domain")):
        _, report = command("evaluate", run, "--model", model, "--waveforms", 2)
        assert report["parts"][part]["waveforms"] == 2
