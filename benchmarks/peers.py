"""What a user would try in BRONX's place: boosted trees, with and without the graph, and a residual GraphSAGE.

Each sees the same features and splits, stops early and is calibrated on the same validation nodes, and may use the
training labels of a node's neighbours where its search finds that better.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import scipy.sparse
import scipy.special
import scipy.stats
import torch
from scipy.sparse import csr_array
from sklearn import metrics as sk
from sklearn.decomposition import TruncatedSVD
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from benchmarks import gcn
from benchmarks.shards import read_whole
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.graph.local import SparseRows
from bronx_gnn.graph.split import TEST, TRAIN
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline.assembly import training_decoder
from bronx_gnn.pipeline.plan.settings import settings_for_shards

Options = dict[str, Any]
TREE_TRIALS = 10
_COMPONENTS = 64
"""Neighbours' means of a bag of words are taken of this many of its singular vectors."""


@dataclass(frozen=True)
class Problem:
    incoming: csr_array
    features: np.ndarray | csr_array
    labels: np.ndarray
    classes: int
    """0 for a number."""
    train: np.ndarray
    choosing: np.ndarray
    test: np.ndarray

    @classmethod
    def of_shards(cls, folder: Path) -> "Problem":
        shards = Shards.open(folder)
        graph = read_whole(shards, with_features=False)
        roles = (graph.split == TRAIN, gcn.choosing_nodes(graph), graph.split == TEST)
        return cls(graph.incoming, features_of(shards), graph.labels, len(graph.classes), *roles)

    @cached_property
    def mean_of_neighbours(self) -> csr_array:
        degrees = np.maximum(np.diff(self.incoming.indptr), 1)
        return csr_array(self.incoming / degrees[:, None], dtype=np.float32)

    @cached_property
    def label_features(self) -> np.ndarray:
        """One-hot classes, or a 1 and the standardised number. All 0 outside the training nodes."""
        if self.classes:
            encoded = np.eye(self.classes)[self.labels]
        else:
            known = self.labels[self.train]
            encoded = np.c_[np.ones(len(self.labels)), (self.labels - known.mean()) / known.std()]
        return np.where(self.train[:, None], encoded, 0).astype(np.float32)

    def score(self, outputs: np.ndarray, among: np.ndarray) -> dict[str, float]:
        """Of logits or of predicted numbers, after a temperature or a spread is fitted to the validation nodes."""
        labels = self.labels[among]
        if labels.ndim == 2:
            return self._score_label_sets(outputs, among)
        if not self.classes:
            spread = np.sqrt(np.mean(np.square(outputs - self.labels)[self.choosing]))
            nll = -scipy.stats.norm.logpdf(labels, outputs[among], spread).mean()
            errors = {"r2": sk.r2_score(labels, outputs[among]), "mae": sk.mean_absolute_error(labels, outputs[among])}
            return errors | {"nll": float(nll)}
        temperature, _ = gcn.scaled(outputs[self.choosing], self.labels[self.choosing])
        logs = scipy.special.log_softmax(outputs[among].astype(float) / temperature, axis=1)
        found = {"accuracy": np.mean(logs.argmax(1) == labels), "nll": -logs[np.arange(len(labels)), labels].mean()}
        if self.classes == 2:
            odds = logs[:, 1] - logs[:, 0]
            found |= {
                "auroc": sk.roc_auc_score(labels, odds),
                "average_precision": sk.average_precision_score(labels, odds),
            }
        return {name: float(value) for name, value in found.items()}

    def _score_label_sets(self, logits: np.ndarray, among: np.ndarray) -> dict[str, float]:
        """Score as BRONX does: after Platt's scaling, at a cutoff of half the best validation micro-F1."""
        known = self.labels[self.choosing]
        scaled = [
            LogisticRegression().fit(own[self.choosing, None], labels).predict_proba(own[:, None])[:, 1]
            for own, labels in zip(logits.T, known.T, strict=True)
        ]
        probabilities = np.column_stack(scaled)
        precision, recall, _ = sk.precision_recall_curve(known.ravel(), probabilities[self.choosing].ravel())
        cutoff = np.max(precision * recall / np.maximum(precision + recall, 1e-9))
        labels, probabilities = self.labels[among], probabilities[among]
        return {
            "micro_f1": float(sk.f1_score(labels, probabilities > cutoff, average="micro")),
            "nll": float(sk.log_loss(labels.ravel(), probabilities.ravel()) * self.classes),
        }


def features_of(shards: Shards) -> np.ndarray | csr_array:
    """Give them as one diffusion would get them."""
    settings = settings_for_shards(SettingsSources(flags={"model.blocks": 0}), shards.manifest)
    decoder = training_decoder(shards, settings)
    nodes = decoder.nodes([("nodes", part) for part in shards.parts])
    rows = nodes[nodes.ids.argsort()].features
    if not isinstance(rows, SparseRows):
        return rows.numpy()
    pattern = rows.pattern
    return csr_array((rows.values, pattern.columns, pattern.offsets), (pattern.num_rows, pattern.num_columns))


def tree_trials(*, with_graph: bool) -> list[Options]:
    """LightGBM's defaults, and then random ones."""
    rng = np.random.default_rng(0)
    trials: list[Options] = [{"learning_rate": 0.1}, {"learning_rate": 0.1}][: 1 + with_graph]
    while len(trials) < TREE_TRIALS:
        trials.append(
            {
                "learning_rate": float(rng.choice([0.03, 0.05, 0.1])),
                "num_leaves": int(rng.choice([7, 15, 31, 63])),
                "min_data_in_leaf": int(rng.choice([5, 20, 50])),
                "feature_fraction": float(rng.choice([0.2, 0.5, 0.8])),
                "lambda_l2": float(rng.choice([0, 1, 10])),
            }
        )
    return [trial | {"graph": with_graph, "labels": with_graph and at % 3 > 0} for at, trial in enumerate(trials)]


