"""Cluster-GCN, neighbour-sampled GraphSAGE and SIGN. Each yields its validation nodes' logits after every epoch."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from benchmarks.gcn import csr
from benchmarks.peers import Options, Problem

WIDTH = 64
BATCH = 1024
FAN_OUTS = (15, 10)
STEPS_OVER_PARTS = 16
Rows = np.ndarray | csr_array


class Encoder(nn.Module):
    """A linear map of dense rows, or of words with dropout."""

    def __init__(self, features: int, dropout: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(features, WIDTH)))
        self.dropout = nn.Dropout(dropout)

    def forward(self, rows: Rows) -> Tensor:
        if isinstance(rows, np.ndarray):
            return torch.from_numpy(rows) @ self.weight
        columns, offsets = (torch.from_numpy(each).long() for each in (rows.indices, rows.indptr))
        values = self.dropout(torch.from_numpy(rows.data))
        return nn.functional.embedding_bag(columns, self.weight, offsets[:-1], mode="sum", per_sample_weights=values)


class Sage(nn.Module):
    """Residual layers. A layer's rows lead its columns."""

    def __init__(self, problem: Problem, dropout: float) -> None:
        from torch_geometric.nn import SAGEConv

        super().__init__()
        self.encoder = Encoder(problem.features.shape[1], dropout)
        self.of_labels = nn.Linear(problem.classes, WIDTH)
        self.layers = nn.ModuleList(SAGEConv(WIDTH, WIDTH, aggr="sum") for _ in FAN_OUTS)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(WIDTH, problem.classes)

    def forward(self, rows: Rows, labels: np.ndarray, means: list[Tensor]) -> Tensor:
        state = self.encoder(rows) + self.of_labels(torch.from_numpy(labels))
        for layer, mean in zip(self.layers, means, strict=True):
            own = state[: mean.shape[0]]
            state = own + self.dropout(layer((state, own), mean).relu())
        return self.output(state)


def _mean_over(adjacency: csr_array) -> Tensor:
    lengths = np.diff(adjacency.indptr)
    shares = np.repeat(1 / np.maximum(lengths, 1).astype(np.float32), lengths)
    return csr(csr_array((shares, adjacency.indices, adjacency.indptr), adjacency.shape))


def _optimiser(model: nn.Module, options: Options) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr=options["rate"], weight_decay=options["decay"], fused=True)


def _learn(optimiser: torch.optim.Optimizer, logits: Tensor, labels: np.ndarray) -> None:
    optimiser.zero_grad()
    nn.functional.cross_entropy(logits, torch.from_numpy(labels)).backward()
    optimiser.step()


def _batches(problem: Problem, rng: np.random.Generator) -> list[np.ndarray]:
    order = rng.permutation(np.flatnonzero(problem.train))
    return np.array_split(order, -(-len(order) // BATCH))


@torch.no_grad()
def _on_the_whole_graph(model: Sage, problem: Problem, labels: np.ndarray, mean: Tensor) -> np.ndarray:
    logits = model.eval()(problem.features, labels, [mean] * len(FAN_OUTS)).numpy()[problem.choosing]
    model.train()
    return logits


def cluster_gcn(problem: Problem, parts: list[np.ndarray], options: Options) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    model = Sage(problem, options["dropout"])
    optimiser = _optimiser(model, options)
    known = problem.label_features * options["labels"]
    whole = _mean_over(problem.incoming)
    while True:
        for some in np.array_split(rng.permutation(len(parts)), min(STEPS_OVER_PARTS, len(parts))):
            nodes = np.concatenate([parts[part] for part in some])
            is_shown = (rng.random(len(nodes)) < 0.5) & options["labels"]
            mean = _mean_over(problem.incoming[nodes][:, nodes])
            logits = model(problem.features[nodes], known[nodes] * is_shown[:, None], [mean] * len(FAN_OUTS))
            asked = problem.train[nodes] & ~is_shown
            _learn(optimiser, logits[asked], problem.labels[nodes][asked])
        yield _on_the_whole_graph(model, problem, known * np.float32(0.5), whole)


def graphsage(problem: Problem, _: list[np.ndarray], options: Options) -> Iterator[np.ndarray]:
    import dgl

    rng = np.random.default_rng(0)
    edges = problem.incoming.tocoo()
    structure = dgl.graph((edges.col, edges.row), num_nodes=edges.shape[0]).long().formats("csc")
    sampler = dgl.dataloading.NeighborSampler(list(FAN_OUTS))
    model = Sage(problem, options["dropout"])
    optimiser = _optimiser(model, options)
    known = problem.label_features * options["labels"]
    whole = _mean_over(problem.incoming)
    while True:
        for batch in _batches(problem, rng):
            nodes, _, blocks = sampler.sample_blocks(structure, torch.from_numpy(batch))
            means = []
            for block in blocks:
                offsets, columns, _ = (each.numpy() for each in block.adj_tensors("csc"))
                shape = (block.num_dst_nodes(), block.num_src_nodes())
                means.append(_mean_over(csr_array((columns, columns, offsets), shape)))
            labels = known[nodes.numpy()]
            labels[: len(batch)] = 0
            _learn(optimiser, model(problem.features[nodes.numpy()], labels, means), problem.labels[batch])
        # Only training nodes have a label to hide, and none of them is validated.
        yield _on_the_whole_graph(model, problem, known, whole)


def sign(problem: Problem, _: list[np.ndarray], options: Options) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    hops = [problem.features]
    for _hop in FAN_OUTS:
        hops.append(problem.mean_of_neighbours @ hops[-1])
    if options["labels"]:  # One hop only, since two would lead back to a training node's own label.
        hops.append(problem.mean_of_neighbours @ problem.label_features)
    encoders = nn.ModuleList(Encoder(each.shape[1], options["dropout"]) for each in hops)
    hidden = nn.Linear(WIDTH * len(hops), WIDTH)
    drop = nn.Dropout(options["dropout"])
    head = nn.Sequential(nn.PReLU(), drop, hidden, nn.PReLU(), nn.Linear(WIDTH, problem.classes))
    model = nn.ModuleList([encoders, head])
    optimiser = _optimiser(model, options)
    # Far hops of a few hundred words are nearly dense.
    hops = [
        each.toarray() if scipy.sparse.issparse(each) and each.nnz > np.prod(each.shape) / 4 else each for each in hops
    ]
    validating = [each[problem.choosing] for each in hops]

    def logits(rows: list[Rows]) -> Tensor:
        return head(torch.cat([encoder(each) for encoder, each in zip(encoders, rows, strict=True)], dim=1))

    while True:
        model.train()
        for batch in _batches(problem, rng):
            _learn(optimiser, logits([each[batch] for each in hops]), problem.labels[batch])
        model.eval()
        with torch.no_grad():
            found = logits(validating).numpy()
        yield found


PEERS = {"Cluster-GCN": cluster_gcn, "GraphSAGE": graphsage, "SIGN": sign}
