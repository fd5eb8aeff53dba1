"""Tables of shards of format versions 1 and 2, read as those of the current version. Their files are never changed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from bronx_gnn.graph import arrow
from bronx_gnn.graph.categories import names_at, positions_in
from bronx_gnn.graph.features import FeatureSchema, Group
from bronx_gnn.graph.raw import RawColumn, RawFeatures
from bronx_gnn.graph.schema import Schema
from bronx_gnn.migrations.manifest import SNAPSHOTS
from bronx_gnn.noise.keys import node_keys

ReadStored = Callable[[str, int | None, Sequence[str] | None], pa.Table]
"""Reads columns of one part of a table, as they are in its file."""

_FIELDS = ("features", "feature_indices", "feature_values", "categories")


@dataclass
class StoredFormat:
    """Finds and reads a table's part in the current version. Each earlier version has a subclass."""

    stored: ReadStored
    schema: Schema
    sizes: Sequence[int]
    """The nodes in each part."""
    sections: int
    made_with: dict[str, str]

    def path(self, table: str, part: int) -> str:
        return f"{table}/part-{part:05d}.parquet"

    def read(self, table: str, part: int | None, columns: Sequence[str] | None) -> pa.Table:
        return self.stored(table, part, columns)


class _Version2(StoredFormat):
    """Version 2, in which nodes had the labels and splits, plain features no struct, and snapshots counted from 0."""

    @property
    def _parts(self) -> int:
        return len(self.sizes) // self.sections

    def path(self, table: str, part: int) -> str:
        snapshot = [*SNAPSHOTS[: self.sections - 1], None][part // self._parts]
        table = table.replace("examples", "nodes")
        return super().path(f"{snapshot}_{table}" if snapshot else table, part % self._parts)

    def read(self, table: str, part: int | None, columns: Sequence[str] | None) -> pa.Table:
        first_part = (part or 0) // self._parts * self._parts
        if table.endswith("examples"):
            content = self._examples(table, part)
            content = content if columns is None else content.select(list(columns))
        elif table.endswith("nodes"):
            assert columns is not None, "nodes are read by the names of their columns"
            content = self._nodes(table, part, columns)
        else:
            content = self.stored(table, part, columns)
        indices = ["node" if table.endswith("examples") else "index", "source", "destination"]
        offsets = dict.fromkeys(indices, sum(self.sizes[:first_part])) | {"source_part": first_part}
        for name, offset in offsets.items():
            if offset and name in content.column_names:
                moved = pc.add(content[name], pa.scalar(offset, content[name].type))
                content = content.set_column(content.column_names.index(name), name, moved)
        return content

    def _nodes(self, table: str, part: int | None, columns: Sequence[str]) -> pa.Table:
        if self.schema.edge_width or Group(0).column not in columns:
            return self.stored(table, part, columns)
        fields = [name for name in self.stored(table, None, None).column_names if name in _FIELDS]
        others = [name for name in columns if name != Group(0).column]
        content = self.stored(table, part, [*others, *fields])
        struct = pa.StructArray.from_arrays([content[name].combine_chunks() for name in fields], fields)
        return content.select(others).append_column(Group(0).column, struct)

    def _examples(self, table: str, part: int | None) -> pa.Table:
        kinds = [kind for kind in self.schema.kinds if kind.has_labels]
        has_kinds = len(self.schema.kinds) > 1
        columns = ["index", "key", "split", "label", "node_id"]
        nodes = self._nodes(table, part, [*columns, "kind"] if has_kinds else columns)
        nodes = nodes.append_column("node", nodes["index"])
        with_rows = pa.scalar(self.made_with.get("nodes_with_rows"), pa.string()).cast(pa.int64())
        nodes = nodes.append_column("has_row", pc.less(nodes["index"], with_rows))
        if self.sections > 1 and part is not None:
            nodes = nodes.filter(positions_in(nodes["split"], SNAPSHOTS) % 3 == part // self._parts)
        if not has_kinds:
            return nodes
        nodes = nodes.filter(positions_in(nodes["kind"], [kind.name for kind in kinds]) >= 0)
        if all(kind.has_whole_ids for kind in kinds) and not pa.types.is_integer(nodes["node_id"].type):
            nodes = nodes.set_column(nodes.column_names.index("node_id"), "node_id", nodes["node_id"].cast(pa.int64()))
        return nodes.rename_columns({"kind": "node_type"})


class _Version1(_Version2):
    """Version 1, whose nodes had no key or degree, and held one-hot codes and filled blanks in place of raw values."""

    def _nodes(self, table: str, part: int | None, columns: Sequence[str]) -> pa.Table:
        unchanged = [name for name in columns if name not in ("key", "degree", Group(0).column)]
        content = self.stored(table, part, unchanged)
        found = dict(zip(content.column_names, content.columns, strict=True))
        if "key" in columns:
            found["key"] = node_keys(self.stored(table, part, ["node_id"])[0].combine_chunks())
        if "degree" in columns:
            found["degree"] = self._degrees[arrow.array(self.stored(table, part, ["index"])[0])]
        if Group(0).column in columns:
            features = self.schema.groups[Group(0)]
            names = _FIELDS[:1] if features.layout == "dense" else _FIELDS[1:3]
            found[Group(0).column] = arrow.features_to_arrow(_decode(self.stored(table, part, list(names)), features))
        return pa.table({name: found[name] for name in columns})

    @cached_property
    def _degrees(self) -> np.ndarray:
        degrees = np.zeros(sum(self.sizes), np.int32)
        for part in range(self._parts):
            nodes, counts = np.unique(self.stored("edges", part, ["destination"])[0], return_counts=True)
            degrees[nodes] = counts
        return degrees


EARLIER_FORMATS: dict[int, type[StoredFormat]] = {1: _Version1, 2: _Version2}


def _decode(table: pa.Table, schema: FeatureSchema) -> RawFeatures:
    """Turn codes back into categories, and marks back into blanks. A blank that was not marked stays filled."""
    width = schema.width
    is_dense = schema.layout == "dense"
    encoded = arrow.matrix_of(table, "features", width) if is_dense else arrow.sparse_matrix_of(table, width)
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
