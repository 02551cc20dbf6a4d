"""`Forecaster.complete` with the shipped model of modes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from generic_binaries import SOURCES, binaries, distance, inspiral, turned
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import cumulative_trapezoid
from scipy.spatial.transform import Rotation

from gwkernels import Forecaster
from gwkernels.engines import create_engine
from gwkernels.forecasting.modes import completer
from gwkernels.model.checkpoint import Checkpoint
from gwkernels.waveforms.grid import SOLAR_MASS_SECONDS
from gwkernels.waveforms.modes import labels_up_to, project, stacked, with_mirrors

ALL = slice(None)
ROUNDING = 2e-3
"""Of a forecast, when float32 rounds its input in other axes or units: a mismatch of 2e-6."""


@pytest.fixture(scope="module")
def model():
    return Forecaster.load("modes", "cpu")


def forecast_of(result, count, length=300):
    return {label: mode[..., count : count + length] for label, mode in result.modes.items()}


@pytest.mark.parametrize(
    ("source", "on_grid", "open_ended", "peak_error"),
    [
        ("seobnrv5phm", 2e-4, 1e-3, 0.6),
        ("seobnrv5ehm", 1e-4, 1e-3, 1),
        ("nrsur7dq2", 4e-4, 2e-3, 1.5),
    ],
)
def test_unseen_binaries_are_forecast(model, source, on_grid, open_ended, peak_error):
    """The medians of four, so the bounds are a few times those of a test set."""
    times, modes = inspiral(source, 94, row=ALL, span=1100)
    known = model.complete(times, modes, peak_time=0, cut=-102)
    assert np.median(known.mismatch) < on_grid
    result = model.complete(times, modes, cut=-250)
    assert np.median(result.mismatch) < open_ended
    assert np.median(abs(result.peak_time)) < peak_error
    np.testing.assert_allclose(result.cut_time, -250.5, atol=0.51)
    assert (result.mismatch < 5 * result.estimated_mismatch).all()
    assert np.median(result.estimated_mismatch) < 10 * open_ended
    remnant = binaries(source).remnant
    np.testing.assert_allclose(result.remnant_mass, remnant[:, 0], atol=1e-3)
    np.testing.assert_allclose(result.remnant_spin, remnant[:, 1:], atol=0.02)
    # With nothing maximised, and not through the product's own score.
    late = slice(int(np.searchsorted(times, -100)), len(times))
    assert np.median(distance(known.modes, modes, late)) < (10 * on_grid) ** 0.5


@settings(max_examples=12)
@given(
    source=st.sampled_from(SOURCES),
    row=st.integers(0, 3),
    vector=st.tuples(*[st.floats(-3, 3)] * 3),
    factor=st.sampled_from([1, -1, 3e-22, -1e30]),
    mirrored=st.booleans(),
)
def test_turning_reflecting_and_scaling_the_input_does_the_same(
    model, source, row, vector, factor, mirrored
):
    def change(modes):
        modes = {k: x.conj() for k, x in modes.items()} if mirrored else modes
        return {label: factor * mode for label, mode in turned(modes, vector).items()}

    times, modes = inspiral(source, row=row)
    plain, changed = model.complete(times, modes), model.complete(times, change(modes))
    expected = change(forecast_of(plain, len(times)))
    assert distance(forecast_of(changed, len(times)), expected) < ROUNDING
    assert changed.peak_time == pytest.approx(plain.peak_time, abs=0.02)
    assert changed.remnant_mass == pytest.approx(plain.remnant_mass, abs=1e-5)
    # Conjugating reflects y, and a spin is an axial vector.
    spin = plain.remnant_spin * ([-1, 1, -1] if mirrored else 1)
    np.testing.assert_allclose(
        changed.remnant_spin, Rotation.from_rotvec(vector).apply(spin), atol=1e-3
    )


def test_an_aligned_binary_stays_aligned(model):
    result = model.complete(*inspiral("seobnrv5ehm"))
    mirrors = with_mirrors({label: x for label, x in result.modes.items() if label[1] >= 0})
    assert distance(result.modes, mirrors, slice(-300, None)) < 1e-5
    assert abs(result.remnant_spin[:2]).max() < 1e-6


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("end", [-350.0, -40.0, 0.0])
def test_the_input_is_kept_and_joined_smoothly(model, source, end):
    times, modes = inspiral(source, end, 0.5)
    result, count = model.complete(times, modes), len(times)
    np.testing.assert_array_equal(result.times[:count], times)
    np.testing.assert_allclose(np.diff(result.times), 0.5)
    assert result.cut_time == end
    assert 128 <= result.times[-1] - result.peak_time < 129
    for label, mode in modes.items():
        np.testing.assert_array_equal(result.modes[label][:count], mode)
    # A jump, or a kink, would stand out from the bends of the waveform itself.
    joined = stacked(result.modes, 5)
    bends = np.linalg.norm(np.diff(joined[count - 8 : count + 8], 2, axis=0), axis=1)
    assert abs(np.diff(bends)).max() < 0.1 * bends.mean()
    assert abs(joined[-1]).max() < 0.02 * abs(joined).max()


def test_seconds_an_epoch_and_uneven_steps(model):
    times, modes = inspiral()
    plain, unit = model.complete(times, modes), 60 * SOLAR_MASS_SECONDS
    seconds = model.complete(1e3 + unit * times, modes, total_mass=60)
    assert (seconds.peak_time - 1e3) / unit == pytest.approx(plain.peak_time, abs=0.01)
    assert distance(forecast_of(seconds, len(times)), forecast_of(plain, len(times))) < ROUNDING
    uneven = times[-1] - 650 * np.linspace(1, 0, 400) ** 1.15
    other = {label: x[0] for label, x in binaries("seobnrv5phm").modes(uneven).items()}
    assert model.complete(uneven, other).peak_time == pytest.approx(plain.peak_time, abs=0.05)


def test_a_batch_is_its_rows_and_a_bad_row_is_marked(model):
    times, modes = inspiral(row=ALL)
    single = model.complete(times, {label: x[3] for label, x in modes.items()})
    modes[4, 1][1, 5], modes[2, 2][2] = np.nan, 0
    square = {label: torch.from_numpy(x).reshape(2, 2, -1) for label, x in modes.items()}
    with pytest.raises(ValueError, match=r"row \(0, 1\): NaN.*row \(1, 0\): the input is constant"):
        model.complete(times, square)
    result = model.complete(times, square, strict=False)
    assert result.in_domain.tolist() == [[True, False], [False, True]]
    assert result.modes[2, 2][0, 1, len(times) :].isnan().all()
    assert result.remnant_spin.shape == (2, 2, 3)
    last = {label: x[1, 1].numpy() for label, x in forecast_of(result, len(times)).items()}
    assert distance(last, forecast_of(single, len(times))) < ROUNDING
    empty = model.complete(times, {(2, 2): np.zeros((0, len(times)), complex)})
    assert empty.modes[2, 2].shape == (0, len(times))


def test_rows_whose_forecast_is_not_held_come_out_the_same(model, monkeypatch):
    times, modes = inspiral(row=ALL)
    monkeypatch.setitem(completer._ROWS, np, 2)
    held = model.complete(times, modes, peak_time=[0, 1, 2, 3])
    monkeypatch.setattr(completer, "_HELD", 1)
    again = model.complete(times, modes, peak_time=[0, 1, 2, 3])
    np.testing.assert_equal(again.modes, held.modes)


def test_an_offset_is_kept_and_changes_nothing_else(model):
    times, modes = inspiral()
    offsets = {label: 0.02 * np.exp(1j * k) for k, label in enumerate(modes)}
    plain = model.complete(times, modes)
    moved = model.complete(times, {label: x + offsets[label] for label, x in modes.items()})
    back = {label: x - offsets[label] for label, x in forecast_of(moved, len(times)).items()}
    assert distance(back, forecast_of(plain, len(times))) < ROUNDING
    assert moved.offsets == pytest.approx(offsets, abs=1e-4)


@pytest.mark.parametrize("sign", [1, -1])
def test_memory_goes_on_growing_in_any_axes(model, sign):
    times, modes = inspiral("seobnrv5ehm", 100, 0.5, span=1200)
    # The (2,0) mode of the flux, by brute force.
    cosines, azimuths = np.linspace(-0.99, 0.99, 100), np.linspace(0, 2 * np.pi, 12, endpoint=False)
    news = {label: np.gradient(mode, times) for label, mode in modes.items()}
    flux = (abs(project(news, np.arccos(cosines)[:, None], azimuths)) ** 2).mean(1)
    flux = (5 * np.pi) ** 0.5 * (3 * cosines**2 - 1) @ flux / len(cosines)
    memory = sign * cumulative_trapezoid(flux, times, initial=0) / 24**0.5
    early, vector = times <= -102, np.array([0.4, -0.9, 0.3])

    def final(zero):
        given = turned({label: x[early] for label, x in (modes | {(2, 0): zero}).items()}, vector)
        return turned(model.complete(times[early], given).modes, -vector)[2, 0][-1]

    assert final(0.01 + memory + 0j) == pytest.approx(0.01 + memory[-1], abs=0.03 * abs(memory[-1]))
    assert abs(final(0j * memory)) < 0.01 * abs(memory[-1])


def test_modes_that_it_cannot_forecast_are_named_and_fade(model):
    times, modes = inspiral("seobnrv5ehm")
    modes[6, 6] = modes[3, 3] ** 2 / abs(modes[3, 3]) / 10
    result, count = model.complete(times, modes), len(times)
    assert {(6, 6), (6, -6), (5, 4)} <= set(result.not_forecast)
    assert {(5, 5), (3, 1)} <= set(result.added)
    assert not set(result.added) & {*result.not_forecast, *with_mirrors(modes)}
    assert set(result.modes) == {*labels_up_to(5), (6, 6), (6, -6)}
    high = abs(result.modes[6, 6]) / abs(modes[6, 6][-1])
    assert high[count] == pytest.approx(1, abs=0.02)
    assert high[count + 120 :].max() < 1e-2
    added = abs(result.modes[5, 5])
    assert not added[:count].any()
    assert added[count] < 0.01 * added[count + 80]


def test_the_quadrupole_alone_invents_no_mode_whose_sign_it_cannot_tell(model):
    times, modes = inspiral("seobnrv5ehm", 94, span=1100)
    result = model.complete(times, {(2, 2): modes[2, 2]}, peak_time=0, cut=-102)
    assert result.mismatch < 2e-3
    assert {(3, 3), (2, 1), (4, 4)} <= set(result.not_forecast)
    assert result.empty == result.not_forecast
    for label in result.empty:
        assert abs(result.modes[label]).max() < 1e-5


def test_an_sxs_waveform(model):
    sxs = pytest.importorskip("sxs")
    times, modes = inspiral()
    facts = {"ell_min": 2, "ell_max": 5, "spin_weight": -2, "data_type": "h"}
    waveform = sxs.WaveformModes(
        stacked(modes, 5), time=times, time_axis=0, modes_axis=1, frame_type="inertial", **facts
    )
    assert model.complete(waveform).peak_time == model.complete(times, modes).peak_time


def test_the_default_precision_meets_the_rule(model):
    exact = Forecaster.load("modes", "cpu", "reference", "float64")
    for source in SOURCES:
        times, modes = inspiral(source, -400, row=ALL)
        ours, theirs = (
            forecast_of(x.complete(times, modes), len(times), 500) for x in (model, exact)
        )
        assert distance(ours, theirs).max() ** 2 / 2 < 1e-5


def _each(change):
    return lambda times, modes: (times, {label: change(times, x) for label, x in modes.items()})


def _noisy(times, mode):
    return mode + 0.01 * np.random.default_rng(0).normal(size=(len(times), 2)) @ [1, 1j]


def _sliced(part):
    return lambda times, modes: (times[part], {label: x[part] for label, x in modes.items()})


SPOILT = {
    "too short: it has 500 M": _sliced(slice(-501, None)),
    "too coarsely sampled": _sliced(slice(None, None, 10)),
    "noise": _each(_noisy),
    "does not rise": _each(lambda _, x: x[::-1]),
    "plain sinusoid": lambda times, _: (times, {(2, 2): np.exp(-0.08j * times)}),
    "the news, or Psi4": _each(lambda times, x: np.gradient(x, times, edge_order=2)),
    "tapered": _each(lambda times, x: x * (times / times[0]) ** 0.3),
    "too eccentric": lambda times, _: (
        times,
        {(2, 2): np.exp(-0.08j * times - 2j * np.sin(0.025 * times))},
    ),
    "give the total mass": lambda times, modes: (times * 3e-4, modes),
}


@pytest.mark.parametrize("cause", SPOILT)
def test_refusals_name_their_cause(model, cause):
    times, modes = SPOILT[cause](*inspiral())
    with pytest.raises(ValueError, match=cause):
        model.complete(times, modes)
    if "mass" not in cause:
        forced = model.complete(times, modes, strict=False)
        assert (forced.in_domain, forced.estimated_mismatch) == (False, 1)


def test_a_wrong_peak_a_ringdown_and_a_distant_inspiral_are_refused(model):
    from gwkernels.waveforms.examples import EXAMPLES
    from gwkernels.waveforms.shards import read_shard

    with pytest.raises(ValueError, match=r"not where it is said to be.* (99|100|101) M earlier"):
        model.complete(*inspiral(), peak_time=100)
    with pytest.raises(ValueError, match="begins at its merger"):
        model.complete(*inspiral(end=120, span=130))
    times = np.arange(-4700.0, -4000)
    with pytest.raises(ValueError, match=r"rows 0, 1, 2, 3: too far from the merger"):
        model.complete(times, read_shard(EXAMPLES)[:4].modes(times))


@pytest.mark.parametrize(
    ("modes", "message"),
    [
        (np.ones(700, complex), 'takes modes.*load "compact"'),
        ({(3, 3): np.ones(700, complex)}, r"no \(2, 2\) mode"),
        ({"22": np.ones(700, complex)}, r"must be a pair \(l, m\)"),
        ({(2, 2): np.ones(700, complex), (2, 3): np.ones(700, complex)}, r"got \(2, 3\)"),
        ({(2, 2): np.ones(700, complex), (3, 3): np.ones(699, complex)}, r"mode \(3, 3\) is"),
        ({(2, 2): np.ones(700)}, "must be complex"),
    ],
)
def test_bad_input_is_named(model, modes, message):
    with pytest.raises(ValueError, match=message):
        model.complete(np.arange(700.0), modes)


def test_each_kind_of_model_names_the_other(model):
    times, modes = inspiral()
    with pytest.raises(ValueError, match='For modes, load "modes"'):
        Forecaster.load("compact", "cpu").complete(times, modes)
    with pytest.raises(ValueError, match="call its `complete`"):
        model(np.ones((1, 2450), complex))
    shipped = Checkpoint.load("modes")
    odd = Forecaster(
        replace(shipped, config=replace(shipped.config, channels=7)), create_engine(shipped, "cpu")
    )
    with pytest.raises(ValueError, match=r"needs channels = \d+, got 7"):
        odd.complete(times, modes)


@pytest.mark.parametrize("wrong", [-20, -5, 3, 10])
def test_the_estimate_allows_for_a_wrong_peak_time(model, wrong):
    result = model.complete(*inspiral(end=94, row=ALL, span=1100), peak_time=wrong, cut=-200)
    assert result.in_domain.all()
    assert 0.2 < np.median(result.mismatch / result.estimated_mismatch) < 1


@pytest.mark.parametrize("end", [-300.0, -25.0])
@pytest.mark.parametrize("source", SOURCES)
def test_fine_steps_are_interpolated_from_the_same_forecast(model, monkeypatch, source, end):
    times, modes = inspiral(source, end, 0.3, ALL)
    interpolated = model.complete(times, modes)
    monkeypatch.setattr(completer, "_FINE_STEP", 0)
    direct = model.complete(times, modes)
    error = distance(interpolated.modes, direct.modes, slice(len(times), None))
    assert 0 < error.max() < 3e-4
