"""Build, test and time the GPU code, offline and within 8 minutes, and write OUT/gpu.json.

First all that is not timed shares the card: the tests, and the compiling of what will be timed.
The timings follow one by one, and the last are dropped if time is short. A stage that fails does
not stop the others, and makes the exit status 1.
"""

import argparse
import csv
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from gpu_session import ROOT, Session

sys.path.insert(0, str(ROOT))

from gwkernels import __version__
from gwkernels.native import source_digest


class Timing(NamedTuple):
    seconds: int
    """What it should take, with about 8 for a process to start. It is stopped at twice that."""
    tests: str
    """pytest's arguments."""
    required: bool = False
    """If not, it has only the time that the stages above it leave."""
    compilers: int = 0
    """How many processes run it once beforehand, to fill Triton's and Inductor's caches."""


BUDGET = 460
"""Seconds. The rest of the 8 minutes is for a stage that has to be killed."""
TIMINGS = {
    "forecast": Timing(30, "bench/test_gpu_forecast.py", required=True),
    "peers": Timing(60, "bench/test_gpu_peers.py::test_compiled", required=True, compilers=4),
    "training": Timing(60, "bench/test_gpu_training.py::test_first", required=True, compilers=4),
    "ops": Timing(20, "bench/test_ops.py -m gpu", required=True, compilers=1),
    "batches": Timing(35, "bench/test_gpu_commands.py -k batches", required=True),
    "variants": Timing(24, "bench/test_gpu_variants.py", compilers=1),
    "attention": Timing(12, "bench/test_gpu_attention.py"),
    "autotuned peers": Timing(45, "bench/test_gpu_peers.py::test_autotuned", compilers=4),
    "other training peers": Timing(35, "bench/test_gpu_training.py::test_second", compilers=2),
    "eager peers": Timing(40, "bench/test_gpu_peers.py -k eager"),
    "gradients": Timing(30, "bench/test_interop.py bench/test_overlap_speed.py -m gpu"),
}
"""The most important first."""
LITTLE_MEMORY_SECONDS, NCU_SECONDS = 12, 22
STAGES = ["build", "stand-ins", "tests", "commands", "sanitizers", *TIMINGS, "ncu"]
REHEARSED = {
    "ops": "bench/test_ops.py -k cpu-gwkernels-compact",
    "gradients": "bench/test_interop.py -k compact-1-False-gwkernels-cpu",
}
"""These benchmarks have rows for the CPU, which stand in for the card's."""
REHEARSAL_SLACK = 20

PIP = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target"]
ONE_KERNEL = [sys.executable, "-c", "import torch; torch.ones(9, device='cuda').sum().item()"]
SHARING = {"OMP_NUM_THREADS": "2"}
COUNTERS = {
    "gpu__time_duration.sum": "ns",
    "sm__issue_active.avg.pct_of_peak_sustained_elapsed": "issue %",
    "sm__inst_executed_pipe_xu.avg.pct_of_peak_sustained_elapsed": "exp %",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "tensor %",
    "lts__throughput.avg.pct_of_peak_sustained_elapsed": "L2 %",
    "dram__throughput.avg.pct_of_peak_sustained_elapsed": "HBM %",
}
OUR_KERNELS = "^(enter|encoder|embed|attention|finish_layer|decode|rounds)_kernel"
PROFILED_LAUNCHES = 20
"""All of `compact`, and of `higher-modes` the encoder and its first rounds of sweeps."""


def latest_starts(timings):
    """By when each must start, for it and those above it to fit."""
    left, starts = BUDGET - LITTLE_MEMORY_SECONDS, {}
    for name, timing in timings.items():
        starts[name] = left = left - timing.seconds
    return starts


def build(session, end):
    """With the machine's own Python, which in a GPU image may be older than a user's."""
    site = session.scratch / "site"
    options = "--no-build-isolation", "--ignore-requires-python", "--verbose"
    session.run("build", end, [*PIP, site, *options, ROOT])


