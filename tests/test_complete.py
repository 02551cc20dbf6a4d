import numpy as np
import pytest
import torch
from generic_binaries import SOURCES, binaries
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

from gwkernels import Forecaster
from gwkernels.waveforms.examples import EXAMPLES
from gwkernels.waveforms.generators.imrphenomt import IMRPhenomTHM
from gwkernels.waveforms.grid import SOLAR_MASS_SECONDS
from gwkernels.waveforms.interpolation import interpolate
from gwkernels.waveforms.modes import project, random_orientations
from gwkernels.waveforms.overlap import mismatch
from gwkernels.waveforms.readers import MAX_SAMPLES
from gwkernels.waveforms.shards import read_shard

BINARIES = read_shard(EXAMPLES)
BINARY = 11


@pytest.fixture(scope="module")
def forecaster():
    return Forecaster.load("compact", "cpu")


def until(cut, step=2.0, start=-5000.0):
    return cut - np.arange(0, cut - start, step)[::-1]


def one(times, inclination=0.8, binary=BINARY):
    modes = BINARIES[binary : binary + 1].modes(times)
    return project(modes, [inclination], [0.3])[0, 0].astype(np.complex128)


def many(times, seed=0):
    angles = random_orientations(np.random.default_rng(seed), len(BINARIES), 1)
    return project(BINARIES.modes(times), *angles)[:, 0]


def tail(result, samples=100):
    """The first samples of a forecast."""
    return result.strain[..., result.times > np.max(result.cut_time)][..., :samples]


def test_accuracy_and_its_estimate_with_no_peak_time(forecaster):
    errors, mismatches, estimates = [], [], []
    for seed, cut in enumerate(np.linspace(-399, -61, 12)):
        times, after = until(cut), np.arange(cut + 2, 120, 2)
        strain = many(np.append(times, after), seed)
        result = forecaster.complete(times + 777, strain[:, : len(times)])
        errors.append(result.peak_time - 777)
        mismatches.append(mismatch(strain[:, len(times) :], tail(result, len(after)), "time"))
        estimates.append(result.estimated_mismatch)
    mismatches, estimates = np.ravel(mismatches), np.ravel(estimates)
    assert np.median(np.abs(errors)) <= 1
    assert np.median(mismatches) <= 1e-3
    assert np.mean(mismatches < estimates) >= 0.9


def test_the_estimate_ranks_the_forecasts_of_all_kinds_of_binary(forecaster):
    times, rng, results = np.arange(-1100.0, 120, 2), np.random.default_rng(0), []
    for stored in (BINARIES[:4], *map(binaries, SOURCES)):
        strain = project(stored.modes(times), *random_orientations(rng, 4, 4))
        results += [forecaster.complete(times, strain, cut=c, strict=False) for c in (-350, -120)]
    pairs = np.reshape([(x.mismatch, x.estimated_mismatch) for x in results], (8, 2, -1))
    assert spearmanr(pairs[:, 0].ravel(), pairs[:, 1].ravel()).statistic >= 0.5


@pytest.mark.parametrize("cut", [-900, -400, -250.3, -103, -101, -55, -12.5, 0])
@pytest.mark.parametrize("inclination", [0, 1, np.pi / 2])
def test_the_input_is_kept_and_joined_with_no_step(forecaster, cut, inclination):
    times = until(cut, 0.1, cut - 1600)
    strain = one(times, inclination)
    result, n = forecaster.complete(times, strain), len(times)
    assert np.array_equal(result.times[:n], times)
    assert np.array_equal(result.strain[:n], strain)
    assert np.allclose(np.diff(result.times), 0.1)
    assert result.times[-1] == pytest.approx(result.peak_time + 128, abs=0.11)
    every = project(BINARIES.modes(times[::-20][::-1]), inclination, 0)
    assert np.median(abs(forecaster.complete(times[::-20][::-1], every).peak_time)) < 5
    assert np.isnan(result.mismatch)
    # A step of 0.1% in the value, or of 5% in the slope, would stand out from the curvature.
    bend = np.abs(np.diff(result.strain, 2))
    assert bend[n - 3 : n + 2].max() < 1.5 * bend[n - 400 : n - 3].max()


