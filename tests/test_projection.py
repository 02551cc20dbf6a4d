"""Stored modes to strain: `Sight` against the plain projection, and each augmentation."""

import math
from dataclasses import replace

import generic_binaries
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gwkernels.devices import CPU
from gwkernels.ops.frame import Frame
from gwkernels.tasks.draws import Draws
from gwkernels.tasks.projection import Augment, Projector, View
from gwkernels.tasks.stencil import Stencil
from gwkernels.waveforms import interpolation, shards
from gwkernels.waveforms.examples import EXAMPLES
from gwkernels.waveforms.modes import project
from gwkernels.waveforms.overlap import mismatch

ALIGNED = shards.read_shard(EXAMPLES)[:4]
KINDS = {"aligned": ALIGNED} | {x: generic_binaries.binaries(x) for x in generic_binaries.SOURCES}
MANY = ALIGNED[np.arange(200) % 4]
TIMES = np.arange(-1090.5, 100, 2)
TILTED = View(inclinations=(60,))


def sight(view=TILTED, binaries=ALIGNED, **augment):
    return Projector(view, Augment(**augment))(*generic_binaries.drawn(binaries))


def seen(*arguments, **augment):
    return sight(*arguments, **augment).at(torch.from_numpy(TIMES)[None])


def plain(inclination, azimuth, binaries=ALIGNED, labels=None, times=TIMES):
    modes = {k: x for k, x in binaries.modes(times).items() if labels is None or k in labels}
    angles = (np.broadcast_to(angle, len(binaries))[:, None] for angle in (inclination, azimuth))
    return torch.from_numpy(project(modes, *angles)[:, 0])