def build_stand_ins(session, end):
    import nanobind

    folder = session.scratch / "host"
    options = {
        "Python_EXECUTABLE": sys.executable,
        "nanobind_ROOT": nanobind.cmake_dir(),
        "VERSION": __version__,
        "DIGEST": source_digest(ROOT, "cuda"),
    }
    configure = ["cmake", "-S", "tests/gpu/host", "-B", folder]
    configure += [f"-D{key}={value}" for key, value in options.items()]
    session.run("stand-ins", end, configure, ["cmake", "--build", folder, "-j", "-t", "plain"])


def works(session, name, end, tool):
    """Some hosts refuse the profilers, which says nothing about our code."""
    probe = session.run(name, end, [*tool, *ONE_KERNEL])
    if probe["status"] != "passed":
        probe["status"] = "unavailable"
    return probe["status"] == "passed"


def sanitize(session, end, tool, part, *options):
    name, under = f"{tool} {part}", ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    if works(session, name, end, under):
        tests = f"tests/gpu/test_gpu_{part}.py", "-k", "not model"
        # With no caching allocator, every tensor has its own bounds.
        variables = SHARING | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        session.test(name, end, *tests, under=[*under, *options], **variables)


def compile_ahead(session, name, end, timing):
    """Returns the tests that are ready. Any failure shows again when the stage itself runs."""
    tests = *timing.tests.split(), "--benchmark-disable", f"-n{timing.compilers}"
    under = [] if timing.required else ["nice", "-n", "19"]
    ready = session.test(f"compile {name}", end, *tests, under=under, required=False, **SHARING)
    session.stages[f"compile {name}"]["status"] += " (not required)"
    return ready


def run_untimed(session, wanted, timings, rehearsal):
    """Returns the tests that were compiled in time, by their stage."""
    starts = latest_starts(timings)
    required = (starts[name] for name in timings if timings[name].required)
    end = min(required, default=BUDGET - LITTLE_MEMORY_SECONDS)
    ahead = {name: x for name, x in timings.items() if x.compilers and not rehearsal}
    with ThreadPoolExecutor(len(STAGES)) as pool:

        def compile_all(names):
            limits = {name: min(end, starts[name]) for name in names}
            return {
                name: pool.submit(compile_ahead, session, name, limit, ahead[name])
                for name, limit in limits.items()
            }

        # The forecasting peers use nothing that is built.
        compiling = compile_all(name for name in ahead if "gpu_peers" in ahead[name].tests)
        if "build" in wanted:
            build(session, end)
        if "stand-ins" in wanted and rehearsal:
            build_stand_ins(session, end)
        compiling |= compile_all(ahead.keys() - compiling.keys())
        jobs = []
        if "tests" in wanted:
            tests = ["tests/gpu", "-k", "not little_free_memory"]
            tests += ["-m", "not gpu"] if rehearsal else ["-n6"]
            jobs += [pool.submit(session.test, "tests", end, *tests, golden=True, **SHARING)]
        if "commands" in wanted:
            tests = "bench/test_gpu_commands.py", "--benchmark-disable"
            jobs += [pool.submit(session.test, "commands", end, *tests, **SHARING)]
        if "sanitizers" in wanted:
            checks = [("memcheck", part) for part in ("cuda", "triton", "ops")]
            checks += [("racecheck", "cuda", "--kernel-name", "kns=gwk")]
            jobs += [pool.submit(sanitize, session, end, *check) for check in checks]
        for job in jobs:
            job.result()
        return {name: job.result() for name, job in compiling.items()}


def run_timed(session, timings, compiled):
    """A required stage always runs, and leaves the later required ones their time."""
    kept = sum(timing.seconds for timing in timings.values() if timing.required)
    for name, timing in timings.items():
        kept -= timing.seconds * timing.required
        tests, end = timing.tests.split(), min(session.now() + 2 * timing.seconds, BUDGET - kept)
        if timing.required:
            session.benchmark(name, end, *tests)
        elif end - session.now() < timing.seconds / 2:
            session.drop(name, "no time was left")
        elif tests := compiled.get(name, tests):
            session.benchmark(name, end, *tests, required=False)
        else:
            session.drop(name, "nothing of it was compiled in time")


