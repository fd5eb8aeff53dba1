"""Sampled halos: one part with its candidates, from which each step draws a graph that stands alone."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.sparse import csr_array
from torch import Tensor

from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.arrow import tensor
from bronx_gnn.graph.local import EdgeData, Edges, Examples, Extent, LocalGraph, Nodes, SparseRows
from bronx_gnn.graph.rows import largest
from bronx_gnn.noise.addressed import Noise
from bronx_gnn.noise.splitmix import uniform_in_torch
from bronx_gnn.partition.read.decode import Decoder, keyed_edges

_HOPS = 3


@dataclass(frozen=True, eq=False)
class HaloPart:
    nodes: Nodes
    """The owned nodes, then the candidates."""
    examples: Examples
    mass: Tensor
    hops: Tensor
    """How far each candidate is from the part at least."""
    incoming: csr_array
    """The edges among `nodes`, self-loops included. Where there is `data`, each entry is its position in that."""
    data: EdgeData
    num_owned_edges: int
    """In the whole graph, so with those from nodes that are not candidates."""

    @classmethod
    def read(cls, decoder: Decoder, part: int) -> "HaloPart":
        shards = decoder.shards
        nodes = decoder.nodes([("nodes", part), ("halo_nodes", part)])
        columns = list(shards.manifest.columns["halo_edges"])
        table = pa.concat_tables([decoder.read_edges(name, part, columns) for name in ("edges", "halo_edges")])
        ids = pa.array(nodes.ids.numpy())

        def column_of(indices: Tensor) -> Tensor:
            return tensor(pc.index_in(pa.chunked_array([indices.numpy()]), ids).fill_null(-1))

        sources = pc.index_in(table["source"], ids)
        table = table.filter(sources.is_valid())
        rows = tensor(pc.index_in(table["destination"], ids).fill_null(-1))
        adjacency, data = decoder.edges(table, tensor(sources.drop_null()), rows, torch.arange(len(ids)), len(ids))

        # SciPy widens the columns unless the offsets are as narrow.
        offsets = adjacency.offsets.int() if adjacency.num_edges < 2**31 else adjacency.offsets
        edges = adjacency.num_edges
        values = np.arange(edges, dtype=offsets.numpy().dtype) if data.tensors else np.ones(edges, bool)
        incoming = csr_array((values, adjacency.columns.numpy(), offsets.numpy()), shape=(len(ids), len(ids)))
        info = shards.manifest.parts[part]
        mass = tensor(shards.read("halo_nodes", part, ["mass"])["mass"])
        examples = decoder.examples(decoder.read_examples([part]), column_of)
        return cls(nodes, examples, mass, _hops(incoming, mass), incoming, data, info.edges.rows + info.nodes.rows)

    @property
    def nbytes(self) -> int:
        features = self.nodes.features
        of_features = 2 * features.values.nbytes if isinstance(features, SparseRows) else getattr(features, "nbytes", 0)
        of_edges = sum(each.nbytes for each in (self.incoming.indices, self.incoming.data, *self.data.tensors.values()))
        return of_features + 20 * len(self.nodes) + 40 * len(self.examples) + of_edges

    def sample(self, share: float, noise: Noise | None) -> LocalGraph:
        """Give the part with a halo of `share` times its size: drawn by mass, or with no noise the heaviest."""
        num_owned = len(self.nodes) - len(self.mass)
        lateness = 1 / self.mass
        if noise is not None:
            # The first k to arrive in a race of exponential clocks are a weighted sample without replacement.
            # It is off the main thread, where Numba's pool may not be used.
            lateness *= -uniform_in_torch(noise.stream("halo"), self.nodes.keys[num_owned:], range(1)).squeeze(1).log()
        size = max(math.ceil(share * num_owned), int(self.mass.isinf().sum()))
        halo = largest(-lateness.numpy(), size)
        hops = self.hops.numpy()[halo]
        kept = torch.from_numpy(np.concatenate([np.arange(num_owned), halo[hops.argsort(kind="stable")] + num_owned]))

        nodes = self.nodes[kept]
        among = self.incoming[kept.numpy()][:, kept.numpy()]
        adjacency = Adjacency(torch.from_numpy(among.indptr).long(), torch.from_numpy(among.indices).int(), len(kept))
        edges = keyed_edges(adjacency, self.data[torch.from_numpy(among.data)], nodes.keys)
        present = int(adjacency.offsets[num_owned])
        examples = self.examples
        rows = (num_owned + np.bincount(hops, minlength=_HOPS).cumsum()[:_HOPS]).tolist()
        if examples.are_pairs:
            examples = replace(examples, nodes=torch.searchsorted(kept[: rows[0]], examples.nodes))
        within = [Extent(count, int(among.indptr[count])) for count in rows]
        kl_scale = self.num_owned_edges / max(present, 1)
        return LocalGraph(nodes, edges, examples, num_owned, present, kl_scale, within=within)


def _hops(incoming: csr_array, mass: Tensor) -> Tensor:
    """Count each candidate's hops to the part, up to `_HOPS`. The partners of its examples have none."""
    owned = incoming.shape[0] - len(mass)
    hops = np.concatenate([np.zeros(owned), np.where(mass.isinf().numpy(), 0, _HOPS)]).astype(np.int8)
    for hop in range(1, _HOPS):
        is_source = np.zeros(len(hops), bool)
        is_source[incoming.indices[np.repeat(hops == hop - 1, np.diff(incoming.indptr))]] = True
        hops[is_source & (hops > hop)] = hop
    return torch.from_numpy(hops[owned:])


def empty_graph(decoder: Decoder) -> LocalGraph:
    """Make a graph for a worker with no part, so that it still takes its turn in every exchange."""
    nodes = decoder.nodes([])
    adjacency = Adjacency(torch.zeros(1, dtype=torch.int64), torch.zeros(0, dtype=torch.int32), 0)
    edges = Edges(adjacency, nodes.keys, decoder.no_edge_data())
    examples = decoder.examples(decoder.read_examples([]), torch.clone)
    return LocalGraph(nodes, edges, examples, num_owned=0, num_owned_edges=0)
