"""The pairs that are worth scoring for `predict --top`: those near each other in the graph or in their features."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array

from bronx_gnn.graph.local import SparseRows
from bronx_gnn.graph.rows import distinct
from bronx_gnn.graph.workspace import Columns
from bronx_gnn.links.graph import LinkGraph, kind_columns
from bronx_gnn.links.neighbourly import Described
from bronx_gnn.links.pairs import codes_of, ends_of

_PAIRS_AT_ONCE = 1 << 16
_SPARE = 20
"""The nearest and the busiest nodes that are tried beyond twice the number asked for."""

_SHARING = 8
"""So many times as many are tried of those that share neighbours, which have most of the likeliest."""

_MOST_FOLLOWERS = 2000
_RECENT_ROWS = 1000


class Candidates(NamedTuple):
    """Pairs sorted by their sources, each of which has all of its own here."""

    sources: np.ndarray
    destinations: np.ndarray
    columns: Columns


def candidates(graph: LinkGraph, sources: np.ndarray, count: int, time: float | None) -> Iterator[Candidates]:
    """Yield for each source some pairs that are no links yet, among which its `count` likeliest should be.

    They are the nodes that short walks reach from it, those that share the most neighbours with it, the nearest by
    their smoothed features, and the busiest.
    """
    described = graph.neighbourly.describe_all()
    walked = [_as_matrix(each) for each in described.ends.walks[1:]]
    meetings = _as_matrix(described.ends.meetings[0])
    followers = _followers(described)
    more = 2 * count + _SPARE
    kinds = graph.nodes.kinds
    allowed = {kind: _destinations(graph, kind) for kind in {destination for _, destination in graph.ends}}
    finders = {kind: _Finder(graph, described, members, more) for kind, members in allowed.items() if len(members)}
    is_allowed = np.isin(np.arange(len(kinds)), np.concatenate(list(allowed.values())))
    is_combination = np.zeros((len(graph.schema.kinds),) * 2, bool)
    is_combination[tuple(zip(*graph.ends, strict=True))] = True

    step = max(1, _PAIRS_AT_ONCE // (64 + (2 + _SHARING) * more))
    for some in np.split(sources, range(step, len(sources), step)):
        found = [matrix[some].tocoo() for matrix in walked]
        found.append(_largest_in_rows(meetings[some] @ followers, _SHARING * more).tocoo())
        codes = [codes_of(some[each.row], each.col) for each in found]
        for source_kind, kind in (ends for ends in graph.ends if ends[1] in finders):
            own = some[kinds[some] == source_kind]
            codes.append(codes_of(own[:, None], finders[kind](own)).ravel())
        first, second = ends_of(distinct(np.concatenate(codes)))
        is_new = (first != second) & is_allowed[second] & is_combination[kinds[first], kinds[second]]
        is_new &= ~graph.pairs.has(first, second)
        first = first[is_new]
        second = second[is_new]
        if time is not None:
            yield Candidates(first, second, graph.columns(first, second, np.full(len(first), time)))
            continue
        columns = graph.neighbourly.compare(described, first, described, second)
        yield Candidates(first, second, columns | kind_columns(graph.schema, graph.combinations(first, second)))


def _destinations(graph: LinkGraph, kind: int) -> np.ndarray:
    """Give the nodes of a kind that may be destinations. With times, those are the ones that have been."""
    members = graph.members(kind)
    return members[np.isin(members, graph.rows.destinations)] if graph.is_timed else members


def _followers(described: Described) -> csr_array:
    """Give for each node those that have it for a neighbour, each with its degree. A hub keeps only its largest."""
    first_hop = _as_matrix(described.ends.walks[0])
    first_hop.data = np.repeat(described.ends.degrees.numpy(), np.diff(first_hop.indptr))
    return _largest_in_rows(first_hop.T.tocsr(), _MOST_FOLLOWERS)


def _largest_in_rows(matrix: csr_array, most: int) -> csr_array:
    for row in np.flatnonzero(np.diff(matrix.indptr) > most):
        values = matrix.data[matrix.indptr[row] : matrix.indptr[row + 1]]
        values[values.argpartition(-most)[:-most]] = 0
    matrix.eliminate_zeros()
    return matrix


def _as_matrix(walk: SparseRows) -> csr_array:
    pattern = walk.pattern
    return csr_array((walk.values.numpy(), pattern.columns.numpy(), pattern.offsets.numpy()), (len(walk),) * 2)


class _Finder:
    """Finds among some destinations the busiest, and each source's nearest by its smoothed features."""

    def __init__(self, graph: LinkGraph, described: Described, members: np.ndarray, count: int) -> None:
        from usearch.index import Index

        self._members = members
        self._count = min(count, len(members))
        activity = described.ends.degrees.numpy()
        if graph.is_timed:
            recent = graph.rows.times >= np.sort(graph.rows.times)[-_RECENT_ROWS:][0]
            activity = np.bincount(graph.rows.destinations[recent], minlength=len(activity))
        by_activity = members[(-activity[members]).argsort(kind="stable")]
        self._busiest = by_activity[: count + int(described.ends.degrees.median())].copy()
        self._places = described.ends.smoothed[1].numpy()
        self._index = None
        if self._places.shape[1]:
            self._index = Index(ndim=self._places.shape[1], metric="ip", dtype="f32")
            self._index.add(np.arange(len(members)), self._places[members], threads=1)  # Threads would race.

    def __call__(self, sources: np.ndarray) -> np.ndarray:
        busiest = np.broadcast_to(self._busiest, (len(sources), len(self._busiest)))
        if self._index is None or not len(sources):
            return busiest
        found = self._index.search(self._places[sources], self._count, threads=torch.get_num_threads())
        nearest = np.atleast_2d(found.keys).clip(0, len(self._members) - 1)
        return np.hstack([busiest, self._members[nearest]])
