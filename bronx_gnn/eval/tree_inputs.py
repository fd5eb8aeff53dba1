"""What trees are told of an example: its node's features, and their means over one hop and over two.

No label is among them, since two hops would bring a training node's own back to it.
"""

import math
from dataclasses import dataclass, field
from typing import Self, TypeAlias

import numpy as np
import scipy.sparse
import torch
from jaxtyping import Float, Int16, Int64
from torch import Tensor

from bronx_gnn.eval.predictive import executor_for
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.halo import Halo
from bronx_gnn.graph.local import Edges, LocalGraph, Nodes, SparseRows, dense_columns
from bronx_gnn.kernels.reference import ONE_HOP
from bronx_gnn.model.base import Model

HOPS = 2
_MOST_AVERAGED = 64
_LEVELS = 1 << 14
"""Means are of whole numbers, whose sums are the same in any order. Rounding would otherwise move the splits."""

Table: TypeAlias = np.ndarray | scipy.sparse.csr_matrix


@dataclass(frozen=True)
class TreeInputs:
    own: Int64[Tensor, " own"]
    """The positions of the features that are taken of the example's node."""
    averaged: Int64[Tensor, " averaged"] = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    units: Float[Tensor, " averaged"] = field(default_factory=lambda: torch.zeros(0))
    """What 1 stands for in each mean."""

    @classmethod
    def of_examples(cls, sample: Nodes, most: int) -> Self:
        """Take the commonest features of these nodes, and no means."""
        return cls(_commonest(sample, most))

    def with_neighbours(self, sample: Nodes) -> Self:
        """Add the means of the commonest features in a sample of all nodes."""
        assert sample.features is not None
        averaged = _commonest(sample, _MOST_AVERAGED)
        largest = dense_columns(sample.features, averaged).abs().amax(0)
        return type(self)(self.own, averaged, largest.clamp_min(1e-30) / _LEVELS)

    def before(self, width: int) -> Self:
        """Keep the node's own features among the first so many."""
        return type(self)(self.own[self.own < width])

    @property
    def hops(self) -> int:
        return HOPS if len(self.averaged) else 0

    def means(self, network: Model, graph: LocalGraph, halo: Halo | None) -> Int16[Tensor, "examples means"]:
        """Average over the neighbours, whatever their edges' weights. A collective call."""
        if not self.hops:
            return torch.zeros(len(graph.examples), 0, dtype=torch.int16)
        executor = executor_for(network, graph, halo)
        backend = executor.backend(network.diffusion.backend, network.device)
        edges = graph.edges.to(network.device)
        weights = edges.by_chunks(_ones_between_nodes)
        means = executor.by_rows(self._as_whole_numbers, graph.nodes)
        width = means.shape[1] // HOPS
        at_once = math.gcd(width, executor.heads * network.channels)
        for start in range(0, width, at_once):
            state = executor.on_device(means[:, start : start + at_once]).float().unsqueeze(1)
            for first in range(start, HOPS * width, width):
                state = backend.series(edges.adjacency, weights, state, ONE_HOP, halo).round_()
                on_disk.copy(state.squeeze(1), means[:, first : first + at_once])
        return on_disk.of_examples(means, graph).cpu()

    def table(self, nodes: Nodes, means: Tensor) -> Table:
        """Put the inputs side by side. `nodes` has each example's, on the host."""
        features = nodes.features
        assert features is not None
        of_graph = torch.column_stack([means.float(), nodes.degrees]) if self.hops else torch.zeros(len(nodes), 0)
        if not isinstance(features, SparseRows):
            return torch.cat([features[:, self.own], of_graph], dim=1).numpy()
        own = features.columns(self.own)
        rows = (own.values.numpy(), own.pattern.columns.numpy(), own.pattern.offsets.numpy())
        blocks = (scipy.sparse.csr_matrix(rows, (len(nodes), len(self.own))), scipy.sparse.csr_matrix(of_graph.numpy()))
        return scipy.sparse.hstack(blocks, format="csr")

    def _as_whole_numbers(self, nodes: Nodes) -> Tensor:
        """Give them at the start of rows that have room for each hop's means, padded to a count that pieces divide."""
        assert nodes.features is not None
        device = nodes.keys.device
        levels = dense_columns(nodes.features, self.averaged.to(device)) / self.units.to(device)
        count = len(self.averaged)
        whole = levels.round_().clamp_(1 - 2 * _LEVELS, 2 * _LEVELS - 1).short()
        return torch.nn.functional.pad(whole, (0, HOPS * (count + -count % 8) - count))


def _commonest(sample: Nodes, most: int) -> Tensor:
    features = sample.features
    assert features is not None
    if isinstance(features, SparseRows):
        counts = torch.bincount(features.pattern.columns, minlength=features.pattern.num_columns)
    else:
        counts = features.count_nonzero(0)
    ranked = counts.argsort(descending=True, stable=True)[:most]
    return ranked[counts[ranked] > 0].sort().values


def _ones_between_nodes(edges: Edges) -> Tensor:
    ones = torch.ones_like(edges.keys, dtype=torch.float32)
    return ones.index_fill_(0, edges.adjacency.offsets[:-1], 0.0).unsqueeze(1)
