"""Small models, inputs and comparisons that the GPU tests share."""

from dataclasses import replace

import torch
from models import random_checkpoint

from gwkernels.engines.packing import pack
from gwkernels.engines.reference import ReferenceEngine
from gwkernels.model.presets import PRESETS
from gwkernels.ops import REFERENCE

CPU = torch.device("cpu")
_SMALL = {"input_length": 510, "min_input_length": 500, "width": 48, "heads": 2, "feed_forward": 48}
_LEARNED = replace(PRESETS["compact"], **_SMALL, encoder_patch=30, decoder_patch=3, horizon=11)
CONFIGS = {
    # A cache of keys and values, with all steps in one launch.
    "patches": replace(_LEARNED, encoder_layers=2, decoder_layers=2),
    # The same with no folded first projection, with the branch, and wider than one round of loads.
    "wide": replace(
        _LEARNED,
        encoder_layers=1,
        decoder_layers=1,
        decoder_patch=9,
        horizon=27,
        heads=5,
        feed_forward=208,
        edge_on_branch=True,
    ),
    # Low-rank attention, then sweeps.
    "samples": replace(PRESETS["higher-modes"], **_SMALL, horizon=4),
    "real": replace(
        PRESETS["quadrupole"],
        **_SMALL | {"heads": 1},
        encoder_layers=2,
        decoder_layers=2,
        horizon=3,
    ),
    # A long memory of patches: attention from memory, then steps.
    "long": replace(
        _LEARNED, encoder_layers=1, decoder_layers=1, input_length=780, encoder_patch=3
    ),
}


def sharp_checkpoint(config, sharpness=2.0):
    """Random weights, with the queries scaled by `sharpness`."""
    checkpoint = random_checkpoint(**vars(config))
    for name, x in checkpoint.weights.items():
        if ".qkv." in name or ".query." in name:
            x[: config.inner] *= sharpness
    return checkpoint


def random_strain(config, rows, length, dtype=torch.complex64):
    """Noisy tones of either handedness. With two channels, every third row is edge-on."""
    turn = torch.linspace(-0.3, 0.2, rows)[:, None] * torch.arange(length)
    strain = (torch.polar(torch.ones(()), turn) + 0.3 * torch.randn(rows, length, dtype=dtype)) / 5
    if config.channels == 1:
        return strain.real.contiguous()
    strain[1::3] = strain[1::3].real * (0.6 + 0.8j if config.frame else 1)
    return strain


def exact(checkpoint, *job):
    return ReferenceEngine(checkpoint, CPU, "float64")(*job)


def error(actual, expected):
    """The worst relative L2 error of a row. NaN if there is a NaN."""
    assert actual.shape == expected.shape
    difference = (actual.cpu() - expected.cpu()).flatten(1).norm(dim=1)
    return float((difference / expected.cpu().flatten(1).norm(dim=1)).max())


def poison(workspace):
    """Whatever is read before it is written then shows."""
    for buffer in workspace.buffers.values():
        buffer.fill_(torch.nan if buffer.is_floating_point() else 1)


def decoding_error(checkpoint, workspace, known):
    """Of the decoder alone, on a random memory and `known` random tokens."""
    config, b = checkpoint.config, workspace.buffers
    rows, patch, steps = len(b["trail"]), config.decoder_patch, config.decoder_tokens
    memory = torch.randn(rows, config.encoder_tokens, config.width).double()
    start = torch.randn(rows, (1 + known) * patch, config.channels)
    edge_on = torch.arange(rows) % 3 == 1
    model = checkpoint.build(REFERENCE).double().requires_grad_(False)
    expected = model.generate(start.double(), memory, edge_on, steps * patch)

    kv = [x for name, x in pack(checkpoint).items() if name.endswith("cross_attention.kv.weight")]
    b["memory_cache"][:] = memory @ torch.cat(kv).double().T
    b["edge_on"][:], b["trail"][:, : start.shape[1]] = edge_on, start
    workspace.decode(rows, known, steps)
    return error(b["trail"][:, patch:], expected)


def with_gradients(op, inputs, extras, device, dtype):
    leaves = [x.to(device, dtype).requires_grad_() for x in map(torch.clone, inputs)]
    out = op(*leaves, *(x.to(device) if torch.is_tensor(x) else x for x in extras))
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    gradients = torch.autograd.grad(out, leaves, d_out.to(out))
    assert out.dtype == dtype
    return [x.detach().cpu().double() for x in (out, *gradients)]


def compare(kernel, reference, inputs, extras, device, dtype, logits=1):
    """The error may be twice PyTorch's own in that dtype, plus two roundings.

    The backward pass computes the float32 logits again, perhaps summing in another order, and a
    weight moves by as much as its logit does. So `logits`, their size, scales that rounding.
    """
    rounding = max(torch.finfo(dtype).eps, logits * torch.finfo(torch.float32).eps)
    inputs = [x.to(dtype) for x in inputs]
    truths = with_gradients(reference, inputs, extras, "cpu", torch.float64)
    stock = with_gradients(reference, inputs, extras, "cpu", dtype)
    ours = with_gradients(kernel, inputs, extras, device, dtype)
    for truth, theirs, actual in zip(truths, stock, ours, strict=True):
        size = max(truth.norm(), truth.numel() ** 0.5 / 4)  # one key's gradients cancel to zero
        assert (actual - truth).norm() <= 2 * (theirs - truth).norm() + 2 * rounding * size
