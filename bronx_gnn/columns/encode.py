"""From raw values to the features that a model takes, by the run's schema alone."""

from collections.abc import Iterator, Mapping

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csc_array, csr_array
from torch import Tensor

from bronx_gnn.columns.codecs import codec_of
from bronx_gnn.columns.scaling import NORMS, scaled
from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.features import SUMMARIES, Column, FeatureSchema, Group, Inputs
from bronx_gnn.graph.local import SparseRows
from bronx_gnn.graph.raw import Features, RawFeatures

_MOST_SPREADS = 4.0


def encode_features(
    kinds: np.ndarray, groups: Mapping[Group, RawFeatures], schema: Inputs, scaling: str
) -> Tensor | SparseRows:
    """Encode some nodes' features. Each group has a row for each node of its kind, and may be overwritten."""
    blocks: list[Features] = []
    if schema.flags:
        ones = np.ones(len(kinds), np.float32)
        blocks.append(csr_array((ones, kinds, np.arange(len(kinds) + 1)), (len(kinds), schema.flags)))
    for group, features in schema.groups.items():
        own_scaling = scaling
        if scaling == "auto" or group.role == SUMMARIES:
            own_scaling = "unit" if features.is_bag_of_words else "standard"
        blocks.append(_for_all_kinds(_encode_group(groups[group], features, own_scaling), kinds == group.kind))
    if schema.layout == "dense":
        return torch.from_numpy(_dense(blocks))
    joined = csr_array(blocks[0]) if len(blocks) == 1 else scipy.sparse.hstack(list(map(csr_array, blocks)), "csr")
    pattern = Adjacency(torch.from_numpy(joined.indptr).long(), torch.from_numpy(joined.indices).int(), schema.width)
    return SparseRows(pattern, torch.from_numpy(joined.data))


def _for_all_kinds(block: Features, is_member: np.ndarray) -> Features:
    """Give the nodes of other kinds empty rows."""
    if block.shape[0] == len(is_member):
        return block
    block = csr_array(block)
    offsets = block.indptr[np.pad(is_member.cumsum(), (1, 0))]
    return csr_array((block.data, block.indices, offsets), shape=(len(is_member), block.shape[1]))


def _dense(blocks: list[Features]) -> np.ndarray:
    dense = [block if isinstance(block, np.ndarray) else block.toarray() for block in blocks]
    return np.ascontiguousarray(dense[0] if len(dense) == 1 else np.hstack(dense))


def _encode_group(raw: RawFeatures, schema: FeatureSchema, scaling: str) -> Features:
    blocks = _blocks(raw, schema, scaling)
    order = schema.order
    if schema.layout == "dense":
        dense = _dense(list(blocks))
        dense = dense if order is None else np.ascontiguousarray(dense[:, order])
        if scaling in NORMS:
            rows = torch.from_numpy(dense)
            norms = torch.linalg.vector_norm(rows, ord=NORMS[scaling], dim=1, keepdim=True, dtype=torch.float64)
            rows /= norms.where(norms > 0, 1.0)
        return dense

    # By columns, since each of many narrow blocks would otherwise have an offset for every row.
    matrix = csr_array(scipy.sparse.hstack(list(map(csc_array, blocks)), "csc") if schema.columns else next(blocks))
    if order is not None:
        matrix = matrix[:, order].sorted_indices()
    if scaling in NORMS:
        norm = NORMS[scaling]
        values = torch.from_numpy(matrix.data)
        rows = torch.repeat_interleave(torch.from_numpy(np.diff(matrix.indptr)))
        sums = torch.zeros(matrix.shape[0], dtype=torch.float64).index_add_(0, rows, values.double().abs_().pow_(norm))
        values /= sums.where(sums > 0, 1.0).pow_(1 / norm)[rows]
    return matrix


def _blocks(raw: RawFeatures, schema: FeatureSchema, scaling: str) -> Iterator[Features]:
    values = {column.name: values for column, values in raw.columns}
    for column in schema.columns:
        yield codec_of(column).encode(values[column.name], column, scaling)
    if schema.matrix is not None:
        assert raw.matrix is not None
        matrix = _dense([raw.matrix]) if schema.layout == "dense" else raw.matrix
        yield scaled(matrix, schema.matrix.scaling, scaling).astype(np.float32, copy=False)


def encode_attributes(counts: np.ndarray, stored: np.ndarray, attributes: list[Column]) -> Tensor:
    """Give the log of each edge's count of rows, each number and whether it is blank, and each category's share."""
    blocks = [np.log(counts)[:, None]]
    start = 0
    for column in attributes:
        values = stored[:, start : start + len(column.number_names)].astype(np.float64)
        start += values.shape[1]
        if column.holds_text:
            blocks.append(values)
            continue
        standard = (np.arcsinh(values / np.array(column.scaling.unit)) - column.scaling.shift) / column.scaling.scale
        blocks += [standard.clip(-_MOST_SPREADS, _MOST_SPREADS), np.isnan(values).any(axis=1, keepdims=True)]
    return torch.from_numpy(np.nan_to_num(np.hstack(blocks, dtype=np.float32)))
