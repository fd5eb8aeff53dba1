"""The graphs of `large`, each as the words that name it on the command line. Files are written when first asked for."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import sources
from bronx_gnn.datasets.dataset import Dataset
from bronx_gnn.datasets.download import data_folder
from bronx_gnn.datasets.generated import generate

FOLDER = Path("runs/large").absolute()
_SPLITS = np.array(["train", "val", "test"])


class Graph(NamedTuple):
    edges: np.ndarray
    """`[2, edges]`"""
    features: np.ndarray | scipy.sparse.csr_array
    labels: np.ndarray
    split: np.ndarray


def copies_of_tolokers(copies: int) -> Graph:
    """Put copies side by side, each with the first split."""
    arrays = np.load(data_folder() / "tolokers/tolokers.npz")
    labels = arrays["node_labels"]
    split = np.select([arrays[f"{name}_masks"][0] for name in ("train", "val")], ["train", "val"], "test")
    edges = np.vstack([arrays["edges"] + copy * len(labels) for copy in range(copies)])
    features = np.tile(arrays["node_features"], (copies, 1))
    return Graph(edges.T, features, np.tile(labels, copies), np.tile(split, copies))


def minesweeper(side: int) -> Graph:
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
    return Graph(edges, np.eye(7, dtype=np.float32)[shown], is_mine, split)


def divided(graph: Dataset, shares: tuple[float, float, float]) -> Graph:
    split = np.random.default_rng(0).choice(_SPLITS, graph.num_nodes, p=shares)
    return Graph(np.stack(scipy.sparse.triu(graph.incoming).nonzero()), graph.features, graph.labels, split)


def with_many_labels(name: str) -> Graph:
    return divided(sources.load(Data(source=name)), (0.6, 0.2, 0.2))


def labelled_in_patches(side: int) -> Graph:
    """Generate a grid whose labels lie in four squares, which hold 1% of its cells."""
    graph = minesweeper(side)
    is_inside = np.arange(side) % (side // 2) // (side // 20) == 4
    return graph._replace(split=np.where(np.outer(is_inside, is_inside).ravel(), graph.split, ""))


def as_tables(name: str, make: Callable[[], Graph]) -> list[str]:
    folder = FOLDER / name
    if not (folder / "edges.parquet").exists():
        folder.mkdir(parents=True, exist_ok=True)
        graph = make()
        nodes = pd.DataFrame({"id": np.arange(len(graph.labels)), "label": graph.labels, "split": graph.split})
        nodes.to_parquet(folder / "nodes.parquet")
        if isinstance(graph.features, np.ndarray):
            np.save(folder / "features.npy", graph.features)
        else:
            scipy.sparse.save_npz(folder / "features.npz", graph.features, compressed=False)
        pd.DataFrame(graph.edges.T, columns=["source", "target"]).to_parquet(folder / "edges.parquet")
    [features] = folder.glob("features.*")
    tables = [f"--{role}={folder}/{role}.parquet" for role in ("nodes", "edges")]
    return [*tables, f"--feature-file={features}", "--label=label", "--split=split"]


_WRITTEN: dict[str, Callable[[], Graph]] = {
    "one-tolokers": partial(copies_of_tolokers, 1),
    "six-tolokers": partial(copies_of_tolokers, 6),
    "small-grid": partial(minesweeper, 100),
    "large-grid": partial(minesweeper, 870),
    "patches": partial(labelled_in_patches, 870),
    "coauthor-cs": partial(with_many_labels, "coauthor-cs"),
    "pubmed": partial(with_many_labels, "pubmed"),
    "million": lambda: divided(generate(1_000_000, degree=6), (0.05, 0.01, 0.94)),
    # Eight parts of the size that ogbn-papers100M's would have, with its counts of features and classes.
    "like-papers": lambda: divided(generate(217_000, degree=31, features=128, classes=172), (0.6, 0.2, 0.2)),
}


def words_for(name: str) -> list[str]:
    data = data_folder().absolute() / name
    if name == "ogbn-arxiv":
        return [name, "--set=data.features=none"]
    if name == "wordnet":
        tables = [f"--{role}={data}/{role}.parquet" for role in ("nodes", "edges")]
        return [*tables, "--label=field", "--split=split", "--text=gloss"]
    if name == "facebook":
        tables = [f"--nodes={data}/facebook_target.csv", f"--edges={data}/facebook_edges.csv"]
        return [*tables, f"--feature-file={data}/facebook.json", "--label=page_type"]
    return as_tables(name, _WRITTEN[name])


def metric_of(name: str) -> str:
    return "auroc" if "tolokers" in name or "grid" in name else "accuracy"
