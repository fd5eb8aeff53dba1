"""From raw values to the features that a model takes, by the run's schema alone."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
import torch
from scipy.sparse import csr_array
from torch import Tensor

from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.categories import category_codes
from bronx_gnn.graph.features import Column, FeatureSchema, Group, Scaling, TypedFeatures
from bronx_gnn.graph.local import SparseRows
from bronx_gnn.graph.whole import Features, RawFeatures
from bronx_gnn.graph.words import hashed_words
from bronx_gnn.partition.read.stored import StoredNodes

_NORMS = {"row": 1, "unit": 2}


def encode_features(stored: StoredNodes, schema: FeatureSchema | TypedFeatures, scaling: str) -> Tensor | SparseRows:
    """`scaling` is `data.scaling`. It may overwrite `stored`."""
    if isinstance(schema, FeatureSchema):
        encoded = _encode_group(stored.groups[Group(0, "features")], schema, scaling)
    else:
        encoded = _side_by_side(stored, schema, scaling)
    if isinstance(encoded, np.ndarray):
        return torch.from_numpy(encoded)
    offsets = torch.from_numpy(encoded.indptr).long()
    pattern = Adjacency(offsets, torch.from_numpy(encoded.indices).int(), encoded.shape[1])
    return SparseRows(pattern, torch.from_numpy(encoded.data))


def _side_by_side(stored: StoredNodes, schema: TypedFeatures, scaling: str) -> Features:
    nodes = len(stored.kinds)
    blocks = [csr_array((np.ones(nodes, np.float32), (np.arange(nodes), stored.kinds)), shape=(nodes, schema.kinds))]
    for group, features in schema.groups.items():
        own_scaling = scaling
        if scaling == "auto" or group.role == "summaries":
            own_scaling = "unit" if features.is_bag_of_words else "standard"
        block = csr_array(_encode_group(stored.groups[group], features, own_scaling))
        # The nodes of other kinds get empty rows.
        offsets = block.indptr[np.pad(np.cumsum(stored.kinds == group.kind), (1, 0))]
        blocks.append(csr_array((block.data, block.indices, offsets), shape=(nodes, features.width)))
    joined = scipy.sparse.hstack(blocks, format="csr")
    return joined.toarray() if schema.layout == "dense" else joined


def _encode_group(raw: RawFeatures, schema: FeatureSchema, scaling: str) -> Features:
    values = {column.name: values for column, values in raw.columns}
    blocks = [_encode_column(values[column.name], column, scaling) for column in schema.columns]
    if schema.matrix is not None:
        assert raw.matrix is not None
        matrix = raw.matrix
        if schema.layout == "dense" and isinstance(matrix, csr_array):
            matrix = matrix.toarray()
        blocks.append(_scaled(matrix, schema.matrix.scaling, scaling).astype(np.float32, copy=False))
    if schema.layout == "sparse":
        return _join_sparse(blocks, schema.order, _NORMS.get(scaling))
    dense = [block if isinstance(block, np.ndarray) else block.toarray() for block in blocks]
    joined = dense[0] if len(dense) == 1 else np.hstack(dense)
    joined = np.ascontiguousarray(joined if schema.order is None else joined[:, schema.order])
    if scaling in _NORMS:
        rows = torch.from_numpy(joined)
        norms = torch.linalg.vector_norm(rows, ord=_NORMS[scaling], dim=1, keepdim=True, dtype=torch.float64)
        rows /= norms.where(norms > 0, 1.0)
    return joined


def _encode_column(values: np.ndarray | pa.Array, column: Column, scaling: str) -> Features:
    if column.kind == "text":
        return hashed_words(values, column.length)
    if column.is_categorical:
        codes = category_codes(values, column.categories)
        if column.pools_others:
            codes = np.where((codes < 0) & pc.is_valid(values).to_numpy(False), len(column.categories), codes)
        rows = np.flatnonzero(codes >= 0)
        return csr_array((np.ones(len(rows), np.float32), (rows, codes[rows])), shape=(len(codes), column.width))
    blank = np.isnan(values)
    # In the values' own precision, since float32 would lose the last digits of a Unix time before it is centred.
    numbers = _scaled(np.where(blank, column.fill, values), column.scaling, scaling)
    return np.hstack([numbers, blank] if column.marks_missing else [numbers], dtype=np.float32)


def _scaled(block: Features, statistics: Scaling, scaling: str) -> Features:
    """It may overwrite `block`. The bounds are left out where each row is normalised anyway."""
    values = block if isinstance(block, np.ndarray) else block.data

    def for_values(numbers: list[float]) -> np.ndarray:
        by_feature = torch.tensor(numbers, dtype=torch.from_numpy(values).dtype).numpy()
        return by_feature if isinstance(block, np.ndarray) else by_feature[block.indices]

    if statistics.low is not None and statistics.high is not None and scaling not in _NORMS:
        values.clip(for_values(statistics.low), for_values(statistics.high), out=values)
    if scaling != "standard":
        return block
    if isinstance(block, csr_array):
        values /= for_values(statistics.scale)
        return _with_amounts_centred(block, statistics)
    values -= for_values(statistics.shift)
    values /= for_values(statistics.scale)
    return block


def _with_amounts_centred(block: csr_array, statistics: Scaling) -> csr_array:
    """Their zeros are not stored, and have to move too."""
    if not any(statistics.shift):
        return block
    centres = csr_array(np.divide([statistics.shift], statistics.scale), dtype=block.dtype)
    return block - centres[np.zeros(block.shape[0], int)]


def _join_sparse(blocks: Sequence[Features], order: list[int] | None, norm: int | None) -> csr_array:
    matrix = scipy.sparse.hstack([csr_array(block) for block in blocks], format="csr")
    if order is not None:
        matrix = matrix[:, order].sorted_indices()
    if norm is not None:
        values = torch.from_numpy(matrix.data)
        rows = torch.repeat_interleave(torch.from_numpy(np.diff(matrix.indptr)))
        sums = torch.zeros(matrix.shape[0], dtype=torch.float64).index_add_(0, rows, values.double().abs_().pow_(norm))
        values /= sums.where(sums > 0, 1.0).pow_(1 / norm)[rows]
    return matrix
