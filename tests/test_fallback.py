"""What runs on a machine whose GPU cannot take the kernels. `torch.cuda` is a mock throughout."""

import copy
import re
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from gwkernels import Forecaster, devices, native
from gwkernels.commands.ranks import Ranks
from gwkernels.engines import cpu, create_engine, fastest_engine, reference
from gwkernels.engines.cuda import engine as cuda_engine
from gwkernels.model.checkpoint import Checkpoint
from gwkernels.native import EngineError, FallbackWarning
from gwkernels.ops import FUSED, REFERENCE, cuda_attention, trial
from gwkernels.ops.dispatch import takes_kernels

GPU = torch.device("cuda", 0)
OLD_FOR_TORCH = "The NVIDIA driver on your system is too old (found version 11040)."
OLD_FOR_EXTENSION = "CUDA: CUDA driver version is insufficient for CUDA runtime version"
OLD_FOR_TRITON = "Triton Error [CUDA]: device kernel image is invalid"
NO_IMAGE = "CUDA error: no kernel image is available for execution on the device\nand so on"
NO_TRITON = ModuleNotFoundError("No module named 'triton'")


class Machine:
    """Two H100s on which nothing is wrong until a test breaks it."""

    def __init__(self, monkeypatch):
        self.patch, self.current = monkeypatch.setattr, 0
        self.card = SimpleNamespace(name="H100", major=9, minor=0)
        self.patch(torch.cuda, "device_count", lambda: 2)
        self.patch(torch.cuda, "current_device", lambda: self.current)
        self.patch(torch.cuda, "set_device", lambda index: setattr(self, "current", index))
        self.patch(torch.cuda, "get_device_properties", lambda _: self.card)
        self.patch(devices, "_launch_with_torch", lambda _: None)
        self.patch(cuda_engine, "load_extension", lambda _: SimpleNamespace(MAX_LAYERS=8))

        class OnTheHost(reference.ReferenceEngine):
            def __init__(self, checkpoint, device, precision):
                super().__init__(checkpoint, devices.CPU, precision)
                self.description = self.description.replace("cpu", str(device))

        self.patch(reference, "ReferenceEngine", OnTheHost)

    def old_card(self):
        self.card = SimpleNamespace(name="T4", major=7, minor=5)

    def no_extension(self):
        self.patch(native, "MODULES", native.MODULES | {"cuda": "_never_built"})
        self.patch(native, "NO_CUDA_NOTE", "never written")
        self.patch(cuda_engine, "load_extension", native.load_extension.__wrapped__)

    def kernels_raise(self, error):
        pytest.importorskip("triton")
        self.patch("gwkernels.engines.cuda.weights.Weights", mock.Mock(side_effect=error))
        self.patch(trial, "_launch", mock.Mock(side_effect=error))

    def torch_raises(self, message):
        self.patch(devices, "_launch_with_torch", mock.Mock(side_effect=RuntimeError(message)))


@pytest.fixture
def machine(monkeypatch):
    trial._kernels_run.cache_clear()
    yield Machine(monkeypatch)
    trial._kernels_run.cache_clear()


# Each cause, and what its message must say.
OPS_CAUSES = {
    "old card": (Machine.old_card, r"8\.0 or more.*T4 \(7\.5\)"),
    "no Triton": (lambda m: m.kernels_raise(NO_TRITON), "pip install triton"),
    "old driver for Triton": (lambda m: m.kernels_raise(RuntimeError(OLD_FOR_TRITON)), "Update"),
}
KERNEL_CAUSES = OPS_CAUSES | {
    "no extension": (Machine.no_extension, r"_never_built.*pip install \."),
    "old driver": (lambda m: m.kernels_raise(RuntimeError(OLD_FOR_EXTENSION)), "Update the NVIDIA"),
}
TORCH_CAUSES = {
    "old driver for torch": (lambda m: m.torch_raises(OLD_FOR_TORCH), "too old.*Update the NVIDIA"),
    "old card for torch": (lambda m: m.torch_raises(NO_IMAGE), "device. Install a build of torch"),
}
CAUSES = KERNEL_CAUSES | TORCH_CAUSES