@given(st.floats(0, 180))
def test_a_fixed_inclination_matches_the_plain_projection(degrees):
    strain = seen(View(inclinations=(degrees,)))
    torch.testing.assert_close(strain, plain(np.radians(degrees), 0), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_random_directions_match_the_plain_projection(kind, monkeypatch):
    """With precession, the two interpolate different series: the rotor, or its powers."""
    binaries, draw, drawn = KINDS[kind], Projector._rotors, []
    monkeypatch.setattr(Projector, "_rotors", lambda *x: drawn.append(draw(*x)) or drawn[0])
    strain = seen(View(), binaries)
    a, b = drawn[0].numpy().astype(complex).T
    expected = plain(2 * np.arctan2(abs(b), abs(a)), np.angle(b / a), binaries)
    error = (strain - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < (2e-5 if binaries.tilt is None else 1e-4)


def test_many_rows_are_seen_as_few_are():
    torch.testing.assert_close(seen(TILTED, MANY)[-4:], seen())


def test_directions_are_isotropic_but_for_the_edge_on_share():
    a, b = Projector(View(edge_on=0.25), Augment())._rotors(20000, Draws(0, CPU)).T
    height = a.abs().square() - b.abs().square()
    edge_on = height.abs() < 1e-6
    assert edge_on.float().mean() == pytest.approx(0.25, abs=0.01)
    for share in ((height[~edge_on] + 1) / 2, (b / a).angle() / (2 * math.pi) + 0.5):
        assert (share.sort()[0] - torch.linspace(0, 1, len(share))).abs().max() < 0.015


@pytest.mark.parametrize("groups", [1, 3, 4])
def test_rows_take_their_groups_times_and_are_zero_before_the_first_node(groups):
    times = ALIGNED.times[0] + np.arange(-3.5, 50) + 1000.0 * np.arange(groups)[:, None]
    strain = sight().at(torch.from_numpy(times))
    for row, own in enumerate(times[np.arange(4) % groups]):
        inside = own >= ALIGNED.times[0]
        expected = plain(np.pi / 3, 0, times=own[inside])[row]
        torch.testing.assert_close(strain[row, inside], expected, atol=1e-5, rtol=0)
        assert not strain[row, ~inside].any()


@pytest.mark.parametrize("taps", [4, 8])
def test_the_stencil_is_that_of_the_interpolator_also_on_a_node(taps):
    times = np.concatenate([TIMES, ALIGNED.times])
    indices, weights = Stencil.of(*map(torch.from_numpy, (ALIGNED.times, times[None])), taps)
    expected = interpolation.stencil(ALIGNED.times, times, taps)
    np.testing.assert_array_equal(indices.T, expected[0])
    np.testing.assert_allclose(weights.T, expected[1], atol=1e-6)


def test_modes_are_selected():
    quadrupole = plain(np.pi / 3, 0, labels=[(2, 2)])
    for strain in (seen(replace(TILTED, modes=((2, 2),))), seen(quadrupole_only=1)):
        torch.testing.assert_close(strain, quadrupole, atol=1e-5, rtol=0)


def test_a_dropped_mode_goes_with_its_mirror_in_half_of_the_thinned_rows():
    kept = sight(TILTED, MANY, drop_modes=0.6).envelopes.abs().amax(2) > 0
    assert torch.equal(kept, kept.flip(1))
    assert kept[:, 5 + 2].all()
    assert kept[:, 5 + 1].float().mean() == pytest.approx(0.7, abs=0.08)  # only (2,1) has m = 1


@pytest.mark.parametrize(
    ("change", "usual"), [("distort", (3e-6, 1e-4)), ("roughen", (3e-4, 1e-2))]
)
def test_a_distortion_has_its_share_and_its_size(change, usual):
    clean, changed = seen(TILTED, MANY), seen(TILTED, MANY, **{change: 0.5})
    hit = (changed != clean).any(1)
    assert hit.float().mean() == pytest.approx(0.5, abs=0.1)
    assert usual[0] < mismatch(clean[hit], changed[hit]).median() < usual[1]


@pytest.mark.parametrize("kind", ["aligned", "seobnrv5phm"])
def test_a_share_of_the_rows_is_like_a_run_at_a_finite_radius(kind):
    binaries = KINDS[kind][np.arange(64) % 4]
    clean, changed = sight(TILTED, binaries), sight(TILTED, binaries, extract=0.25)
    hit = (changed.phase != clean.phase).any(1)
    assert hit.nonzero()[:, 0].tolist() == list(range(24, 40))
    torch.testing.assert_close(changed.envelopes[~hit], clean.envelopes[~hit])
    # The clock's error alone is 0.1% of the 50 radians or so before the peak.
    assert 0.1 < (changed.phase - clean.phase)[hit].abs().amax(1).median() < 3
    drift = (changed.envelopes - clean.envelopes)[hit, 5].abs() / clean.envelopes[hit, 7].abs()
    assert 5e-3 < drift[:, :100].median() < 0.1


@pytest.mark.parametrize("kind", ["aligned", "seobnrv5ehm"])
def test_edge_on_rows_stay_linear_under_every_augmentation(kind):
    binaries = KINDS[kind][np.arange(16) % 4]
    augment = {"distort": 1, "roughen": 0.5, "drop_modes": 0.5, "quadrupole_only": 0.2}
    assert Frame.of(seen(View(edge_on=1), binaries, **augment)).linear.all()
    assert not Frame.of(seen(View(), binaries)).linear.any()


def test_a_share_of_the_rows_is_one_real_polarisation():
    whole, some = seen(TILTED, MANY), seen(TILTED, MANY, one_polarisation=0.25)
    torch.testing.assert_close(some[50:], whole[50:])
    assert some[:50].imag.abs().max() < 1e-5
    both = torch.view_as_real(whole[:50])
    fit = torch.linalg.lstsq(both, some[:50].real[..., None]).solution
    torch.testing.assert_close((both @ fit)[..., 0], some[:50].real, atol=1e-4, rtol=0)
    torch.testing.assert_close(fit.norm(dim=1), torch.ones(50, 1), atol=1e-3, rtol=0)


def test_the_first_harmonic_slips_in_a_third_of_the_rough_rows():
    def slipping(**augment):
        ratio = sight(TILTED, MANY, **augment).envelopes / sight(TILTED, MANY).envelopes
        turns = (ratio[:, 6, 1:] * ratio[:, 6, :-1].conj()).angle()[:, :100].sum(1)
        return (turns.abs() > 1)[MANY.parameters[:, 0] > 2].float().mean()

    assert slipping(distort=1) == 0
    assert slipping(roughen=1) == pytest.approx(0.33, abs=0.12)
    assert slipping(detune=0.7) == pytest.approx(0.66, abs=0.12)
