"""The commands and `complete` on a GPU, each checked against the CPU, and large batches timed.

A rehearsal runs them on the CPU's engine.
"""

import json
import subprocess
import sys
import timeit
from functools import cache, partial

import gpu_rig as rig
import h5py
import numpy as np
import pytest
import torch
import workloads

from gwkernels import Forecaster
from gwkernels.arrays import on_host
from gwkernels.commands.cli import execute
from gwkernels.engines.rule import RULE
from gwkernels.waveforms import grid
from gwkernels.waveforms.examples import EXAMPLES, example_waveforms
from gwkernels.waveforms.modes import with_mirrors
from gwkernels.waveforms.overlap import mismatch
from gwkernels.waveforms.shards import read_shard

pytestmark = rig.MARKS
ROWS, FEW = rig.size(4096), rig.size(64)
TIMES = np.arange(-1850.0, -249, 2)
"""Of the input to `complete`."""
BATCHES = [rig.size(rows) for rows in (256, 2048, 16_384, 65_536)]
SECONDS_A_CALL = 1


@pytest.fixture
def command(capsys):
    def command(name, *arguments, device=rig.DEVICE):
        capsys.readouterr()
        status = execute(name, [*map(str, arguments), "--device", device, "--json"])
        out, err = capsys.readouterr()
        assert status == 0, err
        report = json.loads(out)
        assert report.get("settings", report)["engine"].startswith(f"native, {device}")
        return report

    return command


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A batch on the grid, and one binary in the SXS layout that h5py alone can write."""
    folder = tmp_path_factory.mktemp("inputs")
    paths = {"batch": folder / "batch.npy", "sxs": folder / "rhOverM_Asymptotic_GeometricUnits.h5"}
    np.save(paths["batch"], example_waveforms(ROWS))
    times = np.arange(-4000.0, 128)
    with h5py.File(paths["sxs"], "w") as file:
        for (ell, m), (mode,) in with_mirrors(read_shard(EXAMPLES)[3:4].modes(times)).items():
            file[f"Extrapolated_N2.dir/Y_l{ell}_m{m}.dat"] = np.c_[
                times - times[0], mode.real, mode.imag
            ]
    return paths


def test_the_first_command_of_the_readme():
    command = sys.executable, "-m", "gwkernels.forecast", "--batch", str(ROWS)
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert f"engine: native, {rig.DEVICE}" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("line", "figure"),
    [
        (f"forecast --batch {FEW} --model higher-modes", "mismatch"),
        ("forecast {batch} --output {out}/forecasts.h5", "mismatch"),
        ("forecast {sxs} --output {out}/modes.h5", "mismatch"),
        ("forecast {sxs} --cut -400 --model compact --inclination 0.8", "mismatch"),
        ("forecast {sxs} --format sxs --output {out}/Strain.h5", "mismatch"),
        (f"evaluate --waveforms {ROWS}", "median_mismatch"),
        (f"evaluate --waveforms {FEW} --model modes --open-ended", "median_mismatch"),
        (f"explain --waveforms {FEW} --output {{out}}", "median_mismatch"),
    ],
)
def test_a_command(command, files, tmp_path_factory, line, figure):
    if "--format sxs" in line:
        pytest.importorskip("sxs")

    def on(device):
        paths = files | {"out": tmp_path_factory.mktemp("out")}
        report = command(*(word.format(**paths) for word in line.split()), device=device)
        return report.get("unchanged", report)[figure]

    # Mismatches add as the squares of distances, and each engine keeps the 1e-5 rule.
    assert np.sqrt(on(rig.DEVICE)) == pytest.approx(np.sqrt(on("cpu")), abs=2 * RULE**0.5)


def time_large_batch(measure, prepare, name, batches=BATCHES):
    """`prepare(rows)` returns the work. The batch is the largest whose call is short."""
    for rows, larger in zip(batches, [*batches[1:], np.inf], strict=True):
        work = rig.finished(prepare(rows))
        if min(timeit.repeat(work, number=1, repeat=2)) * larger / rows > SECONDS_A_CALL:
            break
    measure(work, f"{name}, {rows} rows", seconds=rig.size(0.5, 0), rows=rows)


def test_batches_from_a_file(measure, command, monkeypatch, tmp_path):
    """Start-up aside: the model is loaded once."""
    monkeypatch.setattr(Forecaster, "load", cache(Forecaster.load))
    distinct = workloads.inspirals(workloads.shipped("compact").config, rig.DISTINCT).numpy()

    def prepare(rows):
        np.save(path := tmp_path / "batch.npy", distinct[np.arange(rows) % len(distinct)])
        return lambda: command("forecast", path, "--output", tmp_path / "forecasts.h5")

    time_large_batch(measure, prepare, "the command forecast, from a batch file to a file")


@pytest.mark.parametrize("where", ["on the card", "from and to the host"])
@pytest.mark.parametrize(("model", "batches"), [("compact", BATCHES), ("modes", BATCHES[:-1])])
def test_batches_completed(measure, model, batches, where):
    """With no peak time, in single precision."""
    forecaster, binaries = Forecaster.load(model, rig.DEVICE), read_shard(EXAMPLES)
    modes = binaries.modes(TIMES)
    strain = example_waveforms(len(binaries))[:, np.searchsorted(grid.TIMES, TIMES)]

    def rows_of(count):
        def repeated(x):
            x = x.astype(np.complex64)
            x = torch.from_numpy(x).to(rig.DEVICE) if where == "on the card" else x
            return x[np.arange(count) % len(binaries)]

        return {k: repeated(x) for k, x in modes.items()} if model == "modes" else repeated(strain)

    def merger(run):
        result = run.complete(TIMES, rows_of(FEW), strict=False)
        series, times = result.modes[2, 2] if model == "modes" else result.strain, result.times
        return on_host(series[:, (times > TIMES[-1]) & (times < 50)])

    assert mismatch(merger(Forecaster.load(model, "cpu")), merger(forecaster)).max() <= 4 * RULE

    def prepare(rows):
        return partial(forecaster.complete, TIMES, rows_of(rows), strict=False)

    time_large_batch(measure, prepare, f"complete with {model}, {where}", batches)
