"""The training loop. A step depends only on the state, the seed, the rank and its own number."""

import math
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gwkernels.model.checkpoint import Checkpoint
from gwkernels.model.transformer import Transformer
from gwkernels.training.datasets import open_dataset
from gwkernels.training.distributed import World
from gwkernels.training.events import event_log
from gwkernels.training.local_start import start_local
from gwkernels.training.optimizer import learning_rate, make_optimizers
from gwkernels.training.precision import BranchFreeRelu
from gwkernels.training.projection import Projector
from gwkernels.training.recipe import Augment, Recipe
from gwkernels.training.state import State
from gwkernels.training.task import ForecastTask

MODEL_FILE = "model.safetensors"
STATE_FILE = "state.pt"
# The host looks at the loss, the clock and the signals this often, so a GPU is seldom waited for.
_CHECK_EVERY = 10


class Objective(nn.Module):
    """A task's loss as a module's forward pass, which is what DDP and `torch.compile` wrap."""

    def __init__(self, model: Transformer, task: ForecastTask, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.task, self.mixed = model, task, recipe.precision == "bfloat16"
        self.relu = BranchFreeRelu if recipe.compile else nullcontext
        if recipe.compile:
            self.compile(dynamic=False)

    def forward(self, *batch: Tensor) -> Tensor:
        with torch.autocast(batch[0].device.type, torch.bfloat16, enabled=self.mixed), self.relu():
            return self.task.loss(self.model, batch)


@dataclass(frozen=True)
class Outcome:
    ended: str
    """One of: finished, early stop, time budget, SIGTERM, SIGINT."""
    step: int
    validation: dict[str, float]
    """The figures of the weights in `MODEL_FILE`, if this invocation wrote it."""


class Trainer:
    """Checks the recipe and the data when made, and resumes the run in `folder` if there is one."""

    def __init__(
        self,
        recipe: Recipe,
        data: Path,
        validation: Path,
        folder: Path,
        world: World,
        init: str | None = None,
    ) -> None:
        if recipe.batch_size % world.size:
            raise ValueError(
                f"batch_size {recipe.batch_size} does not split over {world.size} ranks"
            )
        self.recipe, self.folder, self.world = recipe, folder, world
        self.task = task = ForecastTask(recipe, world.device)
        projector = Projector(recipe.data, recipe.augment, world.device, recipe.compile)
        self.data = open_dataset(data, task.times, projector, world.rank, world.size)
        plain = Projector(recipe.data.model_copy(update={"focus": 0}), Augment(), world.device)
        held_out = open_dataset(validation, task.times, plain, world.rank, world.size)
        if _same_sequence(self.data.provenance, held_out.provenance):
            warnings.warn(
                f"{validation} has the sampling and seed of {data}, so it is not held out",
                stacklevel=1,
            )
        rows = -(-recipe.validation.rows // world.size)
        self._held_out = held_out.draw(0, rows, np.random.default_rng(world.rank))

        torch.manual_seed(recipe.seed)
        model = Transformer(recipe.config(), task.ops)
        if recipe.local_start:
            start_local(model)
        model.to(world.device)
        identity = {"recipe": recipe.model_dump(mode="json"), "data": self.data.provenance}
        self.state = State(
            model,
            make_optimizers(model, recipe.optimizer, recipe.precision == "bfloat16"),
            identity,
        )
        if (folder / STATE_FILE).exists():
            self.state.restore(folder / STATE_FILE)
        elif (folder / MODEL_FILE).exists():
            raise FileExistsError(
                f"{folder} holds a model but no run to resume: train into a new folder"
            )
        elif init is not None:
            self._start_from(init)
        self._objective = world.replicate(Objective(model, task, recipe))
        self._published: dict[str, float] = {}

    def step(self) -> Tensor:
        """Take one step. Returns the loss, or NaN if it or its gradient is not finite."""
        state, options = self.state, self.recipe.optimizer
        rng = np.random.default_rng([self.recipe.seed, state.step, self.world.rank])
        strain = self.data.draw(state.step, self.recipe.batch_size // self.world.size, rng)
        loss: Tensor = self._objective(*self.task.batch(strain, rng))
        loss.backward()
        norm = nn.utils.clip_grad_norm_(
            state.model.parameters(), options.clip or math.inf, foreach=True
        )
        rate = self._rate()
        for optimizer in state.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        state.step += 1
        return loss.detach() + 0 * norm

    def run(self, minutes: float = math.inf, advance: Callable[[int], object] = int) -> Outcome:
        """Train until the recipe ends, the time is up, or SIGTERM or SIGINT arrives."""
        recipe, state = self.recipe, self.state
        deadline = time.monotonic() + 60 * minutes
        self.folder.mkdir(parents=True, exist_ok=True)
        with _noted_signals() as signals, self._logger() as log:
            ended, losses = self._verdict(), []
            if state.step == 0:
                self._write(state.save, STATE_FILE)  # an unwritable folder shows before any work
            while ended is None:
                losses.append(self.step())
                advance(1)
                validate = state.step % recipe.validation.every == 0 or state.step == recipe.steps
                save = validate or state.step % recipe.checkpoint_every == 0
                urgent = signals and self.world.size == 1  # several ranks must stop together
                if not (save or urgent or state.step % _CHECK_EVERY == 0):
                    continue
                wish = (
                    signals[0]
                    if signals
                    else "time budget"
                    if time.monotonic() > deadline
                    else None
                )
                loss, ended = self._agree(torch.stack(losses).mean().item(), wish)
                losses.clear()
                log({"train/loss": loss, "train/rate": self._rate()})
                if validate or ended == "time budget":
                    figures = self._validate(scheduled=validate)
                    log({f"validation/{name}": value for name, value in figures.items()})
                    ended = self._verdict() or ended
                if save or ended:
                    self._write(state.save, STATE_FILE)
        return Outcome(ended, state.step, self._published)

    def _start_from(self, init: str) -> None:
        checkpoint, model = Checkpoint.load(init), self.state.model
        own = model.state_dict()
        for name in sorted(own.keys() | checkpoint.weights.keys()):
            if (
                name not in own
                or name not in checkpoint.weights
                or own[name].shape != checkpoint.weights[name].shape
            ):
                raise ValueError(f"{init} does not fit the recipe's model: they differ in {name}")
        model.load_state_dict(checkpoint.weights)
        self.state.lineage = checkpoint.trained_on

    def _rate(self) -> float:
        return learning_rate(
            self.recipe.optimizer, self.state.step, self.recipe.steps, self.state.errors
        )

    def _verdict(self) -> str | None:
        errors, patience = self.state.errors, self.recipe.validation.stop_after
        if self.state.step >= self.recipe.steps:
            return "finished"
        return "early stop" if errors and 0 < patience < len(errors) - np.argmin(errors) else None

    def _agree(self, loss: float, wish: str | None) -> tuple[float, str | None]:
        """The mean loss over the ranks, and the first one's wish to stop."""
        losses, wishes = zip(*self.world.gather((loss, wish)), strict=True)
        if not np.isfinite(losses).all():
            raise ValueError(
                f"the loss became NaN or infinite by step {self.state.step}: check the data, or "
                f"lower optimizer.rate. {self.folder / STATE_FILE} is the last good checkpoint"
            )
        return float(np.mean(losses)), next(filter(None, wishes), None)

    def _validate(self, scheduled: bool) -> dict[str, float]:
        """Forecast the held-out rows, and publish the weights: under early stopping, the best."""
        state = self.state
        weights = {name: x.cpu() for name, x in state.model.state_dict().items()}
        errors = self.task.validate(Checkpoint(state.model.config, weights, {}), self._held_out)
        parts = self.world.gather({name: x.cpu().numpy() for name, x in errors.items()})
        figures = {
            f"{name}_{statistic.__name__}": float(
                statistic(np.concatenate([part[name] for part in parts]))
            )
            for name in errors
            for statistic in (np.mean, np.median, np.max)
        }
        error = next(iter(figures.values()))
        if not self.recipe.validation.stop_after or error < min(state.errors, default=math.inf):
            trained_on = state.identity | {
                "step": state.step,
                "validation": figures,
                "started_from": state.lineage,
            }
            self._write(Checkpoint(state.model.config, weights, trained_on).save, MODEL_FILE)
            self._published = figures
        if scheduled:  # one made at a time budget must not change the rest of the run
            state.errors.append(error)
        return figures

    def _write(self, write: Callable[[Path], None], name: str) -> None:
        """The first rank writes, and all of them stop if it cannot."""
        problem = None
        if self.world.rank == 0:
            try:
                write(self.folder / name)
            except OSError as error:
                problem = error.strerror or str(error)
        if problem := self.world.gather(problem)[0]:
            raise OSError(
                f"cannot write {self.folder / name} at step {self.state.step}: {problem}. Any "
                "earlier checkpoint is intact, and the same command resumes from it"
            )

    @contextmanager
    def _logger(self) -> Iterator[Callable[[dict[str, float]], None]]:
        if self.world.rank:
            yield lambda scalars: None
            return
        with event_log(self.folder / "logs", self.state.step) as write:
            yield lambda scalars: write(self.state.step, scalars)


def _same_sequence(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return all(key in first and first[key] == second.get(key) for key in ("sampling", "seed"))


@contextmanager
def _noted_signals() -> Iterator[list[str]]:
    """Note SIGTERM and SIGINT instead of dying of them, so that the run can save itself first."""
    noted: list[str] = []

    def note(number: int, frame: Any) -> None:
        noted.append(signal.Signals(number).name)

    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGINT):
            stack.callback(signal.signal, number, signal.signal(number, note))
        yield noted
