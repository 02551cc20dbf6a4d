import json
import re
import shutil
import tracemalloc

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gwkernels.waveforms import grid
from gwkernels.waveforms.examples import EXAMPLES, example_waveforms
from gwkernels.waveforms.harmonics import harmonic
from gwkernels.waveforms.modes import project, with_mirrors
from gwkernels.waveforms.readers import MAX_SAMPLES, Batch, read, read_source
from gwkernels.waveforms.readers.batch import EXAMPLE_BLOCK, PAPER_TIMES
from gwkernels.waveforms.readers.metadata import Metadata
from gwkernels.waveforms.readers.spec import from_sxs
from gwkernels.waveforms.readers.text import DELIMITERS
from gwkernels.waveforms.shards import read_shard

TIMES = -1500.0 + 100.5 * np.arange(12)
STRAIN = 1e-21 * np.exp(-1j * TIMES / 37)
TABLE = np.column_stack([TIMES, STRAIN.real, -STRAIN.imag])
PEAK = 2000.0


def rows(delimiter=",", table=TABLE):
    return [delimiter.join(map(repr, row)) for row in table.tolist()]


def read_lines(folder, lines, **options):
    (path := folder / "waveform.txt").write_text("\n".join(lines), "utf-8")
    return read(path, **options)


def assert_clean(waveform):
    np.testing.assert_array_equal(waveform.times, TIMES)
    np.testing.assert_allclose(waveform.strain, STRAIN, rtol=1e-14)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


@pytest.fixture(scope="module")
def run():
    """A simulation's times and modes, with its peak at PEAK."""
    times = np.arange(-PEAK, 140, 0.5)
    modes = {label: mode[0] for label, mode in read_shard(EXAMPLES)[:1].modes(times).items()}
    return times + PEAK, {k: x.astype(complex) for k, x in with_mirrors(modes).items()}


