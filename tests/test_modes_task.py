"""What a model of modes is given, and what it learns."""

import math
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from generic_binaries import FOLDER, SOURCES, binaries, distance, drawn

from gwkernels.tasks.modes.examples import Examples, Flaws
from gwkernels.tasks.modes.merger import OUTPUTS, Merger
from gwkernels.tasks.modes.missing import counted_modes, with_ringing
from gwkernels.tasks.modes.task import ModesOptions, ModesTask, errors, unpack
from gwkernels.waveforms.modes import labels_up_to, with_mirrors
from gwkernels.waveforms.rotations import about_z, compose, turn_modes

CPU = torch.device("cpu")


def examples_of(stored, flaws):
    rows, draws = drawn(stored)
    return Examples(rows, flaws, draws)


def perfect(source="seobnrv5phm", **options):
    """A random forecast, and a target that is exactly it."""
    task = ModesTask(ModesOptions(**options), CPU)
    _, anchor, target = unpack(task.batch(*drawn(binaries(source))))
    torch.manual_seed(0)
    merger = Merger(0.1 * torch.randn(4, OUTPUTS), anchor, target.time_to_peak)
    rotor, level, modes = merger.at(target.times)
    size = modes.norm(dim=2)
    own = {"rotor": rotor, "log_size": level + size.log(), "modes": modes / size[..., None]}
    return task, merger, target._replace(**own, counted=torch.ones_like(target.counted))


@pytest.mark.parametrize("source", SOURCES)
def test_an_example_with_no_flaws_is_its_binary(source):
    stored, times = binaries(source), np.linspace(-900, 60, 50)
    seen = examples_of(stored, Flaws()).seen(torch.from_numpy(times).expand(4, -1), 4)
    modes = dict(zip(labels_up_to(4), seen.numpy().transpose(2, 0, 1), strict=True))
    expected = {label: x for label, x in with_mirrors(stored.modes(times)).items() if label[0] <= 4}
    assert distance(modes, expected).max() < 1e-3


def test_a_rough_row_teaches_a_truth_that_goes_on_from_its_input():
    stored, times = binaries("nrsur7dq2")[np.arange(64) % 4], np.linspace(-700, -100, 20)
    times = torch.from_numpy(times).expand(64, -1)
    plain = examples_of(stored, Flaws()).seen(times, 4)
    rough = examples_of(stored, Flaws(roughen=1))
    seen, truth = rough.seen(times, 4), turn_modes(*rough.truth(times, 4)[:2])
    away, apart = ((seen - x).norm(dim=(1, 2)) / seen.norm(dim=(1, 2)) for x in (plain, truth))
    assert 0.03 < away.median() < 0.3
    assert apart.median() < away.median() / 2
    assert perfect(roughen=1.0)[2].taught.all()


def test_an_aligned_teacher_is_given_the_ringing_of_a_simulation():
    stored = binaries("nrsur7dq2")
    others = [k for k, label in enumerate(stored.labels) if label != (2, 0)]
    labels = tuple(stored.labels[k] for k in others)
    without = replace(stored, labels=labels, amplitudes=stored.amplitudes[:, others], tilt=None)
    near = abs(stored.times - 10) < 30
    ours = with_ringing(drawn(without)[0]).amplitudes[:, -1, near].real.numpy()
    own = stored.amplitudes[:, stored.labels.index((2, 0)), near].real
    assert np.median(np.linalg.norm(ours - own, axis=1) / np.linalg.norm(own, axis=1)) < 0.4


@pytest.mark.parametrize(
    ("source", "distort", "counts"),
    [("seobnrv5phm", 0, True), ("seobnrv5phm", 1, False), ("seobnrv5ehm", 0, False)],
)
def test_a_mode_that_the_teacher_lacks_counts_only_where_it_is_scored(source, distort, counts):
    stored, labels = binaries(source), labels_up_to(5)
    examples = examples_of(stored, Flaws(distort=distort))
    counted = counted_modes(drawn(stored)[0], examples)
    assert ((counted[..., labels.index((4, 2))] == 1) == counts).all()
    assert (counted[..., labels.index((4, -4))] == 1).all()


def test_spoilt_rows_weigh_on_the_open_ended_estimate_by_their_share():
    task = ModesTask(ModesOptions(spoil=0.2), CPU)
    rows = binaries("seobnrv5ehm")[np.arange(1024) % 4]
    target = unpack(task.batch(*drawn(rows)))[2]
    judged = target.judged * target.given.isnan()
    assert (judged * (1 - target.taught)).sum() / judged.sum() == pytest.approx(0.2, abs=0.06)


