"""`Forecaster.complete` from modes to modes, on one core, beside making the binary anew.

The input has 32 modes, and 1600 M of inspiral that ends 250 M before the peak.
"""

import tracemalloc
from importlib.util import find_spec

import numpy as np
import pytest

from gwkernels import Forecaster
from gwkernels.waveforms.generators import make_source
from gwkernels.waveforms.generators.dataset import generate_binaries
from gwkernels.waveforms.sampling import sample_generic

START, CUT = -1850.0, -250.0
DISTINCT = 8

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(scope="module")
def binaries():
    pytest.importorskip("lalsimulation")
    source = make_source("imrphenomtphm")
    parameters = sample_generic("generic-core", DISTINCT, 0, source.names, source.limits)
    return generate_binaries(source, parameters, source.nodes(START, 150))[0]


def inspirals(binaries, rows, step=2.0):
    times = np.arange(START, CUT + step / 2, step)
    chosen = np.arange(rows) % DISTINCT if rows > 1 else 0
    return times, {label: mode[chosen] for label, mode in binaries.modes(times).items()}


@pytest.mark.parametrize(
    ("rows", "step"), [(1, 2.0), (1, 0.5), (1, 0.01), (7, 2.0), (1024, 2.0), (256, 0.5)]
)
def test_complete(measure, binaries, rows, step):
    forecaster, (times, modes) = Forecaster.load("modes", "cpu"), inspirals(binaries, rows, step)
    assert np.median(np.abs(forecaster.complete(times, modes, strict=False).peak_time)) < 10
    name = f"modes, one core, batch {rows}, every {step:g} M"
    measure(lambda: forecaster.complete(times, modes, strict=False), name, rows=rows)


@pytest.mark.skipif(not find_spec("pyseobnr"), reason="needs pyseobnr")
def test_seobnrv5phm(measure, binaries):
    """From parameters to the same span, in the orbital axes: another job, and so no peer."""
    source, binary = make_source("seobnrv5phm"), binaries.parameters[0].tolist()
    assert source(binary, START).times[0] < START
    measure(lambda: source(binary, START), "seobnrv5phm, one core, one binary", rows=1)


def test_memory(benchmark, binaries):
    """Of NumPy's arrays, beyond the input and the result. The smaller batch fills every block."""
    forecaster = Forecaster.load("modes", "cpu")

    def peak(rows):
        times, modes = inspirals(binaries, rows)
        tracemalloc.start()
        result = forecaster.complete(times, modes, strict=False)
        kept, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert kept >= sum(mode.nbytes for mode in result.modes.values())
        return most - kept

    small = peak(1280)
    benchmark.group = "memory: modes, from batch 1280 to 12,800"
    large = benchmark.pedantic(lambda: peak(12_800))
    benchmark.extra_info.update(peak_bytes=large, growth_bytes=large - small)