def profile(session):
    ncu, table = ["ncu", "--clock-control=none"], session.scratch / "ncu.csv"
    if BUDGET - session.now() < NCU_SECONDS:
        return session.drop("ncu", "no time was left")
    if not works(session, "ncu", BUDGET, [*ncu, "--launch-count=1"]):
        return
    ncu += ["--profile-from-start=off", f"--launch-count={PROFILED_LAUNCHES}"]
    ncu += ["--cache-control=none", f"--metrics={','.join(COUNTERS)}", "--print-units=base"]
    ncu += ["--csv", "--page=raw", f"--log-file={table}"]
    ncu += [f"--kernel-name=regex:{OUR_KERNELS}", sys.executable, "bench/gpu_chunk.py"]
    stage = session.run("ncu", BUDGET, [*ncu, "compact", "higher-modes"], required=False)
    lines = table.read_text().splitlines() if table.is_file() else []
    stage["kernels"] = [
        {"kernel": row["Kernel Name"], **{to: row.get(key) for key, to in COUNTERS.items()}}
        for row in csv.DictReader(line for line in lines if line.startswith('"'))
        if row["ID"]
    ]


def run_stages(session, args):
    scratch, timings = session.scratch, {k: x for k, x in TIMINGS.items() if k in args.only}
    session.path = [scratch / "host" / "plain", ROOT, scratch / "site", scratch / "wheels"]
    if args.test_data:
        session.environment["GWKERNELS_TEST_DATA"] = str(args.test_data.resolve())
    if args.rehearse:
        session.path += [ROOT / "tests", ROOT / "tests" / "gpu"]
        session.environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        for name in timings.keys() & REHEARSED.keys():
            timings[name] = timings[name]._replace(tests=REHEARSED[name])
    if args.wheels:
        session.run("wheels", 30, [*PIP, scratch / "wheels", *args.wheels.resolve().glob("*.whl")])
    compiled = run_untimed(session, args.only, timings, args.rehearse)
    if "tests" in args.only and not args.rehearse:  # it takes all of the card's memory
        end = min(session.now() + 3 * LITTLE_MEMORY_SECONDS, BUDGET)
        session.test("little memory", end, "tests/gpu/test_gpu_card.py", "-k", "little_free_memory")
    run_timed(session, timings, compiled)
    if "ncu" in args.only:
        profile(session)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="a folder for the results")
    add("--test-data", type=Path, help="the folder that holds golden/, which `tests` needs")
    add("--wheels", type=Path, help="a folder of wheels that the machine lacks")
    add("--rehearse", action="store_true", help="run on the CPU, through the stand-ins")
    add(
        "--only",
        nargs="+",
        choices=STAGES,
        default=STAGES,
        metavar="STAGE",
        help=f"give all the time to some of: {', '.join(STAGES)}. Without build, or in a "
        "rehearsal stand-ins, the extensions must be installed",
    )
    args = parser.parse_args()
    if "tests" in args.only and not args.test_data:
        parser.error("the stage `tests` needs --test-data")
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        session = Session(Path(scratch), REHEARSAL_SLACK if args.rehearse else 1)
        try:
            run_stages(session, args)
        finally:
            result = {"rehearsal": args.rehearse, "stages": session.stages, **session.timings}
            (args.out / "gpu.json").write_text(json.dumps(result, indent=1))
            logs = (
                f"==== {log.stem}\n{log.read_text(errors='replace')}"
                for log in Path(scratch).glob("*.log")
            )
            (args.out / "logs.txt").write_text("\n".join(logs))
    for name, stage in session.stages.items():
        print(f"{name}: {stage['status']}. {stage.get('reason', '')}".rstrip(". "))
    return int(any(stage["status"] in ("failed", "timed out") for stage in session.stages.values()))


if __name__ == "__main__":
    sys.exit(main())
