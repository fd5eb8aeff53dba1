"""Cutting a graph that METIS cannot hold: cluster it, let METIS cut the clusters, and refine node by node.

Only arrays over the nodes are in memory. Every function here is a collective call, with one result on any workers.
"""

from pathlib import Path

import numpy as np
from scipy.sparse import coo_array, csr_array

from bronx_gnn import console
from bronx_gnn.distributed.world import World
from bronx_gnn.graph.chunks import row_chunks
from bronx_gnn.graph.rows import Incoming, spans
from bronx_gnn.partition.cut import metis
from bronx_gnn.partition.cut.propagation import Propagation
from bronx_gnn.storage import mapped

METHOD = "pymetis on clusters"
MOST_EDGES_FOR_METIS = 3_000_000
"""Between clusters, before they are made two-way. The weakest ones go."""
FEWEST_EDGES_OF_A_CLUSTER = 4

_CLUSTERS_IN_A_PART = 64
"""At least. With fewer, METIS has too little choice."""
_CLUSTERING_SWEEPS = 4


def cluster(structure: Incoming, parts: int, world: World) -> np.ndarray:
    """Give each node a cluster, counted from 0. `structure` is symmetric."""
    sizes = metis.node_weights(structure.indptr)
    most = int(sizes.sum()) // (parts * _CLUSTERS_IN_A_PART)
    labels = np.arange(len(sizes), dtype=np.int32)
    Propagation(structure, sizes, world, shows=world.leads).run("Clustering", labels, 0, most, _CLUSTERING_SWEEPS)
    is_alone = np.bincount(labels)[labels] == 1
    is_used = np.bincount(labels[~is_alone], minlength=len(labels)) > 0
    clusters = (is_used.cumsum(dtype=np.int32) - 1)[labels]
    alone = np.flatnonzero(is_alone)
    clusters[alone] = is_used.sum() + _packed(structure, alone, labels, sizes[alone], most)
    return clusters


def _packed(structure: Incoming, alone: np.ndarray, labels: np.ndarray, sizes: np.ndarray, most: int) -> np.ndarray:
    """Cluster the nodes that found no cluster, such as a hub's leaves. Those beside one cluster go together."""
    starts = structure.indptr[alone]
    has_edges = structure.indptr[alone + 1] > starts
    beside = np.full(len(alone), -1)
    beside[has_edges] = labels[mapped.take(structure.indices, starts[has_edges])]
    order = beside.argsort(kind="stable")
    loads = sizes[order].cumsum() // max(1, most)
    is_first = (np.diff(beside[order], prepend=-2) != 0) | (np.diff(loads, prepend=-1) != 0)
    packs = np.empty(len(alone), np.int32)
    packs[order] = is_first.cumsum() - 1
    return packs


def cut(structure: Incoming, clusters: np.ndarray, parts: int, world: World, scratch: Path) -> np.ndarray:
    """Give each node a part."""
    sizes = metis.node_weights(structure.indptr)
    loads = np.bincount(clusters, sizes).astype(np.int64)
    strengths = _between_clusters(structure, clusters, loads, world)
    if world.leads:
        console.say(f"METIS cuts {console.count(len(loads), 'cluster')} with {console.count(strengths.nnz, 'edge')}")
    assignment = world.from_leader(lambda: metis.cut_weighted(strengths, loads, parts, scratch))[clusters]
    Propagation(structure, sizes, world, shows=world.leads).refine(assignment, parts)
    return assignment


def _between_clusters(structure: Incoming, clusters: np.ndarray, loads: np.ndarray, world: World) -> csr_array:
    """Count the edges that join each pair of clusters, for each cluster's strongest pairs."""
    members = clusters.argsort(kind="stable")
    firsts = np.pad(np.bincount(clusters).cumsum(), (1, 0))
    allowed = np.maximum(FEWEST_EDGES_OF_A_CLUSTER, loads * (MOST_EDGES_FOR_METIS / loads.sum())).astype(np.int64)
    own = row_chunks(np.pad(loads.cumsum(), (1, 0)), 1 << 23)[world.rank :: world.size]
    found = [np.empty((3, 0), np.int32)]
    with console.progress("Joining clusters", len(own), show=world.leads) as advance:
        for group in own:
            nodes = np.sort(members[firsts[group.start] : firsts[group.stop]])
            rows = structure[nodes]
            ends = (np.repeat(clusters[nodes], np.diff(rows.indptr)), clusters[rows.indices])
            apart = ends[0] != ends[1]
            entries = (np.ones(apart.sum(), np.int32), (ends[0][apart] - group.start, ends[1][apart]))
            counts = coo_array(entries, shape=(group.stop - group.start, len(loads))).tocsr()
            found.append(_strongest(counts, group.start, allowed[group]))
            advance(len(found) - 1, "")
    first, second, strength = np.hstack(world.gather(np.hstack(found)))
    one_way = coo_array((strength, (first, second)), shape=(len(loads), len(loads))).tocsr()
    return one_way.maximum(one_way.T).tocsr()


def _strongest(counts: csr_array, first_row: int, allowed: np.ndarray) -> np.ndarray:
    """Keep as many of each row's largest entries as it is `allowed`, as `[3, edges]` rows, columns and values."""
    entries = counts.tocoo()
    rows = entries.row + first_row
    luck = (rows.astype(np.int64) ^ entries.col) * 2654435761 % 65521
    order = np.lexsort((luck, -entries.data, rows))
    kept = order[spans(counts.indptr[:-1], np.minimum(allowed, np.diff(counts.indptr)))]
    return np.stack([rows[kept], entries.col[kept], entries.data[kept]]).astype(np.int32)
