"""Make a dataset from a waveform model, or from your own files. Run it again to resume it."""

import argparse
import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from gwkernels import __version__
from gwkernels.commands import cli
from gwkernels.commands.arguments import add_layout_arguments, positive_int, whole_number
from gwkernels.waveforms.binaries import DEFAULT_END
from gwkernels.waveforms.generators import SOURCES, make_source, nrhybsur3dq8, source_version
from gwkernels.waveforms.parameters import ALIGNED

if TYPE_CHECKING:
    from gwkernels.waveforms.plan import Plan

_FAILURES_SHOWN = 10
_SOFTWARE = f"gwkernels {__version__}"
_FILES_START = -2700.0
_FOR_SOURCES = ("sampling", "count", "seed", "surrogate_file", "download")
_FOR_FILES = ("columns", "mode22", "sample_rate", "total_mass", "peak_time")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, help="where the shards go")
    origin = parser.add_mutually_exclusive_group(required=True)
    origin.add_argument("--source", choices=SOURCES)
    origin.add_argument(
        "--from",
        dest="files",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="files that `forecast` reads and that hold their merger, or folders of them",
    )
    add(
        "--sampling",
        help="for circular binaries with aligned spins: sobol (default), sobol-faces (for "
        "training), sobol-corners (for testing), or a paper's grid: 2025-train, 2025-validation, "
        "2025-test, and the same for 2022. For the others: generic (default), generic-core, or "
        "generic-train",
    )
    add("--count", type=positive_int, help="how many binaries (default for a paper's grid: all)")
    add(
        "--seed",
        type=whole_number,
        default=0,
        help="give training, validation and test sets different ones (default: 0)",
    )
    add(
        "--start",
        type=float,
        help=f"first time, in M (default: -5400; -4400 for nrsur7dq2*; {_FILES_START:g} for files)",
    )
    add("--end", type=float, default=DEFAULT_END, help="last time, in M (default: %(default)g)")
    add(
        "--workers",
        type=positive_int,
        help="default: the cores, shared among this machine's ranks",
    )
    data = parser.add_mutually_exclusive_group()
    data.add_argument(
        "--surrogate-file", type=Path, metavar="PATH", help="the path of NRHybSur3dq8.h5"
    )
    data.add_argument(
        "--download",
        action="store_true",
        help="fetch NRHybSur3dq8.h5 (213 MB) into the user's cache",
    )
    add_layout_arguments(parser)
    add("--total-mass", type=float, metavar="MSUN", help="say that the files' times are in seconds")
    add("--sample-rate", type=float, metavar="RATE", help="of files with no times: in Hz, or per M")
    add(
        "--peak-time",
        type=float,
        metavar="T",
        help="of every file of one direction's strain, on its own times (default: estimated)",
    )


def _share() -> tuple[int, int]:
    """This process's index and the number of processes, over a Slurm array and torchrun."""

    def number(name: str, default: int) -> int:
        return int(os.environ.get(name, default))

    first, stride = number("SLURM_ARRAY_TASK_MIN", 0), number("SLURM_ARRAY_TASK_STEP", 1)
    task = (number("SLURM_ARRAY_TASK_ID", 0) - first) // stride
    tasks = number("SLURM_ARRAY_TASK_COUNT", 1)
    if task >= tasks:
        raise ValueError("the Slurm array must be one range, such as --array=0-15")
    ranks = number("WORLD_SIZE", 1)
    return task * ranks + number("RANK", 0), tasks * ranks


def _refuse_options(args: argparse.Namespace, names: tuple[str, ...], origin: str) -> None:
    for name in names:
        if getattr(args, name):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {origin}")


def _source_plan(args: argparse.Namespace) -> "Plan":
    from gwkernels.waveforms.generators.dataset import SourceWriter
    from gwkernels.waveforms.plan import Plan
    from gwkernels.waveforms.sampling import sample, sample_generic

    _refuse_options(args, _FOR_FILES, "--source")
    if args.download and args.source != "nrhybsur3dq8":
        raise ValueError(f"the source {args.source} has nothing to download")
    kind = SOURCES[args.source]
    if kind.names == ALIGNED:
        sampling = args.sampling or "sobol"
        parameters = sample(sampling, args.count, args.seed)
    else:
        sampling = args.sampling or "generic"
        parameters = sample_generic(sampling, args.count, args.seed, kind.names, kind.limits)
    times = kind.nodes(kind.start if args.start is None else args.start, args.end)
    identity = {"source": args.source, "sampling": sampling, "seed": args.seed}
    software = [_SOFTWARE, source_version(args.source)]
    source = make_source(
        args.source, nrhybsur3dq8.download() if args.download else args.surrogate_file
    )
    source.warm_up()
    return Plan(args.folder, parameters, SourceWriter(source, times), identity, software)


def _files_plan(args: argparse.Namespace) -> "Plan":
    from gwkernels.training.imports.finding import find_files, fingerprint
    from gwkernels.training.imports.writer import FileWriter, Reading
    from gwkernels.waveforms.plan import Plan

    _refuse_options(args, _FOR_SOURCES, "--from")
    files = find_files(args.files, args.folder)
    start = _FILES_START if args.start is None else args.start
    options = {name: getattr(args, name) for name in _FOR_FILES}
    reading = Reading(start=start, end=args.end, **options)
    identity = {"source": "files", "files": fingerprint(files), **vars(reading)}
    return Plan(args.folder, files, FileWriter.suited_to(files, reading), identity, [_SOFTWARE])


def run(args: argparse.Namespace) -> cli.Report:
    from joblib import cpu_count

    plan = _files_plan(args) if args.files else _source_plan(args)
    shards = plan.shards(*_share())
    workers = args.workers or max(cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)

    binaries, failures = 0, []
    with (
        cli.progress("generating", len(shards), "shard") as advance,
        closing(plan.run(shards, workers)) as receipts,
    ):
        for receipt in receipts:
            binaries += receipt.count
            failures += receipt.failures
            advance(1)

    lines = [f"{args.folder}: {binaries} binaries in {len(shards)} shards, {len(failures)} failed"]
    for row in failures[:_FAILURES_SHOWN]:
        if args.files:
            lines.append(f"  {row['error']}")
        else:
            names = ", ".join(SOURCES[args.source].names)
            lines.append(f"  ({names}) = {tuple(row['parameters'])}: {row['error']}")
    if len(failures) > _FAILURES_SHOWN:
        lines.append("  --json lists them all")
    data = {
        "folder": str(args.folder),
        "binaries": binaries,
        "shards": len(shards),
        "failures": failures,
    }
    return cli.Report(data, "\n".join(lines), status=int(bool(failures) and not binaries))
