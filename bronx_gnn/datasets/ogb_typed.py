"""The Open Graph Benchmark's heterogeneous layout, as ogbn-mag has it, turned into typed tables."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bronx_gnn.config.dotted import Flat
from bronx_gnn.datasets import ogb_folder, ogb_package
from bronx_gnn.datasets.dataset import encode_labels
from bronx_gnn.datasets.npz import shape_of
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import names_at
from bronx_gnn.graph.split import SPLITS
from bronx_gnn.graph.whole import Size
from bronx_gnn.graph.workspace import IN_MEMORY, Workspace
from bronx_gnn.tables.inputs import ByName, InMemory

OPTIONS: Flat = {"tables.id": "id", "tables.label": "label", "tables.split": "split"}
"""The settings that describe those tables."""


def size_of(folder: Path) -> Size:
    """Measure the graph from the files' counts, first lines and headers."""
    raw = folder / "raw"
    with ogb_folder.reading(raw):
        nodes = _node_counts(raw)
        if not _is_binary(raw):
            counts = raw.glob("relations/*/num-edge-list.csv.gz")
            edges = sum(int(ogb_folder.read_numbers(file, np.int64).sum()) for file in counts)
            values = sum(nodes[kind] * ogb_folder.width_of(file) for kind, file in _feature_files(raw).items())
            return Size(sum(nodes.values()), 2 * edges, values)
        entries = []
        for file in (raw / "edge_index_dict.npz", *raw.glob("node_feat_dict.npz")):
            with np.load(file) as arrays:
                entries.append(sum(math.prod(shape_of(arrays, key)) for key in arrays))
        return Size(sum(nodes.values()), entries[0], sum(entries[1:]))


def as_tables(folder: Path, workspace: Workspace = IN_MEMORY) -> InMemory:
    raw = folder / "raw"
    name = ogb_folder.name_of(folder)
    binary = _is_binary(raw)
    with ogb_folder.reading(raw):
        on_disk = workspace.is_on_disk
        stored = _read_to_disk(raw, workspace) if on_disk else ogb_package.read_raw(raw, binary=binary, typed=True)
    values = _labels(raw, binary=binary)
    if not values:
        raise BadInput(f"{raw} has no node labels. Get the data set again.")
    nodes = ByName()
    for kind, count in stored["num_nodes_dict"].items():
        columns = {"id": pa.array(np.arange(count))}
        if kind in values:
            if len(values[kind]) != count:
                raise BadInput(f"{name} has {count:,} nodes of {kind} but {len(values[kind]):,} labels. Get it again.")
            columns["label"] = names_at(*encode_labels(values[kind], name))
            columns["split"] = names_at(ogb_folder.read_split(folder, name, count, kind), SPLITS)
        nodes[kind] = pa.table(columns)
    edges = {
        ":".join(triple): workspace.hold(
            pa.table(list(ends[:, rows]), ["source", "target"]) for rows in workspace.chunks(ends.shape[1])
        )
        for triple, ends in stored["edge_index_dict"].items()
    }
    return {"nodes": nodes, "edges": ByName(edges), "feature_file": ByName(stored["node_feat_dict"] or {})}


def _read_to_disk(raw: Path, workspace: Workspace) -> dict[str, Any]:
    """Read to disk what OGB's own readers would hold in memory."""

    def members(file: Path) -> dict[str, np.ndarray]:
        with np.load(file) as arrays:
            return {key: workspace.load(arrays, key) for key in arrays}

    if _is_binary(raw):
        edges = members(raw / "edge_index_dict.npz")
        features = members(raw / "node_feat_dict.npz") if (raw / "node_feat_dict.npz").exists() else {}
    else:
        triples = pd.read_csv(raw / "triplet-type-list.csv.gz", header=None).to_numpy()
        files = {name: raw / "relations" / name / "edge.csv.gz" for name in sorted(map("___".join, triples))}
        edges = {name: ogb_folder.read_matrix(file, np.int64, workspace).T for name, file in files.items()}
        files = _feature_files(raw)
        features = {kind: ogb_folder.read_matrix(file, np.float32, workspace) for kind, file in files.items()}
    by_triple = {tuple(name.split("___")): ends for name, ends in edges.items()}
    return {"num_nodes_dict": _node_counts(raw), "edge_index_dict": by_triple, "node_feat_dict": features}


def _is_binary(raw: Path) -> bool:
    return (raw / "edge_index_dict.npz").exists()


def _node_counts(raw: Path) -> dict[str, int]:
    if not _is_binary(raw):
        return {kind: int(counts.item()) for kind, counts in sorted(pd.read_csv(raw / "num-node-dict.csv.gz").items())}
    with np.load(raw / "num_nodes_dict.npz") as arrays:
        return {kind: int(arrays[kind].item()) for kind in sorted(arrays)}


def _feature_files(raw: Path) -> dict[str, Path]:
    return {file.parent.name: file for file in sorted(raw.glob("node-feat/*/node-feat.csv.gz"))}


def _labels(raw: Path, *, binary: bool) -> dict[str, np.ndarray]:
    if binary:
        with ogb_folder.reading(raw / "node-label.npz"), np.load(raw / "node-label.npz") as arrays:
            return dict(arrays)
    files = sorted(raw.glob("node-label/*/node-label.csv.gz"))
    return {file.parent.name: ogb_folder.read_numbers(file, np.float64) for file in files}
