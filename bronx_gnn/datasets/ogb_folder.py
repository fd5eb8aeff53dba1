"""Node classification sets in the Open Graph Benchmark's layout (Hu et al. 2020), text or binary. Nothing is cached."""

import contextlib
import gzip
import pickle
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch

from bronx_gnn import console
from bronx_gnn.datasets import ogb_package
from bronx_gnn.datasets.dataset import Dataset, encode_labels
from bronx_gnn.datasets.npz import shape_of
from bronx_gnn.errors import BadInput, JobFailed
from bronx_gnn.graph.rows import two_way
from bronx_gnn.graph.split import NONE, TEST, TRAIN, VAL
from bronx_gnn.graph.whole import Size
from bronx_gnn.graph.workspace import IN_MEMORY, Workspace

_STRUCTURE = ("edge.csv.gz", "num-node-list.csv.gz", "num-edge-list.csv.gz")
_FEATURES = "node-feat.csv.gz"
_BINARY = "data.npz"
_SAVED_SPLIT = "split_dict.pt"
"""What OGB's own `DatasetSaver` writes."""
_HETEROGENEOUS = ("triplet-type-list.csv.gz", "edge_index_dict.npz")
_Arrays = tuple[np.ndarray, np.ndarray | None, np.ndarray]
"""The edges, the features and the labels."""


def is_ogb_folder(folder: Path) -> bool:
    return any((folder / "raw" / name).exists() for name in (*_STRUCTURE, _BINARY, *_HETEROGENEOUS))


def is_typed(folder: Path) -> bool:
    return any((folder / "raw" / name).exists() for name in _HETEROGENEOUS)


def name_of(folder: Path) -> str:
    """Name the data set in a folder. OGB keeps `ogbn-arxiv` in `ogbn_arxiv`."""
    name = folder.resolve().name
    official = name.lower().replace("_", "-")
    return official if official in ogb_package.catalogue() else name


def check_supported(name: str) -> None:
    facts = ogb_package.catalogue().get(name)
    if facts and facts["is hetero"] == "True":
        raise BadInput(
            f"{name} is heterogeneous, and is read from its folder. Download it from OGB, and give its path."
        )
    if facts and facts["num tasks"] != "1":
        raise BadInput(
            f"{name} is multi-label, with {facts['num tasks']} tasks. Give it as tables, with data.task=multilabel."
        )


def size_of(folder: Path, *, with_features: bool) -> Size:
    """Measure the graph from the files' first lines and headers alone."""
    raw = folder / "raw"
    name = name_of(folder)
    check_supported(name)
    width = 0
    if (raw / _BINARY).exists():
        with reading(raw / _BINARY), np.load(raw / _BINARY) as arrays:
            nodes = int(arrays["num_nodes_list"].item())
            edges = int(arrays["num_edges_list"].item())
            if with_features and "node_feat" in arrays:
                width = shape_of(arrays, "node_feat")[1]
    else:
        nodes, edges = (_one_number(raw / f"num-{kind}-list.csv.gz") for kind in ("node", "edge"))
        if with_features and (raw / _FEATURES).exists():
            width = width_of(raw / _FEATURES)
    if with_features and not width:
        where = f"node_feat in {raw / _BINARY}" if (raw / _BINARY).exists() else raw / _FEATURES
        raise BadInput(
            f"{name} has no features: {where} is missing. To learn from labels alone, set data.features=none."
        )
    return Size(nodes, 2 * edges, nodes * width)


