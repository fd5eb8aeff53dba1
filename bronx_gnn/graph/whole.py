"""A whole graph, as a data set gives it and the partitioner takes it. Its arrays may be mapped from disk."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import coo_array, csr_array

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import as_text
from bronx_gnn.graph.features import Column, Group
from bronx_gnn.graph.room import IN_MEMORY, Room
from bronx_gnn.graph.rows import Incoming
from bronx_gnn.graph.schema import Label, Schema
from bronx_gnn.graph.typed import TypedEdges
from bronx_gnn.storage import mapped

Features: TypeAlias = np.ndarray | csr_array

_BLOCK_VALUES = 1 << 22
_TEXTS_AT_ONCE = 1 << 18
FEWEST_WORDS = 100
_MOST_WORD_DENSITY = 0.15


class Size(NamedTuple):
    nodes: int
    edges: int
    """Directed."""
    feature_values: int
    """Stored 32-bit numbers. A sparse entry counts as two, for its index, and so does a table's cell."""


class RawColumn(NamedTuple):
    column: Column
    values: Any
    """`[nodes, length]` numbers with NaN for a blank, or text with null for one."""


class RawFeatures(NamedTuple):
    """One group of features, with a row for each node of its kind."""

    columns: Sequence[RawColumn] = ()
    matrix: Features | None = None
    names: Sequence[str] = ()
    """Of the matrix's columns, if it came as a table."""

    @property
    def is_empty(self) -> bool:
        return self.matrix is None and not self.columns

    @property
    def rows(self) -> int:
        return len(self.columns[0].values) if self.matrix is None else self.matrix.shape[0]

    @property
    def values(self) -> int:
        """As `Size` counts them."""
        count = 2 * self.rows * sum(1 if raw.column.holds_text else raw.column.length for raw in self.columns)
        if self.matrix is not None:
            count += self.matrix.size * (1 if isinstance(self.matrix, np.ndarray) else 2)
        return count

    def first_rows(self, count: int) -> "RawFeatures":
        columns = [RawColumn(column, values[:count]) for column, values in self.columns]
        return RawFeatures(columns, None if self.matrix is None else self.matrix[:count], self.names)

    def take(self, rows: np.ndarray) -> "RawFeatures":
        columns = [
            RawColumn(column, values.take(rows) if column.holds_text else values[rows])
            for column, values in self.columns
        ]
        return RawFeatures(columns, None if self.matrix is None else self.matrix[rows], self.names)


class Types(NamedTuple):
    """What a typed graph has besides. Its features are all here."""

    kinds: np.ndarray
    """Each node's position among the schema's."""
    groups: Mapping[Group, RawFeatures]
    edges: TypedEdges


@dataclass(frozen=True)
class Graph:
    """A node's index is its row in every field. Making one checks it."""

    name: str
    incoming: Incoming
    features: Features | None
    """Those that came as a matrix."""
    labels: np.ndarray
    """In the form that the task's `LabelFormat` gives them."""
    classes: list[Label]
    """Sorted."""
    split: np.ndarray
    """`TRAIN`, `VAL`, `TEST` or `NONE`. A node in a split has a label."""
    ids: pa.Array | None = None
    """The user's own name for each node."""
    columns: Sequence[RawColumn] = ()
    """The features that came as columns of a table."""
    feature_names: Sequence[str] = ()
    """Of the matrix's columns, if it came as a table."""
    schema: Schema = field(default_factory=Schema)
    """As much of it as reading has settled. Its statistics are fitted when the graph is partitioned."""
    types: Types | None = None
    earlier: Sequence["Graph"] = ()
    """Where edges have times, the graph as training and validation see it. Their nodes are the first of these."""
    added_nodes: int | None = 0
    """The last nodes, which only the edges name. None where that is not known."""

    def __post_init__(self) -> None:
        fields = {"feature rows": self.features, "labels": self.labels, "split entries": self.split}
        for name, value in fields.items():
            if value is not None and value.shape[0] != self.num_nodes:
                raise BadInput(f"{self.name} has {self.num_nodes:,} nodes but {value.shape[0]:,} {name}.")
        for features in self.groups.values():
            if features.matrix is not None:
                _check_finite(self.name, features.matrix)

    @property
    def groups(self) -> Mapping[Group, RawFeatures]:
        """Those that are not empty."""
        plain = {Group(0, "features"): RawFeatures(self.columns, self.features, self.feature_names)}
        return {
            group: each for group, each in (self.types.groups if self.types else plain).items() if not each.is_empty
        }

    @property
    def as_trained(self) -> "Graph":
        """What the schema, the defaults and the cut may know of."""
        return self.earlier[0] if self.earlier else self

    @property
    def num_nodes(self) -> int:
        return self.incoming.shape[0]

    @property
    def num_edges(self) -> int:
        return len(self.types.edges) if self.types else self.incoming.nnz

    @property
    def has_features(self) -> bool:
        return bool(self.groups)

    @property
    def size(self) -> Size:
        return Size(self.num_nodes, self.num_edges, sum(features.values for features in self.groups.values()))

    def digest(self) -> str:
        """Equal for graphs with the same content in the same order."""
        columns = [raw for features in self.groups.values() for raw in features.columns]
        names = [self.classes, [raw.column.name for raw in columns], [each.digest() for each in self.earlier]]
        contents = [self.incoming, self.labels, self.split, self.ids, *(raw.values for raw in columns)]
        contents += [features.matrix for features in self.groups.values()]
        if self.types is not None:
            edges = self.types.edges
            names += [self.schema.kind_names, [relation.key for relation in self.schema.relations]]
            contents += [self.types.kinds, edges.relations, edges.counts, edges.attributes, edges.weights]
        digest = hashlib.sha256(repr(names).encode())
        for values in contents:
            for piece in _bytes_of(values):
                digest.update(piece)
        return digest.hexdigest()[:16]

    @property
    def weighted(self) -> bool:
        return self.types.edges.weights is not None if self.types else self.incoming.dtype != bool


