"""A DuckDB file, read in one transaction, with no way out of it to other files, extensions or the network."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from bronx_gnn.database.relational.catalogue import Catalogue, Entry, ForeignKey, quoted
from bronx_gnn.errors import BadInput, JobFailed
from bronx_gnn.tables.derived import Held

_SEALED: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "arrow_lossless_conversion": False,
    "memory_limit": "1GB",
}
_HERE = "database_name = current_database() AND schema_name = current_schema()"
_ROWS_AT_ONCE = 1 << 17


@contextlib.contextmanager
def open_duckdb(path: Path, name: str) -> Iterator[Catalogue]:
    import duckdb

    try:
        with duckdb.connect(path.resolve(), read_only=True, config=_SEALED) as connection:
            connection.execute("SET enable_progress_bar = false; BEGIN")
            tables = connection.sql(f"SELECT table_name FROM duckdb_tables() WHERE {_HERE}").fetchall()
            views = connection.sql(f"SELECT view_name FROM duckdb_views() WHERE {_HERE} AND NOT internal").fetchall()
            entries = {table: _entry(connection, table) for (table,) in tables}
            yield Catalogue(entries, [f"{view} (a view)" for (view,) in views])
    except duckdb.Error as error:
        if "Could not set lock" in str(error):
            raise JobFailed(f"{name} is open for writing in another program. Close it there.") from None
        raise BadInput(f"{name} cannot be read: {str(error).splitlines()[0]}") from None


def _entry(connection: Any, table: str) -> Entry:
    constraints = connection.execute(
        "SELECT constraint_type, constraint_column_names, referenced_table, referenced_column_names "
        f"FROM duckdb_constraints() WHERE {_HERE} AND table_name = ? ORDER BY constraint_index",
        [table],
    ).fetchall()
    return Entry(
        partial(_read, connection, table),
        next((columns for kind, columns, *_ in constraints if kind == "PRIMARY KEY"), ()),
        [ForeignKey(*key) for kind, *key in constraints if kind == "FOREIGN KEY"],
    )


def _read(connection: Any, table: str) -> Held:
    return Held.of_stream(table, connection.sql(f"SELECT * FROM {quoted(table)}").to_arrow_reader(_ROWS_AT_ONCE))
