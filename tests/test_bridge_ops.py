"""The bridge's CPU kernels against their references, in every build that this processor runs."""

from functools import cache

import numpy as np
import pytest
import torch
from generic_binaries import binaries
from hypothesis import given
from hypothesis import strategies as st

from gwkernels import Forecaster
from gwkernels.native import load_extension
from gwkernels.tasks.bridge import chirp, inspiral, merger
from gwkernels.tasks.bridge.merger import OUTPUTS
from gwkernels.tasks.bridge.ops import CpuOps, Ops, ops_for
from gwkernels.waveforms.examples import EXAMPLES
from gwkernels.waveforms.modes import project
from gwkernels.waveforms.overlap import mismatch
from gwkernels.waveforms.shards import read_shard

BUILDS = load_extension("cpu").instruction_sets()
# The source, the inclination, and how much of the inspiral there is.
KINDS = {
    "aligned": (None, 0.7, 1200),
    "precessing": ("seobnrv5phm", 2.3, 750),
    "eccentric": ("seobnrv5ehm", 1.1, 750),
    "edge-on": (None, np.pi / 2, 1000),
    "short": ("nrsur7dq2", 2.8, 600),
}
FEATURE_ERROR = 2e-2
"""Features reach 12. Scaling the reference's own input moves them by up to a sixth of this."""

kernels = cache(CpuOps)


@pytest.fixture(params=BUILDS)
def native(request):
    return kernels(request.param)


def observed(kind, times):
    source, inclination, _ = KINDS[kind]
    stored = binaries(source) if source else read_shard(EXAMPLES)[:4]
    return project(stored.modes(times), inclination, 1.0)


def arguments(strain, window, left=200):
    """Of `describe`, once with the peak and once without."""
    rows = len(strain)
    peaks = torch.tensor([left, np.nan]).expand(rows, 2)
    return torch.from_numpy(strain.astype("F")), torch.full((rows, 1), float(window)), peaks


@cache
def windows(kind):
    """Twelve rows, which end at three times."""
    window = KINDS[kind][2]
    return np.concatenate([observed(kind, window * chirp.LAGS - left) for left in (60, 170, 330)])


def junk():
    rng, index = np.random.default_rng(0), np.arange(chirp.SAMPLES)
    noise = rng.normal(size=(12, chirp.SAMPLES, 2)) @ [1, 1j]
    plain = [0 * index, 1 + 0 * index, index == 0, index == 255, index > 99, index, (-1) ** index]
    tones = np.exp(1j * np.outer([3, 40, 900], chirp.LAGS))
    return np.concatenate([noise, noise.cumsum(1), plain, tones, windows("aligned")[:, ::-1]])


def random_outputs(rows):
    return torch.randn(rows, OUTPUTS, generator=torch.Generator().manual_seed(0))


def doubled(tensors):
    wider = {torch.float32: torch.float64, torch.complex64: torch.complex128}
    return tensors._make(x.to(wider.get(x.dtype, x.dtype)) for x in tensors)


def errors(found, expected):
    """Each row's largest."""
    return (found - expected).abs().reshape(len(found), -1).amax(1)


@pytest.mark.parametrize("kind", KINDS)
def test_the_fit_the_anchor_and_the_features_are_the_references(native, kind):
    job = arguments(windows(kind), KINDS[kind][2])
    (fit, anchor, inputs), expected = native.describe(*job), Ops().describe(*job)
    # Edge-on, neither hand is the stronger, and the scale follows the one that is taken.
    same_hand = (anchor.mirrored == expected[1].mirrored)[:, 0]
    assert same_hand.all() or kind == "edge-on"
    for own, theirs in zip((fit, anchor), expected, strict=False):
        for name, x, y in zip(own._fields, own, theirs, strict=True):
            assert (x.shape, x.dtype) == (y.shape, y.dtype), name
            if name != "mirrored":
                error = errors(x, y)[same_hand if name == "scale" else ...]
                # Rounding may choose another of two equal templates or azimuths.
                assert (~(error < 5e-4)).sum() <= 1, name
    error = errors(inputs, expected[2])
    assert (~(error < FEATURE_ERROR)).sum() <= 2
    assert error.median() < FEATURE_ERROR / 10


def test_junk_is_fitted_as_the_reference_fits_it(native):
    """Some fits are ill-posed: the reference's own moves with its input's last bit."""
    noise = np.random.default_rng(1).normal(size=(3, *junk().shape, 2)) @ [1, 1j]
    inputs = junk(), *(junk() + 1e-7 * abs(junk()).max(1, keepdims=True) * noise)
    expected, *moved = (Ops().describe(*arguments(x, 900))[2] for x in inputs)
    posed = torch.stack([errors(x, expected) for x in moved]).amax(0) < FEATURE_ERROR / 4
    error = errors(native.describe(*arguments(junk(), 900))[2], expected)
    assert posed.float().mean() > 0.5
    assert error.median() < FEATURE_ERROR / 10
    assert error[posed].max() < FEATURE_ERROR


@pytest.mark.parametrize("size", [1e-42, 1e-12, 1, 1e36])
@pytest.mark.parametrize("window", [1, 600, 1200])
def test_finite_input_gives_finite_results(native, size, window):
    fit, anchor, inputs = native.describe(*arguments(junk() * size, window))
    assert all(x.isfinite().all() for x in (*fit, *anchor, inputs))
    rows, anchor = len(fit.size), anchor._replace(scale=anchor.scale.sgn())
    times = torch.tensor([-1e6, -1100, -50, 0, 130, 1e6]).expand(rows, -1)
    values = native.synthesise(1e3 * random_outputs(rows), anchor, torch.full((rows,), 99.0), times)
    assert values.isfinite().all()


