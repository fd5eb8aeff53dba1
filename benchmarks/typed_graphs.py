"""Default settings on graphs with kinds, relations and edge attributes. It resumes.

The trees get each node's own columns, the summaries of its edges, and its neighbours' means of both in each relation.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.sparse import csr_array

import bronx_gnn
from benchmarks import own_graphs, peers
from benchmarks.own_graphs import Case
from benchmarks.peers import Peer, Problem
from benchmarks.shards import read_whole
from bronx_gnn.partition.read.shards import Shards


def _hgb(name: str, label: str, data: Path) -> bronx_gnn.Tables:
    folder = data / name
    nodes = {file.stem: file for file in sorted(folder.glob("*.parquet")) if file.stem != "edges"}
    features = {file.stem: file for file in sorted(folder.glob("*.npz"))}
    options = {"label": label, "split": "split", "edge_type": "type"}
    return bronx_gnn.Tables(folder / "edges.parquet", nodes, features=features, **options)


def _payments(data: Path) -> bronx_gnn.Tables:
    """The accounts are split by when they opened, and each sees all edges. `benchmarks.timed` has the task in time."""
    folder = data / "payments"
    nodes = {kind: pd.read_csv(folder / f"{kind}s.csv.gz") for kind in ("account", "device", "merchant")}
    opened = nodes["account"].pop("opened_at")
    nodes["account"]["split"] = np.select([opened < "2026-04-21", opened < "2026-05-21"], ["train", "val"], "test")
    return bronx_gnn.Tables(
        folder / "transactions.csv.gz",
        nodes,
        label="fraud",
        text="note",
        edge_type="type",
        edge_features="amount",
        split="split",
    )


def _bitcoin(data: Path, **options: str) -> bronx_gnn.Tables:
    folder = data / "bitcoin-otc"
    return bronx_gnn.Tables(folder / "otc_network.csv", folder / "otc_gt.csv", label="2", **options)


_WITH_TREES = ("BRONX", "Trees by relation")
_COMMON = 0.01
"""Neighbours' means are taken of the features that this share of the nodes has."""
_ADDING = {"data.unknown_nodes": "add"}
CASES = {
    "hgb-dblp": Case(
        "accuracy",
        partial(_hgb, "hgb-dblp", "label"),
        contenders=_WITH_TREES,
    ),
    "hgb-imdb": Case(
        "micro_f1",
        partial(_hgb, "hgb-imdb", "labels"),
        {"data.task": "multilabel"},
        contenders=_WITH_TREES,
    ),
    "payments": Case("average_precision", _payments, contenders=_WITH_TREES),
    "bitcoin-otc": Case("auroc", _bitcoin, _ADDING, ("BRONX",)),
    "bitcoin-otc-rated": Case("auroc", partial(_bitcoin, edge_features="3"), _ADDING, _WITH_TREES),
}


def by_relation(folder: Path) -> Problem:
    shards = Shards.open(folder)
    graph = read_whole(shards, with_features=False)
    whole = Problem.of_shards(folder)
    features = csr_array(whole.features)
    common = features[:, np.bincount(features.indices, minlength=features.shape[1]) > _COMMON * features.shape[0]]
    edges = graph.incoming.tocoo()
    blocks = [features]
    for relation in range(len(graph.schema.relations)):
        own = graph.edge_values["relation"] == relation
        sums = csr_array((np.ones(own.sum()), (edges.row[own], edges.col[own])), edges.shape)
        blocks.append((sums @ common) / np.maximum(sums.sum(axis=1), 1)[:, None])
    return replace(whole, features=scipy.sparse.hstack(blocks, format="csr"))


if __name__ == "__main__":
    trees = Peer(peers.trees, peers.tree_trials(with_graph=False), by_relation)
    own_graphs.main(CASES, {"Trees by relation": trees}, __doc__)
