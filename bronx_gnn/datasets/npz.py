"""Graphs in the `.npz` layouts of Shchur et al. 2018 and Platonov et al. 2023. `docs/data.md` lists the arrays."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile
from scipy.sparse import csr_array

from bronx_gnn import console
from bronx_gnn.datasets.dataset import Dataset, encode_labels
from bronx_gnn.datasets.splits import per_class_split, split_by_masks
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.raw import Features, in_enough_precision, is_bag_of_words, row_blocks
from bronx_gnn.graph.rows import two_way
from bronx_gnn.graph.split import NONE, SPLITS
from bronx_gnn.graph.whole import Size
from bronx_gnn.graph.workspace import IN_MEMORY, Columns, Workspace
from bronx_gnn.storage import mapped


def read_npz(
    path: Path, name: str, split_seed: int, *, with_features: bool = True, workspace: Workspace = IN_MEMORY
) -> Dataset:
    with _opened(path) as arrays:
        read = _edge_list_graph if "edges" in arrays and "adj_indptr" not in arrays else _graph
        return read(arrays, name, split_seed, with_features, workspace)


def size_of(path: Path, *, with_features: bool) -> Size:
    """Measure the graph from the arrays' headers alone."""
    with _opened(path) as arrays:

        def entries(key: str) -> int:
            return math.prod(shape_of(arrays, key)) if key in arrays else 0

        nodes = max(entries("adj_indptr") - 1, entries("node_labels"))
        edges = 2 * entries("adj_indices") or entries("edges")
        values = 2 * entries("attr_data") or entries("attr_matrix") or entries("node_features")
        return Size(nodes, edges, values if with_features else 0)


def shape_of(arrays: NpzFile, key: str) -> tuple[int, ...]:
    assert arrays.zip is not None
    with arrays.zip.open(f"{key}.npy") as file:
        first_version = npy.read_magic(file) == (1, 0)
        return (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(file)[0]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[NpzFile]:
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as arrays:
            yield arrays
    except BadInput:
        raise
    except (OSError, EOFError, ValueError, TypeError, LookupError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(f"{path} is damaged or not a graph: {error}. Save or download it again.") from None


def _graph(arrays: NpzFile, name: str, split_seed: int, with_features: bool, workspace: Workspace) -> Dataset:
    stored = _sparse(arrays, "adj", name, workspace)
    num_nodes = stored.shape[0]
    if stored.shape[1] != num_nodes:
        raise BadInput(f"{name}: adj_shape is {stored.shape}. An adjacency matrix must be square.")
    ends = workspace.join_columns(_entries(stored))
    if any(np.any((block != 0) & (block != 1)) for block in mapped.blocks(stored.data)):
        console.warn(f"{name}: adj_data holds values other than 1. They are read as plain edges, not as weights.")

    given = _array(arrays, "labels", name) if "labels" in arrays else np.full(num_nodes, NONE)
    labels, classes = encode_labels(given, name, _names(arrays, "class_names", name))
    ids = _names(arrays, "node_names", name)
    if ids is not None and len(ids) != num_nodes:
        raise BadInput(f"{name} has {num_nodes:,} nodes but {len(ids):,} node_names.")
    incoming = two_way(ends["row"], ends["column"], num_nodes, workspace)
    split = per_class_split(labels, split_seed)
    features = _features(arrays, name, workspace) if with_features else None
    return Dataset(name, incoming, features, labels, classes, split, None if ids is None else pa.array(ids))


def _entries(matrix: csr_array) -> Iterator[Columns]:
    """Yield the rows and columns of the entries that are not zero."""
    for start, block in row_blocks(matrix):
        rows, columns = block.nonzero()
        yield {"row": rows + start, "column": columns}


def _edge_list_graph(arrays: NpzFile, name: str, split_seed: int, with_features: bool, workspace: Workspace) -> Dataset:
    labels, classes = encode_labels(_array(arrays, "node_labels", name), name)
    edges = _array(arrays, "edges", name, workspace)
    if edges.ndim != 2 or edges.shape[1] != 2 or edges.dtype.kind not in "iu":
        raise BadInput(f"{name}: edges must be [edges, 2] whole numbers, not {list(edges.shape)} {edges.dtype}.")
    masks = {split: _array(arrays, f"{split}_masks", name) for split in SPLITS if f"{split}_masks" in arrays}
    split = split_by_masks(masks, len(labels), split_seed) if masks else per_class_split(labels, split_seed)
    features = _features(arrays, name, workspace) if with_features else None
    return Dataset(name, two_way(edges[:, 0], edges[:, 1], len(labels), workspace), features, labels, classes, split)


def _features(arrays: NpzFile, name: str, workspace: Workspace) -> Features | None:
    if any(key in arrays for key in ("attr_data", "attr_indices")):
        features = _sparse(arrays, "attr", name, IN_MEMORY)
        features.sum_duplicates()
    elif "attr_matrix" in arrays or "node_features" in arrays:
        features = _array(arrays, "attr_matrix" if "attr_matrix" in arrays else "node_features", name, workspace)
    else:
        return None
    if features.ndim != 2 or features.dtype.kind not in "biuf":
        raise BadInput(f"{name}: the features must be a matrix of numbers, not {features.shape} {features.dtype}.")
    if not features.shape[1]:
        return None
    with np.errstate(over="ignore"):  # What overflows becomes infinite, and `Graph` then says where it is.
        if isinstance(features, np.ndarray) and not is_bag_of_words([features]):
            return in_enough_precision(features, workspace)
        return csr_array(features, dtype=np.float32)


def _array(arrays: NpzFile, key: str, name: str, workspace: Workspace = IN_MEMORY) -> np.ndarray:
    if key not in arrays:
        raise BadInput(f'{name} has no array "{key}". It has: {", ".join(arrays) or "nothing"}.')
    try:
        return workspace.load(arrays, key)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise _Pickled(f'{name}: "{key}" holds Python objects, which could run code. Save numbers or text.') from None


class _Pickled(BadInput):
    pass


def _sparse(arrays: NpzFile, prefix: str, name: str, workspace: Workspace) -> csr_array:
    data, indices, indptr, shape = (
        _array(arrays, f"{prefix}_{key}", name, workspace) for key in ("data", "indices", "indptr", "shape")
    )
    if indices.size and indices.dtype.kind not in "iu":
        raise BadInput(f"{name}: {prefix}_indices must be whole numbers, not {indices.dtype}.")
    if data.dtype == np.float16:  # SciPy has no sparse matrices of these.
        data = data.astype(np.float32)
    matrix = csr_array((data, indices, indptr), shape=tuple(shape))
    matrix.check_format(full_check=True)
    return matrix


def _names(arrays: NpzFile, key: str, name: str) -> np.ndarray | None:
    """Read an array of names, or give None where numbers must stand in for them."""
    if key not in arrays:
        return None
    try:
        names = _array(arrays, key, name).ravel()
    except _Pickled:
        console.warn(f'{name}: "{key}" holds Python objects, which are never loaded. Numbers stand in for the names.')
        return None
    if len(np.unique(names)) != len(names):
        console.warn(f'{name}: "{key}" repeats a name. Numbers stand in for the names.')
        return None
    return np.char.decode(names, "utf-8") if names.dtype.kind == "S" else names
