"""A caller's plain tensors, as the records that the network works on."""

import torch
from torch import Tensor

from bronx_gnn.diffusion.noise import pair_keys
from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.local import Edges, Nodes, SparseRows
from bronx_gnn.graph.split import NONE


def nodes_from_tensors(x: Tensor) -> Nodes:
    if x.ndim != 2:
        raise ValueError(f"x must be [nodes, features], not {list(x.shape)}.")
    features: Tensor | SparseRows = x
    if x.layout != torch.strided:
        entries = x.to_sparse_coo().coalesce()
        pattern, order = Adjacency.from_edges(*entries.indices(), *x.shape)
        features = SparseRows(pattern, entries.values()[order])
    ids = torch.arange(x.shape[0], device=x.device)
    return Nodes(ids, features, torch.full_like(ids, NONE), torch.full_like(ids, NONE, dtype=torch.int8))


def edges_from_tensors(edge_index: Tensor, weights: Tensor | None, num_nodes: int) -> Edges:
    if edge_index.ndim != 2 or len(edge_index) != 2 or edge_index.is_floating_point():
        raise ValueError(f"edge_index must be [2, edges] integers, not {list(edge_index.shape)} {edge_index.dtype}.")
    if len(stray := edge_index[(edge_index < 0) | (edge_index >= num_nodes)]):
        raise ValueError(f"edge_index names node {int(stray[0])}; x has {num_nodes} nodes.")
    if weights is not None and (
        weights.shape != edge_index.shape[1:] or not ((weights > 0) & weights.isfinite()).all()
    ):
        raise ValueError(f"edge_weight must be {edge_index.shape[1]} positive numbers, one for each edge.")
    between, loops = edge_index[0] != edge_index[1], torch.arange(num_nodes, device=edge_index.device)
    sources, destinations = (torch.cat([loops, ends[between]]) for ends in edge_index)
    adjacency, order = Adjacency.from_edges(destinations, sources, num_nodes, num_nodes)
    if weights is not None:
        weights = weights[between].float()
        weights = torch.cat([weights.new_ones(num_nodes), weights / weights.mean()])[order]
    return Edges(adjacency, pair_keys(sources, destinations)[order], weights)