def trees(problem: Problem, options: Options, seed: int) -> np.ndarray:
    """LightGBM. With `graph`, it also gets the degree and the neighbours' means over 1 and 2 hops."""
    if problem.labels.ndim == 2:
        each_label = (replace(problem, labels=labels, classes=2) for labels in problem.labels.T)
        return np.column_stack([trees(each, options, seed)[:, 1] for each in each_label])
    options = dict(options)
    features = problem.features
    columns = []
    if options.pop("graph"):
        own = features
        if not isinstance(own, np.ndarray):
            own = TruncatedSVD(_COMPONENTS, random_state=seed).fit_transform(own)
        one_hop = problem.mean_of_neighbours @ own
        columns += [one_hop, problem.mean_of_neighbours @ one_hop, np.diff(problem.incoming.indptr)[:, None]]
    if options.pop("labels"):  # One hop only, since two would lead back to a training node's own label.
        sums = problem.incoming @ problem.label_features
        counts = problem.incoming @ problem.train.astype(np.float32)
        columns += [sums, sums / np.maximum(counts, 1)[:, None]]
    if isinstance(features, np.ndarray):
        table = np.hstack([features, *columns])
    else:
        table = scipy.sparse.csr_matrix(scipy.sparse.hstack([features, *map(csr_array, columns)]), dtype=np.float32)
    objective = {0: "regression", 2: "binary"}.get(problem.classes, "multiclass")
    options |= {"objective": objective, "seed": seed, "verbose": -1, "num_threads": torch.get_num_threads()}
    options |= {"num_class": problem.classes} if problem.classes > 2 else {}
    train, choosing = (
        lightgbm.Dataset(table[rows], problem.labels[rows]) for rows in (problem.train, problem.choosing)
    )
    model = lightgbm.train(options, train, 2000, [choosing], callbacks=[lightgbm.early_stopping(30, verbose=False)])
    outputs = model.predict(table, raw_score=True)
    return np.c_[np.zeros_like(outputs), outputs] if problem.classes == 2 else outputs


SAGE_TRIALS: list[Options] = [
    {"layers": layers, "labels": labels, "dropout": dropout}
    for layers, dropout in ((2, 0.5), (5, 0.2))
    for labels in (False, True)
]


class ResidualSage(nn.Module):
    def __init__(self, features: int, outputs: int, layers: int, dropout: float, width: int = 64) -> None:
        from torch_geometric.nn import SAGEConv

        super().__init__()
        self.encode = nn.Linear(features, width)
        self.encode_labels = nn.Linear(max(2, outputs), width, bias=False)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        # The adjacency holds the weights of the mean, since a sum over it is PyG's quickest path on a CPU.
        self.layers = nn.ModuleList(SAGEConv(width, width, aggr="sum") for _ in range(layers))
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, labels: Tensor, adjacency: Tensor) -> Tensor:
        state = x @ self.encode.weight.T + self.encode.bias + self.encode_labels(labels)
        for norm, layer in zip(self.norms, self.layers, strict=True):
            state = state + self.dropout(nn.functional.gelu(layer(norm(state), adjacency)))
        return self.output(state)


def sage(problem: Problem, options: Options, seed: int, epochs: int = 300, patience: int = 40) -> np.ndarray:
    torch.manual_seed(seed)
    is_sparse = not isinstance(problem.features, np.ndarray)
    x = _sparse(problem.features) if is_sparse else torch.from_numpy(problem.features)
    adjacency = _sparse(problem.mean_of_neighbours)
    label_features = torch.from_numpy(problem.label_features) * options["labels"]
    targets = torch.from_numpy(problem.labels if problem.classes else problem.label_features[:, 1:])
    loss_of = nn.functional.cross_entropy if problem.classes else nn.functional.mse_loss
    known = problem.labels[problem.train]
    model = ResidualSage(x.shape[1], problem.classes or 1, options["layers"], options["dropout"])
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=1e-4 * is_sparse, fused=True)
    train = torch.from_numpy(problem.train)
    best = (math.inf, 0, None)
    for epoch in range(1, epochs + 1):
        shown = train & (torch.rand(len(train)) < 0.5) & options["labels"]
        given = x
        if is_sparse:
            given = torch.sparse_csr_tensor(
                x.crow_indices(), x.col_indices(), nn.functional.dropout(x.values()), x.shape
            )
        outputs = model.train()(given, label_features * shown[:, None], adjacency)
        optimiser.zero_grad()
        loss_of(outputs[train & ~shown], targets[train & ~shown]).backward()
        optimiser.step()
        if epoch % 5:
            continue
        with torch.no_grad():
            found = model.eval()(x, label_features, adjacency).numpy()
        found = found if problem.classes else known.mean() + known.std() * found[:, 0]
        nll = problem.score(found, problem.choosing)["nll"]
        if nll < best[0]:
            best = (nll, epoch, found)
        elif epoch - best[1] >= patience:
            break
    return best[2]


def _sparse(matrix: csr_array) -> Tensor:
    with warnings.catch_warnings(action="ignore"):
        return torch.sparse_csr_tensor(matrix.indptr, matrix.indices, matrix.data, matrix.shape, dtype=torch.float32)


class Peer(NamedTuple):
    fit: Callable[[Problem, Options, int], np.ndarray]
    trials: list[Options]
    read: Callable[[Path], Problem] = Problem.of_shards


PEERS = {
    "Trees": Peer(trees, tree_trials(with_graph=False)),
    "Trees with neighbours": Peer(trees, tree_trials(with_graph=True)),
    "GraphSAGE": Peer(sage, SAGE_TRIALS),
}
