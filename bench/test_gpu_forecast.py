"""Forecasting on a GPU beside the peers: the same weights, from strain to strain on the card."""

import math
import warnings
from functools import cache, lru_cache, partial
from itertools import cycle

import gpu_rig as rig
import pytest
import torch
from gpu_rig import DISTINCT, inspirals
from peers import Graphed, attend_by_matmul, attend_by_sums, attend_without_cudnn

from gwkernels import Forecaster
from gwkernels.engines import create_engine
from gwkernels.ops import REFERENCE
from gwkernels.waveforms.overlap import mismatch

pytestmark = rig.MARKS
ALLOWED_MISMATCH = 1e-5
PEERS_MISMATCH = 1e-4
"""Stock float16 misses our rule on `higher-modes`, and float32 would be far too easy to beat."""
CASES = [("higher-modes", 4096), ("higher-modes", 1), ("compact", 65_536), ("compact", 1)]
PEER_CHUNKS = {"higher-modes": 1024, "compact": 32_768}
PRECISIONS = {
    "float16": {"dtype": torch.float16},
    "float16 autocast": {"dtype": torch.float32, "autocast": True},
    "float32": {"dtype": torch.float32},
}


@cache
def exact(model):
    weights = rig.checkpoint(model)
    engine = create_engine(weights, rig.DEVICE, "reference", "float64")
    return Forecaster(weights, engine)(inspirals(model, DISTINCT))


def worst_mismatch(model, forecast):
    expected = exact(model)[torch.arange(len(forecast)) % DISTINCT]
    return float(mismatch(expected, forecast.to(rig.DEVICE)).max())


@pytest.fixture
def ours(monkeypatch):
    from gwkernels.engines.cuda import CudaEngine

    if rig.REHEARSAL:
        from fake_cuda import FakeCuda

        fake = FakeCuda(sms=2)
        fake.install(monkeypatch)
        fake.wait_after_calls(monkeypatch)

    def load(model, precision=None):
        weights, device = rig.checkpoint(model), inspirals(model, 1).device
        return Forecaster(weights, CudaEngine(weights, device, precision))

    return load


def fastest(model, batch, candidates):
    """The name, settings and peer of the quickest that is accurate enough, or None."""
    rows, best, least = inspirals(model, min(batch, PEER_CHUNKS[model])), None, math.inf
    for name, settings in candidates.items():
        peer = Graphed(rig.checkpoint(model), PEER_CHUNKS[model], device=rig.DEVICE, **settings)
        try:
            accurate = worst_mismatch(model, peer(rows)) <= PEERS_MISMATCH
            if accurate and (time := rig.best_time(partial(peer, rows))) < least:
                best, least = (name, settings, peer), time
        except RuntimeError as error:  # one backend's refusal must not cost us the others
            warnings.warn(f"the peer cannot run as {name}: {error}", stacklevel=1)
    return best


@lru_cache(maxsize=1)
def best_graphed(model, batch):
    for precision, settings in PRECISIONS.items():
        backends = {
            f"{precision}, {name}": settings | {"backend": backend, "attend": attend_without_cudnn}
            for name, backend in rig.BACKENDS.items()
        }
        if best := fastest(model, batch, backends):
            attends = {"SDPA": attend_without_cudnn, "matmul": attend_by_matmul}
            candidates = {
                f"{best[0]}, decoding by {how}": best[1] | {"attend": attend}
                for how, attend in attends.items()
            }
            return fastest(model, batch, candidates)
    return None


def best_compiled(model, batch):
    name, settings, _ = best_graphed(model, batch)
    settings = settings | {"compiled": True}
    by_sums = f"{name.rpartition(' ')[0]} sums"
    return fastest(model, batch, {name: settings, by_sums: settings | {"attend": attend_by_sums}})


def best_flash(model, batch):
    flash = pytest.importorskip("flash_attn")

    def attention(query, key, value, causal=False):
        return flash.flash_attn_func(query, key, value, causal=causal)

    def attend(query, key, value, mask=None):
        by_token = (x.transpose(1, 2) for x in (query, key, value))
        return flash.flash_attn_with_kvcache(*by_token).transpose(1, 2)

    settings = {"backend": rig.BACKENDS["flash"], "dtype": torch.float16, "attend": attend}
    return fastest(
        model, batch, {"float16": settings | {"ops": REFERENCE._replace(attention=attention)}}
    )


def time_forecast(measure, run, model, rows, suffix="", **extra):
    extra["mismatch"] = worst_mismatch(model, run(rows))
    assert extra["mismatch"] <= (PEERS_MISMATCH if "by" in extra else ALLOWED_MISMATCH)
    group = f"{model}, batch {len(rows)}{suffix}"
    # How many sweeps a waveform needs depends on it, so single ones take turns.
    turns = cycle(inspirals(model, DISTINCT).split(1) if len(rows) == 1 else [rows])
    measure(
        rig.finished(lambda: run(next(turns))),
        group,
        seconds=rig.size(0.5, 0),
        rows=len(rows),
        **extra,
    )


@pytest.mark.parametrize(
    ("model", "batch"), [*CASES, ("higher-modes", 100), ("quadrupole", 2048), ("compact", 1000)]
)
def test_ours(measure, ours, model, batch):
    run, rows = ours(model), inspirals(model, min(batch, rig.size(batch)))
    config, extra = run.config, {"setting": run.engine.description}
    if model != "compact":
        extra["bound"] = rig.exp_bound(
            len(rows) * 2 // config.channels * rig.encoder_scores(config)
        )
    time_forecast(measure, run, model, rows, **extra)


@pytest.mark.parametrize(("model", "batch"), CASES[::2])
@pytest.mark.parametrize("variant", ["float32", "from the host"])
def test_our_variants(measure, ours, model, batch, variant):
    run, rows = (
        ours(model, "float32" if variant == "float32" else None),
        inspirals(model, rig.size(batch // 4)),
    )
    time_forecast(measure, run, model, rows if variant == "float32" else rows.cpu(), f", {variant}")


def test_memory(measure, ours):
    run, rows = ours("higher-modes"), inspirals("higher-modes", rig.size(4096))
    peak = rig.peak_bytes(lambda: run(rows))
    assert peak < 4e9
    group = f"memory: higher-modes, batch {len(rows)}"
    measure(rig.finished(lambda: run(rows)), group, seconds=0, peak_bytes=peak)


PEERS = {
    "PyTorch compiled, CUDA graphs": best_compiled,
    "PyTorch, CUDA graphs": best_graphed,
    "flash-attn, CUDA graphs": best_flash,
}


@pytest.mark.parametrize("by", PEERS)
@pytest.mark.parametrize(("model", "batch"), CASES)
def test_peers(measure, model, batch, by):
    batch = min(batch, rig.size(batch))
    best = PEERS[by](model, batch)
    assert best, "this peer does not run, or is not accurate enough"
    time_forecast(measure, best[2], model, inspirals(model, batch), by=by, setting=best[0])
