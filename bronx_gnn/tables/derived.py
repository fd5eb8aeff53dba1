"""Tables made of others: several files as one, and some rows of one. A message still names the file and the line."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from bronx_gnn import console
from bronx_gnn.errors import BadInput
from bronx_gnn.storage import mapped
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.table import Table, decoded, is_text

_ROWS_AT_ONCE = 1 << 17


class Stacked(Table):
    """Several tables, one after another. They have the same columns, in any order."""

    def __init__(self, tables: Sequence[Table], name: str | None = None) -> None:
        first = tables[0]
        super().__init__(name or console.listing([table.name for table in tables], 3), first.columns)
        for table in tables:
            if len(table.columns) != len(first.columns) or not all(map(table.find, first.columns)):
                raise BadInput(
                    f"{table.name} has other columns than {first.name}, so they are not one table. If they are of "
                    "different kinds or relations, name each, as in NAME=FILE."
                )
        self._tables = tables
        self.is_text = any(table.is_text for table in tables)
        self.index_columns = first.index_columns

    @property
    def remarks(self) -> list[str]:
        return [f"{table.name}: {remark}" for table in self._tables for remark in table.remarks]

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        samples = [self._telling_cells(table, columns) for table in self._tables]
        kinds = [joined_cells(alike).type for alike in zip(*samples, strict=True)]
        for table in self._tables:
            for batch in self._batches_of(table, columns):
                yield pa.table(list(map(_cast, batch, kinds)), list(columns))

    def where(self, row: int) -> str:
        for table in self._tables:
            rows = sum(map(len, table.batches(table.columns[:1])))
            if row < rows:
                return table.where(row)
            row -= rows
        return self.name

    def _batches_of(self, table: Table, columns: Sequence[str]) -> Iterator[list[pa.Array]]:
        table.starts_with_id = self.starts_with_id
        for batch in table.batches([table.need(name, self.name) for name in columns]):
            yield [decoded(column) for column in batch.columns]

    def _telling_cells(self, table: Table, columns: Sequence[str]) -> list[pa.Array]:
        """Find each column's first cell that is not null, if there is one."""
        found: list[pa.Array] = []
        for batch in self._batches_of(table, columns):
            found = found or [cells[:0] for cells in batch]
            found = [old if len(old) else new.drop_null()[:1] for old, new in zip(found, batch, strict=True)]
            if all(map(len, found)):
                break
        return found


class Held(Table):
    """Rows that have been read, and lie in memory or in a mapped file."""

    def __init__(self, name: str, content: pa.Table, origin: Table | None = None) -> None:
        super().__init__(name, content.column_names, origin)
        self.content = content

    @classmethod
    def of(cls, table: Table) -> "Held":
        batches = console.counting(f"Reading {table.name}, row", table.batches(table.columns), len)
        return cls(table.name, mapped.hold(batches), table)

    @classmethod
    def of_stream(cls, name: str, reader: pa.RecordBatchReader) -> "Held":
        batches = itertools.chain([reader.schema.empty_table()], (pa.Table.from_batches([each]) for each in reader))
        return cls(name, mapped.hold(console.counting(f"Reading {name}, row", batches, len)))

    def count_rows(self) -> int:
        return len(self.content)

    def cells(self, column: str, rows: slice = slice(0, None)) -> Cells:
        return Cells(self, column, decoded(self.content[column][rows]), first_row=rows.start)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        chosen = self.content.select(list(columns))
        return (chosen[rows] for rows in mapped.chunks(len(chosen), _ROWS_AT_ONCE))


class Subset(Held):
    """Some rows of a table that has been read."""

    def __init__(self, table: Table, content: pa.Table, rows: np.ndarray, name: str) -> None:
        """`content` has just those rows."""
        super().__init__(name, content, table)
        self.rows = rows

    def where(self, row: int) -> str:
        return super().where(int(self.rows[row]))


class Amended(Table):
    """A table with a new column in place of the `replaced` ones. `make` gets each batch and its first row's number."""

    def __init__(
        self, table: Table, name: str, make: Callable[[pa.Table, int], pa.Array], replaced: Sequence[str] = ()
    ) -> None:
        super().__init__(table.name, [*(column for column in table.columns if column not in replaced), name], table)
        self._table = table
        self._make = make
        self._replaced = replaced

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        name = self.columns[-1]
        self._table.starts_with_id = self.starts_with_id
        needed = dict.fromkeys([self._table.columns[0], *self._replaced, *(each for each in columns if each != name)])
        first_row = 0
        for batch in self._table.batches(list(needed)):
            yield batch.append_column(name, self._make(batch, first_row)).select(list(columns))
            first_row += len(batch)


def joined_cells(pieces: Sequence[pa.Array]) -> pa.Array:
    """Concatenate cells as the type that all of them fit, which at worst is text. A piece of blanks has no say."""
    kinds = [piece.type for piece in pieces if piece.null_count < len(piece)] or [pieces[0].type]
    try:
        kind = pa.unify_schemas([pa.schema({"cell": each}) for each in kinds], promote_options="permissive")[0].type
    except pa.ArrowException:
        kind = next((piece.type for piece in pieces if is_text(piece)), pa.string())
    return pa.concat_arrays([_cast(each, kind) for each in pieces])


def _cast(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    try:
        return cells.cast(kind) if cells.null_count < len(cells) else pa.nulls(len(cells), kind)
    except pa.ArrowException:
        raise BadInput(f"A column holds {cells.type} and {kind} in different files. Save them alike.") from None
