"""From a user's tables to a graph. One with kinds, relations, edge attributes or edge times goes to `typed/`."""

from functools import partial

import numpy as np

from bronx_gnn import console
from bronx_gnn.config.schema import Settings
from bronx_gnn.datasets import understood
from bronx_gnn.datasets.node_values import NodeReader
from bronx_gnn.datasets.table_inputs import TableInputs
from bronx_gnn.datasets.tables.edges import PlainEdges, read_edges
from bronx_gnn.datasets.tables.headers import start_of_edges, start_of_nodes
from bronx_gnn.datasets.tables.nodes import NodeTable, check_roles, find_roles, missing_label
from bronx_gnn.datasets.typed.reader import read_typed
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.schema import NodeKind, Schema
from bronx_gnn.graph.split import NONE
from bronx_gnn.graph.whole import Graph


def read_tables(
    name: str,
    settings: Settings,
    inputs: TableInputs,
    like: Schema | None,
    optional: set[str],
    *,
    takes_new_classes: bool = False,
    may_cut_again: bool = False,
) -> Graph:
    """It also says what it understood.

    `like` is the schema of a run that is to score this graph, and `optional` has the columns that may then be absent.
    """
    check_roles(settings.tables)
    reader = NodeReader(settings, inputs, like, optional, takes_new_classes, may_cut_again)
    if like is not None and inputs.is_typed and not like.is_typed:
        raise BadInput("The run has no kinds, relations, edge attributes or edge times. Give its tables without them.")
    if inputs.is_typed or (like is not None and like.is_typed):
        return read_typed(name, reader)
    return _read_plain(name, reader)


def _read_plain(name: str, reader: NodeReader) -> Graph:
    options = reader.settings.tables
    like = reader.like
    id_of_run = like.kind.id_column if like else None
    node_table = reader.inputs.open("nodes", None, partial(start_of_nodes, options, options.id or id_of_run))
    if options.label is None and like is None:
        raise missing_label(node_table)
    roles = find_roles(node_table, options, id_of_run, reader.optional)
    nodes = NodeTable(node_table, options, roles, reader.notes, reader.inputs.room)
    labels = reader.labels(nodes)
    edge_table = reader.inputs.open("edges", None, partial(start_of_edges, options, nodes.lookup.has))
    edges = read_edges(edge_table, nodes, reader.settings, like.relation if like else None, reader.notes)
    of_run = like.kind.features if like else None
    apart = reader.matrix(None, edges.ids, len(nodes), of_run)
    features = reader.features(nodes, options, labels.values, apart, len(edges.ids), of_run)
    kind = NodeKind(id_column=nodes.roles["id"])
    added = len(edges.ids) - len(nodes)
    graph = Graph(
        name=name,
        incoming=edges.incoming,
        features=features.matrix,
        labels=np.concatenate([labels.values, reader.format.blanks(added, labels.schema.classes)]),
        classes=labels.schema.classes,
        split=np.pad(labels.split, (0, added), constant_values=NONE),
        ids=edges.ids,
        added_nodes=added,
        columns=features.columns,
        feature_names=features.names,
        schema=Schema(kinds=[kind], relations=[edges.relation], labels=labels.schema, split_cuts=labels.cuts),
    )
    of_features = understood.of_features(features, reader.inputs.feature_file(None))
    lines = [
        ("nodes", f"{node_table.title}: {console.count(len(nodes), 'row')}, named by {kind.id_column}"),
        ("edges", f"{edge_table.title}: {_describe_edges(edges, options.directed)}"),
        *understood.of_labels(nodes, labels, graph.num_nodes),
        *(("features", line) for line in of_features or ["none, so it learns from the training labels alone"]),
    ]
    understood.say(lines, reader.notes)
    return graph


def _describe_edges(edges: PlainEdges, directed: bool) -> str:
    weight = f", weighted by {edges.relation.weight.name}" if edges.relation.weight else ""
    ends = " → ".join(edges.relation.end_columns)
    return f"{console.count(edges.rows, 'row')}, {ends}{weight}, {'one' if directed else 'made two'}-way"
