"""From tables to a graph, saying what was understood."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from bronx_gnn import console
from bronx_gnn.config.schema import Settings
from bronx_gnn.datasets.tables import features
from bronx_gnn.datasets.tables.delimited import DelimitedTable, FindStart
from bronx_gnn.datasets.tables.edges import read_edges
from bronx_gnn.datasets.tables.feature_file import as_features, read_feature_file
from bronx_gnn.datasets.tables.headers import start_of_edges, start_of_nodes
from bronx_gnn.datasets.tables.ids import Lookup
from bronx_gnn.datasets.tables.nodes import NodeTable
from bronx_gnn.datasets.tables.table import Table, TypedTable
from bronx_gnn.datasets.tables.text import TextFile
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.split import NONE, SPLITS
from bronx_gnn.graph.vocabulary import Column, Vocabulary
from bronx_gnn.graph.whole import Features, Graph
from bronx_gnn.storage.location import Downloads, locate

InMemory = Mapping[str, Any]
"""Frames and a matrix that stand in for the files of `edges`, `nodes` and `feature_file`."""


def read_tables(name: str, settings: Settings, downloads: Downloads, given: InMemory, like: Vocabulary | None) -> Graph:
    options, notes = settings.tables, list[str]()

    def table(role: str, find_start: FindStart) -> Table:
        if role in given:
            return TypedTable.of_frame(given[role], f"the {role[:-1]} table")
        if (where := getattr(options, role)) is None:
            raise BadInput(f"--{role} is missing. Tables take both --edges FILE and --nodes FILE.")
        return _open(where, downloads, find_start)

    nodes = NodeTable(table("nodes", partial(start_of_nodes, options)), settings, like, notes)
    labels, classes = nodes.labels()
    labelled = ~np.isnan(labels) if labels.dtype.kind == "f" else labels != NONE
    split, how_split = nodes.split(labels, labelled)
    edge_table = table("edges", partial(start_of_edges, options, nodes.lookup))
    edges = read_edges(edge_table, nodes.lookup, settings, nodes.explain_unknown, notes)

    pieces, columns, added = list[Features](), list[Column](), (0, len(edges.ids) - len(nodes))
    if settings.data.features != "none":
        matrix = _matrix(settings, downloads, given, edges.ids, len(nodes), like, notes)
        for cells, column in nodes.feature_columns(labels, labelled, has_matrix=matrix is not None):
            pieces.append(features.encode(cells, column, len(edges.ids), notes))
            columns.append(column)
        pieces += [] if matrix is None else [matrix]
    graph = Graph(
        name=name,
        incoming=edges.incoming,
        features=features.join(pieces, columns, like.features if like else None) if pieces else None,
        labels=np.pad(labels, added, constant_values=np.nan if labels.dtype.kind == "f" else NONE),
        classes=classes,
        split=np.pad(split, added, constant_values=NONE),
        ids=edges.ids,
        columns=columns,
    )
    lines = [
        ("nodes", f"{_titled(nodes.table)}: {console.count(len(nodes), 'row')}, named by {nodes.roles['id']}"),
        ("edges", f"{_titled(edge_table)}: {edges.description}"),
        ("label", f"{nodes.roles['label']}: {_balance(graph)}" if "label" in nodes.roles else "none"),
        (
            "split",
            ", ".join(f"{np.sum(split == code):,} {each}" for code, each in enumerate(SPLITS)) + f" ({how_split})",
        ),
        *(("features", line) for line in _features(graph, columns, options.feature_file or "the matrix")),
        *(("note", note) for note in notes),
    ]
    console.say("\n".join(f"{title:9}{text}" for title, text in lines))
    return graph


def _open(where: str, downloads: Downloads, find_start: FindStart) -> Table:
    path = downloads.local(locate(where))
    name = locate(where).name
    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
    except IsADirectoryError:
        is_parquet = True
    except OSError as error:
        raise BadInput(f"{where} cannot be read: {error.strerror}. Check the path.") from None
    return TypedTable.of_parquet(path, name) if is_parquet else DelimitedTable(TextFile(path, name), find_start)


def _matrix(
    settings: Settings,
    downloads: Downloads,
    given: InMemory,
    ids: Any,
    rows: int,
    like: Vocabulary | None,
    notes: list[str],
) -> Features | None:
    file, width = settings.tables.feature_file, like.features.matrix_width if like and like.features else None
    if "feature_file" in given:
        matrix = as_features(given["feature_file"], "the feature matrix", rows, len(ids))
    elif file is not None:
        matrix = read_feature_file(downloads.local(locate(file)), locate(file).name, Lookup(ids), rows, notes)
    elif width:
        raise BadInput(f"The run was trained with a file of {width:,} features. Give these nodes' with --feature-file.")
    else:
        return None
    if width is not None and matrix.shape[1] != width:
        # A list of indices does not say how many features there are.
        if not width or ".json" not in (file or "").lower():
            raise BadInput(f"The feature file has {matrix.shape[1]:,} features, and the run's had {width:,}.")
        if unseen := matrix[:, width:].size:
            notes.append(f"{unseen:,} entries of features that the run does not know are left out")
        matrix.resize(len(ids), width)
    return matrix


def _titled(table: Table) -> str:
    return table.name + (f" ({', '.join(table.remarks)})" if table.remarks else "")


def _balance(graph: Graph) -> str:
    known = graph.labels[graph.labelled]
    blank = f"; {graph.num_nodes - len(known):,} unlabelled" if len(known) < graph.num_nodes else ""
    if not len(known):
        return "all blank"
    if graph.is_regression:
        return f"numbers from {known.min():g} to {known.max():g}, with mean {known.mean():g}{blank}"
    counts = np.bincount(known, minlength=len(graph.classes))
    shares = [f"{graph.classes[at]} {counts[at] / len(known):.1%}" for at in np.argsort(-counts, kind="stable")]
    return f"{console.count(len(counts), 'class', 'classes')}: {console.listing(shares)}{blank}"


def _features(graph: Graph, columns: Sequence[Column], file: str) -> list[str]:
    if graph.features is None:
        return ["none, so it learns from the training labels alone"]
    by_kind: dict[str, list[str]] = {}
    for column in columns:
        size = f" ({column.width:,})" if column.kind in ("categorical", "list") else ""
        by_kind.setdefault(column.kind, []).append(
            column.name + size + (" (blanks filled)" if column.marks_missing else "")
        )
    lines = [f"{kind}: {console.listing(names)}" for kind, names in by_kind.items()]
    if rest := graph.features.shape[1] - sum(column.width for column in columns):
        lines.append(f"{rest:,} from {locate(file).name}")
    return lines