def row_blocks(features: Features) -> Iterator[tuple[int, Features]]:
    """The features a few megabytes at a time, each block with its first row, so that no pass copies the whole."""
    rows = features.shape[0]
    step = max(1, _BLOCK_VALUES * rows // max(1, features.size))
    for block in mapped.stretches(rows, step):
        yield block.start, features[block]


def _bytes_of(values: Features | Incoming | pa.Array | None) -> Iterator[bytes]:
    """The same wherever the values lie, and whichever width SciPy has chosen for its indices."""
    if isinstance(values, np.ndarray):
        yield from (block.tobytes() for block in mapped.blocks(values))
    elif isinstance(values, pa.Array):
        for rows in mapped.stretches(len(values), _TEXTS_AT_ONCE):
            text = as_text(values[rows]).fill_null("").cast(pa.large_binary())
            whole = pa.LargeListArray.from_arrays([0, len(text)], text)
            yield pc.binary_join(whole, pa.scalar(b"\0", text.type))[0].as_py() + b"\0"
    elif values is not None:
        yield values.indptr.astype(np.int64).tobytes()
        yield from (block.astype(np.int32).tobytes() for block in mapped.blocks(values.indices))
        yield from _bytes_of(values.data)


def in_enough_precision(values: np.ndarray, room: Room = IN_MEMORY) -> np.ndarray:
    """float32, unless that would round whole numbers, as it does Unix times."""
    with np.errstate(over="ignore"):  # What overflows becomes infinite, and `Graph` then says where it is.
        is_exact = values.dtype.itemsize <= 4 and values.dtype.kind == "f"
        blocks = () if is_exact else mapped.blocks(values)
        largest = np.max([0, *(np.abs(block.astype(np.float32)).max(initial=0) for block in blocks)])
        dtype = np.float64 if 2**24 < largest < np.inf else np.float32
        if values.dtype == dtype:
            return values
        return room.join(values[rows].astype(dtype) for rows in room.stretches(len(values), values[:1].size))


def padded(values: np.ndarray, rows: int, fill: float, room: Room) -> np.ndarray:
    """With so many more rows."""
    if not rows:
        return values
    more = np.broadcast_to(values.dtype.type(fill), (rows, *values.shape[1:]))
    return room.join(itertools.chain(mapped.blocks(values), mapped.blocks(more)))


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


def is_bag_of_words(matrices: Sequence[np.ndarray]) -> bool:
    """Whether dense features are many, mostly zero and next to never negative. No single cell decides it."""
    if sum(matrix.shape[1] for matrix in matrices) < FEWEST_WORDS:
        return False
    nonzero = count_nonzero(matrices)
    if nonzero >= _MOST_WORD_DENSITY * sum(matrix.size for matrix in matrices):
        return False
    negative = sum(np.count_nonzero(block < 0) for matrix in matrices for block in mapped.blocks(matrix))
    return bool(negative <= 0.01 * nonzero)


def count_nonzero(matrices: Sequence[np.ndarray]) -> int:
    """A blank counts as a zero."""
    return int(sum(np.count_nonzero(np.abs(block) > 0) for matrix in matrices for block in mapped.blocks(matrix)))
