"""The differentiable kernels, forward and backward, against float64 autograd."""

import sys
from unittest import mock

import pytest
import torch
from gpu_cases import CONFIGS, compare, sharp_checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st

from gwkernels.native import EngineError
from gwkernels.ops import REFERENCE, Ops, cuda_attention, trial
from gwkernels.ops.attention import attention_fused, attention_reference
from gwkernels.ops.embedding import embed_fused, embed_reference
from gwkernels.ops.head import conv_head_fused, conv_head_reference
from gwkernels.ops.triton import affine
from gwkernels.training.attention import training_attention

KERNELS = Ops(embed_fused, attention_fused, conv_head_fused)
# The interpreter's bfloat16 products are wrong.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("queries", "keys", "causal", "spread"),
    [
        (146, 146, False, 1),
        (146, 146, True, 1),
        (19, 210, False, 1),
        (25, 25, True, 1),
        (300, 300, True, 1),  # in 16 bits, CUDA forward and Triton backward
        (70, 97, False, 80),  # logits in the hundreds
        (70, 70, True, 80),
    ],
)
def test_attention(device, dtype, queries, keys, causal, spread):
    inputs = [spread * torch.randn(2, queries, 2, 16), *torch.randn(2, 2, keys, 2, 16)]
    compare(attention_fused, attention_reference, inputs, [causal], device, dtype, spread)


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_with_a_key_bias(device, dtype):
    """Its exp overflows, and its numbers are exact in every dtype."""
    inputs = [torch.randn(1, 70, 1, 16), *torch.randn(2, 1, 97, 1, 16)]
    bias = (100 + torch.randint(-3, 4, (97, 2))).double()[:, 0]
    compare(attention_fused, attention_reference, inputs, [False, bias], device, dtype, 100)


def test_training_on_a_gpu_takes_the_kernels_with_its_key_bias(device, monkeypatch):
    query, key, value = torch.randn(3, 1, 4, 1, 16, device=device)
    copies = torch.tensor([5, 1, 3, 2], device=device)
    repeated = attention_reference(query, *(x.repeat_interleave(copies, 1) for x in (key, value)))
    causal = attention_reference(query, key, value, True)
    monkeypatch.setattr(sys.modules[attention_fused.__module__], "takes_kernels", lambda _: True)
    monkeypatch.setattr(sys.modules[attention_fused.__module__], "_FEW_KEYS", 0)
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    monkeypatch.setattr(torch.Tensor, "softmax", None)
    attention = training_attention(torch.device("cuda"), copies.log())
    torch.testing.assert_close(attention(query, key, value), repeated)
    torch.testing.assert_close(attention(query, key, value, True), causal)


@pytest.mark.parametrize("op", [attention_fused, attention_reference])
@pytest.mark.parametrize(
    ("causal", "bias", "message"),
    [
        (False, torch.zeros(1), r"shape \(2,\)"),
        (False, torch.ones(2, dtype=torch.bool), "floating-point"),
        (False, torch.zeros(2, requires_grad=True), "no gradient"),
        (True, torch.zeros(2), "takes no key_bias"),
    ],
)
def test_a_bad_key_bias_is_refused(device, op, causal, bias, message):
    with pytest.raises(ValueError, match=message):
        op(*torch.zeros(3, 1, 2, 1, 16, device=device), causal, bias.to(device))


@pytest.mark.parametrize("first_use", [trial._kernels_run, cuda_attention._runs_on])
def test_a_trial_is_refused_inside_a_capture(device, monkeypatch, first_use):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="once before capturing"):
        first_use.__wrapped__(device)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [64, 300])
