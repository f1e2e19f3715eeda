"""Sums, counts and peaks by row and column, in a table that stays small however much is added."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trimtab_analysis.arrays import Floats, Ints

_SUM, _COUNT, _PEAK = range(3)
# Far above any real figure, and low enough that sums stay finite as 32-bit floats.
_MAX_VALUE = 1e20


@dataclass(frozen=True)
class Extent:
    """The cells `first` to `last` of an axis, where cell N has the positions N << shift and on."""

    first: int
    last: int
    shift: int = 0

    @property
    def size(self) -> int:
        return self.last - self.first + 1

    def including(self, positions: Ints) -> "Extent":
        low, high = int(positions.min()) >> self.shift, int(positions.max()) >> self.shift
        if self.size > 0:
            low, high = min(low, self.first), max(high, self.last)
        return Extent(low, high, self.shift)

    def merged_to(self, size: int) -> "Extent":
        merged = self
        while merged.size > size:
            merged = Extent(merged.first >> 1, merged.last >> 1, merged.shift + 1)
        return merged

    def cut_to(self, size: int) -> "Extent":
        return Extent(max(self.first, self.last - size + 1), self.last, self.shift)

    def positions(self) -> Ints:
        return (np.arange(self.size, dtype=np.int64) + self.first) << self.shift


_EMPTY = Extent(0, -1)


class Grid:
    """An axis that outgrows its limit merges neighbours, so the order of adding does not matter.

    With `sliding`, the lowest columns are dropped instead. Values are never negative.
    """

    def __init__(self, max_rows: int, max_columns: int, *, sliding: bool = False) -> None:
        self._limits = max_rows, max_columns
        self._sliding = sliding
        self.rows = self.columns = _EMPTY
        self._cells: Floats = np.zeros((3, 0, 0))

    def add(self, rows: Ints, columns: Ints, values: Floats) -> None:
        if not len(values):
            return
        fit = Extent.cut_to if self._sliding else Extent.merged_to
        self._resize(
            self.rows.including(rows).merged_to(self._limits[0]),
            fit(self.columns.including(columns), self._limits[1]),
        )
        values = np.clip(values, 0, _MAX_VALUE)
        self._put(rows, columns, np.stack([values, np.ones(len(values)), values]))

    def means(self) -> Floats:
        """By row and column; NaN where nothing was added."""
        sums, counts, _ = self._cells
        return np.asarray(sums / np.where(counts, counts, np.nan))

    def peaks(self) -> Floats:
        return np.where(self._cells[_COUNT], self._cells[_PEAK], np.nan)

    def dump(self) -> dict[str, Any]:
        rows, columns = ([e.first, e.last, e.shift] for e in (self.rows, self.columns))
        return {"rows": rows, "columns": columns, "cells": self._cells.astype("<f4").tobytes()}

    def load(self, dumped: dict[str, Any]) -> None:
        self.rows, self.columns = Extent(*dumped["rows"]), Extent(*dumped["columns"])
        cells = np.frombuffer(dumped["cells"], "<f4").astype(float)
        self._cells = cells.reshape(3, self.rows.size, self.columns.size)

    def _resize(self, rows: Extent, columns: Extent) -> None:
        if (rows, columns) == (self.rows, self.columns):
            return
        old_rows = np.repeat(self.rows.positions(), self.columns.size)
        old_columns = np.tile(self.columns.positions(), self.rows.size)
        old_cells = self._cells.reshape(3, -1)
        self.rows, self.columns = rows, columns
        self._cells = np.zeros((3, rows.size, columns.size))
        self._put(old_rows, old_columns, old_cells)

    def _put(self, rows: Ints, columns: Ints, cells: Floats) -> None:
        columns = columns >> self.columns.shift
        kept = columns >= self.columns.first
        at = (rows[kept] >> self.rows.shift) - self.rows.first, columns[kept] - self.columns.first
        for plane, combine in ((_SUM, np.add), (_COUNT, np.add), (_PEAK, np.maximum)):
            combine.at(self._cells[plane], at, cells[plane][kept])