@given(st.floats(-150, 150), st.floats(0, 6.3), st.booleans(), st.floats(-1e6, 1e6))
def test_symmetries(forecaster, decades, angle, mirrored, epoch):
    times = until(-230)
    strain = one(times)

    def change(values):
        return 10**decades * np.exp(1j * angle) * (values.conj() if mirrored else values)

    plain, changed = (
        forecaster.complete(*x) for x in ((times, strain), (times + epoch, change(strain)))
    )
    assert changed.peak_time - epoch == pytest.approx(plain.peak_time, abs=0.02)
    assert mismatch(change(tail(plain, 170)), tail(changed, 170)) < 1e-5


def test_a_physical_signal_matches_its_geometric_twin(forecaster):
    unit, epoch, step = 60 * SOLAR_MASS_SECONDS, 1.4e9, 1 / 4096
    geometric = until(-300, step / unit)
    strain = 1e-21 * one(geometric)
    seconds = epoch + step * np.arange(len(strain))
    result = forecaster.complete(seconds, strain, total_mass=60)
    assert np.array_equal(result.times, epoch + step * np.arange(len(result.times)))
    assert np.array_equal(result.strain[: len(strain)], strain)

    twin = forecaster.complete(until(-300), one(until(-300)))
    after = geometric[0] + (result.times[len(strain) :] - epoch) / unit
    expected = interpolate(twin.times, twin.strain[None], after[None], 10)[0]
    assert mismatch(expected, result.strain[len(strain) :]) < 1e-4
    assert geometric[0] + (result.peak_time - epoch) / unit == pytest.approx(
        twin.peak_time, abs=0.1
    )


