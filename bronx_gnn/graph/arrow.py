"""Raw features as the Arrow columns in which shards store them, and the way back."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.sparse import csr_array
from torch import Tensor

from bronx_gnn.graph.features import FeatureSchema
from bronx_gnn.graph.whole import Features, RawColumn, RawFeatures

SPARSE_COLUMNS = ("feature_indices", "feature_values")


class IndexOutOfRange(ValueError):
    """A sparse row names a feature that its schema does not have."""


def feature_column_names(schema: FeatureSchema) -> list[str]:
    names = ["features"] if _dense_width(schema) else []
    if schema.matrix is not None and schema.matrix.sparse:
        names += SPARSE_COLUMNS
    if any(column.holds_text for column in schema.columns):
        names.append("categories")
    return names


def features_to_arrow(features: RawFeatures) -> dict[str, pa.Array]:
    columns = {}
    matrix = features.matrix
    numbers = [raw.values for raw in features.columns if not raw.column.holds_text]
    if isinstance(matrix, np.ndarray):
        numbers.append(matrix)
    elif matrix is not None:
        offsets = pa.array(matrix.indptr, pa.int64())
        columns["feature_indices"] = pa.LargeListArray.from_arrays(offsets, pa.array(matrix.indices, pa.int32()))
        columns["feature_values"] = pa.LargeListArray.from_arrays(offsets, pa.array(matrix.data, pa.float32()))
    if numbers:
        columns["features"] = rows_as_lists(np.hstack(numbers))
    categories = {raw.column.name: raw.values for raw in features.columns if raw.column.holds_text}
    if categories:
        columns["categories"] = pa.StructArray.from_arrays(list(categories.values()), list(categories))
    return columns


def features_from_arrow(table: pa.Table, schema: FeatureSchema) -> RawFeatures:
    numbers = matrix_of(table, "features", _dense_width(schema))
    columns = []
    start = 0
    for column in schema.columns:
        if column.holds_text:
            columns.append(RawColumn(column, pc.struct_field(table["categories"], [column.name]).combine_chunks()))
        else:
            columns.append(RawColumn(column, numbers[:, start : start + column.length]))
            start += column.length
    if schema.matrix is None:
        return RawFeatures(columns)
    matrix: Features = sparse_matrix_of(table, schema.matrix.width) if schema.matrix.sparse else numbers[:, start:]
    return RawFeatures(columns, matrix, schema.matrix.names)


def _dense_width(schema: FeatureSchema) -> int:
    width = sum(column.length for column in schema.columns if not column.holds_text)
    return width + (schema.matrix.width if schema.matrix and not schema.matrix.sparse else 0)


def rows_as_lists(block: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(block.ravel()), block.shape[1])


def matrix_of(table: pa.Table, name: str, width: int) -> np.ndarray:
    """Read a column of lists of `width` numbers. Where that is 0 the column is not stored."""
    if not width:
        return np.empty((len(table), 0), np.float32)
    return array(pc.list_flatten(table[name])).reshape(len(table), width)


def sparse_matrix_of(table: pa.Table, width: int) -> csr_array:
    indices, values = (array(pc.list_flatten(table[name])) for name in SPARSE_COLUMNS)
    # The kernels check no bounds.
    if len(indices) != len(values) or (len(indices) and not 0 <= indices.min() <= indices.max() < width):
        raise IndexOutOfRange("a feature's index is out of range")
    offsets = np.pad(array(pc.list_value_length(table["feature_indices"])).cumsum(), (1, 0))
    return csr_array((values, indices, offsets), shape=(len(table), width))


def array(column: pa.ChunkedArray) -> np.ndarray:
    """Copy a column into an array that may be written to."""
    empty = np.empty(0, column.type.to_pandas_dtype())
    return np.concatenate([empty, *(chunk.to_numpy() for chunk in column.chunks)])


def tensor(column: pa.ChunkedArray) -> Tensor:
    return torch.from_numpy(array(column))