def test_the_mismatch_by_hand():
    _, merger, target = perfect()
    assert errors(merger, target).whole.max() < 1e-9
    louder = target._replace(log_size=target.log_size + 0.1)
    np.testing.assert_allclose(errors(merger, louder).whole, 0.1**2 / 2, rtol=1e-3)
    # A turn by an angle costs a mode 1 - cos(m angle). At a steady frequency it is a shift in time.
    angle = torch.full_like(target.times, 0.01)
    ahead = target._replace(rotor=compose(target.rotor, about_z(angle)), frequency=angle)
    orders = torch.tensor([m for _, m in labels_up_to(5)], dtype=torch.float64)
    lost = (target.modes.abs() ** 2 * (1 - (0.01 * orders).cos())).sum(2)
    found = errors(merger, ahead)
    np.testing.assert_allclose(found.whole, (lost * target.weights).sum(1), rtol=2e-3)
    np.testing.assert_allclose(found.along, found.whole, rtol=2e-3)


def test_a_slip_of_radians_that_a_shift_mends_is_no_mismatch():
    _, merger, target = perfect()
    merger = replace(merger, outputs=0 * merger.outputs)
    rotor, level, modes = merger.at(target.times)
    size, frequency = modes.norm(dim=2), 0.2 + 0.1 * (target.times / 40).tanh()
    steady = target._replace(log_size=0 * level, modes=modes / size[..., None], frequency=frequency)
    merger = Mock(anchor=merger.anchor, at=lambda _: (rotor, -size.log(), modes))
    late = errors(merger, steady._replace(rotor=compose(rotor, about_z(8 * frequency))))
    assert (late.whole - late.along).min() > 0.3
    assert late.shifted.max() < 1e-5
    turned = errors(merger, steady._replace(rotor=compose(rotor, about_z(0.1 + 0 * level))))
    np.testing.assert_allclose(turned.shifted, turned.whole - turned.along, rtol=0.1, atol=1e-4)


def test_the_estimate_learns_a_quantile_and_a_spoilt_row_teaches_nothing_else():
    task, merger, target = perfect(judge=1.0, coverage=0.8)
    target = target._replace(taught=torch.zeros(4), judged=torch.ones(4))
    for error, slope in ((1e-6, 0.2), (0.1, -0.8)):
        off = target._replace(log_size=target.log_size + math.sqrt(2 * error))
        expected = slope * (merger.log_mismatch - math.log(error))
        np.testing.assert_allclose(task.row_losses(merger, off), expected, rtol=1e-2)


def test_wild_outputs_on_a_row_that_teaches_nothing_leave_the_loss_finite():
    task, merger, target = perfect("seobnrv5ehm")
    torch.manual_seed(0)
    for _ in range(10):
        outputs = (300 * torch.randn(4, OUTPUTS)).requires_grad_()
        wild = Merger(outputs, merger.anchor, torch.full((4,), torch.nan))
        task.row_losses(wild, target._replace(taught=torch.zeros(4))).sum().backward()
        assert outputs.grad.isfinite().all()


def test_a_judged_source_does_not_teach():
    for sources, taught in (((), 1), (("seobnrv5phm",), 0)):
        assert (perfect(judged_sources=sources)[2].taught == taught).all()


def test_a_short_run_learns_the_waveform_and_the_peak(command, tmp_path):
    def train(steps):
        data = [FOLDER / "seobnrv5phm.h5"]
        changes = [f"steps={steps}", "batch_size=16", "data.shares=[1]", "validation.rows=16"]
        changes += ["model={width=32, feed_forward=32, encoder_layers=1}", "optimizer.warmup=10"]
        changes += ["optimizer.rate=6e-3", "optimizer.final=0", "task={spoil=0, distort=0}"]
        options = [x for change in changes for x in ("--set", change)]
        with pytest.warns(UserWarning, match="not held out"):
            status, report = command(
                "train", "modes", "--data", *data, "--validation", *data,
                "--output", tmp_path / str(steps), *options,
            )  # fmt: skip
        assert status == 0, report
        return report["validation"]

    before, after = train(1), train(150)
    for name in ("mismatch_median", "given_mismatch_median", "peak_error_median"):
        assert after[name] < before[name] / 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("augment.distort=0.5", "for models of strain"),
        ('precision="bfloat16"', 'needs precision = "float32"'),
        ("model.channels=3", "needs channels"),
    ],
)
def test_recipes_that_cannot_work_are_refused(command, tmp_path, change, message):
    data = [FOLDER / f"{source}.h5" for source in SOURCES]
    options = "--data", *data, "--validation", *data, "--output", tmp_path, "--set", change
    status, text = command("train", "modes", *options)
    assert status == 1
    assert message in text
