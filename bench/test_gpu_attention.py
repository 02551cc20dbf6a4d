"""The encoder attention of `higher-modes` alone, beside each SDPA backend, and over tile sizes."""

import gpu_rig as rig
import pytest
import torch
from torch.nn.attention import sdpa_kernel

from gwkernels.ops.attention import attention_reference

pytestmark = rig.MARKS
BATCH, TOKENS, HEADS = rig.size(256, 1), rig.size(2450, 82), rig.size(10, 1)
GROUP = "GPU, encoder attention"
# (queries, keys, warps, registers)
TILES = [
    (128, 64, 4, 168),
    (128, 64, 4, 255),
    (128, 64, 8, 128),
    (64, 128, 4, 168),
    (64, 64, 4, 128),
    (256, 64, 8, 255),
]


@pytest.fixture(scope="module")
def inputs():
    """The samples, the update and the table, and the Q, K and V that they stand for."""
    torch.manual_seed(0)
    samples = torch.randn(BATCH, TOKENS, 2, device=rig.DEVICE)
    update, table = (torch.randn(n, 3, HEADS, 16, device=rig.DEVICE).half() for n in (2, TOKENS))
    qkv = (table + torch.tensordot(samples, update.float(), 1)).half()
    return samples, update, table, qkv


def time_attention(measure, work, qkv, group=GROUP, **extra):
    expected = attention_reference(*qkv[-1:].double().unbind(2))
    assert (work()[-1:] - expected).norm() < 5e-3 * expected.norm()
    bound = rig.exp_bound(BATCH * HEADS * TOKENS**2)
    measure(rig.finished(work), group, bound=bound, seconds=rig.size(0.2, 0), rows=BATCH, **extra)


def kernel(inputs, low_rank):
    from gwkernels.ops.triton.attention import attend

    samples, update, table, qkv = inputs
    sources = (table.expand_as(qkv) if low_rank else qkv).unbind(2)
    out = qkv.new_empty(sources[0].shape)
    return lambda: attend(*sources, out, low_rank=(samples, update) if low_rank else None) or out


def test_ours(measure, inputs):
    time_attention(measure, kernel(inputs, True), inputs[-1])


@pytest.mark.parametrize("backend", rig.BACKENDS)
def test_sdpa(measure, inputs, backend):
    by_head = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs[-1].unbind(2)]
    work = sdpa_kernel(rig.BACKENDS[backend])(lambda: attention_reference(*by_head))
    time_attention(measure, work, inputs[-1], by=f"SDPA, {backend}")


def test_flash_attn(measure, inputs):
    flash, qkv = pytest.importorskip("flash_attn"), inputs[-1]
    time_attention(measure, lambda: flash.flash_attn_func(*qkv.unbind(2)), qkv, by="flash-attn")


@pytest.mark.parametrize("low_rank", [True, False])
@pytest.mark.parametrize("tiles", TILES, ids=str)
def test_tiles(measure, monkeypatch, inputs, tiles, low_rank):
    from gwkernels.ops.triton import attention

    monkeypatch.setattr(attention, "LARGE", attention.Tiles(*tiles[:3]))
    monkeypatch.setattr(attention, "REGISTERS", tiles[3])
    group = f"{GROUP}, {'low rank' if low_rank else 'from memory'}, tiles {tiles}"
    time_attention(measure, kernel(inputs, low_rank), inputs[-1], group)
