"""The usual ways to train on a large graph: DGL's neighbour-sampled GraphSAGE, and Cluster-GCN from PyG's layers."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from bronx_gnn.datasets.dataset import Dataset
from bronx_gnn.graph.split import TRAIN

WIDTH = 128
FAN_OUTS = (15, 10, 5)
BATCH = 1024
PARTS = 32
PARTS_PER_STEP = 4


class Peer(NamedTuple):
    epoch: Callable[[], None]
    logits: Callable[[], Tensor]
    """Of all nodes, on the whole graph."""


def layer_widths(graph: Dataset) -> list[tuple[int, int]]:
    return list(itertools.pairwise((graph.features.shape[1], WIDTH, WIDTH, len(graph.classes))))


def graphsage(graph: Dataset, rate: float = 1e-3) -> Peer:
    import dgl

    edges = graph.incoming.tocoo()
    structure = dgl.graph((edges.col, edges.row), num_nodes=graph.num_nodes).long().formats("csc")
    features = torch.from_numpy(graph.features)
    labels = torch.from_numpy(graph.labels)
    seeds = torch.from_numpy(np.flatnonzero(graph.split == TRAIN))
    sampler = dgl.dataloading.NeighborSampler(list(FAN_OUTS))
    layers = nn.ModuleList(dgl.nn.SAGEConv(*widths, "mean") for widths in layer_widths(graph))
    optimiser = torch.optim.Adam(layers.parameters(), lr=rate, fused=True)

    def forward(blocks: list[dgl.DGLGraph], state: Tensor) -> Tensor:
        for depth, (layer, block) in enumerate(zip(layers, blocks, strict=True)):
            state = layer(block, state.relu() if depth else state)
        return state

    def epoch() -> None:
        # Sampled in this process, with all its threads: loader processes would only compete for the same cores.
        for batch in seeds[torch.randperm(len(seeds))].split(BATCH):
            inputs, _, blocks = sampler.sample_blocks(structure, batch)
            optimiser.zero_grad()
            nn.functional.cross_entropy(forward(blocks, features.index_select(0, inputs)), labels[batch]).backward()
            optimiser.step()

    return Peer(epoch, lambda: forward([structure] * len(layers), features))


def cluster_gcn(graph: Dataset, assignment: np.ndarray, rate: float = 1e-3) -> Peer:
    """On our METIS parts, since PyG's own `ClusterData` needs a compiled extension to reach METIS."""
    from torch_geometric.nn import SAGEConv

    incoming = graph.incoming.astype(np.float32)
    features = torch.from_numpy(graph.features)
    labels = torch.from_numpy(np.where(graph.split == TRAIN, graph.labels, -100))
    layers = nn.ModuleList(SAGEConv(*widths) for widths in layer_widths(graph))
    optimiser = torch.optim.Adam(layers.parameters(), lr=rate, fused=True)

    def forward(among: csr_array, state: Tensor) -> Tensor:
        adjacency = torch.sparse_csr_tensor(among.indptr, among.indices, among.data, among.shape)
        for depth, layer in enumerate(layers):
            state = layer(state.relu() if depth else state, adjacency)
        return state

    def epoch() -> None:
        for parts in torch.randperm(PARTS).view(-1, PARTS_PER_STEP).numpy():
            nodes = np.flatnonzero(np.isin(assignment, parts))
            optimiser.zero_grad()
            nn.functional.cross_entropy(forward(incoming[nodes][:, nodes], features[nodes]), labels[nodes]).backward()
            optimiser.step()

    return Peer(epoch, lambda: forward(incoming, features))
