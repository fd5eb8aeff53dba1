"""A whole graph with its examples, as the partitioner takes it. Its arrays may be mapped from disk."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import coo_array

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import as_text
from bronx_gnn.graph.features import Group
from bronx_gnn.graph.raw import Features, RawFeatures, SparseColumn, row_blocks
from bronx_gnn.graph.rows import Incoming
from bronx_gnn.graph.schema import Schema
from bronx_gnn.storage import mapped

_TEXTS_AT_ONCE = 1 << 18


class Size(NamedTuple):
    nodes: int
    edges: int
    """Directed."""
    feature_values: int
    """As `RawFeatures.values` counts them."""


class GraphExamples(NamedTuple):
    """What is to be predicted, with a row for each example in every field."""

    nodes: np.ndarray
    """`[examples, ends]`: the indices of its node, or of its pair."""
    keys: np.ndarray
    """What identifies it in any graph."""
    labels: np.ndarray
    """In the form that the task's `LabelFormat` gives them."""
    split: np.ndarray
    """`TRAIN`, `VAL`, `TEST` or `NONE`. An example in a split has a label."""
    columns: pa.Table
    """What its prediction says of it: `index`, its row in the source, `node_id`, `has_row` and any others."""

    def take(self, rows: np.ndarray) -> "GraphExamples":
        return GraphExamples(
            self.nodes[rows], self.keys[rows], self.labels[rows], self.split[rows], self.columns.take(rows)
        )


class GraphNodes(NamedTuple):
    """A node's index is its row in `kinds`, `ids`, `keys` and `times`."""

    kinds: np.ndarray
    """Positions in the schema."""
    ids: pa.Array
    """The user's own names."""
    keys: np.ndarray
    """What their noise is addressed by."""
    groups: Mapping[Group, RawFeatures]
    times: np.ndarray | None = None
    """In seconds if they are dates, and −∞ for a node that has always been there."""

    def places_in_kinds(self) -> np.ndarray:
        """Find each node's row in its kind's features."""
        order = self.kinds.argsort(kind="stable")
        counts = np.bincount(self.kinds)
        places = np.empty(len(order), np.int32)
        places[order] = np.arange(len(order)) - np.repeat(counts.cumsum() - counts, counts)
        return places


@dataclass(frozen=True)
class Graph:
    name: str
    schema: Schema
    """As much of it as reading has settled. Its statistics are fitted when the graph is partitioned."""
    nodes: GraphNodes
    incoming: Incoming
    examples: GraphExamples
    """Sorted by their first nodes."""
    edge_values: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For each entry of `incoming`, unless its relation is bare: its `relation`, the `count` of the user's rows that
    it stands for, and the means of their `attributes`."""

    def __post_init__(self) -> None:
        for features in self.nodes.groups.values():
            if features.matrix is not None:
                _check_finite(self.name, features.matrix)

    @property
    def size(self) -> Size:
        values = sum(features.values for features in self.nodes.groups.values())
        return Size(self.incoming.shape[0], self.incoming.nnz, values)


def digest_of(graphs: Sequence[Graph]) -> str:
    """Give a digest that is equal for graphs with the same content in the same order."""
    digest = hashlib.sha256()
    for graph in graphs:
        nodes = graph.nodes
        schema = graph.schema
        columns = [raw for features in nodes.groups.values() for raw in features.columns]
        names = [schema.labels.classes, schema.kind_names, [relation.key for relation in schema.relations]]
        digest.update(repr([names, [raw.column.name for raw in columns]]).encode())
        contents = [graph.incoming, *graph.edge_values.values(), *graph.examples[:-1], nodes.kinds, nodes.keys]
        contents += [raw.values for raw in columns] + [features.matrix for features in nodes.groups.values()]
        for values in contents:
            for piece in bytes_of(values):
                digest.update(piece)
    return digest.hexdigest()[:16]


def bytes_of(values: Any) -> Iterator[bytes]:
    """Yield the same bytes wherever the values lie, and whichever width SciPy has chosen for its indices."""
    if isinstance(values, np.ndarray):
        yield from (block.tobytes() for block in mapped.blocks(values))
    elif isinstance(values, pa.Array):
        for rows in mapped.chunks(len(values), _TEXTS_AT_ONCE):
            text = as_text(values[rows]).fill_null("").cast(pa.large_binary())
            whole = pa.LargeListArray.from_arrays([0, len(text)], text)
            yield pc.binary_join(whole, pa.scalar(b"\0", text.type))[0].as_py() + b"\0"
    elif isinstance(values, SparseColumn):
        yield values.rows.astype(np.int32).tobytes() + values.values.tobytes()
    elif values is not None:
        yield values.indptr.astype(np.int64).tobytes()
        yield from (block.astype(np.int32).tobytes() for block in mapped.blocks(values.indices))
        yield from bytes_of(values.data)


def _check_finite(name: str, features: Features) -> None:
    for start, block in row_blocks(features):
        if np.isfinite(block if isinstance(block, np.ndarray) else block.data).all():
            continue
        entries = coo_array(block)
        first = np.argmin(np.isfinite(entries.data))
        raise BadInput(
            f"{name}: feature {entries.col[first]} of node {start + entries.row[first]} is {entries.data[first]}. "
            "Fill in or remove the values that are not finite 32-bit numbers."
        )
