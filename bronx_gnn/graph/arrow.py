"""Raw features as the Arrow columns in which shards store them, and the way back."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.sparse import csc_array, csr_array
from torch import Tensor

from bronx_gnn.graph.features import Column, FeatureSchema
from bronx_gnn.graph.raw import Features, RawColumn, RawFeatures, SparseColumn


class IndexOutOfRange(ValueError):
    """A sparse row names a feature that its schema does not have."""


def features_to_arrow(features: RawFeatures) -> pa.StructArray:
    fields = {}
    matrix = features.matrix
    numbers = [raw.values for raw in features.columns if not raw.column.holds_text]
    if numbers and isinstance(numbers[0], SparseColumn):
        offsets = np.cumsum([0, *(len(each.rows) for each in numbers)])
        entries = (np.concatenate([each.values for each in numbers]), np.concatenate([each.rows for each in numbers]))
        matrix = csc_array((*entries, offsets), shape=(features.rows, len(numbers))).tocsr()
        numbers = []
    if isinstance(matrix, np.ndarray):
        numbers.append(matrix)
    elif matrix is not None:
        starts = pa.array(matrix.indptr, pa.int64())
        fields["feature_indices"] = pa.LargeListArray.from_arrays(starts, pa.array(matrix.indices, pa.int32()))
        fields["feature_values"] = pa.LargeListArray.from_arrays(starts, pa.array(matrix.data, pa.float32()))
    if numbers:
        fields["features"] = rows_as_lists(numbers[0] if len(numbers) == 1 else np.hstack(numbers))
    categories = {raw.column.name: raw.values for raw in features.columns if raw.column.holds_text}
    if categories:
        fields["categories"] = pa.StructArray.from_arrays(list(categories.values()), list(categories))
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def features_from_arrow(table: pa.Table, schema: FeatureSchema) -> RawFeatures:
    """Read a group of features from a table of its struct's fields."""
    if schema.matrix is None and "feature_indices" in table.column_names:
        return RawFeatures(_sparse_columns(table, schema.columns))
    width = sum(column.length for column in schema.columns if not column.holds_text)
    if schema.matrix and not schema.matrix.sparse:
        width += schema.matrix.width
    numbers = matrix_of(table, "features", width)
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


def _sparse_columns(table: pa.Table, columns: Sequence[Column]) -> list[RawColumn]:
    matrix = sparse_matrix_of(table, len(columns)).tocsc()
    found = []
    for column, start, stop in zip(columns, matrix.indptr, matrix.indptr[1:], strict=False):
        absent = 0.0 if column.type == "count" else np.nan
        values = SparseColumn(matrix.indices[start:stop], matrix.data[start:stop], len(table), absent)
        found.append(RawColumn(column, values))
    return found


def rows_as_lists(block: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(block.ravel()), block.shape[1])


def matrix_of(table: pa.Table, name: str, width: int) -> np.ndarray:
    """Read a column of lists of `width` numbers. Where that is 0 the column is not stored."""
    if not width:
        return np.empty((len(table), 0), np.float32)
    return array(pc.list_flatten(table[name])).reshape(len(table), width)


def sparse_matrix_of(table: pa.Table, width: int) -> csr_array:
    indices, values = (array(pc.list_flatten(table[name])) for name in ("feature_indices", "feature_values"))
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
