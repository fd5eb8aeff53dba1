"""A graph as the named data sets, `.npz` files and OGB's folders have it: numbered nodes, a matrix and classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.features import Group
from bronx_gnn.graph.raw import Features, RawFeatures
from bronx_gnn.graph.rows import Incoming, edge_lists
from bronx_gnn.graph.schema import Label, LabelSchema, Schema
from bronx_gnn.graph.whole import Graph, GraphExamples, GraphNodes
from bronx_gnn.noise.keys import node_keys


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
        ends = [
            np.stack([each.sources, each.destinations])[:, each.sources < each.destinations]
            for each in edge_lists(self.incoming)
        ]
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
