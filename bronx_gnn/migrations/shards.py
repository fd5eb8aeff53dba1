"""Tables of shards of format version 1, read as those of the current version. Their files are never changed.

Their nodes have no key and no degree, and hold one-hot codes and filled blanks in place of raw values.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from bronx_gnn.graph import arrow
from bronx_gnn.graph.categories import names_at
from bronx_gnn.graph.features import FeatureSchema, Group
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.whole import RawColumn, RawFeatures
from bronx_gnn.noise.keys import node_keys

ReadStored = Callable[[str, int | None, Sequence[str] | None], pa.Table]
"""Reads columns of one part of a table, as they are in its file."""

_UNCHANGED_COLUMNS = ("index", "node_id", "split", "label", "mass")


class TableUpgrade:
    """Gives a table of shards the columns of the current version. For that version there is nothing to do."""

    def read(self, stored: ReadStored, table: str, part: int | None, columns: Sequence[str] | None) -> pa.Table:
        return stored(table, part, columns)


def table_upgrade(version: int, schema: Schema, parts: int, nodes: int) -> TableUpgrade:
    return _FromVersion1(schema, parts, nodes) if version == 1 else TableUpgrade()


class _FromVersion1(TableUpgrade):
    def __init__(self, schema: Schema, parts: int, nodes: int) -> None:
        self._features = schema.groups.get(Group(0, "features"))
        self._parts = parts
        self._nodes = nodes
        self._degrees: np.ndarray | None = None

    def read(self, stored: ReadStored, table: str, part: int | None, columns: Sequence[str] | None) -> pa.Table:
        if table in ("edges", "halo_edges"):
            return stored(table, part, columns)
        assert columns is not None, "nodes are read by the names of their columns"
        content = stored(table, part, [name for name in columns if name in _UNCHANGED_COLUMNS])
        found = dict(zip(content.column_names, content.columns, strict=True))
        if "key" in columns:
            found["key"] = node_keys(stored(table, part, ["node_id"])[0].combine_chunks())
        if "degree" in columns:
            found["degree"] = self._counted_degrees(stored)[arrow.array(stored(table, part, ["index"])[0])]
        if self._features is not None and set(columns) - found.keys():
            names = ["features"] if self._features.layout == "dense" else list(arrow.SPARSE_COLUMNS)
            found |= arrow.features_to_arrow(_decode(stored(table, part, names), self._features))
        return pa.table({name: found[name] for name in columns})

    def _counted_degrees(self, stored: ReadStored) -> np.ndarray:
        if self._degrees is None:
            degrees = np.zeros(self._nodes, np.int32)
            for part in range(self._parts):
                nodes, counts = np.unique(stored("edges", part, ["destination"])[0], return_counts=True)
                degrees[nodes] = counts
            self._degrees = degrees
        return self._degrees


def _decode(table: pa.Table, schema: FeatureSchema) -> RawFeatures:
    """Turn codes back into categories, and marks back into blanks. A blank that was not marked stays filled."""
    is_dense = schema.layout == "dense"
    encoded = (
        arrow.matrix_of(table, "features", schema.width) if is_dense else arrow.sparse_matrix_of(table, schema.width)
    )
    if not schema.columns:
        return RawFeatures(matrix=encoded)
    if isinstance(encoded, csr_array):
        encoded = encoded.tocsc()
    columns = []
    start = 0
    for column in schema.columns:
        block = encoded[:, start : start + column.width]
        start += column.width
        if column.is_categorical:
            codes = block @ np.arange(1, column.width + 1) - 1
            columns.append(RawColumn(column, names_at(codes.astype(np.int64), column.categories)))
            continue
        block = block if isinstance(block, np.ndarray) else block.toarray()
        values = np.where(block[:, 1:], np.nan, block[:, :1]) if column.marks_missing else block
        columns.append(RawColumn(column, values))
    if schema.matrix is None:
        return RawFeatures(columns)
    return RawFeatures(columns, csr_array(encoded[:, start:]) if schema.matrix.sparse else encoded[:, start:])
