"""Forecast a binary black hole's merger and ringdown from its inspiral."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gwkernels.forecasting.forecaster import Forecaster

__version__ = "0.1.0"
__all__ = ["Forecaster"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `--help` and `import gwkernels` should not pay.
    if name == "Forecaster":
        from gwkernels.forecasting.forecaster import Forecaster

        return Forecaster
    raise AttributeError(f"module 'gwkernels' has no attribute {name!r}")
