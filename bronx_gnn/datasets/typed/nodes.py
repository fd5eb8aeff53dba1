"""All the nodes of a typed graph in one index space: those of the tables in their order, and then the added ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bronx_gnn import console
from bronx_gnn.datasets import understood
from bronx_gnn.datasets.node_values import Labels, NodeReader, NodeRows
from bronx_gnn.datasets.tables.ids import joined
from bronx_gnn.datasets.typed.kinds import KindTable, LabelledKinds, kind_of_run
from bronx_gnn.datasets.typed.links import AddedNodes
from bronx_gnn.datasets.typed.names import Names
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import as_text
from bronx_gnn.graph.schema import NodeKind
from bronx_gnn.graph.split import NONE
from bronx_gnn.graph.whole import RawFeatures


@dataclass(frozen=True)
class TypedNodes:
    schema: list[NodeKind]
    kinds: np.ndarray
    ids: pa.Array
    labels: Labels
    features: list[RawFeatures]
    """Of each kind."""
    lines: list[understood.Line]


def known_tables(tables: Sequence[KindTable], reader: NodeReader) -> list[KindTable]:
    """Without the kinds that a run has never seen."""
    if reader.like is None:
        return list(tables)
    for table in (table for table in tables if kind_of_run(reader, table.name) is None):
        reader.notes.append(f"nodes: {len(table.nodes):,} left out, since the run never saw the kind {table.name}")
    absent = {kind.name for kind in reader.like.kinds if kind.features} - {table.name for table in tables}
    if absent:
        raise BadInput(f"The run has features of {min(absent)}. Give those nodes, as in --nodes {min(absent)}=FILE.")
    return [table for table in tables if kind_of_run(reader, table.name)]


def number_rows(all_tables: Sequence[KindTable], known: Sequence[KindTable]) -> np.ndarray:
    """The index of each row of the node tables, or −1 for one that is left out."""
    is_kept = np.zeros(1 + max(table.rows.max(initial=0) for table in all_tables), bool)
    for table in known:
        is_kept[table.rows] = True
    return np.where(is_kept, is_kept.cumsum() - 1, -1).astype(np.int32)


def gather_nodes(
    tables: Sequence[KindTable],
    index_of_row: np.ndarray,
    added: AddedNodes,
    order: list[str],
    names: Names,
    reader: NodeReader,
) -> TypedNodes:
    """`order` has the schema's kinds."""
    table_of = {table.name: table for table in tables}
    from_tables = sum(len(table.nodes) for table in tables)
    kinds = np.empty(from_tables + len(added.ids), np.int16)
    ids_by_kind = []
    for position, name in enumerate(order):
        is_added = added.kinds == names.position(name)
        kinds[from_tables:][is_added] = position
        ids = pa.array([], pa.int64())
        if name in table_of:
            kinds[index_of_row[table_of[name].rows]] = position
            ids = table_of[name].nodes.ids
        ids_by_kind.append(joined(ids, added.ids.filter(is_added)) if is_added.any() else ids)

    labelled = [table for table in tables if table.has_labels]
    rows: NodeRows = labelled[0].nodes if len(labelled) == 1 else LabelledKinds(labelled)
    of_rows = reader.labels(rows)
    labels = _spread(of_rows, np.concatenate([index_of_row[table.rows] for table in labelled]), len(kinds), reader)
    matrices = _matrices(order, ids_by_kind, tables, names, reader)
    schema = []
    features = []
    lines = []
    for name, ids, matrix in zip(order, ids_by_kind, matrices, strict=True):
        table = table_of.get(name)
        kind = NodeKind(name=name, has_labels=False, has_whole_ids=pa.types.is_integer(ids.type))
        if table is not None:
            kind = kind.model_copy(update={"id_column": table.nodes.roles["id"], "has_labels": table.has_labels})
            of_run = kind_of_run(reader, name)
            own_labels = labels.values[index_of_row[table.rows]]
            like = of_run.features if of_run else None
            matrix = reader.features(table.nodes, table.options, own_labels, matrix, len(ids), like)
        schema.append(kind)
        features.append(matrix)
        lines += _describe(kind, table, len(ids), matrix)
    predicted = np.isin(kinds, [position for position, kind in enumerate(schema) if kind.has_labels])
    lines += understood.of_labels(rows, of_rows, int(predicted.sum()))
    return TypedNodes(schema, kinds, _interleave(ids_by_kind, kinds), labels, features, lines)


def _spread(labels: Labels, indices: np.ndarray, nodes: int, reader: NodeReader) -> Labels:
    """From the nodes at `indices` to all."""
    values = reader.format.blanks(nodes, labels.schema.classes)
    values[indices] = labels.values
    split = np.full(nodes, NONE, np.int8)
    split[indices] = labels.split
    return labels._replace(values=values, split=split)


def _matrices(
    order: list[str],
    ids_by_kind: Sequence[pa.Array],
    tables: Sequence[KindTable],
    names: Names,
    reader: NodeReader,
) -> list[RawFeatures]:
    """What the feature files hold of each kind."""
    rows = {table.name: len(table.nodes) for table in tables}
    typed = {names.spelling(name or tables[0].name): name for name in reader.inputs.by_name("feature_file")}
    if None in typed.values() and len(tables) > 1:
        raise BadInput("Name the kind of each feature file, as in --feature-file KIND=FILE.")
    stray = typed.keys() - rows.keys()
    if stray and reader.like is None:
        known = console.listing(list(rows))
        raise BadInput(f"--feature-file names {min(stray)}, which has no node table. These have one: {known}.")
    matrices = []
    for name, ids in zip(order, ids_by_kind, strict=True):
        of_run = kind_of_run(reader, name)
        like = of_run.features if of_run else None
        matrices.append(reader.matrix(typed.get(name, name), ids, rows[name], like) if name in rows else RawFeatures())
    return matrices


def _interleave(ids_by_kind: Sequence[pa.Array], kinds: np.ndarray) -> pa.Array:
    """As text, unless all kinds have one type."""
    present = [ids for ids in ids_by_kind if len(ids)]
    if len({ids.type for ids in present}) > 1:
        present = [as_text(ids) for ids in present]
    return pa.concat_arrays(present).take(kinds.argsort(kind="stable").argsort())


def _describe(kind: NodeKind, table: KindTable | None, nodes: int, features: RawFeatures) -> list[understood.Line]:
    if table is None:
        return [("nodes", f"{kind.name}: {nodes:,} named by the edges, with no table")]
    added = nodes - len(table.nodes)
    text = f"{kind.name}: {console.count(len(table.nodes), 'row')} of {table.nodes.table.title}"
    text += f", named by {kind.id_column}" + (f", and {added:,} added from the edges" if added else "")
    return [("nodes", text), *(("", f"  {line}") for line in understood.of_features(features, None))]
