"""A graph as the named data sets, `.npz` files and OGB's folders have it: numbered nodes, a matrix and classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import NAN_AS_INTEGER, NULLS
from bronx_gnn.graph.features import Group
from bronx_gnn.graph.raw import Features, RawFeatures
from bronx_gnn.graph.rows import Incoming, edge_lists
from bronx_gnn.graph.schema import Label, LabelSchema, Schema
from bronx_gnn.graph.split import NONE
from bronx_gnn.graph.whole import Graph, GraphExamples, GraphNodes
from bronx_gnn.noise.keys import node_keys
from bronx_gnn.tasks.classes import MAX_CLASSES
from bronx_gnn.tasks.markers import ambiguous_class


@dataclass(frozen=True)
class Dataset:
    """A node's index is its row in every field."""

    name: str
    incoming: Incoming
    features: Features | None
    labels: np.ndarray
    """Positions among the classes."""
    classes: list[Label]
    split: np.ndarray
    ids: pa.Array | None = None

    def __post_init__(self) -> None:
        fields = {"feature rows": self.features, "labels": self.labels, "split entries": self.split}
        for name, value in fields.items():
            if value is not None and value.shape[0] != self.num_nodes:
                raise BadInput(f"{self.name} has {self.num_nodes:,} nodes but {value.shape[0]:,} {name}.")

    @property
    def num_nodes(self) -> int:
        return self.incoming.shape[0]

    @property
    def num_edges(self) -> int:
        return self.incoming.nnz

    def as_tables(self) -> dict[str, Any]:
        """Give the tables of the nodes and of the edges, each once, and the features. There are no labels."""
        ids = pa.array(np.arange(self.num_nodes)) if self.ids is None else self.ids
        ends = [np.stack([first, second])[:, first < second] for first, second, _ in edge_lists(self.incoming)]
        sources, destinations = np.hstack(ends)
        edges = pa.table({"source": ids.take(sources), "destination": ids.take(destinations)})
        return {"nodes": pa.table({"id": ids}), "edges": edges, "feature_file": self.features}

    def as_graph(self) -> Graph:
        """Make a graph in which each node is an example."""
        index = pa.array(np.arange(self.num_nodes))
        ids = index if self.ids is None else self.ids
        keys = node_keys(ids)
        groups = {} if self.features is None else {Group(0): RawFeatures(matrix=self.features)}
        nodes = GraphNodes(np.zeros(self.num_nodes, np.int16), ids, keys, groups)
        columns = pa.table({"index": index, "node_id": ids, "has_row": pa.repeat(True, self.num_nodes)})
        examples = GraphExamples(index.to_numpy()[:, None], keys, self.labels, self.split, columns)
        return Graph(self.name, Schema(labels=LabelSchema(classes=self.classes)), nodes, self.incoming, examples)


def encode_labels(values: np.ndarray, source: str, names: np.ndarray | None = None) -> tuple[np.ndarray, list[Label]]:
    """Give each node's position among the sorted classes, and the classes. −1, −100, NaN and empty text are blanks.

    `names[i]`, if given, is what the label `i` is called.
    """
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or values.dtype.kind not in "biufSU":
        raise BadInput(f"{source}: the labels are {values.shape} {values.dtype}. Give one class for each node.")
    if values.dtype.kind in "SU":
        values = np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values
        known = ~np.isin(np.char.lower(values), ("", *NULLS))
    else:
        known = ~np.isnan(values) & ~np.isin(values, (-1, -100, *NAN_AS_INTEGER))
    given = values[known]
    if given.dtype.kind == "f":
        stray = (given != given.round()) | np.isinf(given)
        if np.any(stray):
            raise BadInput(f"{source}: the label {given[stray][0]} is not a class. Use whole numbers or text.")
        given = given.astype(np.int64)
    if given.dtype.kind == "i" and np.any(given < 0):
        raise BadInput(f"{source}: the label {given.min()} is negative. Number classes from 0, with -1 for no label.")
    if names is not None and given.dtype.kind in "iu":
        if np.any(given >= len(names)):
            raise BadInput(f"{source}: the label {given.max()} has no name among the {len(names)} class_names.")
        given = names[given]

    classes, positions = np.unique(given, return_inverse=True)
    if len(classes) > MAX_CLASSES:
        raise BadInput(f"{source} has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. Check the labels.")
    ambiguous = ambiguous_class(classes.tolist(), (), has_blanks=not known.all()) if names is None else None
    if ambiguous is not None:
        raise BadInput(
            f'{source}: the label "{ambiguous}" could be a class, or mean no label. For no label, save empty text. '
            "For a class, save numbers and name them in class_names."
        )
    labels = np.full(len(values), NONE)
    labels[known] = positions
    return labels, classes.tolist()
