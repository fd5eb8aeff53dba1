"""A graph's edges, grouped by destination: merged from a list in any order, and held in memory or on disk."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.sparse import coo_array, csr_array

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.chunks import row_chunks
from bronx_gnn.graph.workspace import IN_MEMORY, Columns, Workspace
from bronx_gnn.storage import mapped

MAX_NODES = 2**31 - 1
"""Kernels index nodes with 32 bits."""


@dataclass(frozen=True, eq=False)
class MappedRows:
    """A mapped square matrix, with what partitioning needs of `csr_array`. SciPy would copy all edges to widen them."""

    indptr: np.ndarray
    indices: np.ndarray
    weights: np.ndarray | None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indptr) - 1, len(self.indptr) - 1

    @property
    def nnz(self) -> int:
        return len(self.indices)

    @property
    def data(self) -> np.ndarray:
        return np.broadcast_to(True, self.nnz) if self.weights is None else self.weights

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    def __getitem__(self, rows: slice | np.ndarray) -> csr_array:
        if isinstance(rows, slice):
            offsets = self.indptr[rows.start : rows.stop + 1]
            span = slice(offsets[0], offsets[-1])
            return self._in_memory(offsets - offsets[0], self.indices[span].copy(), self.data[span].copy())
        if np.any(rows[1:] < rows[:-1]):
            order = rows.argsort()
            return self[rows[order]][order.argsort()]
        starts = self.indptr[rows]
        stops = self.indptr[rows + 1]
        columns = mapped.take_spans(self.indices, starts, stops)
        data = np.ones(len(columns), bool) if self.weights is None else mapped.take_spans(self.weights, starts, stops)
        return self._in_memory(np.pad((stops - starts).cumsum(), (1, 0)), columns, data)

    def _in_memory(self, offsets: np.ndarray, columns: np.ndarray, data: np.ndarray) -> csr_array:
        offsets = offsets.astype(np.int32 if len(columns) <= MAX_NODES else np.int64)
        return csr_array((data, columns, offsets), shape=(len(offsets) - 1, self.shape[1]))


Incoming: TypeAlias = csr_array | MappedRows
"""Row v lists the sources of v's edges, rising, with no self-loops. Booleans, or float32 weights.

A source repeats for each relation that joins the two. SciPy merges repeats in place, so those come as `MappedRows`.
"""


class EdgeList(NamedTuple):
    sources: np.ndarray
    destinations: np.ndarray
    values: np.ndarray
    """True, or float32 weights."""


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate `arange(start, start + length)` for each start and length."""
    positions = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    positions += np.arange(len(positions))
    return positions


def count_neighbours(incoming: Incoming) -> np.ndarray:
    """Count the distinct sources of each row."""
    counts = np.diff(incoming.indptr).astype(np.int32)
    for sources, destinations, _ in edge_lists(incoming):
        count_into(counts, destinations[1:][(np.diff(sources) == 0) & (np.diff(destinations) == 0)], -1)
    return counts


def edge_lists(incoming: Incoming) -> Iterator[EdgeList]:
    for rows in row_chunks(incoming.indptr):
        block = incoming[rows].tocoo()
        yield EdgeList(block.col, block.row + rows.start, block.data)
        mapped.release()


def two_way(
    sources: np.ndarray, destinations: np.ndarray, num_nodes: int, workspace: Workspace = IN_MEMORY
) -> Incoming:
    """Keep every edge in both directions, once. Self-loops go, since the model gives each node one of its own."""
    if num_nodes > MAX_NODES:
        raise BadInput(f"The graph has {num_nodes:,} nodes. The most that can be indexed is {MAX_NODES:,}.")

    def checked(rows: slice) -> EdgeList:
        both = (sources[rows], destinations[rows])
        for ends in both:
            if len(ends) and not 0 <= ends.min() <= ends.max() < num_nodes:
                stray = ends.min() if ends.min() < 0 else ends.max()
                raise BadInput(f"An edge names node {stray}, but the nodes are numbered 0 to {num_nodes - 1}.")
        between = both[0] != both[1]
        first, second = (ends.astype(np.int32, copy=False)[between] for ends in both)
        return EdgeList(first, second, np.ones(len(first), bool))

    return merge_edges(map(checked, workspace.chunks(len(sources))), num_nodes, workspace, directed=False)[0]


