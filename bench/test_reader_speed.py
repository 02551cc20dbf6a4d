"""Reading files from the page cache, beside NumPy's readers, which check nothing."""

import numpy as np
import pytest

from gwkernels.waveforms.examples import example_waveforms
from gwkernels.waveforms.readers import read

LINES = 200_000
ROWS = 4096


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, times = tmp_path_factory.mktemp("readers"), np.arange(LINES) / 2
    np.savetxt(folder / "series.txt", np.c_[times, np.cos(times / 40), np.sin(times / 40)])
    np.save(folder / "batch.npy", example_waveforms(ROWS))
    return folder


@pytest.mark.parametrize("by", ["gwkernels", "numpy.loadtxt"])
def test_text(measure, folder, by):
    def work():
        path = folder / "series.txt"
        return read(path).times if by == "gwkernels" else np.loadtxt(path)[:, 0]

    assert work()[-1] == (LINES - 1) / 2
    measure(work, group=f"read text, {LINES:,} lines", by=by, rows=LINES)


@pytest.mark.parametrize("by", ["gwkernels", "numpy.load"])
def test_batch(measure, folder, by):
    def work():
        path = folder / "batch.npy"
        return read(path).read(slice(0, ROWS)) if by == "gwkernels" else np.load(path)

    assert len(work()) == ROWS
    measure(work, group=f"read .npy, {ROWS:,} waveforms", by=by, rows=ROWS)