@given(
    delimiter=st.sampled_from([",", ", ", ";", "\t", "\t\t", " ", "   ", " | "]),
    header=st.sampled_from(["", "time h_plus h_cross", "#t hp hc", '"t" "h+" "hx"', "0 1 2"]),
    title=st.sampled_from(["", "Run 12, at 4096 Hz", "# 1 2 3", "% é"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252"]),
    filler=st.sampled_from(["", "  ", "# note", "delimiters"]),
    decimal_comma=st.booleans(),
)
def test_text_as_people_save_it(
    folder, delimiter, header, title, newline, encoding, filler, decimal_comma
):
    body = rows(delimiter)
    if decimal_comma and "," not in delimiter:
        body = [line.replace(".", ",") for line in body]
    body.insert(5, 2 * delimiter if filler == "delimiters" else filler)
    text = newline.join([title, header.replace(" ", delimiter), *body, "", ""])
    (path := folder / "saved.csv").write_bytes(text.encode(encoding))
    assert_clean(read(path))


@pytest.mark.parametrize(
    ("header", "table", "columns"),
    [
        ("h_cross,Time (s),h_plus", TABLE[:, [2, 0, 1]], None),
        ("hx,t,h+,notes", TABLE[:, [2, 0, 1]], None),
        (",t,hp,hc", np.c_[np.arange(12), TABLE], None),
        ("t,Re(h),Im(h)", np.c_[TIMES, STRAIN.real, STRAIN.imag], None),
        ("t,amplitude,phase", np.c_[TIMES, abs(STRAIN), -TIMES / 37], None),
        ("", np.c_[TIMES, abs(STRAIN), -TIMES / 37], "time,amplitude,phase"),
        ("", np.c_[TABLE[:, :2], TIMES, TABLE[:, 2]], "time,plus,skip,cross"),
        ("a,b,c", TABLE[:, ::-1], "time=c,plus=b,cross=a"),
    ],
)
def test_text_columns(folder, header, table, columns):
    assert_clean(read_lines(folder, [header, *rows(table=table)], columns=columns))


@pytest.mark.parametrize("end", ["", ",", "\n"])
def test_one_column_under_a_title(folder, end):
    lines = ["12", "a title", "strain", *(row + end for row in rows(table=TABLE[:, 1:2]))]
    np.testing.assert_array_equal(read_lines(folder, lines, sample_rate=1).strain, STRAIN.real)


@pytest.mark.parametrize(
    ("line", "text", "cause"),
    [
        (12, rows()[5], "times run backwards at line 12: .* no restart follows"),
        (4, rows()[0], "times run backwards at line 4"),
        (4, "-1200,nan,0", "line 4 holds NaN"),
        (4, "-1200,,0", "line 4 has an empty field"),
        (4, "#DIV/0!,1,0", "line 4 has '#DIV/0!'"),
        (1, "-1500,n/a,0", "line 1 has 'n/a'"),
        (12, "0,1", "line 12 does not have the 3 columns"),
        (4, '"-1,200",1,0', "both '-1500.0' on line 1 and '-1,200' on line 4"),
    ],
)
def test_a_bad_line_is_named(folder, line, text, cause):
    lines = rows()
    lines[line - 1] = text
    with pytest.raises(ValueError, match=cause):
        read_lines(folder, lines)


@settings(max_examples=150)
@given(
    delimiter=st.sampled_from(DELIMITERS),
    line=st.integers(1, len(TIMES) - 1),
    place=st.integers(0, 60),
    dropped=st.sampled_from([0, 1, 100]),
    damage=st.text(' \t\n\0\x0c\xa0,;|."#%_-−eDx1١', max_size=2),
)
def test_damage_to_a_line_is_refused_or_stays_in_it(
    folder, delimiter, line, place, dropped, damage
):
    lines = rows(delimiter)
    lines[line] = lines[line][:place] + damage + lines[line][place + dropped :]
    try:
        waveform = read_lines(folder, lines)
    except ValueError as error:
        named = set(map(int, re.findall(r"line (\d+)", str(error))))
    else:
        intact = np.delete(np.arange(len(TIMES)), line)
        assert set(TIMES[intact]) <= set(waveform.times)
        assert set(STRAIN[intact]) <= set(waveform.strain)
        return
    assert named & {line + 1, line + 2, line + 3}


@pytest.mark.parametrize(
    ("lines", "options", "cause"),
    [
        (rows(table=np.c_[TIMES, abs(STRAIN), TIMES / 37]), {}, "time,amplitude,phase"),
        (rows(table=TABLE[:, 1:]), {}, "too often for restarts.* --sample-rate"),
        (rows(table=TABLE[:, 1:2]), {}, "one column, and so no times: give --sample-rate"),
        (rows(table=TABLE.round(-3) + STRAIN.real[:, None] * [0, 1, 1]), {}, "too few digits"),
        (rows(table=TABLE[:, :2]), {"sample_rate": 2}, "leave out --sample-rate"),
        (["t,hp,hc", *rows()], {"sample_rate": 2}, "leave out --sample-rate"),
        (rows(table=TABLE[:, 1:]), {"sample_rate": 0}, "must be a positive number"),
        (rows(table=TABLE[:, :2]), {"mode22": True}, "needs a complex series"),
        (["n/a,1", *rows(table=TABLE[:, :2])], {}, "line 1 is not two plain numbers"),
        (["t,phase", *rows(table=TABLE[:, :2])], {}, "Say what they hold"),
        (rows(table=np.c_[TABLE, TIMES]), {}, "it has 4 columns"),
        (["hp,t,other", *rows()], {}, "Say what they hold"),
        (["t,hp,hc"], {}, "no rows of numbers"),
        (rows()[:1], {}, "too few samples"),
        (rows(table=TABLE * [1, 0, 0]), {}, "all zeros"),
        ([], {}, "it is empty"),
        (["\0".join(rows()[0])], {}, "UTF-16"),
        (rows(), {"columns": "time,phase"}, "needs time and one of"),
        (rows(), {"columns": "time,amp,phase"}, "got 'amp'"),
        (rows(), {"columns": "time,skip,plus,cross"}, "names column 4"),
        (rows(), {"inclination": 0.5}, "need modes"),
    ],
)
def test_text_that_is_no_waveform(folder, lines, options, cause):
    with pytest.raises(ValueError, match=cause):
        read_lines(folder, lines, **options)


def save_arrays(path, **arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


@pytest.mark.parametrize("name", ["named.npz", "named.h5"])
@pytest.mark.parametrize(
    ("arrays", "columns"),
    [
        ({"t": TIMES, "h": STRAIN}, None),
        ({"times": TIMES, "mine": STRAIN, "mass": 60.0}, None),
        ({"run/time": TIMES, "run/h_plus": TABLE[:, 1], "run/h_cross": TABLE[:, 2]}, None),
        ({"t": TIMES, "h": 2 * STRAIN, "other": STRAIN}, "strain=other"),
        ({"x": TIMES, "a": abs(STRAIN), "p": -TIMES / 37}, "time=x,amplitude=a,phase=p"),
    ],
)
def test_named_arrays(folder, name, arrays, columns):
    assert_clean(read(save_arrays(folder / name, **arrays), columns))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"t": TIMES, "a": STRAIN, "b": STRAIN}, r"not clear .* a \(12,\), b"),
        ({"t": TIMES, "h": STRAIN, "strain": STRAIN}, "could both be the strain"),
        ({"t": TIMES, "hp": STRAIN, "hc": STRAIN}, "plus must be real"),
        ({"t": TIMES[1:], "h": STRAIN}, "one shape"),
        ({"h": STRAIN}, "no times"),
        ({"t": TIMES[::-1], "h": STRAIN}, "backwards at sample 1"),
        ({"t": TIMES, "h": np.array([None] * 12)}, r"It holds t \(12,\)\."),
        ({"t": grid.TIMES + 1, "h": np.ones((2, 2565), complex)}, "not the grid's"),
    ],
)
def test_bad_named_arrays(folder, arrays, cause):
    with pytest.raises(ValueError, match=cause):
        read(save_arrays(folder / "bad.npz", **arrays))


