"""Cutting a graph with exact halos down to what some examples reach, which changes none of their predictions."""

from dataclasses import replace

import torch
from jaxtyping import Bool
from torch import Tensor
from torch.nn.functional import pad

from bronx_gnn.distributed.halo import HaloExchange
from bronx_gnn.distributed.world import World
from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.halo import with_halo
from bronx_gnn.graph.local import Edges, Examples, LocalGraph
from bronx_gnn.train.feeds import ExactFeed

_MOST_OF_THE_NODES = 0.5
"""Past this share, too little work is saved to repay a second copy of the graph."""


def within_reach(feed: ExactFeed, examples: Examples, hops: int, world: World) -> ExactFeed:
    """Give the feed of these examples and the nodes within so many hops, or the same feed. A collective call.

    Each of those nodes keeps all of its edges, so that its degree holds. Their other neighbours keep a self-loop.
    """
    graph = feed.graph
    adjacency = graph.edges.adjacency
    most = _MOST_OF_THE_NODES * int(world.sum(torch.tensor([graph.num_owned])))
    reached = _with_owners_told(feed, examples.nodes.flatten())
    inner = reached
    for _ in range(hops + 1):
        if world.count(reached) > most:
            return feed
        inner = reached
        reached = _with_owners_told(feed, adjacency.columns[inner[adjacency.rows]])
    return _kept(feed, examples, inner, reached)


def _with_owners_told(feed: ExactFeed, columns: Tensor) -> Bool[Tensor, " owned"]:
    """Mark the owned nodes that are among any worker's columns."""
    marks = torch.zeros(feed.graph.edges.adjacency.num_columns, device=columns.device)
    marks.index_fill_(0, columns.long(), 1.0)
    if feed.halo is not None:
        with feed.halo.accumulating_to_owners(marks):
            pass
    return marks[: feed.graph.num_owned] > 0


def _kept(feed: ExactFeed, examples: Examples, inner: Tensor, reached: Tensor) -> ExactFeed:
    graph = feed.graph
    adjacency = graph.edges.adjacency
    is_kept = inner[adjacency.rows]
    is_kept.index_fill_(0, adjacency.offsets[:-1][reached], True)
    edges = is_kept.nonzero().squeeze(1)
    sources = adjacency.columns[edges].long()
    is_used = torch.zeros(adjacency.num_columns, dtype=torch.bool, device=edges.device)
    is_used.index_fill_(0, torch.cat([sources, examples.nodes.flatten()]), True)
    column_of = is_used.cumsum(0) - 1
    rows = reached.nonzero().squeeze(1)
    of_halo = is_used[graph.num_owned :]
    nodes = graph.nodes[rows]

    offsets = pad(pad(is_kept.cumsum(0), (1, 0))[adjacency.offsets[rows + 1]], (1, 0))
    pattern = Adjacency(offsets, column_of[sources].int(), int(is_used.sum()))
    halo: HaloExchange | None = feed.halo and feed.halo.narrowed(nodes.ids, of_halo, len(edges))
    smaller = LocalGraph(
        nodes,
        Edges(pattern, graph.edges.keys[edges], graph.edges.data[edges]),
        replace(examples, nodes=column_of[examples.nodes]),
        len(rows),
        len(edges),
        halo_keys=with_halo(nodes.keys, halo)[len(rows) :],
    )
    return ExactFeed(smaller, halo, is_whole=False)
