"""Opening a database of any kind, reading its tables at one moment, and joining them."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from bronx_gnn import console
from bronx_gnn.config.layout import is_server
from bronx_gnn.database.relational.catalogue import Catalogue, Entry
from bronx_gnn.database.relational.duck import open_duckdb
from bronx_gnn.database.relational.folder import open_folder
from bronx_gnn.database.relational.joining import JoinedTables, join
from bronx_gnn.database.relational.layout import check_keys, infer_layout, suspect_columns
from bronx_gnn.database.relational.postgres import open_postgres
from bronx_gnn.database.relational.sqlite import open_sqlite
from bronx_gnn.errors import BadInput, suggest
from bronx_gnn.storage.location import locate
from bronx_gnn.tables.derived import Held
from bronx_gnn.tables.inputs import TableInputs
from bronx_gnn.tables.table import TypedTable

MOST_TABLES = 200
_OF_OTHER_TABLES = (
    "edges",
    "nodes",
    "feature_file",
    "id",
    "node_type",
    "edge_columns",
    "edge_weight",
    "edge_type",
    "edge_features",
    "outcomes",
    "edge_time",
)


def read_database(inputs: TableInputs, password: str | None) -> JoinedTables:
    """Read by the layout of the settings, or else by one that is worked out, and say what was understood."""
    options = inputs.options
    for name in (name for name in _OF_OTHER_TABLES if getattr(options, name) or name in inputs.in_memory):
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
            lines.append(
                (
                    "check",
                    f"{console.listing(suspects, 30)}. Name with --drop-columns any that is filled in later",
                )
            )
    console.say("\n".join(f"{title:9}{text}" for title, text in lines))
    return joined


@contextlib.contextmanager
def _catalogue(inputs: TableInputs, password: str | None) -> Iterator[Catalogue]:
    address = inputs.options.database
    if address is None:
        yield _of_frames(inputs.in_memory["database"])
    elif is_server(address):
        with open_postgres(address, password) as catalogue:
            yield catalogue
    elif locate(address).is_dir():
        yield open_folder(locate(address), inputs)
    else:
        with _open_file(address, inputs) as catalogue:
            yield catalogue


def _open_file(address: str, inputs: TableInputs) -> contextlib.AbstractContextManager[Catalogue]:
    location = locate(address)
    path = inputs.downloads.local(location)
    try:
        with path.open("rb") as file:
            start = file.read(16)
    except OSError as error:
        raise BadInput(f"{location} cannot be read: {error.strerror}. Check the path.") from None
    if start.startswith(b"SQLite format 3"):
        return open_sqlite(path, location.name)
    if start[8:12] == b"DUCK":
        return open_duckdb(path, location.name)
    raise BadInput(f"{location} is no SQLite or DuckDB file. Give one, a folder of tables, or a postgresql:// URL.")


def _of_frames(frames: Mapping[str, Any]) -> Catalogue:
    def read(name: str, frame: Any) -> Held:
        return Held.of(TypedTable.of_frame(frame, name))

    return Catalogue({str(name): Entry(partial(read, str(name), frame)) for name, frame in frames.items()})
