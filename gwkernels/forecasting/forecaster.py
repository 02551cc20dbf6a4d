"""`Forecaster`: a checkpoint on an engine, behind checks of the input."""

import os
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from gwkernels.engines import create_engine
from gwkernels.engines.base import Engine
from gwkernels.forecasting.inputs import as_rows, check_known, check_unframed, explain_failure
from gwkernels.model.checkpoint import Checkpoint
from gwkernels.model.config import FRAME_WINDOW

NULL_POLARISATION = 1e-6
"""A polarisation this much weaker than the other is rounding noise, and is forecast as zero."""
SPLIT_ROWS = 1024
"""Rows split into polarisations at a time, which bounds the copy."""


class Forecaster:
    """Forecasts the merger and ringdown. One instance may be called from several threads."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        self.config, self.trained_on, self.engine = checkpoint.config, checkpoint.trained_on, engine

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] = "compact",
        device: str | torch.device | None = None,
        backend: str | None = None,
        precision: str | None = None,
    ) -> "Forecaster":
        """Load a preset (compact, higher-modes, quadrupole) or a checkpoint's path.

        `backend` is "native" (the default) or "reference". `precision` is "mixed", "float32" or,
        for the reference, "float64". The default device is a GPU if there is one.
        """
        checkpoint = Checkpoint.load(model)
        return cls(checkpoint, create_engine(checkpoint, device, backend, precision))

    @property
    def backend(self) -> str:
        return self.engine.backend

    @property
    def precision(self) -> str:
        return self.engine.precision

    @property
    def device(self) -> torch.device:
        return self.engine.device

    @overload
    def __call__(self, inspiral: Tensor, known: Tensor | None = None) -> Tensor: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, inspiral: ArrayLike, known: ArrayLike | None = None) -> NDArray[Any]: ...

    def __call__(self, inspiral: Any, known: Any = None) -> Any:
        """Complex (..., n) strain, every 2 M up to -102 M -> (..., 115) strain from -100 M.

        `known` is (..., k): samples from -100 M on that the decoder is given, and that begin the
        result. NumPy gives NumPy, and a tensor gives a tensor on its device.
        """
        config = self.config
        rows, shape = as_rows(inspiral, config)
        prefix = rows[:, :0] if known is None else check_known(known, rows, shape, config)
        if rows.shape[0] == 0:
            forecast = rows.new_empty(0, config.horizon)
        else:
            if not config.frame:
                check_unframed(rows, shape)
            forecast = self._forecast(rows, prefix)
        if known is not None:
            forecast[:, : prefix.shape[1]] = prefix
        result = forecast if isinstance(inspiral, Tensor) else forecast.numpy()
        # A bad row is NaN throughout, so one column finds it without a pass over the input.
        last = (
            forecast[:, -1].isfinite() if forecast.is_cuda else np.isfinite(forecast.numpy()[:, -1])
        )
        if not last.all():
            raise ValueError(explain_failure(rows, prefix, forecast, shape))
        return result.reshape(*shape, config.horizon)

    def _forecast(self, rows: Tensor, known: Tensor) -> Tensor:
        if self.config.channels == 2 or not rows.is_complex():
            return self.engine(rows, known, self.config.horizon).forecast
        chunks = zip(rows.split(SPLIT_ROWS), known.split(SPLIT_ROWS), strict=True)
        return torch.cat([self._forecast_polarisations(*chunk) for chunk in chunks])

    def _forecast_polarisations(self, rows: Tensor, known: Tensor) -> Tensor:
        """Run a one-channel model on the real and the imaginary part of each row."""
        parts, prefix = (torch.view_as_real(x).transpose(1, 2) for x in (rows, known))
        size = parts[..., -FRAME_WINDOW:].abs().amax(2)
        null = size < NULL_POLARISATION * size.amax(1, keepdim=True)
        live = ~(null & parts.isfinite().all(2))
        forecast = parts.new_zeros(len(rows), self.config.horizon, 2)
        forecast.transpose(1, 2)[live] = self.engine(
            parts[live].contiguous(), prefix[live].contiguous(), self.config.horizon
        ).forecast
        return torch.view_as_complex(forecast)
