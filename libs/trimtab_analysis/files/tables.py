"""CSV with a row for each operation, as ByteDance's StragglerAnalysis publishes them."""

import csv
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from trimtab_analysis import arrays
from trimtab_analysis.arrays import Floats
from trimtab_analysis.opening import Limits, measure, open_text
from trimtab_analysis.traces.table import Table
from trimtab_core.errors import InvalidInputError

MOST_ROWS = 5_000_000
_LIMITS = Limits(bytes=2**30, lines=MOST_ROWS, values=50 * MOST_ROWS, cure="keep fewer steps")
_NEEDED = ("optype", "rank", "step", "start_ts", "duration")
_OPTIONAL = ("stage", "dp_rank", "mb_id", "gmc")
_COLUMNS = _NEEDED + _OPTIONAL
_LINES_BEFORE_HEADER = 50
_LONGEST_ROW = 2**16
_MOST_TYPES = 1000
_ROWS_AT_ONCE = 2000
# The least and the most that each column may hold.
_RANGES = {"rank": (0, 2**31 - 1), "start_ts": (-1e15, 1e15), "duration": (0, 1e15)}
_ANY_NUMBER = (-1, 2**31 - 1)


def read(files: Sequence[Path]) -> Table:
    names: dict[str, int] = {}
    blocks: list[Floats] = []
    count = 0
    for file in files:
        measure(file, _LIMITS)
        with open_text(file) as text:
            for block in _Reader(file, text, names).blocks():
                blocks.append(block)
                if (count := count + block.shape[1]) > MOST_ROWS:
                    raise InvalidInputError(f"{file}: over {MOST_ROWS:,} rows; keep fewer steps")
    if not blocks:
        raise InvalidInputError(f"{files[0]}: has a header and no rows")
    # A row that is there twice, as where two exports overlap, happened once.
    numbers = np.concatenate(blocks, axis=1)
    rows = arrays.group_ids(*numbers.view(np.int64)[[0, 1, 2, 3, 4, 7]])
    numbers = numbers[:, np.unique(rows, return_index=True)[1]]
    name, rank, step, _, _, stage, replica, micro_batch, chunk = numbers.astype(np.int64)
    place = arrays.group_ids(rank, stage, replica)
    if place.max() >= len(np.unique(rank)):
        ranks, counts = np.unique(rank[np.unique(place, return_index=True)[1]], return_counts=True)
        raise InvalidInputError(
            f"{files[0]}: rank {ranks[counts.argmax()]} has more than one stage or dp_rank; give "
            "the trace of one job"
        )
    start, duration = numbers[3:5]
    return Table(list(names), name, rank, stage, replica, step, start, duration, micro_batch, chunk)


def _plain(heading: str) -> str:
    """The heading in lower case, without spacing or a unit in brackets."""
    return re.sub(r"\(s\)|\[s\]|[\W_]", "", heading.lower())


