"""Small generated graphs, and the files that hold them."""

import gzip
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array

from benchmarks.shards import as_graph, write_shards
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.datasets.generated import generate
from bronx_gnn.distributed.world import World
from bronx_gnn.model.objective import Terms
from bronx_gnn.partition.statistics import fit_schema
from bronx_gnn.pipeline.assembly import build_trainer, training_decoder
from bronx_gnn.pipeline.plan.settings import settings_for_shards


def small_graph(nodes=200, *, sparse=False, weighted=False, one_way=False, **options):
    graph = generate(nodes, **{"classes": 3, "features": 12, **options})
    rng = np.random.default_rng(1)
    if sparse:
        graph = replace(graph, features=csr_array(np.where(graph.features > 0.5, graph.features, 0)))
    if weighted or one_way:
        incoming = graph.incoming.astype(np.float32)
        incoming.data = rng.uniform(0.2, 5, incoming.nnz).astype(np.float32)
        if one_way:
            incoming.data[rng.random(incoming.nnz) < 0.3] = 0
            incoming.eliminate_zeros()
        graph = replace(graph, incoming=incoming if weighted else incoming.astype(bool))
    return graph


def communities(labels, degree, homophily, rng):
    """An edge table in which that share of the edges is kept within a class, and the rest are random."""
    labels = np.asarray(labels)
    sources, targets = rng.integers(len(labels), size=(2, len(labels) * degree // 2))
    is_within = rng.random(len(sources)) < homophily
    for label in np.unique(labels):
        chosen = is_within & (labels[sources] == label)
        targets[chosen] = rng.choice(np.flatnonzero(labels == label), chosen.sum())
    return pd.DataFrame({"source": sources, "target": targets})


def scatter(graph, parts):
    """The worst of cuts, with parts of unequal size."""
    sizes = np.arange(1, parts + 1)
    return np.random.default_rng(parts).choice(parts, graph.num_nodes, p=sizes / sizes.sum())


def make_shards(graph, folder, parts=1, assignment=None, candidates=1.0):
    assignment = scatter(graph, parts) if assignment is None else assignment
    return write_shards(graph, assignment, folder, parts, candidates)


def fitted(graph):
    return fit_schema(as_graph(graph))


def make_trainer(shards, overrides=(), world=None):
    settings = settings_for_shards(SettingsSources.parse("none", None, overrides, {}), shards.manifest)
    return build_trainer(training_decoder(shards, settings), world or World()), settings


def train_epoch(trainer, epoch):
    steps = trainer.feed.steps_per_epoch
    return Terms(*sum(torch.stack(trainer.step(epoch * steps + step)) for step in range(steps)))


def sparse_arrays(prefix, matrix):
    matrix = csr_array(matrix)
    return {f"{prefix}_{key}": getattr(matrix, key) for key in ("data", "indices", "indptr", "shape")}


def save_npz(path, graph=None, **changes):
    graph = graph or small_graph()
    dense = isinstance(graph.features, np.ndarray)
    features = {"attr_matrix": graph.features} if dense else sparse_arrays("attr", graph.features)
    arrays = {**sparse_arrays("adj", graph.incoming), **features, "labels": graph.labels, **changes}
    np.savez(path, **{key: value for key, value in arrays.items() if value is not None})
    return Path(path)


def save_ogb(folder, graph, *, binary=False, split="time"):
    def csv(name, values, form="%d"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with gzip.open(folder / name, "wt") as file:
            np.savetxt(file, values, fmt=form, delimiter=",")

    folder, both = Path(folder), graph.incoming.tocoo()
    edges = np.stack([both.row, both.col])[:, both.row < both.col]
    for code, name in enumerate(("train", "valid", "test")):
        csv(f"split/{split}/{name}.csv.gz", np.flatnonzero(graph.split == code))
    if binary:
        (folder / "raw").mkdir()
        counts = {"num_nodes_list": [graph.num_nodes], "num_edges_list": [edges.shape[1]]}
        np.savez(folder / "raw/data.npz", edge_index=edges, node_feat=graph.features, **counts)
        np.savez(folder / "raw/node-label.npz", node_label=np.where(graph.labels < 0, np.nan, graph.labels)[:, None])
    else:
        csv("raw/edge.csv.gz", edges.T)
        csv("raw/num-node-list.csv.gz", [graph.num_nodes])
        csv("raw/num-edge-list.csv.gz", [edges.shape[1]])
        csv("raw/node-feat.csv.gz", graph.features, "%.9g")
        csv("raw/node-label.csv.gz", graph.labels)
    return folder
