"""`complete` with its samples on a card gives what it does on the host.

With no GPU, tests/apart.py stands in for the card.
"""

from functools import cache

import apart
import numpy as np
import pytest
import torch

from gwkernels import Forecaster
from gwkernels.arrays import on_host
from gwkernels.engines.cuda import staging
from gwkernels.engines.routing import Routed
from gwkernels.forecasting.completion import completer
from gwkernels.forecasting.inputs import NOT_FINITE
from gwkernels.forecasting.modes import completer as of_modes
from gwkernels.forecasting.modes.offsets import MEMORY_RATE
from gwkernels.native import FallbackWarning
from gwkernels.waveforms.examples import EXAMPLES
from gwkernels.waveforms.harmonics import harmonic
from gwkernels.waveforms.modes import with_mirrors
from gwkernels.waveforms.shards import read_shard

ROWS = 5
EARLY, WHOLE = np.arange(-1850.0, -249, 2), np.arange(-1500.0, 100, 1.5)
# What the input spans, and the options.
CASES = {
    "open-ended": (EARLY, {}),
    "peaks given": (EARLY, {"peak_time": np.linspace(-1, 1, ROWS)}),
    "near the peak": (np.arange(-1300.0, -29, 2), {}),
    "with its merger": (WHOLE, {}),
    "cut": (WHOLE, {"cut": -300.0}),
    "on fine times": (EARLY, {"output_times": np.arange(-400, 100, 0.4)}),
    "finely sampled": (np.arange(-1100.0, -200, 0.5), {}),
}
CLOSE = 3e-3
"""Of the L2 norm, which is a mismatch of 5e-6."""
on_cpu = cache(lambda model: Forecaster.load(model, "cpu"))


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request, monkeypatch, model):
    monkeypatch.setitem(completer._ROWS, torch, 3)
    monkeypatch.setitem(of_modes._ROWS, torch, 3)
    monkeypatch.setattr(staging, "STAGING_BYTES", 1 << 15)
    if request.param == "cuda":
        yield Forecaster.load(model, "cuda")
    else:
        with apart.forecaster(model, monkeypatch) as forecaster:
            yield forecaster


def samples(model, times, dtype=np.complex64):
    modes = read_shard(EXAMPLES)[:ROWS].modes(times)
    if model == "modes":
        return {label: x.astype(dtype) for label, x in modes.items()}
    return sum(x * harmonic(*k, 0.7, 0.3) for k, x in with_mirrors(modes).items()).astype(dtype)


def each(change, given):
    return {k: change(x) for k, x in given.items()} if isinstance(given, dict) else change(given)


def waves(result):
    return list(result.modes.values()) if hasattr(result, "modes") else [result.strain]


def assert_alike(found, expected):
    assert [x.partition(":")[0] for x in found.reason] == [
        x.partition(":")[0] for x in expected.reason
    ]
    np.testing.assert_allclose(found.peak_time, expected.peak_time, atol=0.02)
    np.testing.assert_array_equal(found.cut_time, expected.cut_time)
    np.testing.assert_allclose(found.estimated_mismatch, expected.estimated_mismatch, rtol=0.05)
    np.testing.assert_allclose(found.mismatch**0.5, expected.mismatch**0.5, atol=CLOSE)
    length = min(len(found.times), len(expected.times))
    ours, theirs = (np.array(list(map(on_host, waves(x))))[..., :length] for x in (found, expected))
    assert ours.dtype == theirs.dtype
    later = expected.times[:length] > np.nanmin(expected.cut_time)
    np.testing.assert_allclose(ours[..., ~later], theirs[..., ~later], atol=1e-6)
    np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))
    error, size = (np.nansum(abs(x[..., later]) ** 2, (0, 2)) for x in (ours - theirs, theirs))
    assert (error <= CLOSE**2 * size).all()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("model", ["compact", "modes"])
def test_input_from_the_host(card, model, case):
    times, options = CASES[case]
    given = samples(model, times, np.complex128 if "peak" in case else np.complex64)
    found = card.complete(times, given, **options)
    assert all(type(x) is np.ndarray for x in waves(found))
    assert_alike(found, on_cpu(model).complete(times, given, **options))


@pytest.mark.parametrize("model", ["compact", "compact-aligned", "modes"])
def test_spoilt_and_padded_rows_on_the_card_stay_there(card, model):
    def spoilt(x):
        x[1, 7], x[2, :40], x[4] = np.nan, 0, 0
        return x

    given = each(spoilt, samples(model, EARLY))
    placed = each(lambda x: torch.from_numpy(x).to(card.device), given)
    found = card.complete(EARLY, placed, strict=False)
    assert all(x.device.type == card.device.type for x in [*waves(found), found.times])
    assert found.reason[1] == NOT_FINITE
    assert_alike(found, on_cpu(model).complete(EARLY, given, strict=False))


@pytest.mark.parametrize("model", ["compact"])
def test_one_polarisation(card, model):
    given = samples(model, EARLY).real
    assert_alike(card.complete(EARLY, given), on_cpu(model).complete(EARLY, given))


@pytest.mark.parametrize("model", ["modes"])
def test_memory_goes_on_growing(card, model):
    given = samples(model, EARLY)
    power = np.square(abs(np.gradient(given[2, 2], EARLY, axis=1)))
    given[2, 0] = MEMORY_RATE * 2 * power.cumsum(1)
    expected = on_cpu(model).complete(EARLY, given)
    assert (expected.modes[2, 0][:, -1].real > 1.5 * given[2, 0][:, -1]).all()
    assert_alike(card.complete(EARLY, given), expected)


@pytest.mark.parametrize("model", ["bridge"])
def test_a_bridge_on_the_grid(card, model):
    given = samples(model, np.arange(-1700.0, -101, 2))
    found, expected = card(torch.from_numpy(given).to(card.device)), on_cpu(model)(given)
    assert found.device.type == card.device.type
    assert np.linalg.norm(on_host(found) - expected) < CLOSE * np.linalg.norm(expected)


@pytest.mark.parametrize("model", ["modes"])
def test_what_does_not_fit_the_card_stays_on_the_host_with_a_warning(card, model, monkeypatch):
    monkeypatch.setattr(staging, "free_bytes", lambda _: 1 << 20)
    monkeypatch.setattr(staging, "send", None)
    given = samples(model, EARLY)
    with pytest.warns(FallbackWarning, match="too little free memory"):
        found = card.complete(EARLY, given)
    assert_alike(found, on_cpu(model).complete(EARLY, given))


@pytest.mark.parametrize("model", ["bridge", "modes"])
def test_with_no_device_named_a_few_rows_from_the_host_get_the_cpu(card, model):
    card.engine, given = Routed(card.engine, on_cpu(model).engine, ROWS), samples(model, EARLY)
    found, expected = card.complete(EARLY, given), on_cpu(model).complete(EARLY, given)
    np.testing.assert_array_equal(waves(found), waves(expected))
