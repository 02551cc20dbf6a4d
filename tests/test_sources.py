"""The precessing and eccentric sources, stored and read back, against their own packages."""

from contextlib import nullcontext
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
from scipy.interpolate import make_interp_spline
from scipy.signal import argrelextrema

from gwkernels.waveforms.binaries import DEFAULT_END, Binaries
from gwkernels.waveforms.generators import fits, make_source
from gwkernels.waveforms.generators.base import FINE_STEP, NOMINAL_MASS, SECONDS_PER_M
from gwkernels.waveforms.generators.dataset import generate_binaries
from gwkernels.waveforms.generators.imrphenomt import IMRPhenomTPHM
from gwkernels.waveforms.modes import labels_up_to, peak_time, project, with_mirrors
from gwkernels.waveforms.parameters import ECCENTRICITY_TIME
from gwkernels.waveforms.shards import read_shard, write_shard

lal = pytest.importorskip("lal")
lalsimulation = pytest.importorskip("lalsimulation")

INCLINATION, AZIMUTH = 1.1, 0.7
COPIES = 16
SPINS = (0.5, -0.4, 0.3, -0.2, 0.6, -0.4)
BINARIES = {
    "imrphenomtphm": (4.0, *SPINS),
    "seobnrv5phm": (4.0, *SPINS),
    "nrsur7dq2": (1.8, 0.44, 0.49, 0.02, -0.03, -0.09, 0.23),
    "seobnrv5ehm": (3.0, 0.4, -0.3, 0.25, 1.0),
}
PACKAGES = {"seobnrv5phm": "pyseobnr", "seobnrv5ehm": "pyseobnr", "nrsur7dq2": "NRSur7dq2"}
PRECESSING = ["imrphenomtphm", "seobnrv5phm", "nrsur7dq2"]


class Case(NamedTuple):
    stored: Binaries
    size: float  # bytes a binary
    times: np.ndarray  # the package's own samples, from its own modes' peak
    modes: dict
    strain: np.ndarray


def from_lal(binary, start):
    q, *spins = binary
    *masses, distance = fits.lal_binary(q)
    hertz = fits.hertz(IMRPhenomTPHM.reference_frequency(binary, start))
    sampling = FINE_STEP * SECONDS_PER_M, hertz, hertz
    chain = lalsimulation.SimIMRPhenomTPHM_ChooseTDModes(
        *masses, *spins, distance, *sampling, lal.CreateDict()
    )
    modes = {
        label: lalsimulation.SphHarmTimeSeriesGetMode(chain, *label).data.data.copy()
        for label in labels_up_to(5)
    }
    plus, cross = lalsimulation.SimIMRPhenomTPHM(
        *masses, *spins, distance, INCLINATION, *sampling, np.pi / 2 - AZIMUTH, lal.CreateDict()
    )
    return FINE_STEP * np.arange(plus.data.length), modes, plus.data.data - 1j * cross.data.data


def from_nrsur7dq2(binary, start):
    from NRSur7dq2 import NRSurrogate7dq2

    model, times = NRSurrogate7dq2(), np.arange(start - 20, 100.1, FINE_STEP)
    binary = binary[0], np.array(binary[1:4]), np.array(binary[4:])
    return times, model(*binary, t=times), model(*binary, t=times, theta=INCLINATION, phi=AZIMUTH)


def from_pyseobnr(name, binary, call):
    """Through its interface in LAL's conventions, from the frequency of the source's `call`."""
    from pyseobnr.generate_waveform import GenerateWaveform, generate_modes_opt

    source, lighter = make_source(name), NOMINAL_MASS / (1 + binary[0])
    options = {key: x for key, x in zip(source.names, binary, strict=True) if "spin" in key}
    if name == "seobnrv5ehm":
        options |= {"eccentricity": call.args[5], "rel_anomaly": binary[4]}
    else:
        options |= {"enable_antisymmetric_modes": True, "postadiabatic": False}
    options |= {
        "approximant": f"SEOBNRv5{name[-3:].upper()}",
        "mass1": binary[0] * lighter,
        "mass2": lighter,
        "distance": NOMINAL_MASS * lal.MRSUN_SI / (1e6 * lal.PC_SI),
        "f22_start": fits.hertz(call.args[3]),
        "deltaT": FINE_STEP * SECONDS_PER_M,
        "inclination": INCLINATION,
        "phi_ref": np.pi / 2 - AZIMUTH,
        "mode_array": [(ell, m) for ell, m in source.labels if m > 0],
        "lmax_nyquist": 1,
    }

    def as_before(*arguments, **_):
        """SEOBNRv5EHM moves by a mismatch of up to 1e-5 with its arguments' last bits."""
        np.testing.assert_allclose(arguments, call.args[:4], rtol=1e-8)
        return generate_modes_opt(*call.args, **call.kwargs)

    replay = patch("pyseobnr.generate_waveform.generate_modes_opt", as_before)
    with replay if name == "seobnrv5ehm" else nullcontext():
        times, modes = GenerateWaveform(options).generate_td_modes()
        plus, cross = GenerateWaveform(options).generate_td_polarizations()
    return times / SECONDS_PER_M, modes, plus.data.data - 1j * cross.data.data


