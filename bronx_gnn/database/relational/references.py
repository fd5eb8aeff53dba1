"""Following a key to the rows that it refers to."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.graph.categories import is_uuid
from bronx_gnn.storage import mapped
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.derived import Held
from bronx_gnn.tables.ids import Lookup, read_ids
from bronx_gnn.tables.table import is_text
from bronx_gnn.tables.times import are_dates, read_dates

ROWS_AT_ONCE = 1 << 20


class Followed(NamedTuple):
    rows: np.ndarray
    """Of the other table, with −1 for a key that is blank or that it lacks."""
    blank: int

    @property
    def dangling(self) -> int:
        return int(np.sum(self.rows < 0)) - self.blank

    @property
    def share_found(self) -> float:
        return 1 - self.dangling / max(1, len(self.rows) - self.blank)


class References:
    """It keeps the index of each column that has been referred to."""

    def __init__(self, tables: Mapping[str, Held]) -> None:
        self._tables = tables
        self._lookups: dict[tuple[str, str], Lookup] = {}

    def count_rows(self, table: str) -> int:
        return self._tables[table].count_rows()

    def lookup(self, table: str, column: str) -> Lookup:
        if (table, column) not in self._lookups:
            self._lookups[table, column] = Lookup(read_ids(self._tables[table].cells(column)))
        return self._lookups[table, column]

    def follow(self, table: str, column: str, target: str, to: str, most_rows: int | None = None) -> Followed:
        own = self._tables[table]
        lookup = self.lookup(target, to)
        pieces = []
        blank = 0
        for rows in mapped.chunks(min(own.count_rows(), most_rows or own.count_rows()), ROWS_AT_ONCE):
            cells = own.cells(column, rows)
            found = lookup.rows(_as_keys(cells))
            # `NA` is a blank only if no row has it for an id.
            lost = Cells(own, column, cells.values.filter(found < 0))
            blank += (lost.values if is_uuid(lost.values) else lost.known).null_count
            pieces.append(found)
        return Followed(np.concatenate(pieces), blank)


def _as_keys(cells: Cells) -> pa.Array:
    """One blank makes pandas save whole numbers as floats."""
    values = cells.values
    if pa.types.is_floating(values.type):
        is_whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**53))
        return pc.if_else(is_whole, values, None).cast(pa.int64())
    return values if pa.types.is_integer(values.type) or is_uuid(values) or is_text(values) else cells.text


def read_times(table: Held, column: str) -> tuple[np.ndarray, bool]:
    """Give a column's times, with NaN for a blank, and whether they are dates."""
    is_date = are_dates(table.cells(column, slice(0, 1 << 16)))
    chunks = (table.cells(column, rows) for rows in mapped.chunks(table.count_rows(), ROWS_AT_ONCE))
    return np.concatenate([read_dates(each) if is_date else each.numbers("Correct it.") for each in chunks]), is_date
