"""The kinds of node and their tables: one for each, or one for all with a column that tells them apart."""

import shlex
from functools import partial

import numpy as np
import pyarrow as pa

from bronx_gnn.database.names import Names
from bronx_gnn.database.rows import Reading, RowTable, find_roles, find_time, label_names, time_names
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.schema import NodeKind
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.derived import Subset
from bronx_gnn.tables.headers import start_of_nodes
from bronx_gnn.tables.ids import Lookup, are_ids, could_be_ids, guess_id_column, read_ids
from bronx_gnn.tables.table import Table, decoded, is_text, plain

_TOTALS = ("total", "totals", "grandtotal", "sum")
_WIDTH_OF_A_ROW = 64
"""A guess, since a cell may hold a list."""


class NodeTable(RowTable):
    """The table of one kind of node."""

    indices: np.ndarray
    """Each row's place among the rows of all node tables. `open_kinds` numbers them."""

    def __init__(self, name: str, table: Table, roles: dict[str, str], reading: Reading, *, has_labels: bool) -> None:
        self.name = name
        self.has_labels = has_labels
        table.starts_with_id = roles["id"] == table.columns[0]
        super().__init__(table, reading.inputs.workspace.hold(table.batches(table.columns), table.name), roles, reading)
        self._drop_total(reading.notes)
        may_be_empty = isinstance(table, Subset) or (reading.run is not None and len(reading.run.kinds) > 1)
        if not len(self) and not may_be_empty:
            raise BadInput(f"{table.name} has a header and no rows.")
        self.lookup = Lookup(read_ids(self.plain_cells(roles["id"])))

    def _drop_total(self, notes: list[str]) -> None:
        """Leave out a spreadsheet's last row of sums, which would throw the scaling of every column."""
        for last in self.content[-1:].to_pylist() if self.table.is_text else ():
            first_cell = next(filter(None, last.values()), "")
            if plain(first_cell).rstrip(":") in _TOTALS and not last.get(self.roles.get("label"), "").isalpha():
                self.content = self.content[:-1]
                notes.append(f'the last row of {self.table.name}, "{first_cell}", is left out')

    def explain_unknown(self, ids: pa.Array) -> str:
        """Say what is wrong with ids that edges use and this table lacks."""
        said = f"is not in the column {self.roles['id']} of {self.table.name}"
        other = self.other_column_with(ids)
        return said if other is None else f"{said}, but it is in {other}: try --id {shlex.quote(other)}"

    def other_column_with(self, ids: pa.Array) -> str | None:
        for name in (name for name in self.table.columns[:200] if name not in self.roles.values()):
            values = self.plain_cells(name).values if could_be_ids(self.head(name).values) else None
            if values is not None and are_ids(values) and (Lookup(values).rows(ids) >= 0).all():
                return name
        return None


def open_kinds(reading: Reading, names: Names) -> list[NodeTable]:
    """Read the node tables. A column that an option names is looked for in whichever tables have it."""
    options = reading.options
    tables = _split_by_column(reading, names) if options.node_type else _open_each(reading, names)
    opened: list[NodeTable] = []
    for name, table in tables.items():
        of_run = _kind_of_run(reading, name)
        if reading.inputs.by_name("examples") or (reading.run and not of_run):
            has_labels = False
        elif of_run:
            has_labels = of_run.has_labels
        else:
            labels = label_names(options, table)
            has_labels = any(table.find(each) if len(tables) == 1 else _has_values(table, each) for each in labels)
        roles = _roles(table, name, has_labels, reading, is_alone=len(tables) == 1)
        kind = NodeTable(name, table, roles, reading, has_labels=has_labels)
        if isinstance(table, Subset):
            kind.indices = table.rows[: len(kind)]
        else:
            kind.indices = sum(map(len, opened)) + np.arange(len(kind), dtype=np.int32)
        opened.append(kind)
    if options.node_type:  # Number the rows again, since a row of totals may have gone.
        kept = np.sort(np.concatenate([kind.indices for kind in opened]))
        for kind in opened:
            kind.indices = np.searchsorted(kept, kind.indices)
    return opened


def _roles(table: Table, kind: str, has_labels: bool, reading: Reading, *, is_alone: bool) -> dict[str, str]:
    options = reading.options
    roles = find_roles(table, reading, must_have=has_labels)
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
    return roles | {"id": roles.get("id") or table.find(*usual) or guess_id_column(table, free)}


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
