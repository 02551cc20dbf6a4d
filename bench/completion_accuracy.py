"""Measure `Forecaster.complete` with no peak time on held-out datasets, against the cut.

python bench/completion_accuracy.py DATASET... --plot docs/completion.png
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import spearmanr

from gwkernels import Forecaster
from gwkernels.analysis.figures import style
from gwkernels.waveforms import grid
from gwkernels.waveforms.modes import project, random_orientations
from gwkernels.waveforms.overlap import mismatch
from gwkernels.waveforms.shards import read_dataset, read_headers

CUTS = np.linspace(-400, 0, 201)[:-1] + 1
ROWS = 48
BINS = 10
TABLED = CUTS < -60
NAMES = {"seobnrv5hm": "SEOBNRv5HM", "imrphenomthm": "IMRPhenomTHM"}


def measure(forecaster, binaries):
    """The peak's error, the mismatch, its estimate and the refusals, each (cuts, rows)."""
    rng, results = np.random.default_rng(0), []
    for cut in CUTS + rng.uniform(-1, 1, len(CUTS)):
        before = np.arange(cut, grid.INPUT_START - grid.STEP, -grid.STEP)[::-1]
        after = np.arange(cut + grid.STEP, grid.TIMES[-1], grid.STEP)
        modes = binaries[rng.integers(len(binaries), size=ROWS)].modes(np.append(before, after))
        strain = project(modes, *random_orientations(rng, ROWS, 1))[:, 0]
        result = forecaster.complete(before, strain[:, : len(before)], strict=False)
        end = min(strain.shape[1], len(result.times))
        score = mismatch(strain[:, len(before) : end], result.strain[:, len(before) : end], "time")
        results.append([abs(result.peak_time), score, result.estimated_mismatch, ~result.in_domain])
    return np.stack(results, 1)


def summary(error, score, estimate, refused):
    error, score, estimate, refused = (x[TABLED].ravel() for x in (error, score, estimate, refused))
    return {
        "Waveforms": f"{len(error):,}",
        "Error of the peak time, median": f"{np.median(error):.2f} M",
        "Error of the peak time, 90th percentile": f"{np.quantile(error, 0.9):.2f} M",
        "Mismatch, median": f"{np.median(score):.1e}",
        "Mismatch, 90th percentile": f"{np.quantile(score, 0.9):.1e}",
        "Mismatch, worst": f"{score.max():.1e}",
        "Refused": f"{refused.mean():.2%}",
        "Mismatch under its estimate": f"{np.mean(score < estimate):.1%}",
        "Rank correlation of the two": f"{spearmanr(score, estimate).statistic:.2f}",
    }


@style.styled()
def plot(results, path):
    figure = Figure(figsize=(10, 3.8))
    panels, centres = figure.subplots(1, 2), CUTS.reshape(BINS, -1).mean(1)
    for k, label in enumerate(["error of the peak time / M", "mismatch, maximised over time"]):
        for (name, result), colour in zip(
            results.items(), (style.INPUT, style.FORECAST), strict=False
        ):
            low, median, high = np.quantile(result[k].reshape(BINS, -1), [0.1, 0.5, 0.9], axis=1)
            panels[k].plot(centres, median, "o-", color=colour, label=name)
            panels[k].fill_between(centres, low, high, color=colour, alpha=0.15, linewidth=0)
        panels[k].set(xlabel="cut, from the peak / M", ylabel=label, yscale="log", xlim=(-400, 0))
        panels[k].set_xticks(range(-400, 1, 100))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path, nargs="+")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    sources = [read_headers(dataset)[0].provenance["source"] for dataset in args.datasets]
    results = {
        NAMES.get(source, source): measure(Forecaster.load(), read_dataset(dataset))
        for source, dataset in zip(sources, args.datasets, strict=True)
    }
    columns = [summary(*result) for result in results.values()]
    print("| |", " | ".join(results), "|\n|---|" + "---|" * len(results))
    for row in columns[0]:
        print("|", row, "|", " | ".join(column[row] for column in columns), "|")
    if args.plot:
        plot(results, args.plot)