def break_machine(machine, cause):
    spoil, says = CAUSES[cause]
    spoil(machine)
    return says


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("model", ["compact", "higher-modes"])
def test_the_default_is_the_fastest_that_can_run(machine, cause, model):
    says = break_machine(machine, cause)
    with pytest.warns(FallbackWarning, match=says) as caught:
        description = Forecaster.load(model).engine.description
    on_gpu = model == "higher-modes" and cause in KERNEL_CAUSES
    assert description.startswith("reference, cuda:0" if on_gpu else "native, cpu")
    assert [str(warning.message) for warning in caught] == [f"using the engine {description}"]
    assert "backend=" not in description


@pytest.mark.filterwarnings("ignore::gwkernels.native.FallbackWarning")
@pytest.mark.parametrize("cause", CAUSES)
def test_the_command_says_why_and_a_named_device_is_an_error(machine, command, cause):
    says = break_machine(machine, cause)
    status, report = command("forecast", "--batch", 2)
    assert status == 0
    assert report["mismatch"] < 1e-3
    assert re.match(f"native, cpu.*{says}", report["engine"])
    status, message = command("forecast", "--batch", 2, "--device", "cuda")
    assert status == 1
    assert re.search(says, message)


@pytest.fixture
def gpu(machine):
    """The GPU's engine, whose calls are noted and give nothing of use."""
    engine = mock.Mock(backend="native", device=GPU, precision="mixed", description="the GPU")
    machine.patch("gwkernels.engines.cuda.CudaEngine", lambda *_: engine)
    return engine


def test_nothing_is_said_where_nothing_was_passed_over(machine, gpu):
    checkpoint = Checkpoint.load("higher-modes")
    with warnings.catch_warnings(action="error"):
        assert create_engine(checkpoint) == fastest_engine(checkpoint, GPU) == gpu
        machine.patch(torch.cuda, "device_count", lambda: 0)
        assert isinstance(create_engine(checkpoint), cpu.CpuEngine)


@pytest.mark.parametrize("model", ["compact", "modes"])
def test_with_no_device_named_a_few_rows_from_the_host_go_to_the_cpu(machine, gpu, model):
    checkpoint = Checkpoint.load(model)
    config, engine = checkpoint.config, create_engine(checkpoint)
    said = re.fullmatch(
        r"the GPU; for up to (\d+) rows from the host, native, cpu.*", engine.description
    )
    few = int(said[1])
    assert 4 <= few <= 32
    assert engine.device == GPU
    assert create_engine(checkpoint, "cuda") is gpu

    def reaches_the_gpu(count):
        gpu.reset_mock()
        rows = torch.ones(count, config.input_length, config.channels)
        if config.encoder_only:
            engine.encode(rows)
        else:
            engine(strain := torch.view_as_complex(rows), strain[:, :0], 1)
        return bool(gpu.mock_calls)

    assert [reaches_the_gpu(count) for count in (1, few, few + 1)] == [False, False, True]
    copied = copy.deepcopy(Forecaster(checkpoint, engine))
    assert copied.engine.description.startswith("the GPU; for up to")
    machine.patch(cpu, "load_extension", mock.Mock(side_effect=EngineError("stale.")))
    assert create_engine(checkpoint) is gpu
    machine.patch(torch.Tensor, "is_cpu", False)
    assert reaches_the_gpu(1)


def test_a_named_backend_and_precision_are_kept(machine):
    machine.old_card()
    with pytest.warns(FallbackWarning):
        chosen = Forecaster.load("higher-modes", backend="native", precision="float32")
    assert (chosen.backend, chosen.device, chosen.precision) == ("native", devices.CPU, "float32")
    assert Forecaster.load(backend="reference").engine.description == "reference, cuda:0, float32"


