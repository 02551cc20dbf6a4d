"""Text tables, as people and spreadsheets save them."""

import csv
import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gwkernels.waveforms.readers.columns import UNITS, Columns, assemble, role_of
from gwkernels.waveforms.readers.series import MAX_SAMPLES, Waveform, check_length

DEFAULT_COLUMNS = Columns(time=0, plus=1, cross=2)
COMMENTS = "#%"
DELIMITERS = (";", "\t", "|", ",", " ")
MAX_BYTES = 100 * MAX_SAMPLES
MAX_PREAMBLE = 10_000
BLOCK_LINES = 1024

# A spreadsheet's #DIV/0! or #N/A starts no comment.
_COMMENT = re.compile(r"(^\s*%|#(?![A-Z/0]+[!?]|N/A)).*")
# A decimal comma, Fortran's exponent and the typographic minus.
_SPELLINGS = str.maketrans(",dD−", ".ee-")

Line = tuple[int, str]


def read_text(path: Path, columns: Columns | None) -> Waveform:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"it has {size:,} bytes: the limit for text is {MAX_BYTES:,}")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        preamble, (start, first), delimiter = _find_table(enumerate(file, 1))
        width = len(_split(first, delimiter))
        header = _header(preamble, delimiter, width)
        if delimiter == "\t" and "" in _split(first, delimiter) and not any(map(role_of, header)):
            delimiter, width = " ", len(_split(first, " "))  # the tabs only align the columns
            header = _header(preamble, delimiter, width)
        chosen = columns or _choose(header, width)
        positions = [_position(key, header, width) for key in chosen.values()]
        if "time" not in chosen:
            raise ValueError("--columns must say which column is the time")
        table, numbers = _read_rows(chain([first], file), start, delimiter, width, positions)
    series = dict(zip(chosen, table.T, strict=True))
    if chosen is DEFAULT_COLUMNS and series["plus"].min() >= 0 and np.ptp(series["cross"]) > np.pi:
        raise ValueError(
            "its second column is never negative, so it is not h_plus. If the columns are time, "
            "amplitude and phase, say so with --columns time,amplitude,phase"
        )
    return assemble(series, (chosen.describe(),), lambda row: f"line {numbers[row]}")


def _find_table(lines: Iterator[Line]) -> tuple[list[str], Line, str]:
    """Read up to the first row of numbers. Return the lines above, that row and its delimiter."""
    preamble: list[str] = []
    for number, line in lines:
        if "\0" in line:
            raise ValueError("it is not HDF5, .npy, .npz or UTF-8 text. Is it UTF-16, or damaged?")
        if number > MAX_PREAMBLE:
            break
        words = re.findall(r"[\w.-]+", line)
        if words == [str(i) for i in range(len(words))]:  # the header of an unnamed pandas table
            continue
        for delimiter in DELIMITERS:
            if _is_row([field for field in _split(line, delimiter) if field]):
                return preamble, (number, line), delimiter
        preamble.append(line)
    raise ValueError("it is not HDF5, .npy or .npz, and as text it has no rows of numbers")


def _is_row(fields: list[str]) -> bool:
    """Mostly numbers, so that a damaged first row is reported, and is not taken for a title."""
    numbers = sum(_spelled(field) is not None and not field.endswith(",") for field in fields)
    return numbers > max(1, len(fields) / 2)


def _split(line: str, delimiter: str) -> list[str]:
    """A line's fields, without its comment and any empty fields at its end."""
    if "#" in line or "%" in line:
        line = _COMMENT.sub("", line)
    line = line.rstrip()
    if delimiter == " ":
        return line.replace('"', "").split()
    line = line.rstrip(f"{delimiter} ")
    if '"' not in line:
        return line.split(delimiter) if line else []
    try:
        fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"it is not a table of numbers: {error}") from None
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _spelled(field: str) -> float | None:
    try:
        return float(field.translate(_SPELLINGS))
    except ValueError:
        return None


