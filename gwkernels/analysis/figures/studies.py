"""The figures of the obfuscation and truncation studies."""

import numpy as np
from matplotlib.figure import Figure

from gwkernels.analysis.figures import style
from gwkernels.analysis.figures.parameters import AXES, binned_mean
from gwkernels.analysis.scoring import Table
from gwkernels.analysis.studies import TRUNCATIONS, WINDOWS, correlations, drop

WINDOW_LABELS = [f"{start}\nto {end}".replace("-", "−") for start, end in WINDOWS.values()]
WINDOW_AXIS = r"hidden input, $t\,/\,M$"
BINS = 8
MAX_POINTS = 5000


@style.styled()
def boxes(table: Table) -> Figure:
    figure = style.page_figure("Box plots of the mismatch for each hidden window", 4.2)
    axes = figure.subplots()
    # Of the logarithm, so that whiskers and outliers are those of the axis that is drawn.
    values = [np.log10(style.on_log_scale(table[name])) for name in ("mismatch", *WINDOWS)]
    drawn = axes.boxplot(
        values,
        tick_labels=["nothing", *WINDOW_LABELS],
        patch_artist=True,
        boxprops={"facecolor": style.INPUT, "alpha": 0.6},
        medianprops={"color": style.FORECAST, "linewidth": 2},
        flierprops={"marker": ".", "markersize": 3, "alpha": 0.5},
    )
    drawn["boxes"][0].set_facecolor(style.TRUTH)
    axes.locator_params(axis="y", integer=True)
    axes.yaxis.set_major_formatter("$10^{{{x:g}}}$")
    axes.set(xlabel=WINDOW_AXIS, ylabel="mismatch")
    return figure


@style.styled()
def correlation(table: Table) -> Figure | None:
    """None if no parameter is known to vary."""
    if np.isnan(matrix := correlations(table)).all():
        return None
    figure = style.page_figure("The correlation of the drop in overlap with each parameter", 3.6)
    axes = figure.subplots()
    image = axes.imshow(matrix, "RdBu_r", vmin=-1, vmax=1, aspect="auto")
    for (row, column), r in np.ndenumerate(matrix):
        text = f"{r:+z.2f}".replace("-", "−") if np.isfinite(r) else "n/a"
        axes.text(column, row, text, ha="center", va="center", color="w" if abs(r) > 0.6 else "k")
    symbols = [f"${AXES[name].symbol}$" for name in ("q", "spin1", "spin2")]
    axes.set_yticks(range(len(matrix)), [*symbols, r"$|\theta-\pi/2|$"])
    axes.set_xticks(range(len(WINDOWS)), WINDOW_LABELS)
    axes.set(xlabel=WINDOW_AXIS, facecolor=style.EMPTY)
    figure.colorbar(image, label="Pearson's $r$ with the drop")
    return figure


@style.styled()
def binned_drops(table: Table) -> Figure | None:
    """None if no parameter is known."""
    if not (names := _known(table, ("q", "spin1", "spin2", "inclination"))):
        return None
    edges = [AXES[name].edges(table[name], BINS) for name in names]
    means = np.array(
        [
            [binned_mean([table[name]], [bins], drop(table, window)) for window in WINDOWS]
            for name, bins in zip(names, edges, strict=True)
        ]
    )
    # The windows' drops lie decades apart, which on one scale would hide every trend.
    largest = style.on_log_scale(np.nanmax(np.abs(means), axis=(0, 2)))
    figure = style.page_figure("The mean drop in overlap, by window and by parameter", 4.8)
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    rows = np.arange(len(WINDOWS) + 1) - 0.5
    for axes, name, bins, share in zip(panels, names, edges, means / largest[:, None], strict=True):
        mesh = axes.pcolormesh(bins, rows, share, vmin=-1, vmax=1, cmap="RdBu_r")
        axes.set_facecolor(style.EMPTY)
        AXES[name].label(axes.xaxis)
    panels[0].set_yticks(range(len(WINDOWS)), WINDOW_LABELS)
    panels[0].set_ylabel(WINDOW_AXIS)
    scales = panels[-1].secondary_yaxis("right")
    scales.set_ticks(range(len(WINDOWS)), map(style.scientific, largest))
    scales.set_ylabel("the row's largest drop")
    label = "mean drop in overlap, as a share of the row's largest"
    figure.colorbar(mesh, ax=panels, label=label, location="top", aspect=50, shrink=0.7)
    return figure


@style.styled()
def truncation(table: Table) -> Figure:
    names = _known(table, ("q", "spin1", "inclination"))
    figure = style.page_figure("The change in overlap when higher modes are left out", 5.6)
    panels = figure.subplots(len(TRUNCATIONS), len(names), sharex="col", sharey=True, squeeze=False)
    shown = slice(None, None, -(-len(table) // MAX_POINTS))
    for row, (column, label) in zip(panels, TRUNCATIONS.items(), strict=True):
        change = -drop(table, column)
        for axes, name in zip(row, names, strict=True):
            x, edges = table[name], AXES[name].edges(table[name], BINS)
            mean = binned_mean([x], [edges], change)
            axes.axhline(0, color=style.FAINT, linewidth=0.8)
            axes.plot(x[shown], change[shown], ".", color=style.INPUT, markersize=3, alpha=0.35)
            axes.stairs(mean, edges, baseline=None, color=style.FORECAST, linewidth=2, zorder=3)
        row[0].set_ylabel(f"overlap with {label}\nminus with all modes")
    for axes, name in zip(panels[-1], names, strict=True):
        AXES[name].label(axes.xaxis)
    handles = [panels[0, 0].lines[-1], panels[0, 0].patches[-1]]
    labels = ["one waveform", "mean of a bin"]
    figure.legend(handles, labels, loc="outside upper center", ncols=2, markerscale=3)
    return figure


def _known(table: Table, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if np.isfinite(table[name]).any()]
