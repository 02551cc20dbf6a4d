"""A device apart from the host, with no GPU, for tensor code that must keep the two apart.

Its tensors lie in the host's memory and say that they are on `DEVICE`. As on a card, they do not
mix with NumPy's arrays or with the host's tensors, except as indices.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gwkernels import Forecaster
from gwkernels.engines.base import Prediction
from gwkernels.engines.cuda import staging
from gwkernels.waveforms import overlap

DEVICE = torch.device("meta")
ANSWERS = {Tensor.device.__get__: DEVICE, Tensor.is_cpu.__get__: False}


class Apart(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def marked(tree, kind):
    return tree_map_only(Tensor, lambda x: x if type(x) is kind else x.as_subclass(kind), tree)


class Rules(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in (Tensor.to, Tensor.cpu):
            return self.move(*args, **kwargs) if func is Tensor.to else self.move(*args, "cpu")
        indexes = func in (Tensor.__getitem__, Tensor.__setitem__)
        operands = tree_leaves([args[0], args[2:]] if indexes else [args, kwargs])
        if kwargs.get("device") == DEVICE:
            return marked(func(*args, **kwargs | {"device": "cpu"}), Apart)
        if not any(isinstance(x, Apart) for x in tree_leaves([args, kwargs])):
            return func(*args, **kwargs)
        if func in ANSWERS:
            return ANSWERS[func]
        if func is Tensor.__array__ or (func is Tensor.numpy and not kwargs.get("force")):
            raise TypeError("NumPy cannot read a card's memory")
        mixed = (isinstance(x, np.ndarray) or (type(x) is Tensor and x.ndim) for x in operands)
        if func is not Tensor.copy_ and any(mixed):
            raise RuntimeError(f"{func.__name__} mixes the host's memory with a card's")
        result = func(*args, **kwargs)
        return result if func is Tensor.copy_ else marked(result, Apart)

    @staticmethod
    def move(source, *where, **options):
        where = [y for x in where for y in describe(x)] + list(options.values())
        places = [torch.device(x) for x in where if isinstance(x, str | torch.device)]
        kind = (Apart if places[0] == DEVICE else Tensor) if places else type(source)
        dtype = next((x for x in where if isinstance(x, torch.dtype)), source.dtype)
        return marked(source.to(dtype, copy=kind is not type(source)), kind)


def describe(x):
    return (DEVICE if type(x) is Apart else "cpu", x.dtype) if isinstance(x, Tensor) else (x,)


class Engine:
    """The CPU's, behind the interface of a card's."""

    device, backend = DEVICE, "native"

    def __init__(self, engine):
        self._engine = engine

    def __call__(self, inspiral, known, steps):
        results = self._engine(inspiral.cpu(), known.cpu(), steps)
        return Prediction(*(x.to(inspiral.device) for x in results))

    def encode(self, samples):
        return self._engine.encode(samples.cpu()).to(samples.device)


@contextmanager
def forecaster(model, monkeypatch):
    own = Forecaster.load(model, "cpu")
    apart = Forecaster(own.checkpoint, Engine(own.engine))
    apart.shipped = lambda name: (own.shipped(name)[0], Engine(own.shipped(name)[1]))
    event = SimpleNamespace(record=lambda _: None, synchronize=lambda: None)
    streams = SimpleNamespace(Event=lambda: event, current_stream=lambda _: None)
    monkeypatch.setattr(staging, "cuda", streams)
    monkeypatch.setattr(staging, "free_bytes", lambda _: 2**40)
    monkeypatch.setattr(staging, "pinned_like", lambda x: torch.empty(x.shape, dtype=x.dtype))
    monkeypatch.setitem(overlap._SAMPLES_PER_CHUNK, DEVICE.type, 1 << 22)
    with Rules():
        yield apart
