"""The training step as a CUDA graph: recorded and replayed on the CPU, and on any card."""

from contextlib import nullcontext
from unittest.mock import MagicMock

import h5py
import numpy as np
import pytest
import torch
from generic_binaries import FOLDER
from recorded_cuda import RecordedCuda
from torch.nn.utils import parameters_to_vector

from gwkernels.commands import ranks
from gwkernels.devices import CPU
from gwkernels.tasks.bridge.ops import Ops
from gwkernels.tasks.strain import StrainTask
from gwkernels.training import loop, soap, step
from gwkernels.training.capture import WARM_UP
from gwkernels.training.distributed import World
from gwkernels.training.loop import Trainer
from gwkernels.training.recipe import Recipe, load_recipe
from gwkernels.waveforms import shards
from gwkernels.waveforms.examples import EXAMPLES

pytestmark = pytest.mark.filterwarnings("ignore:.*not held out", "ignore:.*do not apply")

SMALL = [
    *("batch_size=8", "compile=false", "validation.rows=1", "optimizer.warmup=2"),
    "model={width=16,heads=1,feed_forward=16,encoder_layers=1}",
    "data={shares=[],window=1}",
]
SHORT = "model={input_length=500,min_input_length=500,horizon=20,decoder_layers=1}"
PATCHED = SHORT, "model.encoder_patch=100", "task.spoil=0.5", "augment.shift=0.5"
# The recipe, its second dataset, and changes.
CASES = {
    "compact": ("compact-4", FOLDER / "seobnrv5phm.h5", *PATCHED),
    "echo": ("compact-4", None, *PATCHED, "augment.one_polarisation=0.3", "data.echo=2"),
    "token-subset": ("higher-modes", None, SHORT, "local_start=false", "task.tokens=16"),
    "adam": ("paper-2022", "strain", SHORT, "task.tokens=16", "data.modes=[]"),
    "bridge": (
        "bridge",
        None,
        "task={spoil=0.5,on_grid=0.5}",
        "augment.extract=0.5",
        "data.echo=2",
    ),
    "modes": ("modes", FOLDER / "seobnrv5ehm.h5", "task={spoil=0.2,roughen=0.3}"),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Shards of unlike sizes. A window holds one, and is replaced every few steps."""
    folder, binaries = tmp_path_factory.mktemp("data"), shards.read_shard(EXAMPLES)
    (folder / "shards").mkdir()
    for rows in (slice(0, 2), slice(2, 3), slice(3, 5)):
        shards.write_shard(folder / "shards" / f"{rows.start}.h5", binaries[rows], {})
    with h5py.File(folder / "strain", "w") as file:
        file["data"] = np.exp(-0.1j * np.outer([1, 1.1, 1.2], np.arange(10130)))
    return folder


@pytest.fixture
def trainer(data, tmp_path, monkeypatch):
    monkeypatch.setattr("gwkernels.tasks.bridge.task.fastest_ops", lambda _: Ops())  # as on a card
    monkeypatch.setattr(step, "_ECHO_STEPS", 2)
    monkeypatch.setattr(soap, "_STATISTICS_EVERY", 2)
    monkeypatch.setattr(soap, "_BASIS_EVERY", 4)

    def trainer(case, graph, *more, device=CPU):
        name, second, *changes = CASES[case]
        recipe = load_recipe(name, [*SMALL, *changes, *more])
        paths = [data / "shards", *([data / second] if second else [])]
        return Trainer(recipe, paths, [EXAMPLES], tmp_path, World(device), graph=graph)

    return trainer


def after(run, steps):
    """The losses, and the change of the weights."""
    start = parameters_to_vector(run.state.model.parameters()).detach()
    losses = torch.stack([run.step() for _ in range(steps)])
    return losses, parameters_to_vector(run.state.model.parameters()).detach() - start


@pytest.mark.parametrize("case", CASES)
def test_replays_give_the_eager_steps_weights(trainer, monkeypatch, case):
    """The capture also shows that a step makes no upload and never waits."""
    fake = RecordedCuda().install(monkeypatch)
    eager, captured = (after(trainer(case, graph), 7) for graph in (False, True))
    assert eager[1].any()
    torch.testing.assert_close(captured, eager, atol=0, rtol=0)
    # With an echo, the two fresh batches after the first two have a graph of their own.
    assert fake.replays == 5 + 2 * ("data.echo=2" in CASES[case])


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_on_a_card_replays_follow_the_eager_steps(trainer, case):
    """Atomic sums make no two runs alike, so the rate is too small for them to drift apart."""
    changes, card = ["optimizer.rate=1e-5"], torch.device("cuda", 0)
    eager, captured = (
        after(trainer(case, graph, *changes, device=card), 3 * WARM_UP) for graph in (False, None)
    )
    torch.testing.assert_close(captured[0], eager[0], atol=0, rtol=0.02)
    assert torch.cosine_similarity(captured[1], eager[1], 0) > 0.9


def test_a_captured_run_frees_its_graph_and_resumes_without_one(trainer, monkeypatch):
    fake = RecordedCuda().install(monkeypatch)
    monkeypatch.setattr(loop, "_CHECK_EVERY", 4)
    unbroken, captured = (trainer("token-subset", graph, "steps=6") for graph in (False, True))
    after(unbroken, 6)
    assert captured.run(minutes=0).step == 4
    assert (fake.replays, len(fake.graphs)) == (2, 0)
    resumed = trainer("token-subset", False, "steps=6")
    assert resumed.run().step == 6
    weights = (run.state.model.state_dict() for run in (resumed, unbroken))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize(("options", "graph"), [([], True), (["--no-graph"], False)])
def test_a_gpu_takes_the_graph_unless_told_not_to(command, tmp_path, monkeypatch, options, graph):
    def stop(*arguments):
        raise ValueError(f"graph is {arguments[-1]}")

    for name in ("Validator", "open_dataset", "initial_model", "make_optimizers"):
        monkeypatch.setattr(loop, name, MagicMock(return_value=MagicMock(provenances=[{}])))
    monkeypatch.setattr(loop, "Step", stop)
    monkeypatch.setattr(Recipe, "make_task", MagicMock())
    monkeypatch.setattr(ranks, "join_world", lambda _: nullcontext(World(torch.device("cuda", 0))))
    paths = "--data", EXAMPLES, "--validation", EXAMPLES, "--output", tmp_path
    assert f"graph is {graph}" in command("train", "quick", *paths, *options)[1]


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [
        (lambda x: x.sum().item(), "waits"),
        (lambda x: x.tolist(), "waits"),
        (lambda x: x[x.real > 0], "waits"),
        (lambda x: x[:, [0, 2]], "uploads"),
        (lambda x: torch.from_numpy(np.ones(2)), "uploads"),
        (lambda x: torch.tensor([1, 2], device=x.device), "uploads"),
        (lambda x: torch.arange(2).to(x.device), "uploads"),
    ],
)
def test_a_step_that_cannot_be_captured_is_an_error_with_a_remedy(
    trainer, monkeypatch, flaw, cause
):
    RecordedCuda().install(monkeypatch, warm_up=0)
    run = trainer("token-subset", True)
    monkeypatch.setattr(StrainTask, "_teach", lambda _, strain, draws: flaw(strain))
    with pytest.raises(
        ValueError, match=f"cannot be captured in a CUDA graph: .* {cause}.*--no-graph"
    ):
        run.step()
