"""A checkpoint on an engine, behind checks of the input. Completion is built on it."""

import os
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, overload

import numpy as np
import safetensors.torch
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from gwkernels.arrays import Array, beside, is_complex, library
from gwkernels.engines import create_engine
from gwkernels.engines.base import Engine, Prediction
from gwkernels.engines.gradients import Differentiable, needs_gradient
from gwkernels.engines.routing import Routed
from gwkernels.forecasting.inputs import (
    Shape,
    as_tensor,
    describe,
    failures,
    null_polarisations,
    odd_amplitudes,
    prepare,
)
from gwkernels.forecasting.judge import Judge
from gwkernels.forecasting.module import ForecastModule
from gwkernels.forecasting.tracing import untraced
from gwkernels.model.checkpoint import Checkpoint
from gwkernels.model.config import ModelConfig

SPLIT_ROWS = {"cpu": 1024, "cuda": 8192}
"""Rows split into polarisations at a time, which bounds the copy, by the engine's device."""

# torch's thread pool does not survive a fork, and would hang. A DataLoader does this too.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class Forecast(NamedTuple):
    """The last three are NumPy arrays of the batch's shape, or plain scalars for one waveform."""

    forecast: Any
    """NaN for a row that has none."""
    estimated_mismatch: Any
    """Nine in ten forecasts are better than this. It is 1 outside the domain."""
    in_domain: Any
    reason: Any
    """The likely cause where `in_domain` is false, and otherwise empty."""

    @classmethod
    def shaped(cls, forecast: Array, estimate: Array, reason: Array, shape: Shape) -> Self:
        """From (B, ...) fields."""
        fields = estimate, reason == "", reason
        verdict = (x.reshape(shape) if shape else x.item() for x in fields)
        return cls(forecast.reshape(*shape, forecast.shape[1]), *verdict)


class Plain(NamedTuple):
    """What the plain call returns or raises. Reasons are (B,), or None if no row has one."""

    forecast: Array
    failed: Array | None
    """Why a row has no forecast."""
    faults: Array | None
    shape: Shape


