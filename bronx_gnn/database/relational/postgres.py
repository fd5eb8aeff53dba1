"""A PostgreSQL server, read through ADBC in one read-only transaction. The tables are those on its search path."""

import contextlib
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from bronx_gnn.config.layout import with_password
from bronx_gnn.database.relational.catalogue import Catalogue, Entry, ForeignKey, quoted
from bronx_gnn.errors import BadInput, JobFailed, Outage
from bronx_gnn.tables.derived import Held

_SCHEME = re.compile(r"(?i)^postgres(ql)?(\+\w+)?://")
_NO_ANSWER = re.compile(
    r"refused|timed out|timeout expired|closed the connection|system is (starting|shutting)|too many"
)
_SECONDS_TO_CONNECT = 20
_NATIVE = {"bool", "int2", "int4", "int8", "float4", "float8", "text"}
_TIMES = {"date", "timestamp", "timestamptz"}

_TABLES = """
SELECT c.oid::int8, n.nspname::text, c.relname::text, c.relkind IN ('r', 'p'), has_table_privilege(c.oid, 'SELECT')
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm') AND NOT c.relispartition AND pg_table_is_visible(c.oid)
    AND n.nspname NOT IN ('pg_catalog', 'information_schema')"""
_COLUMNS = """
SELECT a.attnum, a.attname::text, t.typname::text FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
WHERE a.attrelid = {0} AND a.attnum > 0 AND NOT a.attisdropped ORDER BY 1"""
_KEYS = """
SELECT k.contype = 'p', k.conkey, k.confrelid::int8, k.confkey FROM pg_constraint k
WHERE k.conrelid = {0} AND k.contype IN ('p', 'f') AND k.conparentid = 0 ORDER BY k.conname"""


@contextlib.contextmanager
def open_postgres(address: str, password: str | None) -> Iterator[Catalogue]:
    from adbc_driver_postgresql import dbapi

    with _connect(dbapi, address, password) as connection:
        try:
            cursor = connection.cursor()
            cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            yield _catalogue(cursor)
        except (dbapi.Error, OSError, pa.ArrowException) as error:
            raise JobFailed(f"Reading {address} broke off: {_cause(error)}. Run the command again.") from None
        finally:
            with contextlib.suppress(dbapi.Error):
                cursor.close()


def _connect(dbapi: Any, address: str, password: str | None) -> Any:
    if not _SCHEME.match(address):
        scheme = address.partition(":")[0]
        raise BadInput(f"{scheme}:// is not supported. Give a postgresql:// URL, or export the tables.")
    url = _SCHEME.sub("postgresql://", address)
    if "connect_timeout=" not in url:
        url += f"{'&' if '?' in url else '?'}connect_timeout={_SECONDS_TO_CONNECT}"
    try:
        return dbapi.connect(with_password(url, password), autocommit=True)
    except dbapi.Error as error:
        cause = _cause(error).replace(with_password(url, password), address)  # libpq quotes a URL that it cannot parse.
        if _NO_ANSWER.search(cause):
            raise Outage(f"{address} does not answer: {cause}. Check the address, or try again.") from None
        raise BadInput(f"{address} cannot be opened: {cause}. Check the URL and PGPASSWORD.") from None


def _cause(error: Exception) -> str:
    return str(error).strip().splitlines()[0].rpartition("[libpq] ")[2].rstrip(".")


def _catalogue(cursor: Any) -> Catalogue:
    def rows(sql: str) -> list[Any]:
        cursor.execute(sql)
        return cursor.fetchall()

    listed = rows(_TABLES)
    stored = {number: (schema, name) for number, schema, name, is_stored, may in listed if is_stored and may}
    columns = {number: {at: (name, kind) for at, name, kind in rows(_COLUMNS.format(number))} for number in stored}
    tables = {}
    for number, (schema, name) in stored.items():
        primary = []
        keys = []
        for is_primary, own, target, theirs in rows(_KEYS.format(number)):
            names = [columns[number][at][0] for at in own]
            if is_primary:
                primary = names
            elif target in stored:
                keys.append(ForeignKey(names, stored[target][1], [columns[target][at][0] for at in theirs]))
        selected = ", ".join(_selected(*column) for column in columns[number].values())
        query = f"SELECT {selected} FROM {quoted(schema, name)}"
        tables[name] = Entry(partial(_read, cursor, name, query), primary, keys)
    others = [
        f"{name} ({'not readable' if is_stored else 'a view'})"
        for number, _, name, is_stored, _ in listed
        if number not in stored
    ]
    return Catalogue(tables, others)


def _selected(name: str, kind: str) -> str:
    """Write a column for SELECT. Whatever Arrow has no plain type for comes as text, as in an export."""
    column = quoted(name)
    if kind in _TIMES:
        return f"CASE WHEN isfinite({column}) THEN {column} END AS {column}"
    return column if kind.removeprefix("_") in _NATIVE or kind == "bytea" else f"{column}::text AS {column}"


def _read(cursor: Any, name: str, sql: str) -> Held:
    cursor.execute(sql)
    return Held.of_stream(name, cursor.fetch_record_batch())
