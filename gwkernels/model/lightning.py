"""Reading the PyTorch Lightning checkpoints published with arXiv:2409.03833."""

import pickle
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from gwkernels.model.presets import PRESETS

PUBLISHED_CONFIG = replace(PRESETS["higher-modes"], frame=False, sample_gain=1.0)

# Our module -> the prefix of its `weight` and `bias` there.
_MODULES = {
    "encoder.0.self_attention.qkv": "encoder.attention.in_proj_",
    "encoder.0.self_attention.out": "encoder.attention.out_proj.",
    "encoder.0.self_attention.norm": "encoder.layernorm_1.",
    "encoder.0.feed_forward.ordinary.norm": "encoder.layernorm_2.",
    "encoder.0.feed_forward.edge_on.norm": "encoder.layernorm_3.",
    "decoder.0.self_attention.qkv": "decoder.attention_1.in_proj_",
    "decoder.0.self_attention.out": "decoder.attention_1.out_proj.",
    "decoder.0.self_attention.norm": "decoder.layernorm_1.",
    "decoder.0.cross_attention.out": "decoder.attention_2.out_proj.",
    "decoder.0.cross_attention.norm": "decoder.layernorm_2.",
    "decoder.0.feed_forward.ordinary.norm": "decoder.layernorm_3.",
    "decoder.0.feed_forward.edge_on.norm": "decoder.layernorm_4.",
} | {
    f"{side}.0.feed_forward.{branch}.linears.{i}": f"{side}.{theirs}.{2 * i}."
    for side in ("encoder", "decoder")
    for branch, theirs, count in (
        ("ordinary", "dense_proj", 2),
        ("edge_on", "dense_proj_additional", 3),
    )
    for i in range(count)
}


def read_lightning(path: Path) -> dict[str, Tensor]:
    """Our state dict. Only tensors and plain containers are unpickled, so no stored code runs."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            "it holds pickled objects other than tensors, which are never run"
        ) from None
    except (RuntimeError, OSError):
        raise ValueError("it is cut off, or is not a PyTorch checkpoint") from None
    state = saved.get("state_dict") if isinstance(saved, dict) else None

    def take(name: str) -> Tensor:
        found = state.get(f"model.{name}") if isinstance(state, dict) else None
        if not isinstance(found, Tensor):
            raise ValueError(f"it is not a checkpoint of the 2025 paper's model: no model.{name}")
        return found

    weights: dict[str, Tensor] = {}
    inner = PUBLISHED_CONFIG.inner
    for kind in ("weight", "bias"):
        weights |= {f"{ours}.{kind}": take(theirs + kind) for ours, theirs in _MODULES.items()}
        cross = take(f"decoder.attention_2.in_proj_{kind}")
        weights[f"decoder.0.cross_attention.query.{kind}"] = cross[:inner].clone()
        weights[f"decoder.0.cross_attention.kv.{kind}"] = cross[inner:].clone()
        heads = [take(f"{head}.{kind}").squeeze(-1) for head in ("conv1d", "special_conv1d")]
        weights[f"head.{kind}"] = torch.stack(heads)
    return weights
