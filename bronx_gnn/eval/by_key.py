"""Samples that are drawn by key, and so are the same on any workers. Both functions are collective calls."""

import torch
from jaxtyping import Bool, Int64
from torch import Tensor

from bronx_gnn.distributed.world import World
from bronx_gnn.graph.local import LocalGraph, Nodes
from bronx_gnn.noise.addressed import node_hash


def share_by_key(
    purpose: str, keys: Int64[Tensor, " rows"], among: Bool[Tensor, " rows"], most: float, world: World
) -> Bool[Tensor, " rows"]:
    """Mark about so many of these rows, over all workers."""
    return among & (node_hash(purpose, keys) < most / max(1, world.count(among)))


def sample_of(rows: Tensor, graph: LocalGraph, world: World) -> Nodes:
    """Gather these rows of each worker's nodes, on the host."""
    return Nodes.joined(world.gather(graph.nodes[rows].to(torch.device("cpu"))))
