"""What the bridge task teaches: its targets, its loss, and that a short run learns."""

import numpy as np
import pytest
from generic_binaries import drawn

from gwkernels.devices import CPU
from gwkernels.model.presets import PRESETS
from gwkernels.tasks.bridge.inspiral import FEATURES
from gwkernels.tasks.bridge.merger import OUTPUTS
from gwkernels.tasks.bridge.task import unpack
from gwkernels.training.distributed import World
from gwkernels.training.loop import Trainer
from gwkernels.training.objective import initial_model
from gwkernels.training.recipe import load_recipe
from gwkernels.waveforms import shards
from gwkernels.waveforms.examples import EXAMPLES
from gwkernels.waveforms.modes import project

BINARIES = shards.read_shard(EXAMPLES)
SMALL = ["model={width=32,feed_forward=32,encoder_layers=1}", "data={shares=[],echo=1}"]


def recipe(*changes):
    return load_recipe("bridge", [*SMALL, *changes])


def test_the_preset_has_the_tasks_sizes():
    assert (PRESETS["bridge"].channels, PRESETS["bridge"].pooled_outputs) == (FEATURES, OUTPUTS)


def test_a_target_is_the_strain_after_the_cut_in_the_anchors_units():
    task = recipe("data={inclinations=[50,130],edge_on=0}").make_task(CPU)
    both = task.held_out(*drawn(BINARIES[:8]))
    _, anchor, target, labels = unpack(both[: len(both) // 2])
    assert target.given.isnan().all()
    assert (unpack(both[len(both) // 2 :])[2].given == 102).all()
    assert 0 < anchor.mirrored.sum() < 8
    assert labels.taught.all()
    assert (target.times > -target.time_to_peak[:, None]).all()
    values = target.values * anchor.scale
    for row, (mirrored,) in enumerate(anchor.mirrored):
        modes = BINARIES[row : row + 1].modes(target.times[row].double().numpy())
        expected = project(modes, np.radians(130 if mirrored else 50), 0)[0]
        np.testing.assert_allclose(
            values[row].conj().resolve_conj() if mirrored else values[row], expected, atol=2e-5
        )


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_share_of_the_rows_ends_where_the_grid_does_and_most_are_told_so(share):
    task = recipe(f"task.on_grid={share}").make_task(CPU)
    target = unpack(task.batch(*drawn(BINARIES[np.arange(512) % 32])))[2]
    told = (target.given - 101.5).abs() <= 2.5
    assert told.float().mean() == pytest.approx(0.9 * share, abs=0.12)


def test_rows_that_are_not_taught_reach_only_the_heads():
    def gradient(*changes):
        options = recipe("task.judge=0", *changes)
        task = options.make_task(CPU)
        model = initial_model(options, task, CPU)
        task.loss(model, task.batch(*drawn(BINARIES))).backward()
        return model.pooled_head[-1].bias.grad

    assert gradient().any()
    assert not gradient("task.spoil=1").any()
    assert not gradient(f"task.judged_sources=['{BINARIES.source}']").any()
    assert gradient("task={spoil=1,judge=1}").nonzero().max() < 10


@pytest.mark.filterwarnings("ignore:.*not held out")
def test_a_short_run_learns(tmp_path):
    changes = "steps=30", "batch_size=32", "optimizer.warmup=2", "validation.rows=4"
    run = Trainer(recipe(*changes), [EXAMPLES], [EXAMPLES], tmp_path, World(CPU))
    unseen = run.task.batch(*drawn(BINARIES[np.arange(128) % 32], 1))
    before = run.task.loss(run.state.model, unseen).item()
    assert list(run.run().validation)[:6:3] == ["mismatch_mean", "peak_error_mean"]
    assert run.task.loss(run.state.model, unseen) < 0.95 * before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("precision='bfloat16'", 'needs precision = "float32"'),
        ("compile=true", "no compile"),
        ("augment.shift=0.1", "augment.shift"),
        ("model.pooled_outputs=16", f"needs pooled_outputs = {OUTPUTS}, got 16"),
        ("task.noise=0.1", "task.noise: unknown key"),
        ("data.modes=[[7,7]]", r"has no mode \(7, 7\)"),
    ],
)
def test_a_bad_recipe_is_refused_by_name(tmp_path, change, cause):
    with pytest.raises(ValueError, match=cause):
        Trainer(recipe(change), [EXAMPLES], [EXAMPLES], tmp_path, World(CPU))