def test_a_graph_replays_attention_and_its_gradients(device, keys):
    qkv = torch.randn(8, keys, 3, 8, 16, device=device, dtype=torch.bfloat16)
    bias, graph = torch.zeros(keys, device=device), torch.cuda.CUDAGraph()

    def step():
        leaf = qkv.detach().requires_grad_()
        out = attention_fused(*leaf.unbind(2), False, bias)
        return out.detach(), *torch.autograd.grad(out.square().sum(), leaf)

    step()
    with torch.cuda.graph(graph):
        captured = step()
    qkv.normal_(), bias.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@settings(max_examples=6)
@given(queries=st.integers(1, 140), keys=st.integers(1, 140), causal=st.booleans())
def test_attention_at_any_length(device, queries, keys, causal):
    inputs = [
        torch.randn(1, queries, 1, 16),
        *torch.randn(2, 1, queries if causal else keys, 1, 16),
    ]
    compare(attention_fused, attention_reference, inputs, [causal], device, torch.float16)


@pytest.mark.parametrize(
    "unpack",
    [
        lambda x: x.unbind(2),
        lambda x: x.permute(2, 1, 0, 3, 4),
        lambda x: x.mT.contiguous().mT.unbind(2),
    ],
)
def test_attention_reads_any_layout(device, unpack):
    ops = [lambda x, op=op: op(*unpack(x)) for op in (attention_fused, attention_reference)]
    compare(*ops, [torch.randn(3, 4, 3, 2, 16)], [], device, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("size", "positions"), [(2, None), (1, (37,)), (38, (3, 37))])
def test_embed(device, dtype, size, positions, monkeypatch):
    monkeypatch.setattr(affine, "TOKENS_PER_SUM", 64)
    inputs = torch.randn(3, 37, size), torch.randn(48, size), torch.randn(41, 48)
    chosen = positions and torch.randint(-41, 41, positions)
    compare(embed_fused, embed_reference, inputs, [chosen], device, dtype)


def test_the_trial_launches_pass_where_the_kernels_run(device):
    trial._launch(device)
    assert device.type == "cpu" or trial.kernels_run(device)
    assert cuda_attention._runs_on(device)


def test_attention_says_so_when_the_extension_is_missing(device, monkeypatch):
    monkeypatch.setattr(
        cuda_attention, "load_extension", mock.Mock(side_effect=EngineError("nvcc"))
    )
    monkeypatch.setattr(cuda_attention, "_runs_on", cuda_attention._runs_on.__wrapped__)
    inputs = torch.randn(1, 3, 1, 16), *torch.randn(2, 1, 260, 1, 16)
    with pytest.warns(UserWarning, match="slower kernels: nvcc"):
        compare(attention_fused, attention_reference, inputs, [], device, torch.float16)


def test_embed_gives_nan_outside_the_table(device):
    inputs = (torch.ones(shape, device=device) for shape in ((1, 3, 2), (16, 2), (4, 16)))
    out = embed_fused(*inputs, torch.tensor([4, 3, -5], device=device))
    assert out[0].isnan().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("edge_on", [None, [False, True, False], [False] * 3])
def test_conv_head(device, dtype, edge_on):
    inputs = torch.randn(3, 29, 48), torch.randn(2, 10, 48), torch.randn(2, 10)
    mask = edge_on and torch.tensor(edge_on)
    compare(conv_head_fused, conv_head_reference, inputs, [mask], device, dtype)


@pytest.mark.parametrize(("compiled", "autocast"), [(False, False), (True, True)])
def test_the_model_trains_on_the_kernels(device, compiled, autocast):
    checkpoint = sharp_checkpoint(CONFIGS["samples"])
    positions = torch.randint(510, (2, 21))
    batch = torch.randn(2, 21, 2), torch.randn(2, 4, 2), torch.tensor([False, True]), positions

    def gradients(model, forward, inputs, autocast=False):
        with torch.autocast(inputs[0].device.type, torch.float16, enabled=autocast):
            out = forward(*inputs)
        out.float().square().sum().backward()
        return torch.cat([x.grad.flatten() for x in model.parameters()]).cpu()

    reference = checkpoint.build(REFERENCE).double()
    expected = gradients(reference, reference, [*(x.double() for x in batch[:2]), *batch[2:]])
    model = checkpoint.build(KERNELS).to(device)
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    forward = torch.compile(model, fullgraph=True, backend=backend) if compiled else model
    actual = gradients(model, forward, [x.to(device) for x in batch], autocast)
    assert (actual - expected).norm() < (1e-2 if autocast else 1e-5) * expected.norm()


