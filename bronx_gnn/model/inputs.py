"""A caller's plain tensors, as the records that the network works on."""

from dataclasses import replace

import torch
from torch import Tensor

from bronx_gnn.evidence.edges import NO_DOUBT, scores_in
from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.evidence import EdgeEvidence
from bronx_gnn.graph.local import EdgeData, Edges, Examples, LocalGraph, Nodes, SparseRows
from bronx_gnn.graph.split import NONE
from bronx_gnn.noise.keys import pair_keys


def graph_from_tensors(x: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> LocalGraph:
    """Nodes are keyed by row, and have no labels."""
    features = features_from_tensor(x)
    edges = edges_from_tensors(edge_index, edge_weight, x.shape[0])
    rows = torch.arange(x.shape[0], device=x.device)
    degrees = (edges.adjacency.offsets.diff() - 1).int()
    blank = torch.full_like(rows, NONE)
    examples = Examples(
        rows.unsqueeze(1),
        rows,
        rows,
        blank,
        blank.to(torch.int8),
        blank * torch.nan,
        torch.empty(len(rows), 0, device=x.device),
    )
    return LocalGraph(Nodes(rows, rows, degrees, features), edges, examples, len(rows), len(edges.keys))


@torch.no_grad()
def with_evidence(graph: LocalGraph, evidence: EdgeEvidence | None) -> LocalGraph:
    """Score the edges as a run does. Without a run's evidence, none is in doubt."""
    edges = graph.edges
    scores = (
        torch.full_like(edges.keys, NO_DOUBT, dtype=torch.float32) if evidence is None else scores_in(graph, evidence)
    )
    return replace(graph, edges=replace(edges, data=replace(edges.data, evidence=scores)))


def features_from_tensor(x: Tensor) -> Tensor | SparseRows:
    if x.ndim != 2:
        raise ValueError(f"x must be [nodes, features], not {list(x.shape)}.")
    if x.layout == torch.strided:
        return x
    entries = x.to_sparse_coo().coalesce()
    pattern, order = Adjacency.from_edges(*entries.indices(), *x.shape)
    return SparseRows(pattern, entries.values()[order])


def edges_from_tensors(edge_index: Tensor, weights: Tensor | None, num_nodes: int) -> Edges:
    if edge_index.ndim != 2 or len(edge_index) != 2 or edge_index.is_floating_point():
        raise ValueError(f"edge_index must be [2, edges] integers, not {list(edge_index.shape)} {edge_index.dtype}.")
    stray = edge_index[(edge_index < 0) | (edge_index >= num_nodes)]
    if len(stray):
        raise ValueError(f"edge_index names node {int(stray[0])}; x has {num_nodes} nodes.")
    if weights is not None and (
        weights.shape != edge_index.shape[1:] or not ((weights > 0) & weights.isfinite()).all()
    ):
        raise ValueError(f"edge_weight must be {edge_index.shape[1]} positive numbers, one for each edge.")
    between = edge_index[0] != edge_index[1]
    loops = torch.arange(num_nodes, device=edge_index.device)
    sources, destinations = (torch.cat([loops, ends[between]]) for ends in edge_index)
    adjacency, order = Adjacency.from_edges(destinations, sources, num_nodes, num_nodes)
    if weights is not None:
        weights = weights[between].float()
        weights = torch.cat([weights.new_ones(num_nodes), weights / weights.mean()])[order]
    return Edges(adjacency, pair_keys(sources, destinations)[order], EdgeData(weights))
