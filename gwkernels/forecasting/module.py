"""The forecast as a plain `nn.Module`: to fine-tune, compile or export."""

import torch
from torch import Tensor, nn

from gwkernels.engines.reference import into_frame
from gwkernels.forecasting.inputs import as_rows, check_known, null_polarisations, require_grid
from gwkernels.model.checkpoint import Checkpoint
from gwkernels.ops import REFERENCE


class ForecastModule(nn.Module):
    """Maps strain to its forecast as a `Forecaster` does, in PyTorch's own operations.

    It checks shapes and never values, so it does not wait for the device. A bad row gives NaN.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        require_grid(checkpoint.config)
        self.config, self.transformer = checkpoint.config, checkpoint.build(REFERENCE)

    def forward(self, inspiral: Tensor, known: Tensor | None = None) -> Tensor:
        """(..., n) strain, and (..., k) known samples after it -> the (..., horizon) forecast."""
        lengths = self.config.min_input_length, self.config.input_length
        rows, shape = as_rows(inspiral, self.config.channels, *lengths)
        if known is None:  # no slice of the rows, on whose empty gradient Inductor fails
            known = rows.new_empty(*shape, 0)
        prefix = check_known(known, rows, shape, self.config)
        split = self.config.channels == 1 and rows.is_complex()
        forecast = (self._forecast_polarisations if split else self._forecast)(rows, prefix)
        forecast = torch.cat([prefix, forecast[:, prefix.shape[1] :]], 1)
        return forecast.reshape(*shape, self.config.horizon)

    def _forecast(self, rows: Tensor, known: Tensor) -> Tensor:
        model = self.transformer
        frame, samples, start = into_frame(self.config, rows, known, model.head.weight.dtype)
        memory = model.encode(samples, frame.edge_on)
        generated = model.generate(start, memory, frame.edge_on, self.config.horizon)
        return frame.restore(generated).to(rows.dtype)

    def _forecast_polarisations(self, rows: Tensor, known: Tensor) -> Tensor:
        parts, prefix = (torch.cat([x.real, x.imag]) for x in (rows, known))
        null = null_polarisations(parts, prefix)[:, None]
        # Zeros would give NaN, which a gradient keeps, so ones stand in.
        forecast = self._forecast(torch.where(null, 1, parts), prefix)
        return torch.complex(*torch.where(null, 0, forecast).unflatten(0, (2, rows.shape[0])))
