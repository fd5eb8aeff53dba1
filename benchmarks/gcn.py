"""The peer for accuracy and uncertainty: a 2-layer GCN from PyG, on the same graph and the same nodes.

Its weights are chosen by validation NLL after scaling, as BRONX's are, and it gets the best of a few settings.
"""

import warnings
from pathlib import Path

import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.special
import torch
from torch import Tensor, nn

from benchmarks.shards import ByNode, read_whole
from bronx_gnn.config.schema import Eval
from bronx_gnn.graph.local import Examples
from bronx_gnn.graph.split import TRAIN
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.tasks.calibration import validation_roles

SETTINGS = ((True, 5e-4), (False, 5e-4), (False, 1e-2))
"""Whether sparse rows are divided by their sum, and the weight decay."""


def choosing_nodes(graph: ByNode) -> np.ndarray:
    own = graph.examples
    keys, split = torch.from_numpy(own.keys), torch.from_numpy(own.split)
    examples = Examples(torch.from_numpy(own.nodes), keys, keys, torch.from_numpy(own.labels), split, keys, keys)
    is_choosing = np.zeros(graph.num_nodes, bool)
    is_choosing[own.nodes[:, 0]] = validation_roles(examples, Eval().conformal_share)[0].numpy()
    return is_choosing


def scaled(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The best temperature, and its NLL."""

    def nll(log_temperature: float) -> float:
        logs = scipy.special.log_softmax(logits / np.exp(log_temperature), axis=1)
        return -logs[np.arange(len(labels)), labels].mean()

    best = scipy.optimize.minimize_scalar(nll, bounds=(-4, 4), method="bounded")
    return float(np.exp(best.x)), float(best.fun)


def csr(matrix: scipy.sparse.csr_array) -> Tensor:
    with warnings.catch_warnings(action="ignore"):
        return torch.sparse_csr_tensor(matrix.indptr, matrix.indices, matrix.data.astype(np.float32), matrix.shape)


class Product(torch.autograd.Function):
    """torch's own backward pass would transpose the sparse matrix at every step."""

    @staticmethod
    def forward(ctx, dense, matrix, transposed):
        ctx.transposed = transposed
        return matrix @ dense

    @staticmethod
    def backward(ctx, grad):
        return ctx.transposed @ grad, None, None


def train(graph: ByNode, seed: int, by_row: bool, decay: float, epochs: int = 400) -> tuple[float, np.ndarray]:
    """The validation NLL, and the logits divided by the temperature."""
    from torch_geometric.nn import GCNConv

    class Layer(GCNConv):
        def message_and_aggregate(self, adj_t: Tensor, x: Tensor) -> Tensor:
            return Product.apply(x, adj_t, adj_t)

    torch.manual_seed(seed)
    linked = graph.incoming.astype(np.float32) + scipy.sparse.eye_array(graph.num_nodes, dtype=np.float32)
    root = scipy.sparse.diags_array(linked.sum(axis=1) ** -0.5)
    adjacency, features = csr((root @ linked @ root).tocsr()), scipy.sparse.csr_array(graph.features)
    if by_row and not isinstance(graph.features, np.ndarray):
        features = (scipy.sparse.diags_array(1 / np.maximum(abs(features).sum(axis=1), 1e-9)) @ features).tocsr()
    first, second = Layer(features.shape[1], 64, normalize=False), Layer(64, len(graph.classes), normalize=False)
    optimiser = torch.optim.Adam([*first.parameters(), *second.parameters()], 0.01, weight_decay=decay, fused=True)
    rng, labels, choosing = np.random.default_rng(seed), torch.from_numpy(graph.labels), choosing_nodes(graph)

    def logits(rate: float) -> Tensor:
        dropped = features.copy()
        dropped.data *= (rng.random(dropped.nnz, np.float32) >= rate) / np.float32(1 - rate)
        encoded = Product.apply(first.lin.weight.T.contiguous(), csr(dropped), csr(dropped.T.tocsr()))
        hidden = first.propagate(adjacency, x=encoded, edge_weight=None) + first.bias
        return second(nn.functional.dropout(hidden.relu(), rate), adjacency)

    best, trains = (np.inf, 0, np.empty(0)), graph.split == TRAIN
    for epoch in range(1, epochs + 1):
        if epoch - best[1] > 100:
            break
        optimiser.zero_grad()
        nn.functional.cross_entropy(logits(0.5)[trains], labels[trains]).backward()
        optimiser.step()
        if epoch % 10 == 0:
            found = logits(0.0).detach().double().numpy()
            temperature, nll = scaled(found[choosing], graph.labels[choosing])
            best = (nll, epoch, found / temperature) if nll < best[0] else best
    return best[0], best[2]


def logits_for(shards: Path, seed: int, out: Path, choice: Path) -> np.ndarray:
    """Kept in `out`. The settings are chosen once, and kept in `choice`."""
    if not out.exists():
        graph, tried = read_whole(Shards.open(shards)), {}
        if not choice.exists():
            tried = {at: train(graph, seed, *settings) for at, settings in enumerate(SETTINGS)}
            choice.write_text(str(min(tried, key=lambda at: tried[at][0])))
        chosen = int(choice.read_text())
        np.save(out, (tried.get(chosen) or train(graph, seed, *SETTINGS[chosen]))[1])
    return np.load(out)
