"""A folder as a database. Each file is a table, and so is each folder of parts."""

import re
from functools import partial

from bronx_gnn.database.relational.catalogue import Catalogue, Entry
from bronx_gnn.errors import BadInput
from bronx_gnn.storage import files
from bronx_gnn.storage.location import Location, locate
from bronx_gnn.tables.derived import Held
from bronx_gnn.tables.headers import start_of_any
from bronx_gnn.tables.inputs import TableInputs

_TABLE = re.compile(r"(?is)(.+)\.(csv|tsv|psv|parquet|pq)(\.(gz|bz2|xz|zst))?")
_PART = re.compile(r"(?i)_delta_log|_SUCCESS|.+=.*|part\b.*|.*\d{4,}.*|([a-z]*[._-])?\d+([._-].*)?|.*[._-]\d+\.[a-z.]+")
"""What an export puts in the folder of one table. A folder of other things, such as of tasks, is no table."""


def open_folder(folder: Location, inputs: TableInputs) -> Catalogue:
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
        tables[name] = Entry(partial(_read, entry, inputs))
    return Catalogue(tables, left_out)


def _holds_parts(folder: Location) -> bool:
    names = [entry.name for entry in folder.iterdir() if not entry.name.startswith(".")]
    return "_delta_log" in names or (bool(names) and all(_PART.fullmatch(name) or name[0] == "_" for name in names))


def _read(location: Location, inputs: TableInputs) -> Held:
    return Held.of(inputs.open_file(location, start_of_any, has_header=None))
