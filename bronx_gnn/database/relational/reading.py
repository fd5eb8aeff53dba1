"""Opening a database of any kind, reading its tables at one moment, and joining them."""

import contextlib
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from bronx_gnn import console
from bronx_gnn.config.layout import is_server
from bronx_gnn.database.relational.catalogue import Catalogue, Entry
from bronx_gnn.database.relational.duck import open_duckdb
from bronx_gnn.database.relational.joining import JoinedTables, join
from bronx_gnn.database.relational.layout import check_keys, infer_layout, suspect_columns
from bronx_gnn.database.relational.postgres import open_postgres
from bronx_gnn.errors import BadInput, suggest
from bronx_gnn.storage import files
from bronx_gnn.storage.location import Location, locate
from bronx_gnn.tables.derived import Held
from bronx_gnn.tables.headers import start_of_any
from bronx_gnn.tables.inputs import TableInputs
from bronx_gnn.tables.table import TypedTable

MOST_TABLES = 200
_OTHER_TABLES = ("edges", "nodes", "feature_file")
_THEIR_ROLES = ("id", "node_type", "edge_columns", "edge_weight", "edge_type", "edge_features", "edge_time")
_IF_FILLED_LATER = "Name with --drop-columns any column that is filled in later, or move it to a dated table of its own"
_TABLE = re.compile(r"(?is)(.+)\.(csv|tsv|psv|parquet|pq)(\.(gz|bz2|xz|zst))?")
_PART = re.compile(r"(?i)_delta_log|_SUCCESS|.+=.*|part\b.*|.*\d{4,}.*|([a-z]*[._-])?\d+([._-].*)?|.*[._-]\d+\.[a-z.]+")
"""What an export puts in the folder of one table. A folder of other things, such as of tasks, is no table."""


def read_database(inputs: TableInputs, password: str | None) -> JoinedTables:
    """Read by the layout of the settings, or else by one that is worked out, and say what was understood."""
    options = inputs.options
    if options.outcomes:
        raise BadInput(f"--outcomes is not for a database. {_IF_FILLED_LATER}.")
    for name in (name for name in _OTHER_TABLES + _THEIR_ROLES if getattr(options, name) or name in inputs.in_memory):
        raise BadInput(f"--{name.replace('_', '-')} is not for a database, whose keys are its edges. Leave it out.")
    with _catalogue(inputs, password) as catalogue:
        names = [table.name for table in options.layout] or sorted(catalogue.tables)
        if len(names) > MOST_TABLES:
            raise BadInput(
                f"There are {len(names):,} tables, and the limit is {MOST_TABLES}. List some in tables.layout."
            )
        if not catalogue.tables:
            raise BadInput(f"{options.database or 'The database'} has no table. Check the path.")
        for name in (name for name in names if name not in catalogue.tables):
            raise BadInput(f'The database has no table "{name}". {suggest(name, catalogue.tables)}')
        if not options.layout:
            check_keys(catalogue.tables)
        tables = {name: catalogue.tables[name].read() for name in names}

    left_out = list(catalogue.left_out)
    layout = options.layout or infer_layout(tables, catalogue.tables, inputs, left_out)
    joined = join(tables, layout)
    lines = list(joined.lines)
    if not options.layout:
        lines += [("left out", each) for each in left_out]
        suspects = suspect_columns(tables, layout, options)
        if suspects:
            lines.append(("check", f"{console.listing(suspects, 30)}. {_IF_FILLED_LATER}"))
    console.say("\n".join(f"{title:9}{text}" for title, text in lines))
    return joined


def _catalogue(inputs: TableInputs, password: str | None) -> contextlib.AbstractContextManager[Catalogue]:
    address = inputs.options.database
    if address is None:
        return contextlib.nullcontext(_of_frames(inputs.in_memory["database"]))
    if is_server(address):
        return open_postgres(address, password)
    location = locate(address)
    if location.is_dir():
        return contextlib.nullcontext(_of_folder(location, inputs))
    path = inputs.downloads.local(location)
    try:
        with path.open("rb") as file:
            start = file.read(16)
    except OSError as error:
        raise BadInput(f"{location} cannot be read: {error.strerror}. Check the path.") from None
    if start.startswith(b"SQLite format 3"):
        from bronx_gnn.database.relational.sqlite import open_sqlite  # Late: see `bronx_gnn/__init__.py`.

        return open_sqlite(path, location.name)
    if start[8:12] == b"DUCK":
        return open_duckdb(path, location.name)
    raise BadInput(f"{location} is no SQLite or DuckDB file. Give one, a folder of tables, or a postgresql:// URL.")


def _of_frames(frames: Mapping[str, Any]) -> Catalogue:
    def read(name: str, frame: Any) -> Held:
        return Held.of(TypedTable.of_frame(frame, name))

    return Catalogue({str(name): Entry(partial(read, str(name), frame)) for name, frame in frames.items()})


def _of_folder(folder: Location, inputs: TableInputs) -> Catalogue:
    """Each file in the folder is a table, and so is each folder of parts."""

    def read(entry: Location) -> Held:
        return Held.of(inputs.open_file(entry, start_of_any, has_header=None))

    examples = [locate(each).resolve() for each in inputs.by_name("examples").get(None, ()) if isinstance(each, str)]
    tables: dict[str, Entry] = {}
    left_out = []
    for entry in sorted(files.entries(folder), key=lambda entry: entry.name):
        if entry.name.startswith((".", "_", "~$")) or entry.resolve() in examples:
            continue
        named = _TABLE.fullmatch(entry.name)
        if not (named or (entry.is_dir() and _holds_parts(entry))):
            left_out.append(f"{entry.name} (no table)")
            continue
        name = named[1] if named else entry.name
        if name in tables:
            raise BadInput(f"{folder} has the table {name} twice, once as {entry.name}. Remove one.")
        tables[name] = Entry(partial(read, entry))
    return Catalogue(tables, left_out)


def _holds_parts(folder: Location) -> bool:
    names = [entry.name for entry in folder.iterdir() if not entry.name.startswith(".")]
    return "_delta_log" in names or (bool(names) and all(_PART.fullmatch(name) or name[0] == "_" for name in names))