def test_too_long_a_series_is_refused_unread(folder):
    with h5py.File(folder / "long.h5", "w") as file:
        file.create_dataset("t", (1000 * MAX_SAMPLES,), float, chunks=True)
        file.create_dataset("h", (1000 * MAX_SAMPLES,), complex, chunks=True)
    with pytest.raises(ValueError, match="too many samples"):
        read(folder / "long.h5")


@pytest.mark.parametrize("name", ["cut.npy", "cut.npz", "cut.h5"])
@given(share=st.floats(0.01, 0.99))
def test_a_cut_off_file_is_named(folder, name, share):
    path, strain = folder / name, np.ones((3, 2450), np.complex64)
    np.save(path, strain) if name == "cut.npy" else save_arrays(path, h=strain)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises((ValueError, OSError), match=f"{name}.* cut off"):
        read(path)


def test_a_mode_gives_the_peak_only_if_it_holds_the_merger(folder, run):
    times, modes = run
    path = save_arrays(folder / "mode.npz", t=times, h22=modes[2, 2])
    assert read(path).peak_time is None
    waveform = read(path, mode22=True)
    assert waveform.peak_time == pytest.approx(times[abs(modes[2, 2]).argmax()], abs=0.25)
    np.testing.assert_allclose(waveform.strain, modes[2, 2] * harmonic(2, 2, 0, 0))
    ripple = 1 + 0.02 * np.cos(times[:3000] / 9)
    save_arrays(path, t=times[:3000], h22=modes[2, 2][:3000] * ripple)
    assert read(path, mode22=True).peak_time is None


def write_old_sxs(path, times, modes, **attributes):
    with h5py.File(path, "w") as file:
        for order, factor in ((2, 1), (3, 2)):
            group = file.create_group(f"Extrapolated_N{order}.dir")
            group.attrs.update(attributes)
            for (ell, m), mode in {**modes, (2, 0): times / 1e3 + 0j}.items():
                group[f"Y_l{ell}_m{m}.dat"] = np.c_[times, factor * mode.real, factor * mode.imag]
    return path


def test_old_sxs_layout(tmp_path, run):
    times, modes = run
    path = write_old_sxs(tmp_path / "rhOverM.h5", times, modes)
    simulation = read_source(path)
    assert simulation.times[0] == 300
    assert simulation.modes.keys() == {*modes, (2, 0)}
    assert simulation.modes_at(times[-9:]).keys() == modes.keys()
    waveform = simulation.waveform(0.8, 0.1)
    np.testing.assert_allclose(waveform.strain, project(modes, 0.8, 0.1)[600:])
    assert "dropped the m = 0 modes" in waveform.notes[2]
    assert simulation.peak_time == pytest.approx(PEAK, abs=0.05)
    np.testing.assert_array_equal(simulation.modes[3, -3], modes[3, -3][600:])

    metadata = {"relaxation_time": 450.0, "reference_mass1": 0.25, "reference_mass2": 0.75}
    spins = {f"reference_dimensionless_spin{i}": [0, 0, i / 10] for i in (1, 2)}
    (tmp_path / "metadata.json").write_text(json.dumps(metadata | spins))
    simulation = read_source(path)
    assert simulation.times[0] == 450
    assert simulation.parameters == (3, 0.2, 0.1)
    assert simulation.metadata.remnant_mass is None


