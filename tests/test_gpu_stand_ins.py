"""All that can be shown of the GPU code with no GPU. Each test starts a process of its own, since
Triton's version and mode, and the sanitizer, are fixed when a process starts."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gwkernels import __version__
from gwkernels.native import source_digest

pytest.importorskip("triton")
ROOT = Path(__file__).parents[1]
SUITE = ROOT / "tests" / "gpu"
SHARED_MEMORY = 99 * 1024  # the least that a supported card gives a block
SANITIZED = str(SUITE / "test_gpu_cuda.py")
# Each preset at its default precision, every kernel in float32, and training as it is usually run.
JOBS = [
    *(f"{preset}:float16" for preset in ("compact", "higher-modes", "quadrupole")),
    "compact-heads:float16",
    "compact-ten-tokens:float16",
    "modes:float32",
    "training:bfloat16",
]
FLOAT32_JOBS = ["compact:float32", "higher-modes:float32", "quadrupole:float32", "training:float32"]


def run(*command, path=None, **variables):
    if path:
        variables["PYTHONPATH"] = os.pathsep.join([str(path), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done


def run_suite(extension, *selection, **variables):
    command = sys.executable, "-m", "pytest", "-q", "--capture=sys", "-m", "not gpu", *selection
    done = run(*command, path=extension, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", **variables)
    assert "GWKERNELS_TEST_DATA" not in os.environ or "skipped" not in done.stdout


@pytest.fixture(scope="module")
def host_build(tmp_path_factory):
    nanobind, folder = pytest.importorskip("nanobind"), tmp_path_factory.mktemp("host")
    options = {
        "Python_EXECUTABLE": sys.executable,
        "nanobind_ROOT": nanobind.cmake_dir(),
        "VERSION": __version__,
        "DIGEST": source_digest(ROOT, "cuda"),
    }
    run("cmake", "-S", SUITE / "host", "-B", folder, *(f"-D{k}={v}" for k, v in options.items()))
    run("cmake", "--build", folder)
    return folder


@pytest.mark.xdist_group("host_build")
def test_the_kernels_and_the_engine_on_the_host(host_build):
    run_suite(host_build / "plain", SUITE, "--ignore", SANITIZED)


@pytest.mark.xdist_group("host_build")
def test_the_cuda_kernels_under_address_sanitizer(host_build):
    names = ("libasan.so", "libstdc++.so")
    preload = " ".join(run("c++", f"-print-file-name={name}").stdout.strip() for name in names)
    run_suite(host_build / "checked", SANITIZED, LD_PRELOAD=preload, ASAN_OPTIONS="detect_leaks=0")


@pytest.mark.xdist_group("host_build")
def test_a_stage_of_the_benchmarks_is_rehearsed(host_build, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # with it, nothing is timed
    pytest.importorskip("pytest_benchmark")
    command = sys.executable, "bench/gpu.py", tmp_path, "--rehearse", "--only", "attention"
    run(*command, path=host_build / "plain")
    rows = json.loads((tmp_path / "gpu.json").read_text())["benchmarks"]
    assert {row["extra_info"]["by"] for row in rows} == {"gwkernels", "SDPA, flash"}


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("capability", [80, 90])
def test_the_cuda_kernels_compile_without_spills(capability, tmp_path):
    for source in (ROOT / "csrc" / "cuda").glob("*.cu"):
        flags = "-std=c++20", "-O3", "-Icsrc", f"-arch=sm_{capability}", "-cubin", "-Xptxas=-v"
        report = run("nvcc", *flags, source, "-o", tmp_path / "kernels.cubin").stderr
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, report


@pytest.mark.parametrize(
    ("version", "capability"), [("installed", 80), ("installed", 90), ("oldest", 90)]
)
def test_the_triton_kernels_compile_without_spills(version, capability):
    """GWKERNELS_OLDEST_TRITON is a folder that holds Triton 3.6."""
    path = os.environ.get("GWKERNELS_OLDEST_TRITON") if version == "oldest" else None
    if version == "oldest" and not path:
        pytest.skip("GWKERNELS_OLDEST_TRITON is not set")
    script = SUITE / "compile_triton.py"
    output = run(sys.executable, script, str(capability), *JOBS, *FLOAT32_JOBS, path=path).stdout
    kernels = list(map(json.loads, output.splitlines()))
    sources = "".join(file.read_text() for file in (ROOT / "gwkernels/ops/triton").glob("*.py"))
    assert {kernel["kernel"] for kernel in kernels} == set(re.findall(r"def (\w+_kernel)", sources))
    for kernel in kernels:
        assert version == "installed" or kernel["triton"].startswith("3.6."), kernel
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= SHARED_MEMORY, kernel
        assert kernel["grid"][0] < 2**31, kernel
        in_half = "float32" not in kernel["job"] and kernel["kernel"] != "mean_kernel"
        assert kernel["tensor_cores"] == in_half, kernel
