"""A SQLite file, read in one transaction. ADBC's driver would guess the types from the first rows."""

import contextlib
import itertools
import sqlite3
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

from bronx_gnn import console
from bronx_gnn.database.relational.catalogue import Catalogue, Entry, ForeignKey, quoted
from bronx_gnn.errors import BadInput, JobFailed
from bronx_gnn.storage import mapped
from bronx_gnn.tables.derived import Held

_CELLS_AT_ONCE = 1 << 19
_TYPES = {1: pa.int64(), 2: pa.float64(), 3: pa.string(), 4: pa.binary()}
_RANK = "max(CASE typeof({0}) WHEN 'integer' THEN 1 WHEN 'real' THEN 2 WHEN 'text' THEN 3 WHEN 'blob' THEN 4 END)"
"""A column may hold values of any type, and takes the widest."""
_CASTS = {1: "INTEGER", 2: "REAL", 3: "TEXT", 4: "BLOB"}


@contextlib.contextmanager
def open_sqlite(path: Path, name: str) -> Iterator[Catalogue]:
    try:
        with contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
            connection.execute("PRAGMA trusted_schema = OFF")
            connection.execute("BEGIN")
            listed = connection.execute(
                "SELECT name, rootpage > 0 FROM sqlite_master WHERE type IN ('table', 'view') "
                "AND name NOT GLOB 'sqlite_*'"
            ).fetchall()
            tables = {table: _entry(connection, table) for table, is_stored in listed if is_stored}
            yield Catalogue(tables, [f"{table} (a view)" for table, is_stored in listed if not is_stored])
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", None) == "SQLITE_BUSY":
            raise JobFailed(f"{name} is locked by another program. Try again when that has finished.") from None
        raise BadInput(f"{name} cannot be read: {error}. Copy it again.") from None


def _entry(connection: sqlite3.Connection, table: str) -> Entry:
    columns = connection.execute("SELECT name, pk FROM pragma_table_info(?)", [table]).fetchall()
    references = connection.execute(
        'SELECT id, "table", "from", "to" FROM pragma_foreign_key_list(?) ORDER BY id, seq', [table]
    )
    keys = []
    for (_, target), rows in itertools.groupby(references, lambda row: row[:2]):
        *_, own, theirs = zip(*rows, strict=True)
        keys.append(ForeignKey(own, target, theirs))
    names = [name for name, _ in columns]
    return Entry(partial(_read, connection, table, names), [name for name, place in columns if place], keys)


def _read(connection: sqlite3.Connection, table: str, columns: list[str]) -> Held:
    widest = ", ".join(_RANK.format(quoted(name)) for name in columns)
    ranks = [rank or 3 for rank in connection.execute(f"SELECT {widest} FROM {quoted(table)}").fetchone()]
    schema = pa.schema(zip(columns, map(_TYPES.get, ranks), strict=True))
    casts = ", ".join(f"CAST({quoted(name)} AS {_CASTS[rank]})" for name, rank in zip(columns, ranks, strict=True))
    cursor = connection.execute(f"SELECT {casts} FROM {quoted(table)}")

    def batches() -> Iterator[pa.Table]:
        yield schema.empty_table()
        while rows := cursor.fetchmany(1 + _CELLS_AT_ONCE // len(columns)):
            yield pa.Table.from_struct_array(pa.array(rows, pa.struct(schema)))

    return Held(table, mapped.hold(console.counting(f"Reading {table}, row", batches(), len)))
