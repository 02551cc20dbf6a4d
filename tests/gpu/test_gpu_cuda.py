"""The CUDA kernels alone, against float64. On the host, these run under AddressSanitizer."""

import math
from dataclasses import replace

import pytest
import torch
from gpu_cases import CONFIGS, error, poison, random_checkpoint, random_strain

from gwkernels.engines.base import Prediction
from gwkernels.engines.cuda import workspace as workspace_module
from gwkernels.engines.cuda.weights import Weights
from gwkernels.engines.cuda.workspace import Workspace
from gwkernels.engines.packing import pack
from gwkernels.ops import REFERENCE
from gwkernels.ops.frame import Frame, pad_start


@pytest.fixture
def make_workspace(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(
            torch.cuda, "current_stream", lambda: type("Stream", (), {"cuda_stream": 0})
        )

    def make(checkpoint, dtype, rows, sms=1):
        workspace = Workspace(Weights(checkpoint, device, dtype), rows, sms)
        poison(workspace)
        return workspace

    return make


def attend_by_torch(query, memory, weights, partials, log_sums, split, backwards):
    """The Triton kernel's contract, so that the CUDA kernel is tested alone."""
    rows, heads = len(memory), log_sums.shape[1]
    for index, share in enumerate(memory.double().split(split.span, 1)):
        key, value = (share @ w.double() for w in (weights[0], weights[1].T))
        scores = (key * query[:rows, None]).unflatten(2, (heads, 16)).sum(3) * math.log(2)
        mean = (scores.softmax(1)[..., None] * value.unflatten(2, (heads, 16))).sum(1)
        partials[index :: split.shares][:rows] = mean.flatten(1)
        log_sums[index :: split.shares][:rows] = scores.logsumexp(1) / math.log(2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("name", "rows", "sms", "known", "sharpness"),
    [
        ("patches", 19, 1, 0, 2),  # a full block, and one of three rows
        ("patches", 2, 2, 2, 200),  # logits in the hundreds
        ("wide", 17, 1, 1, 2),
        ("samples", 2, 4, 0, 2),  # four shares of the memory
        ("real", 5, 3, 1, 2),
    ],
)
def test_decoder(make_workspace, monkeypatch, dtype, name, rows, sms, known, sharpness):
    monkeypatch.setattr(workspace_module, "attend_to_memory", attend_by_torch)
    checkpoint = random_checkpoint(config := CONFIGS[name], sharpness)
    patch, steps = config.decoder_patch, config.decoder_tokens
    memory = torch.randn(rows, config.encoder_tokens, config.width).half().double()
    start = torch.randn(rows, (1 + known) * patch, config.channels)
    edge_on = torch.arange(rows) % 3 == 1
    model = checkpoint.build(REFERENCE).double().requires_grad_(False)
    expected = model.generate(start.double(), memory, edge_on, steps * patch)

    workspace = make_workspace(checkpoint, dtype, rows, sms)
    b = workspace.buffers
    b["memory"][:], b["edge_on"][:], b["trail"][:, : start.shape[1]] = memory, edge_on, start
    if "memory_cache" in b:
        kv = [
            x for key, x in pack(checkpoint).items() if key.endswith("kv.weight") and "cross" in key
        ]
        b["memory_cache"][:] = memory @ torch.cat(kv).double().T
    workspace.decode(rows, known, steps)
    allowed = (2 + sharpness / 20) * (1e-3 if dtype == torch.float16 else 1e-6)
    assert error(b["trail"][:, patch:], expected) < allowed


@pytest.mark.parametrize("frame", [True, False])
@pytest.mark.parametrize(
    ("name", "dtype", "amplitude"),
    [
        ("patches", torch.complex64, 1e-21),
        ("patches", torch.complex128, 1e200),
        ("real", torch.complex64, 1e-21),
        ("real", torch.complex128, 1e-200),
    ],
)
def test_frame(make_workspace, device, frame, name, dtype, amplitude):
    config = replace(CONFIGS[name], frame=frame)
    patch = config.decoder_patch
    strain = random_strain(config, 6, 503 + patch, dtype) * (amplitude if frame else 1)
    measured = (Frame.of if frame else Frame.identity)(strain[:, :503])
    expected = measured.remove(strain, torch.float64)

    workspace = make_workspace(random_checkpoint(config), torch.float32, 6)
    b, strain = workspace.buffers, strain.to(device)
    workspace.enter(strain[:, :503], strain[:, 503:])
    assert error(b["samples"], pad_start(expected[:, :503], config.input_length)) < 2e-7
    assert error(b["trail"][:, : 2 * patch], expected[:, -2 * patch :]) < 2e-7
    assert b["edge_on"].tolist() == measured.edge_on.tolist() or config.channels == 1

    b["trail"].normal_()
    forecast = strain.new_full((6, config.horizon), torch.nan)
    workspace.leave(Prediction(forecast, torch.empty(6, config.width, device=device)))
    restored = measured.restore(b["trail"][:, patch : patch + config.horizon].cpu().double())
    size = restored.abs().max()
    assert error(forecast.cpu().to(restored.dtype) / size, restored / size) < 2e-7


def test_the_bindings_refuse_what_does_not_fit(make_workspace, device):
    workspace = make_workspace(random_checkpoint(CONFIGS["patches"]), torch.float16, 2)
    strain = torch.ones(3, 1020, dtype=torch.complex64, device=device)
    for inspiral, known, message in [
        (strain[:, :510], strain[:, :0], "inspiral must have shape"),
        (strain[:2, :511], strain[:2, :0], "inspiral must have shape"),
        (strain[:2, ::2], strain[:2, :0], "contiguous"),
        (strain[:2, :510], strain[:2, :15], "known must have shape"),
        (strain[:2, :510], strain[:1, :3], "the rows and the dtype"),
    ]:
        with pytest.raises(ValueError, match=message):
            workspace.enter(inspiral, known)
    with pytest.raises(ValueError, match="rows must fit"):
        workspace.decode(3, 0, 1)
    with pytest.raises(ValueError, match="steps must fit"):
        workspace.decode(2, 0, 5)
    workspace.weights.decoder["head.bias"] = torch.zeros(2, device=device)
    with pytest.raises(ValueError, match=r"head.bias must have shape \(1, 6\)"):
        Workspace(workspace.weights, 2, 1)
