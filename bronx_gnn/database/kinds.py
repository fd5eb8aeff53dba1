"""The kinds of node and their tables: one for each, or one for all with a column that tells them apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from bronx_gnn.database.names import Names
from bronx_gnn.database.rows import NodeTable, Reading, find_roles, find_time, label_names, time_names
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.schema import NodeKind
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.derived import Subset
from bronx_gnn.tables.headers import start_of_nodes
from bronx_gnn.tables.ids import guess_id_column
from bronx_gnn.tables.table import Table, decoded, is_text

_WIDTH_OF_A_ROW = 64
"""A guess, since a cell may hold a list."""


@dataclass(frozen=True, eq=False)
class KindTable:
    name: str
    rows: NodeTable
    indices: np.ndarray
    """Each row's place among the rows of all node tables."""
    has_labels: bool


def open_kinds(reading: Reading, names: Names) -> list[KindTable]:
    """A column that an option names is looked for in whichever tables have it."""
    options = reading.options
    tables = _split_by_column(reading, names) if options.node_type else _open_each(reading, names)
    opened: list[KindTable] = []
    for name, table in tables.items():
        of_run = _kind_of_run(reading, name)
        if reading.inputs.by_name("examples") or (reading.run and not of_run):
            has_labels = False
        elif of_run:
            has_labels = of_run.has_labels
        else:
            labels = label_names(options, table)
            has_labels = any(table.find(each) if len(tables) == 1 else _has_values(table, each) for each in labels)
        rows = NodeTable(table, _roles(table, name, has_labels, reading, is_alone=len(tables) == 1), reading)
        before = sum(len(each.rows) for each in opened)
        places = table.rows[: len(rows)] if isinstance(table, Subset) else before + np.arange(len(rows), dtype=np.int32)
        opened.append(KindTable(name, rows, places, has_labels))
    return _without_gaps(opened) if options.node_type else opened


def _roles(table: Table, kind: str, has_labels: bool, reading: Reading, *, is_alone: bool) -> dict[str, str]:
    options = reading.options
    needs_label, needs_split = (has_labels and name not in reading.optional for name in (options.label, options.split))
    roles = find_roles(table, options, needs_label=needs_label, needs_split=needs_split)
    if table.known_roles is not None:
        return roles | dict(table.known_roles)
    of_run = _kind_of_run(reading, kind)
    time = find_time(table, [kind], time_names(options.time))
    if time is None and of_run and of_run.time_column:
        time = table.need(of_run.time_column, "the time of its nodes")
    if time:
        roles["time"] = time
    if options.id and (is_alone or table.find(options.id)):
        roles["id"] = table.need(options.id, "--id")
    free = [column for column in table.columns if column not in roles.values()]
    if len(set(roles.values())) < len(roles) or not (free or "id" in roles):
        raise BadInput(f"{table.name} needs a column for each role. Check --id, --label, --split and --time.")
    is_named = options.node_type or None not in reading.inputs.by_name("nodes")
    usual = [of_run.id_column or ""] if of_run else ["id", f"{kind} id"] if is_named else []
    return roles | {
        "id": roles.get("id") or next(filter(None, map(table.find, usual)), None) or guess_id_column(table, free)
    }


def _without_gaps(kinds: Sequence[KindTable]) -> list[KindTable]:
    """Number the rows again, since a row of totals may have gone."""
    kept = np.sort(np.concatenate([kind.indices for kind in kinds]))
    return [KindTable(each.name, each.rows, np.searchsorted(kept, each.indices), each.has_labels) for each in kinds]


def _kind_of_run(reading: Reading, name: str) -> NodeKind | None:
    return next((kind for kind in reading.run.kinds if kind.name == name), None) if reading.run else None


def _open_each(reading: Reading, names: Names) -> dict[str, Table]:
    options = reading.options
    given = reading.inputs.by_name("nodes")
    with_tables = [kind.name for kind in reading.run.kinds if kind.id_column] if reading.run else [NodeKind().name]
    if None in given and (len(given) > 1 or len(with_tables) > 1):
        raise BadInput("Name the kind of every node table, as in --nodes KIND=FILE.")
    tables: dict[str, Table] = {}
    for typed in given:
        name = names.spelling(typed or next(iter(with_tables), NodeKind().name))
        if name in tables:
            raise BadInput(f'The kinds "{typed}" and "{name}" differ only in their spelling. Write them alike.')
        of_run = _kind_of_run(reading, name)
        id_column = options.id or (of_run.id_column if of_run else None)
        tables[name] = reading.inputs.open("nodes", typed, partial(start_of_nodes, options, id_column))
    return tables


def _split_by_column(reading: Reading, names: Names) -> dict[str, Table]:
    options = reading.options
    assert options.node_type is not None
    if any(reading.inputs.by_name("nodes")):
        raise BadInput("--node-type and --nodes KIND=FILE each give the kinds. Leave one out.")
    table = reading.inputs.open("nodes", None, partial(start_of_nodes, options, options.id))
    column = table.need(options.node_type, "--node-type")
    workspace = reading.inputs.workspace
    content = workspace.hold(table.batches(table.columns), table.name)
    if not len(content):
        raise BadInput(f"{table.name} has a header and no rows.")
    kinds = names.of_cells(Cells(table, column, decoded(content[column])), "kind")
    content = content.drop_columns(column)
    tables: dict[str, Table] = {}
    for position, name in enumerate(names.spellings):
        rows = np.flatnonzero(kinds == position)
        of_run = _kind_of_run(reading, name)
        if len(rows) or (of_run and of_run.id_column):
            chunks = workspace.chunks(len(content), width=_WIDTH_OF_A_ROW)
            own = workspace.hold(content[some].filter(kinds[some] == position) for some in chunks)
            tables[name] = Subset(table, own, rows, f"{table.name} ({name})")
    return tables


def _has_values(table: Table, name: str) -> bool:
    column = table.find(name)
    if column is None:
        return False
    values = decoded(pa.concat_tables(table.batches([column]))[column])
    if is_text(values) or pa.types.is_floating(values.type):
        values = Cells(table, column, values).known
    return values.null_count < len(values)