def test_without_the_cpu_extension(machine):
    checkpoint = Checkpoint.load("compact")
    machine.patch(cpu, "load_extension", mock.Mock(side_effect=EngineError("stale.")))
    machine.old_card()
    with pytest.warns(FallbackWarning, match="reference, cuda:0.*T4.*stale"):
        fastest_engine(checkpoint, GPU)
    with pytest.warns(FallbackWarning, match="reference, cpu.*stale"):
        fastest_engine(checkpoint, devices.CPU)
    with pytest.raises(EngineError, match=r'T4.*stale.*backend="reference"'):
        create_engine(checkpoint, backend="native")


def test_a_ranks_own_gpu_does_not_count_as_named(machine, monkeypatch):
    machine.old_card()
    machine.patch(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert [Ranks(1, 2).device(name) for name in ("cpu", "cuda:0")] == ["cpu", "cuda:0"]
    assert (Ranks().device(None), machine.current) == (None, 0)
    with pytest.warns(FallbackWarning, match="reference, cuda:1"):
        Forecaster.load("higher-modes", Ranks(1, 2).device(None))
    with pytest.raises(EngineError, match="cuda:1 is a T4"):
        Forecaster.load("higher-modes", Ranks(1, 2).device("cuda"))
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(ValueError, match="local rank 2 has no GPU"):
        Ranks(2, 3).device(None)


def test_the_default_device_is_one_that_torch_runs_on(machine):
    assert devices.resolve_device(None) == GPU
    machine.torch_raises(OLD_FOR_TORCH)
    with pytest.warns(FallbackWarning, match="using the CPU.*too old"):
        assert devices.resolve_device(None) == devices.CPU


def test_bfloat16_is_refused_on_an_old_card(machine):
    devices.check_bfloat16(GPU)
    machine.old_card()
    devices.check_bfloat16(devices.CPU)
    with pytest.raises(ValueError, match=r'T4.*precision="float32"'):
        devices.check_bfloat16(GPU)


def through(ops, x, weight):
    tokens = ops.embed(x, weight, weight.mT, torch.arange(x.shape[1]))
    tokens = ops.attention(*[tokens[:, :, None]] * 3)[:, :, 0]
    return ops.conv_head(tokens, weight[None], weight[:1])


@pytest.mark.parametrize("cause", OPS_CAUSES)
def test_the_ops_take_their_references_and_warn_once(machine, cause):
    says, inputs = break_machine(machine, cause), (torch.randn(2, 5, 16), torch.randn(16, 16))
    expected = through(REFERENCE, *inputs)
    machine.patch(torch.Tensor, "is_cuda", True)
    with pytest.warns(FallbackWarning, match=says) as caught:
        assert torch.equal(through(FUSED, *inputs), expected)
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore::gwkernels.native.FallbackWarning")
@pytest.mark.parametrize("cause", [None, *OPS_CAUSES])
def test_the_choice_does_not_break_a_compiled_graph(machine, cause):
    machine.patch(trial, "_launch", lambda _: None)
    if cause:
        break_machine(machine, cause)
    on_gpu = SimpleNamespace(is_cuda=True, device=GPU)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + takes_kernels(on_gpu), fullgraph=True, backend="eager")
    assert compiled(torch.zeros(())) == (cause is None)


def test_attention_takes_triton_where_the_driver_is_too_old_for_the_extension(machine):
    machine.patch(cuda_attention, "attend", mock.Mock(side_effect=RuntimeError(OLD_FOR_EXTENSION)))
    machine.patch(cuda_attention, "_runs_on", cuda_attention._runs_on.__wrapped__)
    key = torch.zeros(1, 300, 1, 16, dtype=torch.float16)
    with pytest.warns(FallbackWarning, match="Triton's slower kernels.*Update the NVIDIA driver"):
        assert not cuda_attention.suits_forward(key, key)
