"""Which waveforms to score: the options that `evaluate` and `explain` share."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

from gwkernels.cli import add_engine_arguments, positive_int, whole_number
from gwkernels.waveforms.readers.options import (
    add_direction_arguments,
    add_layout_arguments,
    bounded,
)

if TYPE_CHECKING:
    from gwkernels.analysis.population import Population

PARAMETERS = ("q", "spin1", "spin2", "inclination", "azimuth")
MODE_SETS: dict[str, Callable[[int, int], bool]] = {
    "all": lambda ell, m: True,
    "l3": lambda ell, m: ell <= 3,
    "l2": lambda ell, m: ell <= 2,
    "22": lambda ell, m: ell == abs(m) == 2,
}
USUAL_WAVEFORMS = 256


@dataclass(frozen=True)
class Selection:
    waveforms: int | None = None
    seed: int = 0
    edge_on: float = 0.0
    """The share of the waveforms that is seen exactly edge-on."""
    inclination: float | None = None
    azimuth: float | None = None

    def count(self, binaries: int) -> int:
        return self.waveforms or max(binaries, USUAL_WAVEFORMS)

    def require_no_projection(self, name: str) -> None:
        if self != Selection(self.waveforms, self.seed):
            raise ValueError(f"--edge-on, --inclination and --azimuth need modes; {name} has none")

    def describe(self) -> str:
        angles = {"inclination": self.inclination, "azimuth": self.azimuth}
        parts = [f"random {k}" if x is None else f"{k} {x:g}" for k, x in angles.items()]
        edge_on = f", {100 * self.edge_on:.3g}% exactly edge-on" if self.edge_on else ""
        return f"{', '.join(parts)}{edge_on}, seed {self.seed}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="*",
        type=Path,
        metavar="INPUT",
        help="datasets, NR files, or batches that hold the merger (default: the built-in examples)",
    )
    add(
        "--sxs-catalog",
        nargs="*",
        metavar="ID",
        help="download the SXS catalog's quasi-circular non-precessing runs, or those named",
    )
    add(
        "--waveforms",
        type=positive_int,
        metavar="N",
        help=f"spread evenly over the binaries (default: one each, and at least {USUAL_WAVEFORMS})",
    )
    add("--seed", type=whole_number, default=0, help="of the random directions (default: 0)")
    add(
        "--edge-on",
        type=bounded(0, 1, "a share"),
        default=0.0,
        metavar="SHARE",
        help="seen exactly edge-on, 0 to 1",
    )
    add_direction_arguments(parser, "random")
    add_layout_arguments(parser)
    add_engine_arguments(parser)


def select(args: argparse.Namespace, shortest: int) -> "tuple[Population, dict[str, str]]":
    """The population that the options name, and a description of it."""
    from gwkernels.analysis.catalog import TAG, open_catalog
    from gwkernels.analysis.population import open_population
    from gwkernels.waveforms.examples import EXAMPLES

    selection = Selection(*(getattr(args, field.name) for field in fields(Selection)))
    if args.sxs_catalog is None:
        source = ", ".join(map(str, args.inputs)) or "built-in examples"
        inputs = args.inputs or [EXAMPLES]
        population = open_population(inputs, args.columns, args.mode22, selection, shortest)
    elif args.inputs:
        raise ValueError("give either INPUT or --sxs-catalog")
    else:
        source = f"SXS catalog {TAG}"
        population = open_catalog(args.sxs_catalog, selection, shortest)
    directions = selection.describe() if population.has_modes else "as stored"
    return population, {"input": source, "directions": directions}
