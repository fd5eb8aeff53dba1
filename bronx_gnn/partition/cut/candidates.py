"""Choosing the nodes and edges outside a part that are stored with it, for halos to be sampled from."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from bronx_gnn.graph.chunks import row_chunks
from bronx_gnn.graph.rows import Incoming, distinct, largest
from bronx_gnn.storage import mapped

_HOPS = 3
_EDGES_PER_PART_EDGE = 2.0
"""With as many candidates as the part has nodes, they may bring this many edges for each of the part's."""
_EDGES_TO_FOLLOW = 500_000
"""Of the candidates' edges in one hop, or half as many as the part has if that is more. The larger a graph, the more
of the candidates are hubs."""


class Candidates(NamedTuple):
    nodes: np.ndarray
    mass: np.ndarray
    """How much of each one's features reaches the part, in nodes' worth."""
    incoming: csr_array
    """A row for each, with the edges into it from the part and from other candidates."""
    kept: np.ndarray
    """The places of those among all edges into the candidates."""


class CandidateFinder:
    """Ranks nodes by a few hops of the diffusion itself, run backwards from the part with the data's own weights.

    Each hop goes on only from the part and the best candidates so far, along a bounded number of edges, so the work
    follows the part's size and not the graph's.
    """

    def __init__(self, incoming: Incoming, mean_weight: float, share: float) -> None:
        self._incoming = incoming
        self._share = share
        self._loop = np.float32(mean_weight)
        self._totals = (_row_sums(incoming) + mean_weight).astype(np.float32)
        self._met = _Numbering(incoming.shape[0])

    def find(self, owned: np.ndarray, own_rows: csr_array, partners: np.ndarray) -> Candidates:
        """Choose a part's candidates, given the edges into its nodes. Its examples' `partners` get an infinite mass."""
        most_nodes = math.ceil(self._share * len(owned))
        most_edges = math.ceil(_EDGES_PER_PART_EDGE * self._share * (own_rows.nnz + len(owned)))
        nodes, mass = self._reaching_most(owned, own_rows, most_nodes)
        if len(partners):
            nodes, places = np.unique(np.concatenate([partners, nodes]), return_index=True)
            mass = np.pad(mass, (len(partners), 0), constant_values=np.inf)[places]
        return Candidates(nodes, mass, *self._carrying_most(owned, nodes, mass, most_edges))

    def _reaching_most(self, owned: np.ndarray, own_rows: csr_array, most: int) -> tuple[np.ndarray, np.ndarray]:
        """Find the candidates, rising, and their mass. Arrays here have a place for each node that has been met."""
        most_edges = max(_EDGES_TO_FOLLOW, own_rows.nnz // 2)
        met = self._met
        met.start_with(owned)
        own_rows = self._by_places(own_rows)
        walking = np.ones(len(owned), np.float32)
        mass = np.zeros(0, np.float32)
        best = np.zeros(0, np.int64)
        for _ in range(_HOPS):
            leaving = walking / self._totals[met.nodes[: len(walking)]]
            onward = best[self._worth_following(met.nodes[best], leaving[best], most_edges)]
            rows = self._by_places(self._incoming[met.nodes[onward]])
            walking = _extended(leaving * self._loop, len(met.nodes))
            walking[: own_rows.shape[1]] += leaving[: len(owned)] @ own_rows
            walking += leaving[onward] @ rows
            mass = _extended(mass, len(walking)) + walking / _HOPS
            mass[: len(owned)] = 0
            best = _largest(mass, most)
            best = best[met.nodes[best].argsort()]
        return met.nodes[best], mass[best]

    def _by_places(self, rows: csr_array) -> csr_array:
        """Number the columns by the places of their sources."""
        places = self._met.places(rows.indices)
        return csr_array((rows.data.astype(np.float32), places, rows.indptr), (rows.shape[0], len(self._met.nodes)))

    def _worth_following(self, nodes: np.ndarray, leaving: np.ndarray, most_edges: int) -> np.ndarray:
        """Find the nodes that send the most along an edge. A hub sends next to nothing along each of its many."""
        offsets = self._incoming.indptr
        order = np.argsort(-leaving, kind="stable")
        degrees = offsets[nodes + 1] - offsets[nodes]
        return np.sort(order[degrees[order].cumsum() <= most_edges])

    def _carrying_most(
        self, owned: np.ndarray, nodes: np.ndarray, mass: np.ndarray, most_edges: int
    ) -> tuple[csr_array, np.ndarray]:
        """Keep the edges into `nodes` from them and the part. Of too many, those that carry the least mass go."""
        is_present = np.zeros(self._incoming.shape[1], bool)
        is_present[owned] = is_present[nodes] = True
        rows = self._incoming[nodes]
        present = np.flatnonzero(is_present[rows.indices])
        rows = _with_edges(rows, present)
        leaving = np.repeat(mass / self._totals[nodes], np.diff(rows.indptr))
        kept = _largest(leaving * rows.data, most_edges)
        return _with_edges(rows, kept), present[kept]


class _Numbering:
    """Gives the nodes that one part meets the places 0, 1, 2 and so on, in time that follows their number."""

    def __init__(self, nodes: int) -> None:
        self._place_of = np.full(nodes, -1, np.int32)
        self.nodes = np.zeros(0, np.int64)

    def start_with(self, nodes: np.ndarray) -> None:
        self._place_of[self.nodes] = -1
        self.nodes = self.nodes[:0]
        self._add(nodes)

    def places(self, nodes: np.ndarray) -> np.ndarray:
        places = self._place_of.take(nodes)
        unmet = np.flatnonzero(places < 0)
        self._add(distinct(nodes[unmet]))
        places[unmet] = self._place_of.take(nodes[unmet])
        return places

    def _add(self, nodes: np.ndarray) -> None:
        self._place_of[nodes] = np.arange(len(self.nodes), len(self.nodes) + len(nodes))
        self.nodes = np.concatenate([self.nodes, nodes])


def _row_sums(incoming: Incoming) -> np.ndarray:
    if incoming.dtype == bool:
        return np.diff(incoming.indptr)
    sums = []
    for rows in row_chunks(incoming.indptr):
        sums.append(incoming[rows].sum(axis=1))
        mapped.release()
    return np.concatenate(sums)


def _with_edges(rows: csr_array, kept: np.ndarray) -> csr_array:
    return csr_array((rows.data[kept], rows.indices[kept], np.searchsorted(kept, rows.indptr)), rows.shape)


def _extended(values: np.ndarray, length: int) -> np.ndarray:
    return np.pad(values, (0, length - len(values)))


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Find the rising positions of the largest positive values, at most `count` of them."""
    positive = np.flatnonzero(values > 0)
    return positive[largest(values[positive], count)]