class GridForecaster:
    """Forecasts input that is already on the model's grid."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        self.config, self.trained_on, self.engine = checkpoint.config, checkpoint.trained_on, engine
        self.checkpoint, self._run = checkpoint, Differentiable(checkpoint, engine)
        self._shipped: dict[str, tuple[ModelConfig, Engine]] = {}

    def __getstate__(self) -> tuple[Any, ...]:
        """The weights travel as bytes, since a pool would give each tensor a shared file."""
        weights = {name: x.contiguous() for name, x in self.checkpoint.weights.items()}
        stored = self.config, safetensors.torch.save(weights), self.trained_on
        return *stored, self.checkpoint.preset, self._named_device, self.backend, self.precision

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        config, weights, trained_on, preset, *engine = state
        checkpoint = Checkpoint(config, safetensors.torch.load(weights), trained_on, preset)
        GridForecaster.__init__(self, checkpoint, create_engine(checkpoint, *engine))

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] = "compact",
        device: str | torch.device | None = None,
        backend: str | None = None,
        precision: str | None = None,
    ) -> Self:
        """Load a checkpoint's path, or a preset.

        Those are compact, compact-aligned, modes, bridge, higher-modes and quadrupole.
        `backend` is "native" (the default) or "reference". `precision` is "mixed", "float32" or,
        for the reference, "float64". With no device named, the fastest engine that can run is
        taken, and a `FallbackWarning` says why if a faster one cannot. With no precision named, a
        checkpoint that fails the check of the 1e-5 rule gets float32, with the same warning.
        """
        checkpoint = Checkpoint.load(model)
        engine = create_engine(checkpoint, device, backend, precision, check=not checkpoint.preset)
        return cls(checkpoint, engine)

    @property
    def backend(self) -> str:
        return self.engine.backend

    @property
    def precision(self) -> str:
        return self.engine.precision

    @property
    def device(self) -> torch.device:
        return self.engine.device

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.checkpoint, partial(self.shipped, "compact"))

    def module(self) -> ForecastModule:
        """A new `nn.Module` that gives the same forecast, in float32 on this device."""
        return ForecastModule(self.checkpoint).to(self.device)

    def shipped(self, preset: str) -> tuple[ModelConfig, Engine]:
        """Another preset, on this device and backend. It is loaded when it is first needed."""
        if preset not in self._shipped:
            checkpoint = Checkpoint.load(preset)
            engine = create_engine(checkpoint, self._named_device, self.backend)
            self._shipped[preset] = checkpoint.config, engine
        return self._shipped[preset]

    @property
    def _named_device(self) -> str | None:
        return None if isinstance(self.engine, Routed) else str(self.device)

    @overload
    def __call__(
        self, inspiral: Tensor, known: Tensor | None = None, strict: bool = True
    ) -> Tensor: ...
    @overload
    def __call__(
        self, inspiral: ArrayLike, known: ArrayLike | None = None, strict: bool = True
    ) -> NDArray[Any]: ...

    @untraced
    def __call__(self, inspiral: Any, known: Any = None, strict: bool = True) -> Any:
        """Complex (..., n) strain -> its (..., horizon) forecast, on the grid `config.times`.

        For the presets, input is every 2 M up to -102 M, and 115 samples follow from -100 M.
        `known` is (..., k): the first true samples, which the decoder is given and which begin the
        result. NumPy gives NumPy, and a tensor gives a tensor on its device, with its gradient.
        With `strict`, rows that are plainly no inspiral on the grid raise ValueError.
        """
        forecast, failed, faults, shape = self._plain(inspiral, known, strict)
        if failed is not None:
            raise ValueError("; ".join(describe(failed, shape)))
        if faults is not None:
            causes = "; ".join(describe(faults, shape))
            raise ValueError(f"refused {causes}. Pass strict=False to forecast it anyway")
        return _in_kind(forecast.reshape(*shape, forecast.shape[-1]), inspiral)

    @untraced
    def predict(self, inspiral: Any, known: Any = None) -> Forecast:
        """The same forecast with a verdict on each row. It raises for no row."""
        rows, forecast, heads, failed, shape = self._pass(inspiral, known)
        reason, estimate = self.judge(rows, forecast, heads)
        if failed is not None:
            reason, estimate[failed != ""] = np.where(failed != "", failed, reason), 1
        return Forecast.shaped(_in_kind(forecast, inspiral), estimate, reason, shape)

    def _plain(self, inspiral: Any, known: Any, strict: bool) -> Plain:
        rows, forecast, heads, failed, shape = self._pass(inspiral, known)
        judged = strict and failed is None
        faults = self.judge.plain_faults(rows, forecast, heads) if judged else None
        return Plain(forecast, failed, faults, shape)

    def _pass(self, inspiral: Any, known: Any) -> tuple[Array, Array, Array, Array | None, Shape]:
        """The rows, their forecasts and heads, and if some have no forecast each one's reason."""
        config = self.config
        rows, prefix, shape = prepare(inspiral, known, config)
        split = config.channels == 1 and is_complex(rows)
        prediction = (self._forecast_polarisations if split else self._forecast)(rows, prefix)
        forecast, (finite, heads) = beside(rows, prediction.forecast), prediction.on_host()
        reason = None if finite.all() else failures(rows, prefix, ~finite)
        if not config.frame and ((odd := odd_amplitudes(rows)) != "").any():
            reason = odd if reason is None else np.where(odd != "", odd, reason)
            forecast[odd != ""] = np.nan
        if known is not None:
            forecast[:, : prefix.shape[1]] = prefix
        return rows, forecast, heads, reason, shape

    def _forecast(self, rows: Array, known: Array) -> Prediction:
        inspiral, horizon = as_tensor(rows), self.config.horizon
        if len(rows) == 0:
            empty = Prediction.empty(self.config, inspiral, horizon)
            return empty._replace(forecast=empty.forecast + inspiral[:, :1])  # in its graph
        return self._run(inspiral, as_tensor(known), horizon)

    def _forecast_polarisations(self, rows: Array, known: Array) -> Prediction:
        """Run a one-channel model on the real and the imaginary part of each row, without heads."""
        xp, results, horizon = library(rows), [], self.config.horizon
        count = SPLIT_ROWS[self.device.type]
        for first in range(0, max(1, len(rows)), count):
            chunks = (x[first : first + count] for x in (rows, known))
            parts, prefix = (xp.concatenate([x.real, x.imag]) for x in chunks)
            live = ~null_polarisations(parts, prefix)
            # Picking rows on a card would wait for it, so there a null part runs too, as zeros.
            # Those would make a gradient NaN.
            parts *= live[:, None]
            run = (
                live if xp is np or needs_gradient(parts) or needs_gradient(prefix) else slice(None)
            )
            forecast = xp.empty((len(parts), horizon), dtype=parts.dtype, device=parts.device)
            forecast[run] = beside(rows, self._forecast(parts[run], prefix[run]).forecast)
            real, imaginary = xp.where(live[:, None], forecast, 0).reshape(
                2, len(parts) // 2, horizon
            )
            results.append(real + 1j * imaginary)
        joined = torch.as_tensor(xp.concatenate(results))
        return Prediction(joined, joined.new_empty(len(joined), 0, dtype=torch.float32))


def _in_kind(forecast: Array, inspiral: Any) -> Any:
    return torch.as_tensor(forecast) if isinstance(inspiral, Tensor) else forecast
