"""Default settings on graphs that are trained in sampled parts, and on the small one that is copied. It resumes."""

from pathlib import Path

import numpy as np

import bronx_gnn
from benchmarks import own_graphs
from benchmarks.own_graphs import Case


def copies_of_tolokers(data: Path, copies: int) -> bronx_gnn.Arrays:
    """Put copies side by side, each with the first split."""
    arrays = np.load(data / "tolokers/tolokers.npz")
    labels = arrays["node_labels"]
    split = np.select([arrays[f"{name}_masks"][0] for name in ("train", "val")], ["train", "val"], "test")
    edges = np.vstack([arrays["edges"] + copy * len(labels) for copy in range(copies)])
    features = np.tile(arrays["node_features"], (copies, 1))
    return bronx_gnn.Arrays(edges.T, features, np.tile(labels, copies), np.tile(split, copies))


def wordnet(data: Path) -> bronx_gnn.Tables:
    folder = data / "wordnet"
    options = {"label": "field", "split": "split", "text": "gloss"}
    return bronx_gnn.Tables(folder / "edges.parquet", folder / "nodes.parquet", **options)


CASES = {
    "one-tolokers": Case("auroc", lambda data: copies_of_tolokers(data, 1), contenders=("BRONX",), is_cut=True),
    "six-tolokers": Case("auroc", lambda data: copies_of_tolokers(data, 6), contenders=("BRONX",), is_cut=True),
    "wordnet": Case("accuracy", wordnet, contenders=("BRONX",), is_cut=True),
}

if __name__ == "__main__":
    own_graphs.main(CASES, {}, __doc__)
