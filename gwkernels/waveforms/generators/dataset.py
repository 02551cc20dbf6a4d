"""Turning a source into a folder of shards: in parallel, split over ranks, and resumable."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gwkernels.waveforms.binaries import Binaries, to_coorbital
from gwkernels.waveforms.generators.base import Source
from gwkernels.waveforms.shards import Header, read_header, write_shard

SHARD_SIZE = 128


def generate_binaries(
    source: Source, parameters: NDArray[np.float64], times: NDArray[np.float64]
) -> tuple[Binaries, list[dict[str, Any]]]:
    """Return the binaries that the source could make, and a record of each other one."""
    phase = np.empty((len(parameters), len(times)))
    amplitudes = np.empty((len(parameters), len(source.labels), len(times)), dtype=np.complex64)
    made, failures = [], []
    for row, (q, spin1, spin2) in enumerate(parameters.tolist()):
        try:
            phase[row], amplitudes[row] = to_coorbital(
                *source(q, spin1, spin2, float(times[0])), times
            )
            made.append(row)
        except (ImportError, OSError):  # not this binary's fault: every one would fail
            raise
        except Exception as error:
            failures.append(
                {"parameters": [q, spin1, spin2], "error": f"{type(error).__name__}: {error}"}
            )
    return Binaries(times, source.labels, parameters[made], phase[made], amplitudes[made]), failures


@dataclass(frozen=True, eq=False)
class Plan:
    """A dataset to make. Shard k holds the k-th run of `SHARD_SIZE` rows, whoever writes it."""

    folder: Path
    source: Source
    parameters: NDArray[np.float64]
    times: NDArray[np.float64]
    provenance: dict[str, Any]

    def shards(self, rank: int = 0, ranks: int = 1) -> range:
        """Return the indices of the shards that one of several independent processes writes."""
        return range(rank, -(-len(self.parameters) // SHARD_SIZE), ranks)

    def _path(self, index: int) -> Path:
        return self.folder / f"shard-{index:05d}.h5"

    def _rows(self, index: int) -> NDArray[np.float64]:
        return self.parameters[index * SHARD_SIZE : (index + 1) * SHARD_SIZE]

    def _finished(self, index: int) -> Header | None:
        """Return the header of a shard that needs no more work; refuse one of another dataset."""
        path = self._path(index)
        if not path.exists():
            return None
        header = read_header(path)
        for key in ("source", "sampling", "seed"):
            if (theirs := header.provenance.get(key)) != self.provenance[key]:
                raise ValueError(
                    f"{path} was made with {key} {theirs}, not {self.provenance[key]}: "
                    "use another folder"
                )
        if not np.array_equal(header.times, self.times):
            raise ValueError(f"{path} was made on another time axis: use another folder")
        return header if header.count + len(header.failures) >= len(self._rows(index)) else None

    def run(self, shards: range, workers: int) -> Iterator[Header]:
        """Write those of `shards` that are missing, and yield the header of each as it is ready."""
        from joblib import Parallel, delayed

        # Every rank refuses a foreign folder, also one whose own shards are not there.
        self._finished(0)
        finished = {index: self._finished(index) for index in shards}
        yield from (header for header in finished.values() if header is not None)
        self.folder.mkdir(parents=True, exist_ok=True)
        jobs = [
            delayed(_make_shard)(
                self._path(index), self.source, self._rows(index), self.times, self.provenance
            )
            for index, header in finished.items()
            if header is None
        ]
        if jobs:
            yield from Parallel(
                min(workers, len(jobs)), return_as="generator_unordered", batch_size=1
            )(jobs)


def _make_shard(
    path: Path,
    source: Source,
    parameters: NDArray[np.float64],
    times: NDArray[np.float64],
    provenance: dict[str, Any],
) -> Header:
    with redirect_stdout(sys.stderr):  # workers do not inherit the command's redirection
        binaries, failures = generate_binaries(source, parameters, times)
    write_shard(path, binaries, provenance, failures)
    return read_header(path)
