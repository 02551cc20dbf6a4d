"""The inference kernels in Triton, against float64."""

import pytest
import torch
from gpu_cases import CONFIGS, error, poison, random_checkpoint

from gwkernels.engines.cuda.weights import Weights
from gwkernels.engines.cuda.workspace import Workspace
from gwkernels.ops import REFERENCE
from gwkernels.ops.attention import attention_reference
from gwkernels.ops.triton.attention import SCALE, attend
from gwkernels.ops.triton.cross_attention import attend_to_memory, split_memory

pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.float32])


def allowance(dtype, spread=1):
    """Rounding a logit moves its weight by that much, so the error grows with the logits."""
    return (2 + spread / 4) * (1e-3 if dtype == torch.float16 else 1e-6)


@pytest.mark.parametrize(("rank", "spread"), [(1, 1), (2, 1), (2, 40)])
def test_low_rank_attention(device, dtype, rank, spread):
    gain = torch.tensor([spread, 1, 1])[:, None, None]
    samples, update = torch.randn(2, 146, rank), (gain * torch.randn(rank, 3, 2, 16) / 2).to(dtype)
    table = (gain * torch.randn(146, 3, 2, 16)).to(dtype)
    qkv = table + torch.tensordot(samples.double(), update.double(), 1)
    out = torch.full((2, 146, 2, 16), torch.nan, dtype=dtype, device=device)
    tables = table.to(device).expand(2, -1, -1, -1, -1).unbind(2)
    attend(*tables, out, low_rank=(samples.to(device), update.to(device)))
    assert error(out, attention_reference(*qkv.unbind(2))) < allowance(dtype, spread)


@pytest.mark.parametrize(
    ("splits", "backwards", "spread"), [(1, False, 1), (1, True, 80), (2, True, 1)]
)
def test_cross_attention(device, dtype, splits, backwards, spread):
    query, memory = spread * torch.randn(2, 48), torch.randn(2, 210, 80).to(dtype)
    key_weight, value_weight = (torch.randn(2, 48, 80) / 9).to(dtype)
    key, value = (memory.double() @ w.double().T for w in (key_weight, value_weight))
    by_head = (x.unflatten(2, (3, 16)) for x in (query.double()[:, None], key, value))
    expected = attention_reference(*by_head)[:, 0]

    split = split_memory(memory, splits)
    assert split.shares == splits
    partials, log_sums = (torch.full((2 * splits, n), torch.nan, device=device) for n in (48, 3))
    weights = key_weight.T.contiguous().to(device), value_weight.to(device)
    attend_to_memory(
        SCALE * query.to(device), memory.to(device), weights, partials, log_sums, split, backwards
    )
    shares = (log_sums.view(2, splits, 3, 1).double() * torch.tensor(2.0).log()).softmax(1)
    merged = (shares * partials.view(2, splits, 3, 16)).sum(1)
    assert error(merged, expected) < allowance(dtype, spread)


@pytest.mark.parametrize("name", ["patches", "wide"])
def test_encoder(device, dtype, name):
    """The engine's tests take the encoder of single samples, which is slow to interpret."""
    checkpoint = random_checkpoint(config := CONFIGS[name])
    samples, edge_on = torch.randn(5, config.input_length, 2), torch.arange(5) % 2 == 1
    expected = checkpoint.build(REFERENCE).double().encode(samples.double(), edge_on).detach()
    workspace = Workspace(Weights(checkpoint, device, dtype), 6, 2)
    poison(workspace)
    workspace.buffers["samples"][:5], workspace.buffers["edge_on"][:5] = samples, edge_on
    workspace.encode(5)
    assert error(workspace.buffers["memory"][:5], expected) < allowance(dtype)
    assert all(workspace.buffers[name][5].isnan().all() for name in ("memory", "memory_cache"))