def merge_edges(lists: Iterable[EdgeList], nodes: int, workspace: Workspace, *, directed: bool) -> tuple[Incoming, int]:
    """Merge repeated edges, and count the distinct ones before they are made two-way.

    Repeats add up. An edge and its way back both get the larger of the two, so that a pair which is listed both ways
    does not count double.
    """
    if workspace.is_on_disk:
        return _merge_by_sorting(lists, nodes, workspace, directed=directed)
    sources, destinations, values = workspace.join_columns(each._asdict() for each in lists).values()
    incoming = coo_array((values, (destinations, sources)), shape=(nodes, nodes)).tocsr()
    del sources, destinations, values
    return incoming if directed else incoming.maximum(incoming.T).tocsr(), incoming.nnz


def _merge_by_sorting(
    lists: Iterable[EdgeList], nodes: int, workspace: Workspace, *, directed: bool
) -> tuple[Incoming, int]:
    def keyed() -> Iterator[Columns]:
        """A key is the destination, the source and whether it is the way back, in 31, 31 and 1 bits."""
        for sources, destinations, values in lists:
            ways = [(destinations, sources), (sources, destinations)]
            for is_back, (rows, columns) in enumerate(ways[:1] if directed else ways):
                keys = rows.astype(np.int64) << 32 | columns.astype(np.int64) << 1 | is_back
                yield {"key": keys} if values.dtype == bool else {"key": keys, "weight": values}

    found = workspace.join_columns(workspace.query("FROM rows ORDER BY ALL", keyed()))
    builder = RowsBuilder(nodes, workspace)
    one_way = 0
    for rows in workspace.runs(found["key"], low_bits=1):
        keys = found["key"][rows]
        ways = run_starts(keys)
        keys = keys[ways]
        one_way += int(np.sum(keys & 1 == 0))
        pairs = run_starts(keys >> 1)
        weights = None
        if "weight" in found:
            with np.errstate(over="ignore"):  # The caller refuses what overflows.
                weights = np.maximum.reduceat(np.add.reduceat(found["weight"][rows], ways), pairs)
        builder.append(keys[pairs] >> 1 & MAX_NODES, keys[pairs] >> 32, weights)
    return builder.finish(), one_way


def run_starts(*keys: np.ndarray) -> np.ndarray:
    """Find where each run of equal keys starts. No key is negative."""
    return np.flatnonzero(np.any([np.diff(key, prepend=-1) != 0 for key in keys], axis=0))


def distinct(values: np.ndarray) -> np.ndarray:
    """Do as `np.unique`, whose hashing is many times slower than a sort. No value is negative."""
    rising = np.sort(values)
    return rising[run_starts(rising)]


def count_into(counts: np.ndarray, rising: np.ndarray, sign: int = 1) -> None:
    """Add to each node's count how often it is in `rising`."""
    if len(rising):
        counts[rising[0] : rising[-1] + 1] += sign * np.bincount(rising - rising[0])


class RowsBuilder:
    """Takes edges, sorted by destination and source, a chunk at a time."""

    def __init__(self, nodes: int, workspace: Workspace) -> None:
        self._offsets = np.zeros(nodes + 1, np.int64)
        self._sources = workspace.appendable()
        self._weights = workspace.appendable()
        self._is_weighted = False

    def append(self, sources: np.ndarray, destinations: np.ndarray, weights: np.ndarray | None = None) -> None:
        count_into(self._offsets[1:], destinations)
        self._sources.append(sources.astype(np.int32, copy=False))
        if weights is not None:
            self._weights.append(weights)
            self._is_weighted = True

    def finish(self) -> MappedRows:
        weights = self._weights.finish() if self._is_weighted else None
        return MappedRows(self._offsets.cumsum(), self._sources.finish(), weights)


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """Find the rising positions of the largest values, at most `count` of them."""
    if not 0 < count < len(values):
        return np.arange(len(values))[:count]
    # `argpartition` breaks ties in a way that depends on the processor. Here the earliest win.
    threshold = np.partition(values, -count)[-count]
    is_taken = values > threshold
    is_taken[np.flatnonzero(values == threshold)[: count - is_taken.sum()]] = True
    return np.flatnonzero(is_taken)