def test_sxs_metadata_is_scaled_and_remarks_are_unknown():
    entries = {"reference_mass1": 1.5, "reference_mass2": 0.5, "remnant_mass": 1.9}
    entries |= {"reference_eccentricity": "<1e-4", "remnant_dimensionless_spin": [0.1, 0, 0.6]}
    entries |= {"reference_position1": [0, 2, 0], "reference_position2": [0, -6, 0]}
    metadata = Metadata.of_sxs(entries)
    assert (metadata.remnant_mass, metadata.eccentricity, metadata.spins) == (0.95, None, None)
    assert metadata.masses.tolist() == [0.75, 0.25]
    assert metadata.separation.tolist() == [0, 1, 0]
    assert metadata.remnant_spin.tolist() == [0.1, 0, 0.6]


def test_any_inertial_sxs_waveform_is_converted():
    import sxs

    def waveform(**options):
        series = np.arange(9)[:, None] * STRAIN
        axes = {"time": TIMES / 10, "time_axis": 1, "modes_axis": 0}
        return sxs.WaveformModes(series, ell_min=0, ell_max=2, spin_weight=-2, **axes, **options)

    modes = from_sxs(waveform()).modes
    assert list(modes) == [(2, m) for m in range(-2, 3)]
    np.testing.assert_array_equal(modes[2, 1], 7 * STRAIN)
    with pytest.raises(ValueError, match="in the corotating frame"):
        from_sxs(waveform(frame_type="corotating"))
    with pytest.raises(ValueError, match="not hold the strain"):
        from_sxs(waveform(data_type="psi4"))


@pytest.mark.parametrize("name", ["modes.npz", "modes.h5"])
@pytest.mark.parametrize("turn", [np.asarray, np.transpose])
def test_a_table_of_modes(folder, name, turn):
    series = turn(np.outer([1, 2, 3], STRAIN))
    path = save_arrays(folder / name, t=TIMES, lm=[[2, 0], [2, 2], [3, -1]], h=series)
    modes = read_source(path).modes
    assert list(modes) == [(2, 0), (2, 2), (3, -1)]
    np.testing.assert_array_equal(modes[3, -1], 3 * STRAIN)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([[2, 2]], r"got t \(12,\), lm \(1, 2\), h \(2, 12\)"),
        ([[2, 2], [2, 2]], "each .* once"),
        ([[2, 2], [2.5, 1]], "whole numbers"),
        ([[2, 2], [2, 3]], r"no mode .* \(2, 3\)"),
        ([[2, 1], [3, 3]], r"no \(2,2\)"),
    ],
)
def test_bad_labels_of_modes(folder, labels, cause):
    with pytest.raises(ValueError, match=cause):
        read(save_arrays(folder / "labels.npz", t=TIMES, lm=labels, h=[STRAIN, STRAIN]))


def test_a_mode_s_table_must_be_real(folder):
    with pytest.raises(ValueError, match=r"Y_l2_m2\.dat' must be real"):
        read(save_arrays(folder / "complex.h5", **{"Y_l2_m2.dat": TABLE + 1j}))


def test_the_older_lvcnr_layout(folder):
    with h5py.File(folder / "older.h5", "w") as file:
        for name, values in {"amp": 1 + TIMES / 1e4, "phase": -TIMES / 37}.items():
            file.create_group(f"{name}_l2_m2").update(knots=TIMES, data=values, deg=5)
        file.attrs.update({f"spin{i}{axis}": i / 10 for i in (1, 2) for axis in "xyz"})
        file.attrs.update(eta=0.1875, eccentricity=-1.0)
    simulation = read_source(folder / "older.h5")
    times = simulation.times
    np.testing.assert_allclose(simulation.modes[2, 2], (1 + times / 1e4) * np.exp(-1j * times / 37))
    assert simulation.parameters == (3, 0.1, 0.2)
    assert simulation.metadata.eccentricity is None


@pytest.mark.parametrize(
    ("name", "attributes", "cause"),
    [
        ("rMPsi4.h5", {}, "not hold the strain"),
        ("a.h5", {"DataType": 3}, "not hold the strain"),
        ("a.h5", {"FrameType": 4}, "inertial"),
    ],
)
def test_other_sxs_data_is_refused(folder, run, name, attributes, cause):
    with pytest.raises(ValueError, match=cause):
        read(write_old_sxs(folder / name, *run, **attributes))


def test_lvcnr_agrees_with_sxs(test_data, tmp_path):
    from sxs.waveforms.format_handlers import lvcnr

    ours = read_source(test_data / "nr" / "GT0001.h5")
    shutil.copyfile(test_data / "nr" / "GT0001.h5", tmp_path / "timed.h5")
    with h5py.File(tmp_path / "timed.h5", "a") as file:
        file["NRtimes"] = ours.times
    theirs = lvcnr.load(tmp_path / "timed.h5")
    assert len(ours.modes) == 45
    for label, mode in ours.modes.items():
        np.testing.assert_allclose(mode, theirs.ndarray[:, theirs.index(*label)], atol=1e-7)