@pytest.mark.parametrize("build", BUILDS)
def test_a_failed_factorisation_gives_zero_weights(build, monkeypatch):
    monkeypatch.setattr(chirp, "_JITTER", -0.5)
    job = arguments(windows("aligned"), 1200)
    (fit, _, inputs), expected = CpuOps(build).describe(*job), Ops().describe(*job)
    assert not fit.weights.any()
    torch.testing.assert_close(fit.residual, expected[0].residual)
    assert inputs.isfinite().all()


@pytest.mark.parametrize("count", [1, 37, 700])
def test_the_synthesis_is_the_references(native, count, monkeypatch):
    strain = np.concatenate([windows("precessing"), windows("eccentric")])
    anchor, outputs = Ops().describe(*arguments(strain, 750))[1], random_outputs(24)
    assert 0 < anchor.mirrored.sum() < 24
    left = torch.linspace(10, 1200, 24)
    times = torch.lerp(-10 - left[:, None], torch.tensor(150.0), torch.linspace(0, 1, count))
    found, single = (x.synthesise(outputs, anchor, left, times) for x in (native, Ops()))
    constants = doubled(merger._constants(times.device))
    monkeypatch.setattr(merger, "_constants", lambda _: constants)
    exact = Ops().synthesise(outputs.double(), doubled(anchor), left.double(), times.double())
    own, theirs = (errors(x, exact) / exact.abs().amax(1) for x in (found, single))
    assert own.max() < 2 * theirs.max() + 1e-5


@pytest.mark.parametrize("build", BUILDS)
def test_a_completion_is_the_reference_backends(build, monkeypatch):
    monkeypatch.setenv("GWKERNELS_ISA", build)
    times = np.arange(-1100, -199, 2.0)
    strain = np.concatenate([observed(kind, times) for kind in KINDS])
    both = [Forecaster.load("bridge", "cpu", backend) for backend in ("native", "reference")]
    assert [type(ops_for(x.engine)) for x in both] == [CpuOps, Ops]
    for peak_time in (None, 0):
        found, expected = (x.complete(times, strain, None, peak_time, strict=False) for x in both)
        after = slice(len(times), len(times) + 150)
        assert mismatch(expected.strain[:, after], found.strain[:, after]).max() < 1e-5
        np.testing.assert_allclose(found.peak_time, expected.peak_time, atol=0.05)


@given(
    build=st.sampled_from(BUILDS),
    kind=st.sampled_from([kind for kind in KINDS if kind != "edge-on"]),
    log_size=st.floats(-5, 5),
    angle=st.floats(0, 7),
    offset=st.complex_numbers(max_magnitude=0.1),
    mirror=st.booleans(),
)
def test_size_angle_offset_and_hand_reach_only_the_anchor(
    build, kind, log_size, angle, offset, mirror
):
    def forecast(strain):
        _, anchor, inputs = kernels(build).describe(*arguments(strain, KINDS[kind][2]))
        times = torch.linspace(-200, 50, 20).expand(12, -1)
        job = random_outputs(12), anchor, torch.full((12,), 200.0), times
        return inputs, kernels(build).synthesise(*job)

    def changed(strain):
        return (strain.conj() if mirror else strain) * complex(np.exp(log_size + 1j * angle))

    inputs, values = forecast(changed(windows(kind) + offset))
    plain_inputs, plain_values = forecast(windows(kind))
    assert (~(errors(inputs, plain_inputs) < FEATURE_ERROR)).sum() <= 2
    assert (~(errors(values, changed(plain_values)) < 5e-3 * values.abs().amax(1))).sum() <= 1


def test_a_row_depends_on_neither_its_neighbours_nor_the_threads(native, monkeypatch):
    def results(rows):
        fit, anchor, inputs = native.describe(*arguments(strain[rows], 900))
        left = torch.full((len(fit.size),), 200.0)
        values = native.synthesise(outputs[rows], anchor, left, left[:, None] - torch.arange(21.0))
        return *fit, *anchor, inputs.unflatten(0, (-1, 2)), values

    strain = junk()
    strain[3, 7], outputs = np.nan, random_outputs(len(strain))
    alone = zip(*(results(slice(k, k + 1)) for k in range(len(strain))), strict=True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for together, each in zip(results(slice(None)), alone, strict=True):
        good = np.arange(len(strain)) != 3
        assert torch.equal(together[good], torch.cat(each)[good])
    assert results(slice(0))[-1].shape == (0, 21)


def test_what_does_not_fit_is_refused_by_name(native, monkeypatch):
    strain, window, peaks = arguments(windows("short"), 600)
    with pytest.raises(ValueError, match="strain must be complex64, with 12 rows of 256"):
        native.describe(strain[:, 1:], window, peaks)
    with pytest.raises(ValueError, match="window must be float32, with 12 rows of 1"):
        native.describe(strain, window.double(), peaks)
    anchor = native.describe(strain, window, peaks)[1]
    with pytest.raises(ValueError, match="outputs must be float32, with 12 rows"):
        native.synthesise(random_outputs(11), anchor, window[:, 0], peaks)
    with pytest.raises(RuntimeError, match="requires grad"):
        native.describe(strain.requires_grad_(), window, peaks)
    monkeypatch.setattr(inspiral, "_LAST_SAMPLES", 7)
    with pytest.raises(ValueError, match=r"inspiral\.scales does not fit the kernels"):
        CpuOps(BUILDS[0])
