"""How alike the surroundings of an edge's two ends are without that edge, and what that adds to its logit.

A false edge brings its own ends together in any measure that goes through the graph, so each end is described by its
features and those of its other neighbours. No label has a part in it, so training cannot talk itself into an edge.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.graph.halo import with_halo
from bronx_gnn.graph.indexing import take
from bronx_gnn.graph.local import Edges, Nodes
from bronx_gnn.kernels.backends import Backend
from bronx_gnn.kernels.reference import ONE_HOP, EdgeOffsets
from bronx_gnn.model.components import Components
from bronx_gnn.model.context import ForwardContext

COMPONENTS = 64
_NEIGHBOUR = 0.5
"""What a neighbour counts for, beside the node itself."""
_NEUTRAL = 0.15
"""The likeness that adds nothing. Two nodes at random have about 0."""
_PACE = 30.0
"""A gain has to grow to 5 or so, and one of Adam's steps is no longer than its rate."""
_EDGES_AT_ONCE = 1 << 13


class Likeness(nn.Module):
    """A gain for each block and head, which starts at 0. The prior has the term too, so it costs no KL."""

    def __init__(self, features: int, sites: int, heads: int) -> None:
        super().__init__()
        self.components = Components(features, COMPONENTS)
        self.gain = nn.Parameter(torch.zeros(sites, heads))

    def forward(self, context: ForwardContext, backend: Backend, heads: range, samples: int) -> EdgeOffsets:
        gain = _PACE * self.gain[context.block or 0, heads.start : heads.stop].repeat(samples)
        likeness = self.of_edges(context, backend)
        term = context.graph.edges.by_chunks(lambda _, own: (own - _NEUTRAL).outer(gain), likeness)
        return EdgeOffsets(term, term)

    def of_edges(self, context: ForwardContext, backend: Backend) -> Float[Tensor, " edges"]:
        """A cosine, and 1 for a self-loop. A collective call, unless the graph is that of the last one."""
        graph = context.graph
        last = _last.get(self)
        if last is None or last.nodes() is not graph.nodes or last.edges() is not graph.edges:
            last = _last[self] = _Measured(ref(graph.nodes), ref(graph.edges), self._measure(context, backend))
        return last.likeness

    @torch.no_grad()
    def _measure(self, context: ForwardContext, backend: Backend) -> Tensor:
        edges = context.graph.edges
        adjacency = edges.adjacency
        places = context.executor.on_device(context.executor.by_rows(self.components, context.graph.nodes))
        ones = edges.by_chunks(lambda own: torch.ones_like(own.keys, dtype=places.dtype).unsqueeze(1))
        means = backend.series(adjacency, ones, places.unsqueeze(1), ONE_HOP, context.halo).squeeze(1)
        of_neighbours = means * adjacency.offsets.diff().unsqueeze(1)
        if context.block is None:  # Blocks go without the self-loops.
            of_neighbours -= places
        surroundings = with_halo(places + _NEIGHBOUR * of_neighbours, context.halo)
        places = with_halo(places, context.halo)

        def cosines(sources: Tensor, destinations: Tensor) -> Tensor:
            of_sources = take(surroundings, sources).sub_(take(places, destinations), alpha=_NEIGHBOUR)
            of_destinations = take(surroundings, destinations).sub_(take(places, sources), alpha=_NEIGHBOUR)
            return torch.cosine_similarity(of_sources, of_destinations).masked_fill_(sources == destinations, 1.0)

        pieces = (
            cosines(sources, rows.start + destinations)
            for rows, _, own in adjacency.chunks()
            for sources, destinations in zip(
                own.columns.split(_EDGES_AT_ONCE), own.rows.split(_EDGES_AT_ONCE), strict=True
            )
        )
        return context.executor.joined_edges(pieces)


class _Measured(NamedTuple):
    nodes: "ref[Nodes]"
    edges: "ref[Edges]"
    likeness: Tensor


_last: WeakKeyDictionary[Likeness, _Measured] = WeakKeyDictionary()
"""Apart from the modules, which are copied and stored."""
