"""A training step on our operations beside stock PyTorch's: the same model, autocast, optimiser and
`torch.compile`. The peer gets the SDPA backend that is fastest on this model's shapes."""

import gpu_rig as rig
import pytest
import torch
import torch.nn.functional as F
from peers import prefer

from gwkernels.ops import REFERENCE, Ops
from gwkernels.ops.attention import attention_fused
from gwkernels.ops.embedding import embed_fused
from gwkernels.ops.head import conv_head_fused

pytestmark = rig.MARKS
DTYPE = torch.float16 if rig.REHEARSAL else torch.bfloat16  # the interpreter has no bfloat16
OPS = {
    "gwkernels": Ops(embed_fused, attention_fused, conv_head_fused),
    "PyTorch compiled": REFERENCE,
}
STEPS = rig.size(4, 1)
"""To a timing. Training does not wait for the card between steps."""
PASSES = 2
"""Over the scores: forward and backward."""


def make_batch(config, rows):
    torch.manual_seed(0)
    fed = config.decoder_tokens * config.decoder_patch
    inspiral, previous, target = (
        torch.randn(rows, n, config.channels, device=rig.DEVICE)
        for n in (config.input_length, fed, fed)
    )
    return inspiral, previous, torch.arange(rows, device=rig.DEVICE) % 31 == 1, target


def loss_of(forward, batch, backend):
    with prefer(backend), torch.autocast(rig.DEVICE, DTYPE):
        return F.mse_loss(forward(*batch[:3]).float(), batch[3])


@pytest.mark.parametrize("by", OPS)
@pytest.mark.parametrize(("name", "rows"), [("higher-modes", 256), ("compact", 4096)])
def test_training_step(measure, name, rows, by):
    checkpoint, rows = rig.checkpoint(name), rig.size(rows, 1)
    batch, stock = make_batch(checkpoint.config, rows), checkpoint.build(REFERENCE).to(rig.DEVICE)
    times = {
        key: rig.best_time(lambda backend=backend: loss_of(stock, batch, backend).backward())
        for key, backend in rig.BACKENDS.items()
    }
    chosen = min(times, key=times.get)
    backend, model = rig.BACKENDS[chosen], checkpoint.build(OPS[by]).to(rig.DEVICE)
    forward = torch.compile(model, dynamic=False)
    optimizer = torch.optim.Adam(model.parameters(), 1e-6, fused=True)

    def step():
        optimizer.zero_grad()
        loss_of(forward, batch, backend).backward()
        optimizer.step()

    step()
    stock.zero_grad()
    loss_of(stock, batch, backend).backward()
    ours, theirs = (torch.cat([x.grad.flatten() for x in m.parameters()]) for m in (model, stock))
    assert F.cosine_similarity(ours, theirs, 0) > 0.99

    extra = {"setting": f"SDPA, {chosen}"} if by != "gwkernels" else {}
    if by == "gwkernels" and name != "compact":
        extra["bound"] = rig.exp_bound(
            STEPS * PASSES * rows * rig.encoder_scores(checkpoint.config)
        )
    group = f"{name}, {STEPS} training steps of {rows} rows"
    steps = rig.finished(lambda: [step() for _ in range(STEPS)])
    measure(steps, group, by, seconds=rig.size(0.5, 0), rows=STEPS * rows, **extra)