def test_the_model_trains_under_ddp(device, tmp_path):
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = sharp_checkpoint(CONFIGS["samples"]).build(KERNELS).to(device)
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        samples = torch.randn(1, 4, 2, device=device)
        for edge_on in (False, True):  # the second step fails if the first left a weight unused
            wrapped(samples, samples, torch.tensor([edge_on], device=device)).sum().backward()
        del wrapped  # if it outlived the group, it would join Gloo's threads while it holds the GIL
        assert model.head.weight.grad.flatten(1).any(1).all()
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("ops", [KERNELS, REFERENCE], ids=["kernels", "reference"])
@pytest.mark.parametrize(
    ("name", "shapes", "extras", "message"),
    [
        ("attention", [(1, 2, 1, 32)] * 3, [], "H, 16"),
        ("attention", [(1, 2, 1, 16), *[(1, 3, 1, 16)] * 2], [True], "causal"),
        ("attention", [(2, 2, 1, 16), *[(1, 3, 1, 16)] * 2], [], "H, 16"),
        ("attention", [(1, 2, 1, 16), *[(1, 0, 1, 16)] * 2], [], "S > 0"),
        ("attention", [(1, 2, 0, 16)] * 3, [], "H > 0"),
        ("embed", [(1, 5, 2), (16, 2), (1, 16)], [], "table has 1 rows"),
        ("embed", [(1, 5, 2), (16, 3), (5, 16)], [], r"\(W, S\)"),
        ("embed", [(1, 5, 0), (16, 0), (5, 16)], [], r"\(W, S\)"),
        ("embed", [(5, 2), (16, 2), (5, 16)], [], r"\(B, T, S\)"),
        ("embed", [(1, 5, 2), (16, 2), (5, 16)], [torch.tensor([0])], "positions of shape"),
        ("conv_head", [(5, 16), (1, 2, 16), (1, 2)], [], r"\(B, T, W\)"),
        ("conv_head", [(2, 5, 16), (1, 2, 16), (1, 2), (2,)], [], "edge_on"),
        ("conv_head", [(2, 5, 16), (2, 2, 16), (2, 2)], [torch.tensor([True])], "edge_on"),
    ],
)
def test_a_bad_shape_is_refused_alike(device, ops, name, shapes, extras, message):
    with pytest.raises(ValueError, match=message):
        getattr(ops, name)(*(torch.zeros(shape, device=device) for shape in shapes), *extras)


@pytest.mark.parametrize("empty", [(0, 3), (2, 0)])
@pytest.mark.parametrize("name", Ops._fields)
def test_an_empty_input_is_taken_alike(device, name, empty):
    shapes = {
        "attention": [(*empty, 2, 16), *[(empty[0], 5, 2, 16)] * 2],
        "embed": [(*empty, 2), (16, 2), (4, 16)],
        "conv_head": [(*empty, 16), (1, 2, 16), (1, 2)],
    }
    results = []
    for ops in (KERNELS, REFERENCE):
        inputs = [torch.ones(shape, device=device, requires_grad=True) for shape in shapes[name]]
        out = getattr(ops, name)(*inputs)
        results.append([out, *torch.autograd.grad(out.sum(), inputs)])
    torch.testing.assert_close(*results)


def test_the_kernels_refuse_float64(device):
    with pytest.raises(ValueError, match="float64"):
        attention_fused(*torch.zeros(3, 1, 2, 1, 16, dtype=torch.float64, device=device))