@pytest.mark.parametrize(
    ("name", "options", "start", "peak"),
    [
        ("SXS_BBH_2325/Strain_N2.h5", {}, 910, 9402.8),
        ("sxs_cache/Lev3:Strain_N2.h5", {}, 553, 9412.9),
        ("rhOverM_Asymptotic_GeometricUnits_CoM.h5", {}, 3682, 3692.8),
        ("BAM_q1.2_precessing.h5", {}, -1100, 0.1),
        ("maya/RO3_D10_q2.50_a0.40_oth.090_M120.npz", {}, 0, 1198.8),
        ("SXS_BBH_2305_22.h5", {}, -8000, None),
        ("SXS_BBH_2305_22.h5", {"columns": "time=t_zeroecc,strain=h22_zeroecc"}, -8010, None),
        (
            "rhOverM_EqualMassNonspinning_L2_M2.dat",
            {"columns": "time,amplitude,phase"},
            -426821,
            None,
        ),
    ],
)
def test_real_files(test_data, name, options, start, peak):
    waveform = read(test_data / "nr" / name, **options)
    assert waveform.times[0] == pytest.approx(start, abs=1)
    assert waveform.peak_time == pytest.approx(peak, abs=0.1)


def test_a_damaged_compressed_file_is_named(test_data, tmp_path):
    content = bytearray((test_data / "nr" / "SXS_BBH_2325" / "Strain_N2.h5").read_bytes())
    content[20_000:20_100] = bytes(100)
    (tmp_path / "Strain_N2.h5").write_bytes(content)
    with pytest.raises(ValueError, match=r"Strain_N2\.h5.* damaged"):
        read(tmp_path / "Strain_N2.h5")


@pytest.mark.parametrize("name", ["batch.npy", "batch.npz", "batch.h5"])
@pytest.mark.parametrize("times", [grid.INPUT_TIMES[-800:], grid.TIMES, PAPER_TIMES], ids=len)
def test_batches_come_out_on_the_grid(folder, name, times):
    stored = np.asfortranarray(times + 1j * np.arange(5)[:, None], ">c16")
    labels = np.arange(20.0).reshape(5, 4)
    path = folder / name
    np.save(path, stored) if name == "batch.npy" else save_arrays(path, a=stored, b=labels)
    batch = read(path)
    inspiral, truth = batch.split(batch.read(slice(1, 3)))
    row = 1j * np.array([[1], [2]])
    np.testing.assert_array_equal(inspiral, grid.INPUT_TIMES[-min(len(times), 2450) :] + row)
    np.testing.assert_array_equal(truth, None if len(times) == 800 else grid.FORECAST_TIMES + row)
    np.testing.assert_array_equal(batch.parameters, None if name == "batch.npy" else labels)
    assert batch.count == 5


def test_a_batch_larger_than_memory_is_read_in_parts(folder):
    with h5py.File(folder / "huge.h5", "w") as file:
        file.create_dataset("strain", (10**7, 2450), np.complex64, chunks=(1, 2450))[-1] = 1j
    batch = read(folder / "huge.h5")
    assert batch.max_rows * 2450 * 8 <= 2**27
    np.testing.assert_array_equal(batch.read(slice(10**7 - 2, 10**7))[:, 0], [0, 1j])


def test_examples_are_distinct_and_do_not_depend_on_the_split():
    batch = Batch.examples(EXAMPLE_BLOCK + 5)
    np.testing.assert_allclose(batch.read(slice(0, 3)), example_waveforms(3), atol=1e-7)
    across = batch.read(slice(EXAMPLE_BLOCK - 2, EXAMPLE_BLOCK + 5))
    np.testing.assert_array_equal(across[2:], batch.read(slice(EXAMPLE_BLOCK, None)))
    assert len(across) == 7
    assert not np.allclose(across[2], example_waveforms(1)[0])


def test_rows_of_an_npy_batch_are_not_copied_and_cannot_change_the_file(tmp_path):
    strain = np.arange(50 * 2450).reshape(50, -1).astype(np.complex64)
    np.save(path := tmp_path / "batch.npy", strain)
    batch = read_source(path)
    tracemalloc.start()
    rows = batch.read(slice(2, 40))
    allocated = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert allocated < rows.nbytes / 4
    assert np.array_equal(rows, strain[2:40])
    rows[:] = 0
    assert np.array_equal(np.load(path), strain)
