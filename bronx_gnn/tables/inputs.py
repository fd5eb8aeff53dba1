"""The tables that a user has given, as files or in memory, each perhaps under the name of a kind or a relation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from bronx_gnn.config.named_files import named_files
from bronx_gnn.config.schema import Tables
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.workspace import IN_MEMORY, Workspace
from bronx_gnn.storage.location import Downloads, Location, locate
from bronx_gnn.storage.text import TextFile
from bronx_gnn.tables.delimited import DelimitedTable, Start, Top
from bronx_gnn.tables.derived import Amended, Held, Stacked
from bronx_gnn.tables.folders import hive_keys, is_delta, read_delta, refuse_lakehouse, text_parts
from bronx_gnn.tables.splits import with_split_of_masks
from bronx_gnn.tables.table import Table, TypedTable

InMemory = Mapping[str, Any]
"""Frames and matrices in place of the files of `edges`, `nodes`, `examples` and `feature_file`, alone or by name."""
FindStart = Callable[[Top], Start | None]


class ByName(dict[str, Any]):
    """What is in memory for each kind or relation. A plain dict could be taken for a table's columns."""


@dataclass(frozen=True)
class TableInputs:
    options: Tables
    downloads: Downloads
    in_memory: InMemory
    workspace: Workspace = IN_MEMORY

    def by_name(self, role: str) -> dict[str | None, list[Any]]:
        """Give the paths and the objects of one role, such as `edges`. Those without a name are under None."""
        given: list[tuple[str | None, Any]] = list(named_files(getattr(self.options, role)))
        held = self.in_memory.get(role)
        if held is not None:
            given += held.items() if isinstance(held, ByName) else [(None, held)]
        grouped: dict[str | None, list[Any]] = {}
        for name, content in given:
            grouped.setdefault(name, []).append(content)
        if not grouped and role == "edges":
            raise BadInput("--edges is missing. Name the table of edges, or give a --database.")
        return grouped

    def feature_file(self, kind: str | None) -> Any:
        """Give the path or the object that has a kind's features, if there is one."""
        first, *others = self.by_name("feature_file").get(kind, [None])
        if others:
            raise BadInput("--feature-file takes one file for each kind of node, as KIND=FILE. Join the others to it.")
        return first

    @property
    def names_relations(self) -> bool:
        """Whether the user has named a kind, a relation, or anything that an edge carries besides its weight."""
        options = self.options
        columns = (options.node_type, options.edge_type, options.edge_features, options.outcomes, options.edge_time)
        return any(name for role in ("nodes", "edges", "feature_file") for name in self.by_name(role)) or any(columns)

    def open(self, role: str, name: str | None, find_start: FindStart) -> Table:
        """Open all the files that are given under this name, as one table."""
        tables = [self._open(content, role, name, find_start) for content in self.by_name(role)[name]]
        return with_split_of_masks(tables[0] if len(tables) == 1 else Stacked(tables), self.options.split)

    def open_typed(self, location: Location) -> TypedTable | Held:
        """Open Parquet, or a Delta Lake table."""
        path = self.downloads.local(location)
        if is_delta(path):
            return read_delta(path, location.name)
        if path.is_dir():
            refuse_lakehouse(location, path)
        return TypedTable.of_parquet(path, location.name)

    def open_file(self, location: Location, find_start: FindStart, *, has_header: bool | None) -> Table:
        """Open a file, or a folder of parts."""
        path = self.downloads.local(location)
        parts = text_parts(path)
        if not parts:
            typed = self.open_typed(location)
            return _with_range_index(typed) if isinstance(typed, TypedTable) else typed
        tables = []
        for part in parts:
            file = TextFile(part, str(location.name / part.relative_to(path)), self.options.encoding)
            table: Table = DelimitedTable(file, self.options.delimiter, has_header, find_start)
            for key, value in hive_keys(part, path).items():
                table = table if table.find(key) else Amended(table, key, partial(_constant, value))
            tables.append(table)
        return tables[0] if len(tables) == 1 else Stacked(tables, location.name)

    def _open(self, content: Any, role: str, name: str | None, find_start: FindStart) -> Table:
        options = self.options
        if isinstance(content, Table):
            return content
        if not isinstance(content, str):
            return TypedTable.of_frame(content, f"the {role[:-1]} table" if name is None else f"the table of {name}")
        header_role = "nodes" if role == "examples" else role
        has_header = None if options.header == "auto" else options.header in (True, header_role)
        return self.open_file(locate(content), find_start, has_header=has_header)


def _constant(value: str, batch: pa.Table, first_row: int) -> pa.Array:
    return pa.repeat(value, len(batch))


def _with_range_index(table: TypedTable) -> Table:
    """pandas stores an index that counts evenly as its start and its step, and not as a column."""
    index = table.range_index
    if index is None:
        return table

    def values(batch: pa.Table, first_row: int) -> pa.Array:
        return pa.array(index["start"] + index["step"] * (first_row + np.arange(len(batch))))

    amended = Amended(table, str(index["name"]), values)
    amended.index_columns = amended.columns[-1:]
    return amended
