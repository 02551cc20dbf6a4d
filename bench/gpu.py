"""Build, test and time the GPU code, offline and within 8 minutes, and write OUT/gpu.json.

Every stage runs, whatever became of those before it. The exit status is 1 if any failed.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from gwkernels import __version__  # noqa: E402
from gwkernels.native import source_digest  # noqa: E402

BUDGET = 460
"""Seconds. The rest of the 8 minutes is for a stage that has to be killed."""
GRACE = 8
TIMED_OUT = (124, 137, -9)
MACHINE = ("gpu", "python_version", "versions", "held_to_avx2")
BENCHMARKS = {
    "forecast": (190, "bench/test_gpu_forecast.py"),
    "attention": (25, "bench/test_gpu_attention.py"),
    "training": (80, "bench/test_gpu_training.py"),
    "ops": (30, "bench/test_ops.py", "-m", "gpu"),
}
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
ONE_KERNEL = [sys.executable, "-c", "import torch; torch.ones(9, device='cuda').sum().item()"]
COUNTERS = {
    "gpu__time_duration.sum": "ns",
    "sm__issue_active.avg.pct_of_peak_sustained_elapsed": "issue %",
    "sm__inst_executed_pipe_xu.avg.pct_of_peak_sustained_elapsed": "exp %",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "tensor %",
    "lts__throughput.avg.pct_of_peak_sustained_elapsed": "L2 %",
    "dram__throughput.avg.pct_of_peak_sustained_elapsed": "HBM %",
}
OUR_KERNELS = "^(enter|embed|attention|finish_layer|decode|end_sweep)_kernel"
PROFILED_LAUNCHES = 20
"""All of `compact`, and of `higher-modes` the encoder and two sweeps."""


class Session:
    def __init__(self, out, scratch, budget):
        self.out, self.scratch, self.deadline = out, scratch, time.monotonic() + budget
        self.stages, self.slack, self.path = {}, budget / BUDGET, [ROOT, scratch / "site"]
        self.environment, self.timings = {"OMP_NUM_THREADS": "2"}, {"benchmarks": []}

    def run(self, name, seconds, *commands, **variables):
        """Run the commands in turn, until one fails or their time is up."""
        started, log, status = time.monotonic(), self.scratch / f"{name}.log", "passed"
        end = min(started + seconds * self.slack, self.deadline)
        path = os.pathsep.join(map(str, [*self.path, os.environ.get("PYTHONPATH", ROOT)]))
        environment = os.environ | self.environment | variables | {"PYTHONPATH": path}
        with log.open("w") as file:
            for command in commands:
                left = end - time.monotonic()
                # An interrupt lets pytest write what it has measured so far.
                limited = [
                    "timeout",
                    "--signal=INT",
                    f"--kill-after={GRACE}",
                    f"{left:.1f}",
                    *command,
                ]
                options = {"cwd": ROOT, "env": environment, "stdout": file, "stderr": file}
                code = subprocess.call(limited, **options) if left > 1 else TIMED_OUT[0]
                if code:
                    status = "timed out" if code in TIMED_OUT else "failed"
                    break
        self.stages[name] = {
            "status": status,
            "seconds": round(time.monotonic() - started, 1),
        }
        print(f"{name}: ended after {self.stages[name]['seconds']} s", file=sys.stderr)
        return self.stages[name]

    def test(self, name, seconds, *selection, under=(), golden=False, **variables):
        report = self.scratch / f"{name}.xml"
        command = [*under, *PYTEST, f"--junitxml={report}", *selection]
        stage = self.run(name, seconds, command, **variables)
        outcomes = read_outcomes(report)
        stage["passed"] = sum(result == "passed" for result in outcomes.values())
        stage["others"] = {test: result for test, result in outcomes.items() if result != "passed"}
        goldens = [result for test, result in outcomes.items() if "test_golden" in test]
        if stage["status"] == "passed" and not stage["passed"]:
            stage |= {"status": "failed", "reason": "no test ran"}
        elif stage["status"] == "passed" and golden and set(goldens) != {"passed"}:
            stage |= {"status": "failed", "reason": "the golden test was skipped"}
        return stage

    def works(self, name, tool):
        """Some hosts refuse the profilers, which says nothing about our code."""
        probe = self.run(name, 40, [*tool, *ONE_KERNEL])
        works = probe["status"] == "passed"
        probe["status"] = "passed" if works else "unavailable"
        return works

    def build(self, name, source, *options):
        folder = self.scratch / name
        configure = ["cmake", "-S", source, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}"]
        self.run(name, 75, [*configure, *options], ["cmake", "--build", folder, "--parallel"])
        return folder

    def sanitize(self, tool, part, *options):
        under, name = (
            ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"],
            f"{tool} {part}",
        )
        if self.works(name, under):
            tests = f"tests/gpu/test_gpu_{part}.py", "-k", "not model"
            # With no caching allocator, every tensor has its own bounds.
            self.test(
                name, 130, *tests, under=[*under, *options], PYTORCH_NO_CUDA_MEMORY_CACHING="1"
            )

    def profile(self):
        ncu, table = ["ncu", "--clock-control=none"], self.scratch / "ncu.csv"
        if not self.works("ncu", [*ncu, "--launch-count=1"]):
            return
        ncu += ["--profile-from-start=off", f"--launch-count={PROFILED_LAUNCHES}"]
        ncu += ["--cache-control=none", f"--metrics={','.join(COUNTERS)}", "--print-units=base"]
        ncu += ["--csv", "--page=raw", f"--log-file={table}"]
        ncu += [f"--kernel-name=regex:{OUR_KERNELS}", sys.executable, "bench/gpu_chunk.py"]
        stage = self.run("ncu", 60, [*ncu, "compact", "higher-modes"])
        lines = table.read_text().splitlines() if table.is_file() else []
        stage["kernels"] = [
            {"kernel": row["Kernel Name"], **{to: row.get(key) for key, to in COUNTERS.items()}}
            for row in csv.DictReader(line for line in lines if line.startswith('"'))
            if row["ID"]
        ]

    def benchmark(self, name, seconds, *selection):
        results = self.scratch / f"{name}.json"
        self.test(name, seconds, *selection, f"--benchmark-json={results}")
        if not (results.is_file() and results.stat().st_size):
            return
        run = json.loads(results.read_text())
        self.timings["machine_info"] = {key: run["machine_info"][key] for key in MACHINE}
        for row in run["benchmarks"]:
            stats = {key: row["stats"][key] for key in ("median", "iqr", "min", "max", "rounds")}
            kept = {key: row[key] for key in ("group", "name", "extra_info")}
            self.timings["benchmarks"].append(kept | {"stats": stats})


def read_outcomes(report):
    if not report.is_file():
        return {}
    outcomes = {}
    for case in ElementTree.parse(report).iter("testcase"):
        bad = [
            f"{x.tag}: {x.get('message', '')[:300]}"
            for x in case
            if x.tag in ("failure", "error", "skipped")
        ]
        outcomes[f"{case.get('classname')}.{case.get('name')}"] = bad[0] if bad else "passed"
    return outcomes


def rehearse(session):
    """Put the stand-ins of tests/gpu in the place of the card."""
    import nanobind

    stamps = f"-DVERSION={__version__}", f"-DDIGEST={source_digest(ROOT, 'cuda')}"
    host = session.build(
        "host", "tests/gpu/host", f"-Dnanobind_ROOT={nanobind.cmake_dir()}", *stamps
    )
    session.path[:0] = [host / "plain", ROOT / "tests", ROOT / "tests" / "gpu"]
    session.environment = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def run_stages(session, args):
    if args.wheels:
        install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target"]
        session.run(
            "wheels", 30, [*install, session.scratch / "site", *args.wheels.resolve().glob("*.whl")]
        )
    session.path.insert(0, session.build("build", ".", "-DGWKERNELS_CPU=OFF"))
    if args.rehearse:
        rehearse(session)
    session.environment["GWKERNELS_TEST_DATA"] = str(args.test_data.resolve())

    # What is not timed shares the card. That includes compiling the peers, into Inductor's cache.
    tests = ["tests/gpu", "-k", "not little_free_memory"]
    tests += ["-m", "not gpu"] if args.rehearse else ["-n", "6"]
    warm = [*PYTEST, "--benchmark-disable", "-n", "6", "-k", "compiled or gwkernels"]
    warm += ["bench/test_gpu_forecast.py", "bench/test_gpu_training.py"]
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(session.test, "tests", 170, *tests, golden=True),
            *(
                pool.submit(session.sanitize, "memcheck", part)
                for part in ("cuda", "triton", "ops")
            ),
            pool.submit(session.sanitize, "racecheck", "cuda", "--kernel-name", "kns=gwk"),
        ]
        if not args.rehearse:
            session.run("compile peers", 170, warm)["status"] += " (not required)"
        for job in jobs:
            job.result()

    if not args.rehearse:
        session.test("little memory", 40, "tests/gpu/test_gpu_card.py", "-k", "little_free_memory")
    for name, job in BENCHMARKS.items():
        if not (args.rehearse and name == "ops"):
            session.benchmark(name, *job)
    session.profile()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the results")
    parser.add_argument(
        "--test-data", type=Path, required=True, help="the folder that holds golden/"
    )
    parser.add_argument("--wheels", type=Path, help="a folder of wheels that the machine lacks")
    parser.add_argument(
        "--rehearse", action="store_true", help="run on the CPU, through the stand-ins"
    )
    args = parser.parse_args()
    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        session = Session(out, Path(scratch), BUDGET * (20 if args.rehearse else 1))
        try:
            run_stages(session, args)
        finally:
            result = {"rehearsal": args.rehearse, "stages": session.stages, **session.timings}
            (out / "gpu.json").write_text(json.dumps(result, indent=1))
            logs = (
                f"==== {log.stem}\n{log.read_text(errors='replace')}"
                for log in Path(scratch).glob("*.log")
            )
            (out / "logs.txt").write_text("\n".join(logs))
    for name, stage in session.stages.items():
        print(f"{name}: {stage['status']} {stage.get('reason', '')}".rstrip())
    return int(any(stage["status"] in ("failed", "timed out") for stage in session.stages.values()))


if __name__ == "__main__":
    sys.exit(main())