def _header(preamble: list[str], delimiter: str, width: int) -> list[str]:
    """The line above the table, comment or not, that names the columns best. Empty if none does."""
    candidates = []
    for line in reversed(preamble):
        text = re.sub(r"(?i)^columns?:", "", line.lstrip(f"{COMMENTS} ")).lstrip(" ")
        for mark in (delimiter, ",", " "):
            names = _split(UNITS.sub("", text) if mark == " " else text, mark)
            # A delimited table's last columns may be named and empty.
            if len(names) == width or (len(names) > width and mark == delimiter != " "):
                candidates.append([name.strip() for name in names[:width]])
    return max(candidates, key=lambda names: sum(bool(role_of(n)) for n in names), default=[])


def _choose(header: list[str], width: int) -> Columns:
    guess = Columns.guess(header)
    if "time" in guess and guess.has_strain:
        return guess
    if guess.has_strain and 0 not in map(header.index, map(str, guess.values())) and width == 3:
        return Columns(time=0, **guess)
    roles = zip(map(role_of, header), DEFAULT_COLUMNS, strict=False)
    if width == len(DEFAULT_COLUMNS) and all(role in (None, usual) for role, usual in roles):
        return DEFAULT_COLUMNS
    named = f" ({', '.join(header)})" if header else ""
    raise ValueError(
        f"expected the columns time, h_plus and h_cross, but it has {width} columns{named}. Say "
        f"what they hold, as in --columns time,skip,plus,cross"
    )


def _position(key: str | int, header: list[str], width: int) -> int:
    if isinstance(key, int):
        if key >= width:
            raise ValueError(f"--columns names column {key + 1}, but it has {width} columns")
        return key
    if header.count(key) != 1:
        raise ValueError(f"it needs one column named {key!r}; its header is {header or 'missing'}")
    return header.index(key)


def _read_rows(
    lines: Iterator[str], start: int, delimiter: str, width: int, positions: list[int]
) -> tuple[NDArray[np.float64], "array[int]"]:
    """The (rows, positions) values, and each row's line number. The first line's is `start`."""
    values, numbers, select = array("d"), array("q"), itemgetter(*positions)
    marks: dict[str, Line] = {}
    while len(numbers) <= MAX_SAMPLES and (block := list(islice(lines, BLOCK_LINES))):
        # Once decimal points are the rule, a block of nothing but numbers has nothing to report.
        if "." in marks and (table := _plain_table(block, delimiter, width)) is not None:
            values.frombytes(table[:, positions].tobytes())
            numbers.frombytes(np.arange(start, start + len(block), dtype=np.int64).tobytes())
        else:
            for number, line in enumerate(block, start):
                if not (fields := _split(line, delimiter)):
                    continue
                if len(fields) != width:
                    raise ValueError(
                        f"line {number} does not have the {width} columns of the rows above: "
                        f"{line.strip()[:80]!r}"
                    )
                values.extend(_numbers(select(fields), number, marks))
                numbers.append(number)
        start += len(block)
    check_length(len(numbers))
    return np.frombuffer(values).reshape(-1, len(positions)), numbers


def _plain_table(block: list[str], delimiter: str, width: int) -> NDArray[np.float64] | None:
    """The lines' values, if each line is `width` plain numbers."""
    if block[0].isspace():  # NumPy warns of a block with no rows
        return None
    try:
        table = np.loadtxt(block, delimiter=delimiter.strip(" ") or None, comments=None, ndmin=2)
    except ValueError:
        return None
    return table if table.shape == (len(block), width) else None


def _numbers(row: tuple[str, ...], line: int, marks: dict[str, Line]) -> list[float]:
    try:
        values = [float(field) for field in row]
        if "." in marks:
            return values
    except ValueError:
        values = [_number(field, line) for field in row]
    _note_marks(marks, row, line)
    return values


def _number(field: str, line: int) -> float:
    if (value := _spelled(field)) is None:
        found = repr(field.strip()[:40]) if field.strip() else "an empty field"
        raise ValueError(f"line {line} has {found} where a plain number should be")
    return value


def _note_marks(marks: dict[str, Line], row: Iterable[str], line: int) -> None:
    """In a file with both marks, 1,234 or 1.234 might be a thousand times what it seems."""
    for field in row:
        for mark in ".,":
            if mark in field:
                marks.setdefault(mark, (line, field.strip()))
    if len(marks) > 1:
        found = " and ".join(f"{field!r} on line {number}" for number, field in marks.values())
        raise ValueError(f"it has both {found}. Use one decimal mark and no thousands separator")
