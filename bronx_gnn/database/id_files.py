"""Small tables that name nodes of a graph: those to be scored, and labels that have come later."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bronx_gnn import console
from bronx_gnn.config.schema import Settings, Tables
from bronx_gnn.database.examples import Joined
from bronx_gnn.database.kinds import NodeTable
from bronx_gnn.database.rows import Reading, find_roles, label_names
from bronx_gnn.database.targets import read_labels
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.schema import Schema
from bronx_gnn.storage.location import Downloads, Location
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.delimited import Start, Top
from bronx_gnn.tables.headers import start_of_nodes
from bronx_gnn.tables.ids import IsNode, as_ids, guess_id_column, looks_like_id
from bronx_gnn.tables.inputs import TableInputs
from bronx_gnn.tables.table import decoded, plain


class LateLabels(NamedTuple):
    name: str
    ids: pa.Array
    kinds: pa.Array | None
    labels: pa.Array
    """In the form in which shards store labels."""


def read_wanted(file: Location, schema: Schema, is_node: IsNode) -> Cells:
    """Read a list of ids, or a table with a column of them."""
    names = [*_id_columns(schema), "node_id"]
    table = _inputs(file, Tables()).open("nodes", None, partial(_start_of_ids, names, is_node))
    column = table.find(*names) or guess_id_column(table, table.columns)
    cells = Cells(table, column, decoded(pa.concat_tables(table.batches([column]))[column]))
    console.say(f"{table.title}: {console.count(len(cells.values), 'id')}")
    return Cells(table, column, as_ids(cells))


def _start_of_ids(names: list[str], is_node: IsNode, top: Top) -> Start | None:
    """A row is a header only if it has a name that an id's column has, or a mistyped first id would pass for one."""
    for at, row in enumerate(top.rows):
        if len(row) != top.width or row[0].startswith("#"):
            continue
        if is_node(pa.array(row[:1]))[0]:
            return Start(None, at)
        if any(plain(cell) in map(plain, names) or looks_like_id(cell) for cell in row):
            return Start(row, at + 1)
        if top.width == 1:
            return Start(None, at)
    return None


def read_late_labels(file: Location, settings: Settings, schema: Schema) -> LateLabels:
    """Read labels that have come later. The columns are named as in the run's table, or `node_id` and `label`."""
    options = Tables(
        label=settings.tables.label or "label",
        decimal=settings.tables.decimal,
        unlabelled=settings.tables.unlabelled,
        classes=settings.tables.classes,
    )
    usual = next(iter(_id_columns(schema)), None)
    inputs = _inputs(file, options)
    table = inputs.open("nodes", None, partial(start_of_nodes, options, usual))
    if table.find("label") and not all(map(table.find, label_names(options, table))):
        options = options.model_copy(update={"label": "label"})
    reading = Reading(settings.model_copy(update={"tables": options}), inputs, schema.of_tables)
    roles = find_roles(table, reading, must_have=True)
    free = [name for name in table.columns if name not in roles.values()]
    if not free:
        raise BadInput(f"{table.name} needs a column of ids beside the labels.")
    roles["id"] = table.find(usual or "") or guess_id_column(table, free)
    nodes = NodeTable(table.name, table, roles, reading, has_labels=True)
    values, labels = read_labels(Joined([nodes]), reading, schema.labels, reading.notes)
    for note in reading.notes:
        console.warn(f"{table.name}: {note}.")
    known = np.flatnonzero(reading.format.labelled(values))
    console.say(f"{table.title}: {console.count(len(nodes), 'row')}, {len(nodes) - len(known):,} without a label")
    kind = table.find("node_type")
    kinds = nodes.cells(kind).text.take(known) if kind else None
    ids = nodes.lookup.ids.take(known)
    return LateLabels(table.name, ids, kinds, reading.format.to_arrow(values[known], labels.classes))


def _id_columns(schema: Schema) -> list[str]:
    tables = schema.of_tables
    of_kinds = [kind.id_column for kind in tables.kinds if kind.has_labels and kind.id_column]
    return tables.examples.id_columns[:1] or of_kinds


def _inputs(file: Location, options: Tables) -> TableInputs:
    return TableInputs(options.model_copy(update={"nodes": str(file.resolve())}), Downloads(), {})
