"""`Forecaster`, the class that users call."""

from typing import TYPE_CHECKING, Any

from gwkernels.forecasting.on_grid import Forecast, GridForecaster, Plain
from gwkernels.forecasting.tracing import untraced

if TYPE_CHECKING:
    from gwkernels.forecasting.completion.completer import Completion
    from gwkernels.forecasting.modes.completer import ModeCompletion


class Forecaster(GridForecaster):
    """Forecasts the merger and ringdown. One instance may be called from several threads."""

    @untraced
    def predict(self, inspiral: Any, known: Any = None) -> Forecast:
        """The plain call's forecast with a verdict on each row. It raises for no row."""
        if self.config.task != "bridge":
            return super().predict(inspiral, known)
        from gwkernels.forecasting import bridged

        return bridged.predict(self, inspiral, known)

    def _plain(self, inspiral: Any, known: Any, strict: bool) -> Plain:
        if self.config.task != "bridge":
            return super()._plain(inspiral, known, strict)
        from gwkernels.forecasting import bridged

        return bridged.plain(self, inspiral, known, strict)

    @untraced
    def complete(
        self,
        times: Any,
        strain: Any = None,
        total_mass: Any = None,
        peak_time: Any = None,
        cut: float | None = None,
        strict: bool = True,
        *,
        output_times: Any = None,
    ) -> "Completion | ModeCompletion":
        """Join an inspiral to the forecast of its merger.

        `times` is (n,), in M or, with `total_mass` in solar masses, in seconds. `strain` is
        (..., n): complex, or one real polarisation. In their place may stand one PyCBC, GWpy or LAL
        series, or h_plus and h_cross as two. Those and astropy quantities come back in kind.
        For the model `modes`, `strain` is a dict from (l, m) to such arrays, or `times` alone is
        a dict of series or an `sxs.WaveformModes`. Its input may end 2000 M before the peak, and
        the others' 1000 M.
        `peak_time`, on the same times, is estimated unless it is given. The input is cut `cut` M
        from the peak, or at -100 M if it holds its merger, and the forecast is scored on the rest.
        Input outside the domain raises ValueError, or with `strict=False` is marked in the result.
        `output_times`, on the same times too, are where the result is wanted: an array or a series.
        """
        from gwkernels.forecasting.call import Call

        call = Call(times, strain, total_mass, peak_time, output_times)
        given = call.times, call.strain, call.total_mass, call.output_times
        options = call.peak_time, cut, strict
        if self.config.task == "modes":
            from gwkernels.forecasting.modes import completer as of_modes
            from gwkernels.forecasting.modes.series import ModeSeries
            from gwkernels.tasks.shape import check_shape

            check_shape(self.config)
            modes = ModeSeries.of(*given)
            return call.mode_completion(of_modes.complete(self.engine, modes, *options))
        from gwkernels.forecasting.completion import completer as of_strain
        from gwkernels.forecasting.completion.series import Series

        return call.completion(of_strain.complete(self, Series.of(*given), *options))