def read_ogb(folder: Path, *, with_features: bool, workspace: Workspace = IN_MEMORY) -> Dataset:
    raw = folder / "raw"
    name = name_of(folder)
    size = size_of(folder, with_features=with_features)
    read = _read_binary if (raw / _BINARY).exists() else _read_text
    edge_index, features, values = read(raw, with_features, workspace)
    if edge_index.shape != (2, size.edges // 2):
        raise BadInput(f"{raw} should have {size.edges // 2:,} edges, and has {edge_index.shape[1]:,}. Get it again.")
    if features is not None and len(features) != size.nodes:
        raise BadInput(f"{raw} has {len(features):,} rows for {size.nodes:,} nodes in its features. Get it again.")
    incoming = two_way(edge_index[0], edge_index[1], size.nodes, workspace)
    labels, classes = encode_labels(values, name)
    return Dataset(name, incoming, features, labels, classes, read_split(folder, name, size.nodes))


def _read_binary(raw: Path, with_features: bool, workspace: Workspace) -> _Arrays:
    with reading(raw / _BINARY), np.load(raw / _BINARY) as arrays:
        if workspace.is_on_disk:
            stored = {key: workspace.load(arrays, key) for key in ("edge_index", "node_feat")[: 1 + with_features]}
        else:
            stored = ogb_package.read_raw(raw, binary=True)
    features = stored["node_feat"] if with_features else None
    if features is not None and features.dtype != np.float32:
        features = workspace.join(features[rows].astype(np.float32) for rows in workspace.chunks(*features.shape))
    with reading(raw / "node-label.npz"), np.load(raw / "node-label.npz") as arrays:
        return stored["edge_index"], features, arrays["node_label"]


def _read_text(raw: Path, with_features: bool, workspace: Workspace) -> _Arrays:
    if workspace.is_on_disk:
        edge_index = read_matrix(raw / "edge.csv.gz", np.int64, workspace).T
    else:
        # OGB's reader would hold the features three times over, so it is shown only the structure.
        with reading(raw / "edge.csv.gz"), tempfile.TemporaryDirectory() as view:
            for file in _STRUCTURE:
                Path(view, file).symlink_to((raw / file).resolve(strict=True))
            edge_index = ogb_package.read_raw(Path(view), binary=False)["edge_index"]
    features = read_matrix(raw / _FEATURES, np.float32, workspace) if with_features else None
    return edge_index, features, read_numbers(raw / "node-label.csv.gz", np.float64)


def width_of(path: Path) -> int:
    with reading(path), gzip.open(path) as file:
        return file.readline().count(b",") + 1


def read_matrix(path: Path, dtype: type, workspace: Workspace) -> np.ndarray:
    names = [str(column) for column in range(width_of(path))]
    options = pyarrow.csv.ReadOptions(column_names=names, block_size=4 << 20)
    types = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.from_numpy_dtype(dtype)))
    with reading(path):
        batches = console.counting(f"Reading {path.name}, row", pyarrow.csv.open_csv(path, options, None, types), len)
        return workspace.join(batch.to_tensor(null_to_nan=dtype is np.float32).to_numpy() for batch in batches)


def read_split(folder: Path, name: str, nodes: int, kind: str | None = None) -> np.ndarray:
    """Read the split of one kind's nodes, in the heterogeneous layout."""
    official = ogb_package.catalogue().get(name, {}).get("split")
    found = [folder / "split" / official] if official else [path for path in folder.glob("split/*") if path.is_dir()]
    if len(found) != 1:
        raise BadInput(f"{folder / 'split'} should hold one folder, with train.csv.gz, valid.csv.gz and test.csv.gz.")
    split = np.full(nodes, NONE, np.int8)
    for code, file in ((TRAIN, "train"), (VAL, "valid"), (TEST, "test")):
        path = found[0] / (kind or "") / f"{file}.csv.gz"
        if path.exists() or not (found[0] / _SAVED_SPLIT).exists():
            members = read_numbers(path, np.int64).ravel()
        else:
            path = found[0] / _SAVED_SPLIT
            members = _saved_split(path, file, kind).ravel()
        stray = (members < 0) | (members >= nodes)
        if np.any(stray):
            raise BadInput(f"{path} names node {members[stray][0]}, but the nodes are numbered 0 to {nodes - 1}.")
        twice = split[members] != NONE
        if np.any(twice):
            raise BadInput(f"{path} names node {members[twice][0]}, which is in another split too. Remove it from one.")
        split[members] = code
    return split


def _saved_split(path: Path, name: str, kind: str | None) -> np.ndarray:
    """Read one split from a pickle, which may hold arrays of whole numbers and name nothing else."""
    reconstruct = np.empty(0).__reduce__()[0]
    types = [type(np.dtype(code)) for code in np.typecodes["AllInteger"]]
    older_name = (reconstruct, "numpy.core.multiarray._reconstruct")
    allowed: list[Any] = [np.ndarray, np.dtype, reconstruct, older_name, *types]
    try:
        with reading(path), torch.serialization.safe_globals(allowed):
            members = torch.load(path, "cpu", weights_only=True)[name]
            return np.asarray(members if kind is None else members.get(kind, []), np.int64)
    except pickle.UnpicklingError:
        raise BadInput(f"{path} holds more than arrays of node numbers, and is not loaded. Save it again.") from None


def read_numbers(path: Path, dtype: type) -> np.ndarray:
    with reading(path), gzip.open(path, "rt", encoding="utf-8-sig") as file:
        if not file.read(1):
            return np.empty((0, 1), dtype)
        file.seek(0)
        return np.loadtxt(file, dtype, delimiter=",", ndmin=2)


def _one_number(path: Path) -> int:
    with reading(path):
        return int(read_numbers(path, np.int64).item())


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (BadInput, JobFailed):
        raise
    except FileNotFoundError:
        raise BadInput(f"{path} is missing. Get the data set again.") from None
    except (OSError, EOFError, ValueError, LookupError, RuntimeError, zlib.error, zipfile.BadZipFile) as error:
        raise BadInput(f"{path} is damaged: {str(error).strip()[:200]}. Get the data set again.") from None
