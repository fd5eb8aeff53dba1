"""Exact halos: a worker's parts as one graph, whose outside neighbours are columns that other workers fill."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.local import Edges, LocalGraph
from bronx_gnn.partition.decode import Decoder, edge_keys, tensor
from bronx_gnn.partition.shards import damaged


class Merged(NamedTuple):
    graph: LocalGraph
    halo_ids: Tensor
    """The source graph's index of each column past the owned ones."""
    halo_owners: Tensor
    """The rank that owns each of those, in rising order."""


def owner_of(part: int, num_parts: int, workers: int) -> int:
    """Runs of consecutive parts, since METIS numbers parts by repeated halving and so neighbours tend to be close."""
    return part * min(workers, num_parts) // num_parts


def parts_of(rank: int, num_parts: int, workers: int) -> list[int]:
    return [part for part in range(num_parts) if owner_of(part, num_parts, workers) == rank]


def merge(decoder: Decoder, rank: int, workers: int) -> Merged:
    shards = decoder.shards
    parts = parts_of(rank, shards.num_parts, workers)
    nodes = decoder.nodes([("nodes", part) for part in parts])
    try:
        halo_ids, halo_owners = _outside_neighbours(decoder, parts, rank, workers)
        column_ids = torch.cat([nodes.ids, halo_ids])
        column_of = torch.full((shards.manifest.num_nodes,), -1, dtype=torch.int32)
        column_of[column_ids] = torch.arange(len(column_ids), dtype=torch.int32)
        edges = _edges(decoder, parts, column_ids, column_of)
    except IndexError:
        raise damaged(shards.folder, "a node's index is out of range") from None
    return Merged(LocalGraph(nodes, edges, len(nodes), edges.adjacency.num_edges), halo_ids, halo_owners)


def _outside_neighbours(decoder: Decoder, parts: Sequence[int], rank: int, workers: int) -> tuple[Tensor, Tensor]:
    shards = decoder.shards
    owners = torch.tensor([owner_of(part, shards.num_parts, workers) for part in range(shards.num_parts)])
    # Every node that no edge of ours names is left looking like one of our own.
    owner = torch.full((shards.manifest.num_nodes,), rank, dtype=torch.int32)
    for part in parts if workers > 1 else ():
        table = shards.read("edges", part, ["source", "source_part"])
        owner[tensor(table["source"])] = owners.int()[tensor(table["source_part"])]
    ids = torch.nonzero(owner != rank).squeeze(1)
    halo_owners, order = owner[ids].long().sort(stable=True)
    return ids[order], halo_owners


def _edges(decoder: Decoder, parts: Sequence[int], column_ids: Tensor, column_of: Tensor) -> Edges:
    """Filled in a part at a time, so that only one part's tables and temporaries exist at once."""
    manifest = decoder.shards.manifest
    num_edges = sum(manifest.parts[part].edges.rows + manifest.parts[part].nodes.rows for part in parts)
    offsets = [torch.zeros(1, dtype=torch.int64)]
    columns, keys = torch.empty(num_edges, dtype=torch.int32), torch.empty(num_edges, dtype=torch.int64)
    weights = None if manifest.mean_weight is None else torch.empty(num_edges)
    first_row = first_edge = 0
    for part in parts:
        table = decoder.shards.read("edges", part)
        loops = torch.arange(first_row, first_row + manifest.parts[part].nodes.rows)
        sources, rows = column_of[tensor(table["source"])], column_of[tensor(table["destination"])] - first_row
        adjacency, own_weights = decoder.edges(table, sources, rows, loops, len(column_ids))
        here = slice(first_edge, first_edge + adjacency.num_edges)
        offsets.append(adjacency.offsets[1:] + first_edge)
        columns[here] = adjacency.columns
        keys[here] = edge_keys(adjacency, column_ids, column_ids[loops])
        if weights is not None and own_weights is not None:
            weights[here] = own_weights
        first_row, first_edge = first_row + len(loops), here.stop
    return Edges(Adjacency(torch.cat(offsets), columns, len(column_ids)), keys, weights)