def make_case(name, binary, folder):
    source, path = make_source(name), folder / "shard.h5"

    def store():
        nodes = source.nodes(source.start, DEFAULT_END)
        made, failures = generate_binaries(source, np.array([binary]), nodes)
        assert not failures
        write_shard(path, made[np.zeros(COPIES, int)], {"source": name})

    if source.package == "pyseobnr":
        from pyseobnr import generate_waveform

        original = generate_waveform.generate_modes_opt
        with patch.object(generate_waveform, "generate_modes_opt", wraps=original) as calls:
            store()
        times, modes, strain = from_pyseobnr(name, binary, calls.call_args)
    else:
        store()
        own = from_nrsur7dq2 if name == "nrsur7dq2" else from_lal
        times, modes, strain = own(binary, source.start)
    times = times - peak_time(times, modes)
    inside = (times >= source.start) & (times <= min(times[-1] - 2, DEFAULT_END))
    modes = {label: mode[inside] for label, mode in modes.items()}
    size = path.stat().st_size / COPIES
    return Case(read_shard(path)[:1], size, times[inside], modes, strain[inside])


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @cache
    def case(name):
        pytest.importorskip(PACKAGES.get(name, "lal"))
        return make_case(name, BINARIES[name], tmp_path_factory.mktemp(name))

    return case


def mismatch_bound(ours, theirs):
    """Half the relative squared error: the mismatch with nothing maximised, amplitudes counted."""
    return np.sum(abs(ours - theirs) ** 2) / np.sum(abs(theirs) ** 2) / 2


def modes_mismatch(made, offset):
    """`offset` M after the package's samples, where a quintic spline through those is the truth."""
    times = made.times[:-1] + offset
    theirs = make_interp_spline(made.times, np.stack(list(made.modes.values()), 1), 5)(times)
    ours = with_mirrors(made.stored.modes(times))
    return mismatch_bound(np.stack([ours[label][0] for label in made.modes], 1), theirs)


def ringdown_axis(times, modes):
    """The direction of the angular momentum that the l = 2 modes carry, from 20 to 80 M."""
    late = (times > 20) & (times < 80)
    h, m = np.stack([modes[2, m][late] for m in range(-2, 3)]), np.arange(-2, 3)[:, None]
    h /= np.linalg.norm(h, axis=0)
    rate = 1j * np.gradient(h, axis=1)
    raising = np.diag(np.sqrt(6 - m * (m + 1))[:-1, 0], -1)
    operators = (raising + raising.T) / 2, (raising - raising.T) / 2j, np.diag(m[:, 0])
    axis = np.array([np.vdot(rate, each @ h).real for each in operators])
    return axis / np.linalg.norm(axis)


@pytest.mark.parametrize("name", BINARIES)
def test_stored_strain_is_the_packages_own_polarisations(case, name):
    """No time, phase, sign or axis is maximised over."""
    made = case(name)
    strain = project(made.stored.modes(made.times), [[INCLINATION]], [[AZIMUTH]])[0, 0]
    for part in (slice(None), made.times > -100):
        assert mismatch_bound(strain[part], made.strain[part]) < 1e-7


@pytest.mark.parametrize("name", BINARIES)
def test_stored_modes_are_the_packages_on_and_between_its_samples(case, name):
    assert modes_mismatch(case(name), 0) < 1e-7
    assert modes_mismatch(case(name), FINE_STEP / 2) < 1e-7


@pytest.mark.parametrize("name", BINARIES)
def test_the_norm_of_the_stored_modes_peaks_at_zero(case, name):
    times = np.arange(-100, 90, 0.05)
    power = sum(abs(mode[0]) ** 2 for mode in with_mirrors(case(name).stored.modes(times)).values())
    assert abs(times[power.argmax()]) < 0.15


@pytest.mark.parametrize("name", BINARIES)
def test_a_binary_takes_under_100_kb(case, name):
    assert case(name).size < 100e3


