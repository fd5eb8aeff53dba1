"""Default settings on graphs with kinds, relations, edge attributes and edge times. It resumes.

The trees get each node's own columns, the summaries of its edges, and its neighbours' means of both in each relation.
Under `--edge-time`, each split's rows come from the graph as it was at that split's cut-off.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

import bronx_gnn
from benchmarks import own_graphs, peers
from benchmarks.own_graphs import Case
from benchmarks.peers import Peer, Problem
from bronx_gnn.graph.split import SPLITS
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.partition.read.whole import read_whole


def _hgb(name: str, label: str, data: Path) -> bronx_gnn.Tables:
    folder = data / name
    nodes = {file.stem: file for file in sorted(folder.glob("*.parquet")) if file.stem != "edges"}
    features = {file.stem: file for file in sorted(folder.glob("*.npz"))}
    options = {"label": label, "split": "split", "edge_type": "type"}
    return bronx_gnn.Tables(folder / "edges.parquet", nodes, features=features, **options)


def _payments(data: Path, edge_time: str | None = None) -> bronx_gnn.Tables:
    folder = data / "payments"
    return bronx_gnn.Tables(
        folder / "transactions.csv.gz",
        {kind: folder / f"{kind}s.csv.gz" for kind in ("account", "device", "merchant")},
        label="fraud",
        text="note",
        edge_type="type",
        edge_features="amount",
        edge_time=edge_time,
        time="opened_at",
        val_from="2026-04-21",
        test_from="2026-05-21",
    )


def _bitcoin(data: Path, **options: str) -> bronx_gnn.Tables:
    folder = data / "bitcoin-otc"
    return bronx_gnn.Tables(folder / "otc_network.csv", folder / "otc_gt.csv", label="2", **options)


_WITH_TREES = ("BRONX", "Trees by relation")
_COMMON = 0.01
"""Neighbours' means are taken of the features that this share of the nodes has."""
_ADDING = {"data.unknown_nodes": "add"}
_FEW_LABELS_TUNED = {"data.label_input": 0.5, "train.weight_decay": 1e-3}
_IMDB_TUNED = {"model.blocks": 3, "model.block_time": 4.0, "model.norm": "batch", "model.members": 5}
_PAYMENTS_TUNED = {
    "model.input_dropout": 0.2,
    "model.bins": 6,
    "model.edge_channels": 2,
    "model.members": 5,
    "train.weight_decay": 1e-3,
}
CASES = {
    "hgb-dblp": Case(
        "accuracy",
        partial(_hgb, "hgb-dblp", "label"),
        contenders=tuple(own_graphs.OURS),
        tuned=_FEW_LABELS_TUNED | {"model.width": 64},
    ),
    "hgb-imdb": Case(
        "micro_f1",
        partial(_hgb, "hgb-imdb", "labels"),
        {"data.task": "multilabel"},
        contenders=("BRONX",),
        tuned=_FEW_LABELS_TUNED | _IMDB_TUNED,
    ),
    "payments": Case("average_precision", _payments, contenders=_WITH_TREES, tuned=_PAYMENTS_TUNED),
    "payments-in-time": Case("average_precision", partial(_payments, edge_time="timestamp"), contenders=_WITH_TREES),
    "bitcoin-otc": Case("auroc", _bitcoin, _ADDING, ("BRONX",)),
    "bitcoin-otc-rated": Case("auroc", partial(_bitcoin, edge_features="3"), _ADDING, ("BRONX",)),
}


def by_relation(folder: Path) -> Problem:
    """With a row of features for each node in a split."""
    shards = Shards.open(folder)
    splits = read_whole(shards, with_features=False).split
    rows = [np.flatnonzero(splits == code) for code in range(len(SPLITS))]
    trained = csr_array(peers.features_of(shards, "train"))
    is_common = np.bincount(trained.indices, minlength=trained.shape[1]) > _COMMON * trained.shape[0]
    tables = [_hand_made(shards, split, is_common)[own] for split, own in zip(SPLITS, rows, strict=True)]
    chosen = np.concatenate(rows)
    whole = Problem.of_shards(folder)
    return replace(
        whole,
        features=scipy.sparse.vstack(tables, format="csr"),
        **{name: getattr(whole, name)[chosen] for name in ("labels", "train", "choosing", "test")},
    )


def _hand_made(shards: Shards, split: str, is_common: np.ndarray) -> csr_array:
    features = csr_array(peers.features_of(shards, split))
    graph = read_whole(shards.seen_by(split), with_features=False)
    edges = graph.types.edges
    blocks = [features]
    for relation in range(len(graph.schema.relations)):
        own = edges.relations == relation
        sums = csr_array((np.ones(own.sum()), (edges.destinations[own], edges.sources[own])), graph.incoming.shape)
        blocks.append((sums @ features[:, is_common]) / np.maximum(sums.sum(axis=1), 1)[:, None])
    return scipy.sparse.hstack(blocks, format="csr")


if __name__ == "__main__":
    trees = Peer(peers.trees, peers.tree_trials(with_graph=False), by_relation)
    own_graphs.main(CASES, {"Trees by relation": trees}, __doc__)
