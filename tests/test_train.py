"""The `train` command: learning, resuming, stopping, refusing, and DDP."""

import errno
import json
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gwkernels.commands.cli import execute
from gwkernels.devices import CPU
from gwkernels.model.checkpoint import Checkpoint
from gwkernels.model.presets import PRESETS
from gwkernels.native import EngineError, FallbackWarning
from gwkernels.tasks.strain import StrainTask
from gwkernels.training import recipe as recipes
from gwkernels.training.distributed import World
from gwkernels.training.loop import Trainer
from gwkernels.waveforms import shards
from gwkernels.waveforms.examples import EXAMPLES

RECIPE = """
preset = "compact"
steps = 30
batch_size = 4
checkpoint_every = 10
precision = "float32"
task = { noise = 0.1, shorten = 0.5, slack = 0.5 }
optimizer = { warmup = 0, rate = 0.01 }
augment = { distort = 0.5, shift = 0.5, drop_modes = 0.5 }
validation = { every = 10, rows = 16 }
data = { window = 16, focus = 0.5 }
[model]
width = 16
heads = 1
feed_forward = 16
encoder_layers = 1
decoder_layers = 1
encoder_patch = 49
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, binaries = tmp_path_factory.mktemp("inputs"), shards.read_shard(EXAMPLES)
    (folder / "recipe.toml").write_text(RECIPE)
    (folder / "train").mkdir()
    for first in (0, 8, 16):
        shards.write_shard(folder / "train" / f"{first}.h5", binaries[first : first + 8], {})
    shards.write_shard(folder / "validation.h5", binaries[24:], {})
    return folder


def arguments(inputs, output, *options):
    paths = ["--data", inputs / "train", "--validation", inputs / "validation.h5"]
    rest = ["--output", output, "--device", "cpu", "--json", *options]
    return list(map(str, [inputs / "recipe.toml", *paths, *rest]))


@pytest.fixture
def train(inputs, tmp_path, command):
    return lambda *options: command("train", *arguments(inputs, tmp_path / "run", *options))


@pytest.fixture(scope="module")
def unbroken(inputs):
    assert execute("train", arguments(inputs, inputs / "unbroken")) == 0
    return inputs / "unbroken"


def assert_resumes(train, tmp_path, unbroken, step):
    assert torch.load(tmp_path / "run" / "state.pt")["step"] == step
    assert train()[1]["ended"] == "finished"
    ours, theirs = (Checkpoint.load(x / "model.safetensors") for x in (tmp_path / "run", unbroken))
    torch.testing.assert_close(ours.weights, theirs.weights, atol=0, rtol=0)


def at_step(monkeypatch, step, action):
    """Run `action` once, just before the step."""
    original, pending = Trainer.step, [action]

    def patched(self):
        if self.state.step == step and pending:
            pending.pop()(self)
        return original(self)

    monkeypatch.setattr(Trainer, "step", patched)


def test_a_run_learns_logs_and_records_its_provenance(unbroken):
    logs = EventAccumulator(str(unbroken / "logs")).Reload()
    losses = [event.value for event in logs.Scalars("train/loss")]
    assert losses == sorted(losses, reverse=True)
    assert [event.step for event in logs.Scalars("validation/mismatch_median")] == [10, 20, 30]
    trained_on = Checkpoint.load(unbroken / "model.safetensors").trained_on
    assert (trained_on["data"]["binaries"], trained_on["recipe"]["steps"]) == (24, 30)


def test_sigkill_and_resume_give_the_weights_of_an_unbroken_run(train, inputs, tmp_path, unbroken):
    script = f"""
