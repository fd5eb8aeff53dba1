"""Default settings on graphs that are trained in sampled parts, and on small ones of the same kind. It resumes."""

from pathlib import Path

import numpy as np

import bronx_gnn
from benchmarks import own_graphs
from benchmarks.own_graphs import Case
from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import sources


def copies_of_tolokers(data: Path, copies: int) -> bronx_gnn.Arrays:
    """Put copies side by side, each with the first split."""
    arrays = np.load(data / "tolokers/tolokers.npz")
    labels = arrays["node_labels"]
    split = np.select([arrays[f"{name}_masks"][0] for name in ("train", "val")], ["train", "val"], "test")
    edges = np.vstack([arrays["edges"] + copy * len(labels) for copy in range(copies)])
    features = np.tile(arrays["node_features"], (copies, 1))
    return bronx_gnn.Arrays(edges.T, features, np.tile(labels, copies), np.tile(split, copies))


def minesweeper(side: int) -> bronx_gnn.Arrays:
    """Generate a grid as Platonov et al. describe theirs. Half of the cells show their count of neighbouring mines."""
    rng = np.random.default_rng(0)
    cells = np.arange(side * side).reshape(side, side)
    shifted = [(np.s_[:, 1:], np.s_[:, :-1]), (np.s_[1:], np.s_[:-1])]
    shifted += [(np.s_[1:, 1:], np.s_[:-1, :-1]), (np.s_[1:, :-1], np.s_[:-1, 1:])]
    edges = np.hstack([[cells[one].ravel(), cells[other].ravel()] for one, other in shifted])
    is_mine = rng.random(cells.size) < 0.2
    counts = np.bincount(edges.ravel(), is_mine[edges[::-1]].ravel()).astype(int)
    shown = np.where(rng.random(cells.size) < 0.5, np.minimum(counts, 5), 6)
    split = rng.choice(["train", "val", "test"], cells.size, p=[0.5, 0.25, 0.25])
    return bronx_gnn.Arrays(edges, np.eye(7, dtype=np.float32)[shown], is_mine, split)


def wordnet(data: Path) -> bronx_gnn.Tables:
    folder = data / "wordnet"
    options = {"label": "field", "split": "split", "text": "gloss"}
    return bronx_gnn.Tables(folder / "edges.parquet", folder / "nodes.parquet", **options)


def with_many_labels(name: str) -> bronx_gnn.Arrays:
    """Divide a named graph's nodes 60/20/20."""
    graph = sources.load(Data(source=name))
    split = np.random.default_rng(0).choice(["train", "val", "test"], graph.num_nodes, p=[0.6, 0.2, 0.2])
    return bronx_gnn.Arrays(np.stack(graph.incoming.nonzero()), graph.features, graph.labels, split)


CASES = {
    "arxiv": Case("accuracy", lambda _: "ogbn-arxiv", {"data.features": "none"}, contenders=("BRONX",), is_cut=True),
    "coauthor-cs": Case("accuracy", lambda _: with_many_labels("coauthor-cs"), contenders=("BRONX",), is_cut=True),
    "pubmed": Case("accuracy", lambda _: with_many_labels("pubmed"), contenders=("BRONX",), is_cut=True),
    "one-tolokers": Case("auroc", lambda data: copies_of_tolokers(data, 1), contenders=("BRONX",), is_cut=True),
    "six-tolokers": Case("auroc", lambda data: copies_of_tolokers(data, 6), contenders=("BRONX",), is_cut=True),
    "small-grid": Case("auroc", lambda _: minesweeper(100), contenders=("BRONX",), is_cut=True),
    "large-grid": Case("auroc", lambda _: minesweeper(870), contenders=("BRONX",), is_cut=True),
    "wordnet": Case("accuracy", wordnet, contenders=("BRONX",), is_cut=True),
}

if __name__ == "__main__":
    own_graphs.main(CASES, {}, __doc__)