class _Reader:
    def __init__(self, file: Path, text: IO[str], names: dict[str, int]) -> None:
        self._file = file
        self._names = names
        self._line = self._row_characters = 0
        self._lines = self._read_lines(text)
        self._delimiter, self._header = self._find_header()
        headings = [_plain(cell) for cell in self._header]
        self._places = {c: headings.index(_plain(c)) for c in _COLUMNS if _plain(c) in headings}
        for column in self._places:
            if headings.count(_plain(column)) > 1:
                raise InvalidInputError(f"{file}: two columns are named {column}; remove one")

    def blocks(self) -> Iterator[Floats]:
        """Yields the table in pieces, each an array with a row for every one of _COLUMNS."""
        records = self._records()
        while block := list(itertools.islice(records, _ROWS_AT_ONCE)):
            lines = [line for line, _ in block]
            numbers = np.full((len(_COLUMNS), len(block)), -1.0)
            for place, column in enumerate(self._places):
                cells = [row[place] for _, row in block]
                numbers[_COLUMNS.index(column)] = (
                    self._types(cells, lines)
                    if column == "optype"
                    else self._numbers(column, cells, lines)
                )
            yield numbers

    def _read_lines(self, text: IO[str]) -> Iterator[str]:
        """Bounds the length of a row, which spans several lines where a cell is quoted."""
        while line := text.readline(_LONGEST_ROW + 1):
            self._line += 1
            self._row_characters += len(line)
            if self._row_characters > _LONGEST_ROW:
                raise self._error(
                    self._line,
                    f"the row is over {_LONGEST_ROW:,} characters; look for a quote left open",
                )
            yield line

    def _find_header(self) -> tuple[str, list[str]]:
        missing = list(_NEEDED)
        for line in itertools.islice(self._lines, _LINES_BEFORE_HEADER):
            self._row_characters = 0
            for delimiter in ",;\t|":
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                headings = set(map(_plain, cells))
                absent = [column for column in _NEEDED if _plain(column) not in headings]
                if not absent:
                    return delimiter, cells
                missing = min(missing, absent, key=len)
        raise InvalidInputError(
            f"{self._file}: has no column {', '.join(missing)}; a table needs a header with "
            f"{', '.join(_NEEDED)}"
        )

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line, and its cells in the order of `_places`."""
        rows = csv.reader(self._lines, delimiter=self._delimiter, skipinitialspace=True)
        least, most = max(self._places.values()) + 1, len(self._header)
        try:
            for row in rows:
                line, self._row_characters = self._line, 0
                is_comment = 0 < len(row) < least and row[0].startswith("#")
                if row == self._header or is_comment or not "".join(row[1:]).strip():
                    continue
                if len(row) < least or "".join(row[most:]).strip():
                    raise self._error(line, f"has {len(row)} values, and the header {most}")
                yield line, [row[place] for place in self._places.values()]
        except csv.Error as error:
            raise self._error(self._line, f"is not CSV: {error}") from None

    def _types(self, cells: list[str], lines: list[int]) -> list[int]:
        numbers = {}
        for cell in dict.fromkeys(cells):
            name = "-".join(cell.lower().replace("_", " ").split())[:100]
            if not name:
                raise self._error(lines[cells.index(cell)], "optype is empty")
            numbers[cell] = self._names.setdefault(name, len(self._names))
            if len(self._names) > _MOST_TYPES:
                raise self._error(lines[cells.index(cell)], f"over {_MOST_TYPES:,} optypes")
        return [numbers[cell] for cell in cells]

    def _numbers(self, column: str, cells: list[str], lines: list[int]) -> Floats:
        try:
            numbers = np.array(list(map(float, cells)))
        except ValueError:
            numbers = np.array([self._number(cell, column) for cell in cells])
        if column in ("mb_id", "gmc"):
            # These apply only to passes, and tools differ in what they write for other rows.
            return np.where(np.abs(numbers) < 2**31, numbers, -1)
        least, most = _RANGES.get(column, _ANY_NUMBER)
        is_time = column in ("start_ts", "duration")
        is_sound = (numbers >= least) & (numbers <= most) & (is_time | (numbers == numbers.round()))
        if not is_sound.all():
            row = int(is_sound.argmin())
            wanted = "a number of seconds" if is_time else "a whole number"
            raise self._error(
                lines[row],
                f"{column} is {cells[row][:40]!r}, and must be {wanted}"
                f"{'' if column == 'start_ts' else ' from 0 up'}",
            )
        return numbers

    def _number(self, cell: str, column: str) -> float:
        """A time's comma is a decimal one, unless it could as well part thousands."""
        cell = cell.strip().replace("\N{MINUS SIGN}", "-")
        if column in ("start_ts", "duration"):
            if self._delimiter == ";" or not re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
                cell = cell.replace(",", ".")
        elif re.fullmatch(r"\d{1,3}([,\s]\d{3})+", cell):
            cell = re.sub(r"\D", "", cell)
        try:
            return float(cell)
        except ValueError:
            return math.nan

    def _error(self, line: int, problem: str) -> InvalidInputError:
        return InvalidInputError(f"{self._file}, line {line}: {problem}")
