"""Which calls of an op get its kernels on a GPU. Tensors with no memory stand in for the card's."""

import sys
from types import SimpleNamespace

import pytest
import torch

from gwkernels.ops import FUSED

SMALL = {
    "embed": [(1, 5, 490), (96, 490), (5, 96)],
    "conv_head": [(1, 12, 96), (1, 20, 96), (1, 20)],
    "attention": [(1, 12, 6, 16)] * 3,
}


@pytest.fixture
def takes_kernels(monkeypatch):
    def call(name, shapes, *rest, dtype=torch.float32):
        op = getattr(FUSED, name)
        monkeypatch.setattr(sys.modules[op.__module__], "takes_kernels", lambda _: True)
        monkeypatch.setattr(sys.modules[op.__module__], f"{name}_fused", lambda *_: "kernels")
        operands = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
        return isinstance(op(*operands, *rest), str)

    return call


@pytest.mark.parametrize("name", SMALL)
def test_only_brief_eager_calls_are_left_to_pytorch(takes_kernels, monkeypatch, name):
    small = SMALL[name]
    large = [(65_536, *x[1:]) if k == 0 or name == "attention" else x for k, x in enumerate(small)]
    assert not takes_kernels(name, small)
    assert takes_kernels(name, large)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert takes_kernels(name, small)


def test_what_pytorch_would_do_otherwise_stays_with_the_kernels(takes_kernels, monkeypatch):
    """It would stop the card at a bad position, sum with atomics, and round to TF32."""
    assert takes_kernels("embed", SMALL["embed"], torch.arange(5))
    assert takes_kernels("attention", [(1, 200, 1, 16)] * 3)
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    assert takes_kernels("conv_head", SMALL["conv_head"])
    assert not takes_kernels("conv_head", SMALL["conv_head"], dtype=torch.bfloat16)