import signal, sys, torch
from gwkernels.commands.cli import execute
from gwkernels.training.loop import Trainer
torch.set_num_threads({torch.get_num_threads()})
step = Trainer.step
Trainer.step = lambda run: step(run) if run.state.step < 17 else signal.raise_signal(9)
execute("train", sys.argv[1:])
"""
    killed = subprocess.run([sys.executable, "-c", script, *arguments(inputs, tmp_path / "run")])
    assert killed.returncode == -signal.SIGKILL
    assert_resumes(train, tmp_path, unbroken, 10)


def test_sigterm_saves_the_step_it_arrives_in(train, tmp_path, unbroken, monkeypatch):
    at_step(monkeypatch, 13, lambda _: signal.raise_signal(signal.SIGTERM))
    status, report = train()
    assert (status, report["ended"]) == (143, "SIGTERM")
    assert_resumes(train, tmp_path, unbroken, 14)


def test_a_time_budget_stops_with_a_model_and_resumes(train, tmp_path, unbroken, monkeypatch):
    run = Trainer.run
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run", lambda self, minutes, *bar: run(self, minutes * 1e-9, *bar))
        status, report = train("--minutes", 1)
    assert (status, report["ended"]) == (0, "time budget")
    assert Checkpoint.load(report["model"]).trained_on["step"] == 10
    assert_resumes(train, tmp_path, unbroken, 10)


def test_a_full_disk_leaves_the_last_checkpoint(train, tmp_path, unbroken, monkeypatch):
    write = Path.write_bytes

    def half(path, contents):
        write(path, contents[: len(contents) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        at_step(patch, 15, lambda _: patch.setattr(Path, "write_bytes", half))
        status, message = train()
    assert status == 1
    assert "No space left on device. Any earlier checkpoint is intact" in message
    assert {path.name for path in (tmp_path / "run").iterdir()} == {
        ".lock",
        "logs",
        "model.safetensors",
        "state.pt",
    }
    assert_resumes(train, tmp_path, unbroken, 10)


@pytest.mark.parametrize(("step", "saved"), [(0, 0), (19, 10)])
def test_a_nan_loss_leaves_the_last_checkpoint(train, tmp_path, unbroken, monkeypatch, step, saved):
    at_step(monkeypatch, step, lambda run: run.state.model.head.bias.data.fill_(torch.nan))
    status, message = train()
    assert status == 1
    assert "the loss became NaN" in message
    assert_resumes(train, tmp_path, unbroken, saved)


@pytest.mark.parametrize("options", [(), ("--set", "seed=1")])
def test_a_second_run_is_kept_out_of_a_busy_folder(train, tmp_path, unbroken, monkeypatch, options):
    second = []
    at_step(monkeypatch, 0, lambda _: second.extend(train(*options)))
    at_step(monkeypatch, 1, lambda _: signal.raise_signal(signal.SIGTERM))
    train()
    assert second[0] == 1
    assert ("another recipe.seed" if options else "another run is writing") in second[1]
    assert_resumes(train, tmp_path, unbroken, 2)


def test_of_two_runs_that_find_a_folder_empty_the_later_is_refused(inputs, tmp_path):
    first, second = (trainer(inputs, "steps=1", f"seed={seed}") for seed in (0, 1))
    first.folder = second.folder = tmp_path
    first.run()
    with pytest.raises(OSError, match="another run has just written"):
        second.run()
    assert Checkpoint.load(tmp_path / "model.safetensors").trained_on["recipe"]["seed"] == 0


def test_a_model_with_a_shorter_horizon_can_be_evaluated(train, inputs, command):
    _, report = train("--set", "steps=1", "--set", "model.horizon=60")
    options = ["--model", report["model"], "--waveforms", 8, "--device", "cpu"]
    status, scores = command("evaluate", inputs / "validation.h5", *options)
    assert (status, scores["waveforms"]) == (0, 8)


def test_early_stopping_keeps_the_best_weights(train, monkeypatch):
    errors = iter([1.0, 0.5, 0.2, 0.3, 0.4, 0.1])  # the first is the rehearsal's
    monkeypatch.setattr(StrainTask, "validate", lambda *_: {"error": torch.tensor([next(errors)])})
    _, report = train("--set", "validation = { every = 2, stop_after = 2 }")
    assert (report["ended"], report["step"]) == ("early stop", 8)
    assert Checkpoint.load(report["model"]).trained_on["step"] == 4


def test_a_run_starts_from_existing_weights(train, unbroken):
    start = unbroken / "model.safetensors"
    _, report = train("--init", start, "--set", "steps=2", "--set", "optimizer.rate=1e-9")
    before, after = Checkpoint.load(start), Checkpoint.load(report["model"])
    torch.testing.assert_close(after.weights, before.weights)
    assert after.trained_on["started_from"] == before.trained_on


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("stepz=3", "stepz: unknown key"),
        ("optimizer.rat=1", "optimizer.rat: unknown key"),
        ("model.widht=32", "bad recipe: model.widht: unknown key"),
        ("task.nois=0.1", "task.nois: unknown key"),
        ("task.slack=1.5", "task.slack: Input should be less than or equal to 1"),
        ("task.noise=inf", "task.noise: Input should be a finite number"),
        ("augment.shif=1", "augment.shif: unknown key"),
        ("augment.shift=2", "augment.shift: Input should be less than or equal to 1"),
        ("data.shares=[0]", "data.shares.0: Input should be greater than 0"),
        ("data.shares=[1,2]", "data.shares has 2 entries, and there are 1 datasets"),
        ("preset='compakt'", "bad recipe: preset 'compakt'"),
        ("optimizer.rate=-1", "optimizer.rate: Input should be greater than 0"),
        ("model.width=20", "width must be a multiple of 16"),
        ("model.pooled_outputs=3", "model.pooled_outputs must be 0 or"),
        ("task.spoil=0.1", "task.spoil and task.judged_sources need model.pooled_outputs=10"),
        ("task={spoil=0.1,shortest=100}", "task.shortest must be over 250"),
        ("data.echo=0", "data.echo: Input should be greater than 0"),
        ("steps", "not valid TOML"),
        ("data.modes=[[7,7]]", "has no mode (7, 7)"),
        ("model.input_length=4900", "is on another grid: it covers -5400..150 M"),
    ],
)
def test_a_bad_recipe_is_refused_by_name(train, tmp_path, change, cause):
    status, message = train("--set", change)
    assert status == 1
    assert cause in message
    assert not (tmp_path / "run").exists()


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-1000])


def stretch(path):
    shard = shards.read_shard(path)
    shards.write_shard(path, replace(shard, times=2 * shard.times), {})


@pytest.mark.parametrize(
    ("damage", "cause"), [(cut_off, "is cut off"), (stretch, "has another time grid")]
)
def test_a_bad_shard_is_refused_by_name(train, inputs, tmp_path, damage, cause):
    data = shutil.copytree(inputs / "train", tmp_path / "data")
    damage(data / "8.h5")
    status, message = train("--data", data)
    assert status == 1
    assert f"8.h5 {cause}" in message
    assert not (tmp_path / "run").exists()


def test_projected_strain_on_another_grid_is_refused_by_name(train, tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["data"] = np.zeros((2, 5065), complex)
    assert "other.h5 is on another grid" in train("--data", tmp_path / "other.h5")[1]


def test_projected_strain_trains_with_a_warning_that_it_is_not_augmented(train, tmp_path):
    with h5py.File(tmp_path / "paper.h5", "w") as file:
        file["data"] = np.exp(-0.1j * np.arange(10130))[None]
    options = ["--data", tmp_path / "paper.h5", "--set", "steps=1"]
    assert "data.modes cannot select" in train(*options, "--set", "data.modes=[[2,2]]")[1]
    with pytest.warns(UserWarning, match="do not apply"):
        assert train(*options)[1]["ended"] == "finished"


def test_other_runs_are_refused(train, tmp_path, unbroken):
    shutil.copytree(unbroken, tmp_path / "run")
    assert "another recipe.optimizer.rate" in train("--set", "optimizer.rate=0.5")[1]
    cut_off(tmp_path / "run" / "state.pt")
    assert "state.pt is cut off" in train()[1]
    (tmp_path / "run" / "state.pt").unlink()
    assert "holds a model but no run" in train()[1]


STAGES = sorted(path for path in recipes.SHIPPED.glob("*.toml") if path.stem != "fine-tune")


@pytest.mark.parametrize("path", STAGES, ids=lambda path: path.stem)
def test_every_shipped_recipe_runs(inputs, tmp_path, path):
    small = ["steps=2", "batch_size=1", "compile=false", "validation.rows=1", "data.shares=[]"]
    short = ["model.input_length=980", "model.min_input_length=750"]
    if recipes.load_recipe(path.stem).config().encoder_only:
        short = []
    options = [word for change in small + short for word in ("--set", change)]
    assert execute("train", [path.stem, *arguments(inputs, tmp_path, *options)[1:]]) == 0


@pytest.mark.parametrize("preset", PRESETS)
def test_shipped_weights_come_from_the_shipped_recipes(preset):
    checkpoint = Checkpoint.load(preset)
    assert checkpoint.config == recipes.Recipe(**checkpoint.trained_on["recipe"]).config()
    shipped = [recipes.load_recipe(str(path)) for path in recipes.SHIPPED.glob(f"{preset}*.toml")]
    stage, stages = checkpoint.trained_on, 0
    while stage:
        assert recipes.Recipe.model_validate(stage["recipe"]) in shipped
        assert stage["step"] == stage["recipe"]["steps"]
        if isinstance(stage["data"], list):
            taught = {x["source"] for x in stage["data"]} - {"seobnrv5hm", "nrsur7dq2-ehm"}
            taught -= set(stage["recipe"]["task"]["judged_sources"])
            others = {"imrphenomthm", "imrphenomtphm"} if preset == "bridge" else set()
            assert taught == {"seobnrv5phm", "seobnrv5ehm", "nrsur7dq2", *others}
        else:
            assert stage["data"]["source"] == "seobnrv5hm"
        stage, stages = stage["started_from"], stages + 1
    assert stages == len(shipped)


def test_compact_aligned_is_the_third_stage_of_compact():
    stage, aligned = Checkpoint.load("compact").trained_on, Checkpoint.load("compact-aligned")
    while isinstance(stage["data"], list):
        stage = stage["started_from"]
    assert (aligned.trained_on, aligned.config) == (stage, PRESETS["compact"])


def trainer(inputs, *changes, data=("train",), world=None):
    recipe = recipes.load_recipe(str(inputs / "recipe.toml"), changes)
    paths, world = [inputs / name for name in data], world or World(CPU)
    return Trainer(recipe, paths, [inputs / "validation.h5"], inputs / "unused", world)


def test_the_gradient_is_clipped_before_the_optimisers_see_it(inputs):
    run, seen = trainer(inputs, "optimizer.clip=0.01"), []
    run.state.optimizers[0].register_step_pre_hook(
        lambda *_: seen.extend(x.grad.flatten() for x in run.state.model.parameters())
    )
    run.step()
    assert torch.cat(seen).norm() == pytest.approx(0.01, rel=1e-3)


def test_each_rank_seed_and_step_has_its_own_rows(inputs, monkeypatch):
    monkeypatch.setattr(World, "replicate", lambda _, module: module)
    ranks = [(0, 0), (1, 0), (0, 1)]
    runs = [
        trainer(inputs, f"seed={seed}", data=["train/0.h5"], world=World(CPU, rank, 2))
        for rank, seed in ranks
    ]
    targets = [run.batch()[4] for run in runs]
    runs[0].state.step += 1
    assert len(torch.cat([*targets, runs[0].batch()[4]]).unique(dim=0)) == 4 * 2


def test_an_echoed_batch_comes_back_after_forty_steps_also_in_a_resumed_run(inputs):
    def targets(run, steps):
        return [run.batch()[4].clone() for run.state.step in steps]

    first, second, again, fresh = targets(trainer(inputs, "data.echo=2"), [3, 4, 43, 83])
    assert torch.equal(first, again)
    assert len(torch.cat([first, second, fresh]).unique(dim=0)) == 3 * 4
    assert torch.equal(targets(trainer(inputs, "data.echo=2"), [123])[0], fresh)


@pytest.fixture(scope="module")
def other(inputs):
    """A dataset with another time axis and fewer modes, whose waveforms are 100 times as loud."""
    binaries = shards.read_shard(inputs / "train" / "0.h5")
    loud = replace(
        binaries,
        times=binaries.times[1:],
        labels=((2, 2),),
        phase=binaries.phase[:, 1:],
        amplitudes=100 * binaries.amplitudes[:, [binaries.labels.index((2, 2))], 1:],
    )
    (inputs / "other").mkdir()
    shards.write_shard(path := inputs / "other" / "validation.h5", loud, {"source": "loud"})
    return path


@pytest.mark.parametrize(("shares", "loud"), [([], 4), ([3, 1], 2), ([0.3, 0.5], 5)])
def test_every_batch_holds_each_datasets_share(inputs, other, shares, loud):
    changes = f"data.shares={shares}", "batch_size=8", "model.frame=false"
    run = trainer(inputs, *changes, data=["train", other])
    for run.state.step in range(3):
        sizes = run.batch()[4].abs().amax((1, 2))
        assert (sizes > 0.7).tolist() == [False] * (8 - loud) + [True] * loud


def test_several_datasets_are_recorded_and_validated_one_by_one(train, inputs, other, monkeypatch):
    def loudness(task, engine, held_out):
        return {"error": 1.0 + 2 * (held_out[0].abs().amax(1) > 0.7)}

    monkeypatch.setattr(StrainTask, "validate", loudness)
    options = ["--validation", inputs / "validation.h5", other, "--set", "steps=2"]
    _, report = train(*options, "--data", inputs / "train", other)
    means = {name: x for name, x in report["validation"].items() if name.endswith("mean")}
    assert list(means.items()) == [
        ("error_mean", 2),
        ("validation.h5/error_mean", 1),
        ("other/validation.h5/error_mean", 3),
    ]
    assert [x["binaries"] for x in Checkpoint.load(report["model"]).trained_on["data"]] == [24, 8]
    assert "another data" in train(*options, "--data", other, inputs / "train")[1]
    assert "is given twice" in train("--validation", other, other)[1]
    starved = train("--data", inputs / "train", other, "--set", "data.shares=[99,1]")
    assert f"{other} would get none of a rank's 4 rows" in starved[1]


def no_engine(*arguments):
    raise EngineError("it was not built.")


def test_validation_runs_on_what_can_and_says_so(train, monkeypatch):
    monkeypatch.setattr("gwkernels.engines.cpu.CpuEngine", no_engine)
    with pytest.warns(FallbackWarning, match="it was not built"):
        _, report = train("--set", "steps=2")
    assert report["validated_on"].startswith("reference")
    assert report["validation"]["mismatch_mean"] > 0


def test_a_validation_that_cannot_run_stops_the_run_before_its_first_step(
    train, tmp_path, monkeypatch
):
    monkeypatch.setattr("gwkernels.engines.cpu.CpuEngine.__call__", no_engine)
    assert "it was not built" in train()[1]
    assert not (tmp_path / "run").exists()


def test_bfloat16_on_an_old_card_is_refused_with_a_remedy_that_works(inputs, monkeypatch):
    card = SimpleNamespace(name="T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    with pytest.raises(ValueError, match=r"T4.*bfloat16 needs") as refusal:
        trainer(inputs, "precision='bfloat16'", world=World(torch.device("cuda", 0)))
    (change,) = shlex.split(str(refusal.value).partition("--set")[2].rstrip("."))
    assert recipes.load_recipe("compact", [change]).precision == "float32"


def test_two_ranks_give_the_gradients_of_one_and_train_together(inputs, tmp_path):
    worker = Path(__file__).with_name("ddp_worker.py")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    job = subprocess.run(
        [*torchrun, worker, *arguments(inputs, tmp_path)], capture_output=True, text=True
    )
    assert job.returncode == 0, job.stderr
    assert json.loads(job.stdout)["ended"] == "finished"  # one report, from the first rank
    assert job.stderr.count("gradients agree") == job.stderr.count("replays agree") == 2