@pytest.mark.parametrize("name", PRECESSING)
def test_the_ringdown_turns_about_the_remnants_spin(case, name):
    """Its axis circles the spin, so its mean is near it. The spin is 14 to 26 degrees from z."""
    made = case(name)
    spin = made.stored.remnant[0, 1:]
    assert ringdown_axis(made.times, made.modes) @ spin / np.linalg.norm(spin) > np.cos(
        np.radians(7)
    )


@pytest.mark.parametrize("name", ["imrphenomthm", "seobnrv5hm", *BINARIES])
def test_equal_masses_with_no_spin_leave_the_known_remnant(name):
    source = make_source(name)
    pytest.importorskip(source.package.replace("lalsuite", "lal"))
    binary = np.eye(1, len(source.names))
    made, failures = generate_binaries(source, binary, source.nodes(-2000, DEFAULT_END))
    assert not failures
    np.testing.assert_allclose(made.remnant[0], [0.952, 0, 0, 0.686], atol=1e-3)


@pytest.mark.parametrize("in_plane", [0, 1e-6])
def test_a_large_opposed_spin_leaves_a_remnant_that_spins_backwards(in_plane):
    mass, *spin = fits.remnant(20, [in_plane, 0, -0.9], [0, 0, 0], 0.03)
    assert 0.99 < mass < 1
    # The heavier's spin, and that of a particle on its last stable orbit, about 4 eta.
    np.testing.assert_allclose(spin, [0, 0, (-0.9 * 20**2 + 4 * 20) / 21**2], atol=0.02)


def hybrid_and_parts(*binary):
    for package in PACKAGES.values():
        pytest.importorskip(package)
    q, first, second, *_ = binary
    made = {
        "nrsur7dq2-ehm": binary,
        "seobnrv5ehm": binary,
        "nrsur7dq2": (q, 0, 0, first, 0, 0, second),
    }
    for name, parameters in made.items():
        source = make_source(name)
        yield generate_binaries(source, np.array([parameters]), source.nodes(-1500, DEFAULT_END))[0]


def turned_mismatch(ours, theirs, times):
    """Over the modes that both have, at the best turn about z."""
    ours, theirs = with_mirrors(ours.modes(times)), with_mirrors(theirs.modes(times))
    theirs = {label: mode for label, mode in theirs.items() if label in ours}
    turns = np.exp(1j * np.linspace(0, 2 * np.pi, 4000))
    overlaps = sum(np.vdot(x, ours[k]) * turns ** k[1] for k, x in theirs.items()).real
    power = sum(np.vdot(x[k], x[k]).real for k in theirs for x in (ours, theirs))
    return 1 - 2 * overlaps.max() / power


@pytest.mark.parametrize("binary", [(1.7, 0.5, -0.3), (1.3, -0.4, 0.2), (2.0, 0.0, 0.6)])
def test_with_no_eccentricity_the_hybrid_is_the_surrogate(binary):
    hybrid, model, surrogate = hybrid_and_parts(*binary, 0, 0)
    times = np.arange(-1400.0, 90)
    assert turned_mismatch(hybrid, surrogate, times) < 1e-5 < turned_mismatch(hybrid, model, times)


def test_the_hybrid_has_the_models_eccentricity_and_the_surrogates_merger():
    hybrid, model, surrogate = hybrid_and_parts(1.5, 0.2, -0.1, 0.2, 1.0)
    early, late = np.arange(-1400.0, -900), np.arange(0.0, 90)
    assert turned_mismatch(hybrid, model, early) < 1e-3
    assert turned_mismatch(hybrid, surrogate, early) > 0.01
    assert turned_mismatch(hybrid, surrogate, late) < turned_mismatch(model, surrogate, late) / 5
    np.testing.assert_array_equal(hybrid.parameters, model.parameters)


def test_the_stored_eccentricity_is_the_one_reached(case):
    """Against the waveform's own, from the (2,2) frequency at pericentres and apocentres."""
    made, asked = case("seobnrv5ehm"), BINARIES["seobnrv5ehm"]
    frequency = -np.gradient(np.unwrap(np.angle(made.modes[2, 2])), made.times)
    turns = (argrelextrema(frequency, kind, order=50)[0] for kind in (np.greater, np.less))
    near, far = (np.interp(ECCENTRICITY_TIME, made.times[i], frequency[i]) ** 0.5 for i in turns)
    e = (near - far) / (near + far)
    angle = np.arctan2(1 - e**2, 2 * e) / 3
    stored = made.stored.parameters[0]
    assert stored[3] == pytest.approx(np.cos(angle) - 3**0.5 * np.sin(angle), rel=0.02)
    assert stored[3] == pytest.approx(asked[3], rel=0.05)
    assert stored[[0, 1, 2, 4]].tolist() == [*asked[:3], asked[4]]