@pytest.mark.parametrize(
    "times",
    [
        until(-200, 0.003),
        until(-200, 5),
        until(-200, start=-1602),
        np.append(np.sort(np.random.default_rng(0).uniform(-5000, -200, 20_000)), -200),
        -np.geomspace(5000, 200, 1200),
    ],
    ids=["fine", "coarse", "short", "random", "adaptive"],
)
def test_any_sampling(forecaster, times):
    result = forecaster.complete(times, one(times))
    assert abs(result.peak_time) < 2
    after = np.flatnonzero(result.times > -200)
    after = after[:: max(len(after) // 200, 1)]
    step = np.diff(result.times[after]).mean()
    assert mismatch(one(result.times[after]), result.strain[after], "time", step) < 3e-3


@pytest.mark.parametrize("inclination", [0.8, np.pi / 2])
@pytest.mark.parametrize("level", [0, 30 - 10j])
def test_memory_is_continued_and_spoils_nothing(forecaster, inclination, level):
    times = np.arange(-5000, 100, 1.0)
    strain, n = one(times, inclination), np.searchsorted(times, -300)
    mode = BINARIES[BINARY : BINARY + 1].modes(times)[2, 2][0]
    # Favata's leading-order memory, with the radiated energy for the binding energy.
    energy = np.cumsum(np.abs(np.gradient(mode)) ** 2) / (8 * np.pi)
    memory = energy * np.sin(inclination) ** 2 * (17 + np.cos(inclination) ** 2) / 24 + level
    plain, offset = (forecaster.complete(times[:n], x[:n]) for x in (strain, strain + memory))
    assert offset.peak_time == pytest.approx(plain.peak_time, abs=0.3)
    added = tail(offset, len(times) - n) - tail(plain, len(times) - n)
    assert abs(added[-1] - memory[-1]) < 0.3 * abs(memory[-1] - memory[n])
    assert mismatch(tail(plain, 400), tail(offset, 400) - memory[n:], "time", 1) < 3e-3


@pytest.mark.parametrize(("cut", "end"), [(None, 140), (None, 25), (-300, 140), (-300, -120)])
def test_a_merger_is_cut_and_scored(forecaster, cut, end):
    times = np.arange(-3000, end, 1.0)
    strain = one(times)
    result = forecaster.complete(times, strain, cut=cut)
    assert result.cut_time == pytest.approx(cut or -100, abs=2)
    kept = times <= result.cut_time
    shorter = forecaster.complete(times[kept], strain[kept])
    assert np.allclose(tail(result, 200), tail(shorter, 200), rtol=0, atol=1e-6)
    compared = min(np.sum(~kept), int(128 - result.cut_time))
    score = mismatch(strain[~kept][:compared], tail(result, compared), "time", 1)
    assert result.mismatch == pytest.approx(score.item(), rel=0.2)
    assert 0 < result.mismatch_time_phase <= result.mismatch < 3e-3


def test_a_given_peak_on_the_grid_gives_the_plain_forecast(forecaster):
    times = until(-102, start=-5001)
    strain = many(times)
    result = forecaster.complete(times, strain, peak_time=0)
    assert np.array_equal(result.peak_time, np.zeros(len(strain)))
    assert mismatch(forecaster(strain), tail(result, 115)).median() < 1e-5
    with pytest.raises(ValueError, match=r"leads to one \d+ M earlier"):
        forecaster.complete(times, strain[0], peak_time=200)


def test_a_batch_gives_each_rows_own_result_and_marks_bad_rows(forecaster):
    times = until(0, start=-4000)
    cuts = [-390, -200, -80, -5, 140, -200, -200, -200]
    strain = np.stack([one(times + cut, binary=row) for row, cut in enumerate(cuts)])
    strain[5, 17], strain[6], strain[7] = np.nan, 0, np.exp(0.1j * times)
    with pytest.raises(ValueError, match=r"row \(1, 1\): NaN.*row \(1, 2\): .*all zeros"):
        forecaster.complete(times, strain.reshape(2, 4, -1))
    result = forecaster.complete(times, strain, strict=False)
    assert result.in_domain.tolist() == [True] * 5 + [False] * 3
    assert (result.estimated_mismatch[5:] == 1).all()
    assert np.isnan(result.strain[5:7, len(times) :]).all()
    for row in range(5):
        alone = forecaster.complete(times, strain[row])
        assert result.peak_time[row] == pytest.approx(alone.peak_time, abs=0.01)
        assert np.allclose(result.strain[row, : len(alone.times)], alone.strain, rtol=0, atol=1e-3)
    assert forecaster.complete(times, strain[:0]).strain.shape == (0, len(times))


def test_tensors_and_single_precision(forecaster):
    times = until(-200)
    strain = (1e-21 * one(times)).astype(np.complex64)
    result = forecaster.complete(torch.from_numpy(times), torch.from_numpy(strain))
    assert result.strain.dtype == torch.complex64
    assert np.array_equal(result.strain.numpy(), forecaster.complete(times, strain).strain)


@pytest.mark.parametrize("model", ["higher-modes", "quadrupole"])
def test_other_models_add_their_own_error_to_the_estimate(forecaster, model):
    times = until(140, start=-5200)
    mode = BINARIES[BINARY : BINARY + 1].modes(times)[2, 2][0]
    strain = mode if model == "quadrupole" else one(times)
    result = Forecaster.load(model, "cpu").complete(times, strain, cut=-200)
    assert (
        result.estimated_mismatch > forecaster.complete(times, strain, cut=-200).estimated_mismatch
    )
    assert result.mismatch < 1.5 * result.estimated_mismatch


def outside():
    times, rng = until(-200), np.random.default_rng(1)
    strain = one(times)
    noise = rng.normal(size=(len(times), 2)) @ [1, 1j]
    anomaly = 0.35 * np.unwrap(np.angle(one(times, 0)))
    eccentric = strain * (1 + 0.8 * np.cos(anomaly)) * np.exp(2.5j * np.sin(anomaly))
    early = until(-3e5, 10, -3.2e5)
    return {
        "eccentric": (times, eccentric, "refused"),
        "white noise": (times, noise, "noise"),
        "red noise": (times, np.convolve(noise, np.hanning(15), "same"), "nois"),
        "noisy": (times, strain + 0.2 * strain.std() * noise, "noise"),
        "glitch": (times, strain + (times == -700), "glitch"),
        "sinusoid": (times, np.exp(-0.1j * times), "sinusoid"),
        "linear sinusoid": (times, np.cos(0.07 * times) + 0j, "sinusoid"),
        "reversed": (times[:1500], strain[:1500][::-1], "backwards"),
        "short": (times[-290:], strain[-290:], "too short: it has 578 M.*600 M"),
        "six samples": (times[-6:], strain[-6:], "too short"),
        "far": (times[:-550], strain[:-550], "too far.*about 1[234]00 M"),
        "farther": (times[:-1500], strain[:-1500], "too far"),
        "farthest": (early / 2, np.exp(-1j * (-early) ** 0.625), "too far|sinusoid"),
        "coarse": (times[::5], strain[::5], "too coarsely"),
        "gap": (
            np.delete(times, np.s_[-90:-60]),
            np.delete(strain, np.s_[-90:-60]),
            "step of 62 M",
        ),
        "seconds": (1.4e9 + times * 60 * SOLAR_MASS_SECONDS, strain, "seconds.*total mass"),
        "ringdown": (np.arange(-5.0, 140), one(np.arange(-5.0, 140)), "no inspiral"),
        "wrong mass": (times * 0.4, strain, "total mass is wrong"),
        "linear chirp": (times, np.exp(1.5e-5j * (times + 5000) ** 2), "refused"),
    }


@pytest.mark.parametrize("case", outside().values(), ids=outside())
def test_input_outside_the_domain_is_refused_or_marked(forecaster, case):
    times, strain, cause = case
    with pytest.raises(ValueError, match=cause):
        forecaster.complete(times, strain)
    forced = forecaster.complete(times, strain, strict=False)
    assert (forced.in_domain, forced.estimated_mismatch) == (False, 1)
    assert forced.reason
    assert np.isfinite(forced.strain).all()


def test_a_row_that_the_model_cannot_take_spoils_no_other(forecaster):
    times = until(-200)
    strain = np.stack([one(times), one(times) * (times < -3500)])
    result = forecaster.complete(times, strain, peak_time=0, strict=False)
    assert result.in_domain.tolist() == [True, False]
    assert np.isfinite(result.strain).all()


def test_another_generator_is_accepted_but_not_far_beyond_the_domain(forecaster):
    pytest.importorskip("lalsimulation")
    for q, accepted in ((1, True), (4, True), (8, True), (18, True), (200, False)):
        times, modes, *_ = IMRPhenomTHM()((q, -0.3, 0.5), -5000)
        result = forecaster.complete(times, project(modes, 0.7, 0), strict=False)
        assert result.in_domain == accepted
        assert result.mismatch < 2 * result.estimated_mismatch


def bad_arguments():
    times = until(-200)
    strain = one(times)
    huge = np.broadcast_to(0.0, MAX_SAMPLES + 1)
    return {
        "repeat": (np.sort(np.append(times[1:], -300)), strain, {}),
        "run backwards": (times[::-1], strain, {}),
        "NaN": (times, np.where(times == -300, np.nan, strain), {"strict": False}),
        "sample 0 holds NaN": (times * np.nan, strain, {}),
        "all zeros": (times, 0 * strain, {}),
        "must be complex": (times, strain.real.astype(int), {}),
        "must be real": (strain, times, {}),
        "must have shape": (times, strain[1:], {}),
        "masked": (times, np.ma.masked_where(times == -300, strain), {}),
        "too short": (times[:2], strain[:2], {}),
        "limit for one waveform": (huge, huge, {}),
        "forecast would have": (times * 1e-9, strain, {"strict": False}),
        "total_mass must": (times, strain, {"total_mass": -3}),
        "give no total mass": (times, strain, {"total_mass": 60}),
        "cut must": (times, strain, {"cut": 300}),
        "peak_time is": (times, strain, {"peak_time": 1.4e9}),
        "peak_time must": (times, strain, {"peak_time": [0, 0]}),
    }


@pytest.mark.parametrize(("cause", "case"), bad_arguments().items(), ids=bad_arguments())
def test_bad_arguments_are_named(forecaster, cause, case):
    with pytest.raises(ValueError, match=cause):
        forecaster.complete(*case[:2], **case[2])


@pytest.mark.parametrize("wrong", [-20, -5, 3, 10])
@pytest.mark.parametrize("cut", [-300, -70])
def test_the_estimate_allows_for_a_wrong_peak_time(forecaster, cut, wrong):
    times = np.arange(-1800.0, 120, 2)
    result = forecaster.complete(times, many(times), peak_time=wrong, cut=cut, strict=False)
    assert np.median(result.mismatch) > 3e-3
    assert result.in_domain.all()
    assert np.mean(result.mismatch < result.estimated_mismatch) >= 0.8
