"""Exact halos: a worker's parts as one graph, whose outside neighbours are columns that other workers fill."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bronx_gnn import console
from bronx_gnn.distributed.halo import HaloExchange
from bronx_gnn.distributed.world import World
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.arrow import tensor
from bronx_gnn.graph.halo import with_halo
from bronx_gnn.graph.local import EdgeData, Examples, LocalGraph, Nodes, SparseRows
from bronx_gnn.partition.read.decode import Decoder, keyed_edges
from bronx_gnn.partition.read.shards import Shards, damaged
from bronx_gnn.storage import mapped


def exact_graph(decoder: Decoder, world: World, *, to_disk: bool = False) -> tuple[LocalGraph, HaloExchange | None]:
    """Load this worker's share of the whole graph, on the host, and the exchange that completes it. A collective call.

    With `to_disk`, its features and edges lie in the scratch folder.
    """
    shards = decoder.shards
    parts = shards.own_parts(world)
    with world.checking():
        files = [("nodes", part) for part in parts]
        nodes = _nodes_to_disk(decoder, parts) if to_disk and parts else decoder.nodes(files)
        try:
            halo_ids, halo_owners = _outside_neighbours(shards, parts, world)
            column_of = torch.full((shards.manifest.num_nodes,), -1, dtype=torch.int32)
            column_of[torch.cat([nodes.ids, halo_ids])] = torch.arange(len(nodes) + len(halo_ids), dtype=torch.int32)
            adjacency, data = _edges(decoder, parts, column_of, len(nodes) + len(halo_ids), to_disk)
            pieces = (decoder.read_examples(some) for some in [[part] for part in parts] or [[]])
            examples = Examples.joined([decoder.examples(table, column_of.__getitem__) for table in pieces])
        except IndexError:
            raise damaged(shards.folder, "a node's index is out of range") from None
    halo = None
    if world.size > 1:
        ids = (each.to(world.device) for each in (nodes.ids, halo_ids, halo_owners))
        # A group of its own: DDP's exchanges run in the background, and would interleave differently on each rank.
        halo = HaloExchange(*ids, num_edges=adjacency.num_edges, group=world.new_group())
    column_keys = with_halo(nodes.keys.to(world.device), halo).cpu()
    edges = keyed_edges(adjacency, data, column_keys)
    halo_keys = None if halo is None else column_keys[len(nodes) :].clone()
    return LocalGraph(nodes, edges, examples, len(nodes), adjacency.num_edges, halo_keys=halo_keys), halo


def _nodes_to_disk(decoder: Decoder, parts: Sequence[int]) -> Nodes:
    values = mapped.SpillFile()
    columns = mapped.SpillFile()
    lengths = []
    pieces = []
    for part in console.counting("Loading part", parts, total=len(parts), show=parts[0] == 0):
        nodes = decoder.nodes([("nodes", part)])
        features = nodes.features
        if isinstance(features, SparseRows):
            values.append(features.values.numpy())
            columns.append(features.pattern.columns.numpy())
            lengths.append(features.pattern.offsets.diff())
        elif features is not None:
            values.append(features.numpy())
        pieces.append(replace(nodes, features=None))
    if isinstance(features, SparseRows):
        offsets = torch.nn.functional.pad(torch.cat(lengths).cumsum(0), (1, 0))
        pattern = Adjacency(offsets, torch.from_numpy(columns.finish()), features.pattern.num_columns)
        features = SparseRows(pattern, torch.from_numpy(values.finish()))
    elif features is not None:
        features = torch.from_numpy(values.finish())
    return replace(on_disk.MappedNodes.joined(pieces), features=features)


def _outside_neighbours(shards: Shards, parts: Sequence[int], world: World) -> tuple[Tensor, Tensor]:
    """Give the nodes of other workers that our edges or examples name, and their owners, sorted by owner."""
    owners = torch.tensor([shards.owner_of(part, world.size) for part in range(len(shards.manifest.parts))])
    # Every node that no edge of ours names is left looking like one of our own.
    owner = torch.full((shards.manifest.num_nodes,), world.rank, dtype=torch.int32)
    for part in parts if world.size > 1 else ():
        for table, name in (("edges", "source"), ("examples", "partner")):
            if name in shards.manifest.columns[table]:
                indices, their_parts = map(tensor, shards.read(table, part, [name, f"{name}_part"]).columns)
                owner[indices] = owners.int()[their_parts]
    ids = torch.nonzero(owner != world.rank).squeeze(1)
    halo_owners, order = owner[ids].long().sort(stable=True)
    return ids[order], halo_owners


def _edges(
    decoder: Decoder, parts: Sequence[int], column_of: Tensor, num_columns: int, to_disk: bool
) -> tuple[Adjacency, EdgeData]:
    """Fill in the edges and their data a part at a time, so that only one part's temporaries exist at once."""
    manifest = decoder.shards.manifest
    num_edges = sum(manifest.parts[part].edges.rows + manifest.parts[part].nodes.rows for part in parts)
    offsets = [torch.zeros(1, dtype=torch.int64)]
    allocate: Any = on_disk.empty if to_disk else torch.empty
    columns = allocate((num_edges,), dtype=torch.int32)
    nothing = decoder.no_edge_data()
    data = {name: allocate((num_edges, *each.shape[1:]), dtype=each.dtype) for name, each in nothing.tensors.items()}
    first_row = first_edge = 0
    for part in parts:
        table = decoder.read_edges("edges", part)
        loops = torch.arange(first_row, first_row + manifest.parts[part].nodes.rows)
        sources = column_of[tensor(table["source"])]
        rows = column_of[tensor(table["destination"])] - first_row
        adjacency, own_data = decoder.edges(table, sources, rows, loops, num_columns)
        here = slice(first_edge, first_edge + adjacency.num_edges)
        offsets.append(adjacency.offsets[1:] + first_edge)
        columns[here] = adjacency.columns
        for name, values in own_data.tensors.items():
            data[name][here] = values
        first_row += len(loops)
        first_edge = here.stop
        on_disk.release()
    adjacency = (on_disk.MappedAdjacency if to_disk else Adjacency)(torch.cat(offsets), columns, num_columns)
    return adjacency, nothing.with_tensors(data)
