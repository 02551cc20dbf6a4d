"""Recipes: TOML files that say what to train and how. docs/training.md lists every key."""

import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)
from pydantic import NonNegativeFloat as NonNegative

from gwkernels.model.config import ModelConfig
from gwkernels.model.presets import PRESETS

SHIPPED = Path(__file__).with_name("recipes")

Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Table(BaseModel):
    """A table of a recipe. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Task(Table):
    loss: Literal["relative", "mse"] = "relative"
    power: PositiveFloat = 1.0
    noise: NonNegative = 0.0
    slack: Share = 0.0
    shorten: Share = 0.0
    tokens: NonNegativeInt = 0


class Optimizer(Table):
    name: Literal["soap", "adam"] = "soap"
    rate: PositiveFloat = 3e-3
    betas: tuple[Beta, Beta] = (0.95, 0.99)
    weight_decay: NonNegative = 0.0
    clip: NonNegative = 1.0
    warmup: NonNegativeInt = 100
    schedule: Literal["linear", "plateau"] = "linear"
    final: Share = 0.0
    patience: NonNegativeInt = 2


class Data(Table):
    window: PositiveInt = 8192
    modes: tuple[tuple[int, int], ...] = ()
    inclinations: tuple[float, ...] = ()
    edge_on: Share = 0.0
    focus: NonNegative = 0.0


class Augment(Table):
    """The shares of rows that get each change, and the rms of a shift in M."""

    quadrupole_only: Share = 0.0
    drop_modes: Share = 0.0
    distort: Share = 0.0
    shift: Share = 0.0
    shift_size: NonNegative = 1.5


class Validation(Table):
    every: PositiveInt = 1000
    rows: PositiveInt = 1024
    stop_after: NonNegativeInt = 0


class Recipe(Table):
    preset: str
    steps: PositiveInt
    batch_size: PositiveInt
    seed: NonNegativeInt = 0
    precision: Literal["bfloat16", "float32"] = "bfloat16"
    compile: bool = False
    local_start: bool = False
    checkpoint_every: PositiveInt = 500
    model: dict[str, Any] = Field(default_factory=dict)
    task: Task = Task()
    optimizer: Optimizer = Optimizer()
    data: Data = Data()
    augment: Augment = Augment()
    validation: Validation = Validation()

    def config(self) -> ModelConfig:
        """The preset with the changes in the `model` table."""
        if self.preset not in PRESETS:
            raise ValueError(
                f"bad recipe: preset {self.preset!r} is not one of {', '.join(PRESETS)}"
            )
        if unknown := sorted(self.model.keys() - {field.name for field in fields(ModelConfig)}):
            raise ValueError(f"bad recipe: model.{unknown[0]}: unknown key")
        with _named_errors("model"):
            return TypeAdapter(ModelConfig).validate_python(
                asdict(PRESETS[self.preset]) | self.model
            )


@contextmanager
def _named_errors(*table: str) -> Iterator[None]:
    """Turn pydantic's report into one line that names each bad key of a recipe's `table`."""
    try:
        yield
    except ValidationError as error:
        problems = (
            ".".join(map(str, (*table, *problem["loc"])))
            + (": unknown key" if problem["type"] == "extra_forbidden" else f": {problem['msg']}")
            for problem in error.errors()
        )
        raise ValueError(f"bad recipe: {'; '.join(problems)}") from None


def load_recipe(recipe: str, changes: Sequence[str] = ()) -> Recipe:
    """Read a shipped recipe by name, or a file, and apply changes such as `optimizer.rate=1e-3`."""
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}
    path = shipped.get(recipe, Path(recipe))
    if not path.is_file():
        raise FileNotFoundError(
            f"the recipe {recipe} is neither a file nor one of {', '.join(shipped)}"
        )
    table = _parse(path.read_text(errors="replace"), str(path))
    for change in changes:
        table = _merge(table, _parse(change, f"--set {change}"))
    with _named_errors():
        return Recipe.model_validate(table)


def _parse(text: str, origin: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{origin} is not valid TOML: {error}") from None


def _merge(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merge(old.get(key), value) for key, value in new.items()}
    return new
