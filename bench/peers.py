"""The same weights in stock PyTorch at its best: SDPA, a static KV cache, no work done twice."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from gwkernels.constants import HEAD_SIZE
from gwkernels.ops import REFERENCE
from gwkernels.ops.frame import Frame


class Peer:
    """Strain in, strain out, in chunks. A subclass supplies `network`."""

    def __init__(self, checkpoint, chunk):
        self.config, self.chunk = checkpoint.config, chunk

    def network(self, samples, edge_on):
        """(B, n, channels) -> (B, horizon, channels). `edge_on` is None when no row is."""
        raise NotImplementedError

    def map(self, work, chunks):
        return list(map(work, chunks))

    def __call__(self, inspiral):
        split = self.config.channels == 1
        rows = torch.cat([inspiral.real, inspiral.imag]) if split else inspiral
        forecast = torch.cat(self.map(self._chunk, rows.split(self.chunk)))
        return torch.complex(*forecast.chunk(2)) if split else forecast

    @torch.inference_mode()
    def _chunk(self, rows):
        frame = Frame.of(rows) if self.config.frame else Frame.identity(rows)
        branch = frame.edge_on if self.config.edge_on_branch and frame.edge_on.any() else None
        return self._in_frame(rows, frame, branch)

    def _in_frame(self, rows, frame, branch):
        samples = self.network(frame.remove(rows), branch)
        return frame.restore(samples[:, : self.config.horizon]).to(rows.dtype)


def by_head(x, parts):
    """(B, T, parts * heads * 16) -> (parts, B, heads, T, 16)."""
    return x.unflatten(2, (parts, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)


def attend_by_matmul(query, key, value, attn_mask=None):
    """For one query, two products can beat SDPA."""
    scores = query @ key.mT * HEAD_SIZE**-0.5
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    return scores.softmax(-1) @ value


def attend_without_cudnn(query, key, value, attn_mask=None):
    """cuDNN may serve the encoder, but it would build a plan for every length of the cache."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(query, key, value, attn_mask)


def attend_by_sums(query, key, value, attn_mask=None):
    """The same as broadcast sums, which Inductor turns into single passes over the cache."""
    scores = (query.float() * key).sum(-1) * HEAD_SIZE**-0.5
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    return (scores.softmax(-1)[..., None] * value).sum(-2, keepdim=True).to(value.dtype)


def close(block, tokens, mixed):
    return block.norm(tokens + block.out(mixed.transpose(1, 2).flatten(2)))


class Stock(Peer):
    """`attend` is the decoder's attention. With `compiled`, both halves go through Inductor."""

    def __init__(
        self,
        checkpoint,
        chunk,
        dtype=torch.float32,
        attend=F.scaled_dot_product_attention,
        compiled=False,
        device="cpu",
        ops=REFERENCE,
    ):
        super().__init__(checkpoint, chunk)
        self.model = checkpoint.build(ops).to(device, dtype).requires_grad_(False)
        self.dtype, self.attend, self.compiled = dtype, attend, compiled
        self.positions = torch.arange(self.config.decoder_tokens, device=device)[:, None]
        if compiled:
            torch._dynamo.config.recompile_limit = 64  # past the limit, code runs eagerly
            self.prefill = torch.compile(self.prefill, dynamic=False)
            self.step = torch.compile(self.step, dynamic=False)

    def network(self, samples, edge_on):
        config, samples = self.config, samples.to(self.dtype)
        memory = self.prefill(samples, edge_on)
        shape = (2, len(samples), config.heads, config.decoder_tokens, HEAD_SIZE)
        caches = [samples.new_zeros(shape) for _ in memory]
        tokens = [samples[:, -config.decoder_patch :].contiguous()]
        for step, position in enumerate(self.positions):
            # Compiled code needs fixed shapes, so it masks the cache. Eager code slices it.
            length = None if self.compiled else step + 1
            tokens.append(self.step(tokens[-1], position, length, caches, memory, edge_on))
        return torch.cat(tokens[1:], 1)

    def prefill(self, samples, edge_on):
        tokens = self.model.encoder_embedding(samples)
        for layer in self.model.encoder:
            tokens = layer(tokens, edge_on)
        blocks = (layer.cross_attention for layer in self.model.decoder)
        return [by_head(block.kv(tokens), 2).contiguous() for block in blocks]

    def step(self, samples, position, length, caches, memory, edge_on):
        tokens = self.model.decoder_embedding(samples, position)
        mask = None if length else position >= self.positions.T
        for layer, cache, encoded in zip(self.model.decoder, caches, memory, strict=True):
            own, cross = layer.self_attention, layer.cross_attention
            qkv = by_head(own.qkv(tokens), 3)
            cache[:, :, :, position] = qkv[1:]
            tokens = close(own, tokens, self.attend(qkv[0], *cache[..., :length, :], mask))
            query = by_head(cross.query(tokens), 1)[0]
            tokens = layer.feed_forward(close(cross, tokens, self.attend(query, *encoded)), edge_on)
        return self.model.head(tokens, edge_on)


class Graphed(Stock):
    """On a GPU: all of a chunk, the frame too, replayed from one CUDA graph.

    It runs with no edge-on branch first, and again with it only if a row turns out to need it.
    """

    def __init__(self, checkpoint, chunk, backend, autocast=False, **settings):
        super().__init__(checkpoint, chunk, **settings)
        self.backend, self.autocast, self.graphs = backend, autocast, {}

    @torch.no_grad()
    def _chunk(self, rows):
        forecast, edge_on = self._replay(rows, False)
        if self.config.edge_on_branch and edge_on:
            forecast, _ = self._replay(rows, True)
        return forecast.clone()

    def _replay(self, rows, branched):
        if not rows.is_cuda:  # a rehearsal
            return self._run(rows, branched)
        key = (len(rows), branched)
        if key not in self.graphs:
            graph, static = torch.cuda.CUDAGraph(), rows.clone()
            self._run(static, branched)  # compiles, and picks algorithms
            with torch.cuda.graph(graph):
                results = self._run(static, branched)
            self.graphs[key] = graph, static, results
        graph, static, results = self.graphs[key]
        static.copy_(rows)
        graph.replay()
        return results

    def _run(self, rows, branched):
        frame = Frame.of(rows) if self.config.frame else Frame.identity(rows)
        with (
            prefer(self.backend),
            torch.autocast(rows.device.type, torch.float16, self.autocast),
        ):
            forecast = self._in_frame(rows, frame, frame.edge_on if branched else None)
        return forecast, frame.edge_on.any()


def prefer(backend):
    """Use this SDPA backend wherever it can run. FlashAttention, for one, takes no mask."""
    order = dict.fromkeys([backend, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    return sdpa_kernel(list(order), set_priority=True)


class PapersLoop(Peer):
    """The papers' way: the encoder once, then the whole decoder again at every step."""

    def __init__(self, checkpoint):
        super().__init__(checkpoint, chunk=1)
        self.model = checkpoint.build(REFERENCE)

    def network(self, samples, edge_on):
        patch, memory = self.config.decoder_patch, self.model.encode(samples, edge_on)
        known = samples[:, -patch:]
        for _ in range(self.config.decoder_tokens):
            known = torch.cat([known, self.model.decode(known, memory, edge_on)[:, -patch:]], 1)
        return known[:, patch:]
