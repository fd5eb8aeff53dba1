"""The graph around a few nodes, in time that follows its size. Parts are read when they are first reached."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array

from bronx_gnn import machine
from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.arrow import array, tensor
from bronx_gnn.graph.local import EdgeData, LocalGraph, Nodes
from bronx_gnn.graph.rows import spans
from bronx_gnn.partition.read.decode import Decoder, keyed_edges

_SHARE_OF_MEMORY = 0.25
_GROWTH_WHEN_READ = 3


class _Part(NamedTuple):
    nodes: Nodes
    adjacency: Adjacency
    """Its columns are indices in the whole graph."""
    data: EdgeData


class Neighbourhoods:
    """Makes the graphs around chosen nodes. Nodes go by their places here, which count through the parts in turn."""

    def __init__(self, decoder: Decoder) -> None:
        shards = decoder.shards
        manifest = shards.manifest
        self.all_edges = manifest.num_edges + manifest.num_nodes  # With the self-loops.
        self._decoder = decoder
        self._firsts = np.cumsum([0, *(part.nodes.rows for part in manifest.parts)])
        self._place_of = np.empty(manifest.num_nodes, np.int32)
        for part in shards.parts:
            indices = array(shards.read("nodes", part, ["index"])["index"])
            self._place_of[indices] = np.arange(*self._firsts[part : part + 2])
        largest = _GROWTH_WHEN_READ * max(part.nodes.bytes + part.edges.bytes for part in manifest.parts)
        parts_that_fit = max(1, int(_SHARE_OF_MEMORY * machine.available_memory() / largest))
        self._part = functools.lru_cache(parts_that_fit)(self._read)

    def inner_nodes(
        self, indices: np.ndarray, reach: Sequence[float], least: float, most_edges: float
    ) -> np.ndarray | None:
        """Find the nodes whose neighbours would bring the given ones at least so much, under the edges' own weights.

        It walks backwards along the edges, a hop for each share of `reach`, and goes on only from those nodes.
        It gives up, with None, once a hop has more than `most_edges`.
        """
        walking = np.unique(self._place_of[indices])
        mass: np.ndarray = np.ones(len(walking))
        inner = walking
        for share in reach:
            goes_on = mass * share >= least
            walking = walking[goes_on]
            if not len(walking):
                break
            inner = np.union1d(inner, walking)
            lengths, sources, data = self._edges(walking)
            if len(sources) > most_edges:
                return None
            weights = np.ones(len(sources)) if data.weights is None else data.weights.double().numpy()
            totals = np.add.reduceat(weights, lengths.cumsum() - lengths)
            walking, arriving = np.unique(sources, return_inverse=True)
            mass = np.bincount(arriving, weights * np.repeat(mass[goes_on] / totals, lengths))
        return inner

    def graph(self, inner: np.ndarray, loops: int | None, examples: pa.Table) -> LocalGraph:
        """Make a graph of the inner nodes, their edges and their other neighbours, whose states stand for all beyond.

        Those have only self-loops: `loops` of them, or for None as many as they have edges, so that degrees hold.
        """
        places = np.unique(self._edges(inner)[1])
        nodes = Nodes.joined([part.nodes[torch.from_numpy(rows)] for part, rows, _ in self._by_part(places)])
        lengths, sources, data = self._edges(places, ~np.isin(places, inner), loops)
        offsets = torch.from_numpy(np.pad(lengths.cumsum(), (1, 0)))
        adjacency = Adjacency(offsets, torch.from_numpy(np.searchsorted(places, sources)).int(), len(places))
        asked = self._decoder.examples(
            examples, lambda own: torch.from_numpy(np.searchsorted(places, self._place_of[own.numpy()]))
        )
        return LocalGraph(nodes, keyed_edges(adjacency, data, nodes.keys), asked, len(nodes), len(sources))

    def missed_shares(self, graph: LocalGraph, inner: np.ndarray, reach: Sequence[float]) -> np.ndarray:
        """Give for each node of `graph` the share of what reaches it that would come from beyond the outer nodes."""
        adjacency = graph.edges.adjacency
        weights = graph.edges.weigh(torch.ones(adjacency.num_edges, 1)).double().numpy().ravel()
        steps = csr_array((weights, adjacency.columns.numpy(), adjacency.offsets.numpy()), shape=[len(graph.nodes)] * 2)
        is_inner = np.isin(self._place_of[graph.nodes.ids.numpy()], inner)
        goes_on = is_inner / steps.sum(axis=1)
        leaves_now = (~is_inner).astype(float)
        missed = np.zeros(len(is_inner))
        for share in reach:
            missed += share * leaves_now
            leaves_now = goes_on * (steps @ leaves_now)
        return missed

    def _edges(
        self, places: np.ndarray, is_outer: np.ndarray | None = None, loops: int | None = None
    ) -> tuple[np.ndarray, np.ndarray, EdgeData]:
        """Give the counts of edges into some rising places, their sources' places, and their data."""
        found = []
        for part, rows, among in self._by_part(places):
            offsets = part.adjacency.offsets.numpy()
            starts = offsets[rows]
            lengths = offsets[rows + 1] - starts
            if is_outer is None:
                edges = spans(starts, lengths)
            else:
                lengths = np.where(is_outer[among], np.minimum(lengths, loops or lengths), lengths)
                is_loop = np.repeat(is_outer[among], lengths)
                edges = np.where(is_loop, np.repeat(starts, lengths), spans(starts, lengths))
            found.append((lengths, part.adjacency.columns.numpy()[edges], part.data[torch.from_numpy(edges)]))
        of_rows, sources, data = zip(*found, strict=True)
        tensors = {name: torch.cat([each.tensors[name] for each in data]) for name in data[0].tensors}
        return np.concatenate(of_rows), self._place_of[np.concatenate(sources)], data[0].with_tensors(tensors)

    def _by_part(self, places: np.ndarray) -> Iterator[tuple[_Part, np.ndarray, slice]]:
        """Yield each part that has some of these rising places, with their rows there and their span among `places`."""
        bounds = np.searchsorted(places, self._firsts)
        for number in np.flatnonzero(np.diff(bounds)):
            among = slice(bounds[number], bounds[number + 1])
            yield self._part(int(number)), places[among] - self._firsts[number], among

    def _read(self, part: int) -> _Part:
        decoder = self._decoder
        nodes = decoder.nodes([("nodes", part)])
        table = decoder.read_edges("edges", part)
        rows = torch.from_numpy(self._place_of[array(table["destination"])] - self._firsts[part])
        return _Part(nodes, *decoder.edges(table, tensor(table["source"]).int(), rows, nodes.ids, len(self._place_of)))
