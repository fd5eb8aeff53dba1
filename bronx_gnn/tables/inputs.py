"""The tables that a user has given, as files or in memory, each perhaps under the name of a kind or a relation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bronx_gnn.config.named_files import named_files
from bronx_gnn.config.schema import Tables
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.workspace import IN_MEMORY, Workspace
from bronx_gnn.storage.location import Downloads, Location, locate
from bronx_gnn.storage.text import TextFile
from bronx_gnn.tables.delimited import DelimitedTable, Start, Top
from bronx_gnn.tables.derived import Stacked
from bronx_gnn.tables.lakehouse import refuse_lakehouse
from bronx_gnn.tables.table import Table, TypedTable, is_parquet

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
            raise BadInput("--edges is missing. Name the table of edges.")
        return grouped

    def feature_file(self, kind: str | None) -> Any:
        """A path, an object or None."""
        first, *others = self.by_name("feature_file").get(kind, [None])
        if others:
            raise BadInput("--feature-file takes one file for each kind of node, as KIND=FILE. Join the others to it.")
        return first

    @property
    def names_relations(self) -> bool:
        """Whether the user has named a kind, a relation, or anything that an edge carries besides its weight."""
        options = self.options
        has_names = any(name for role in ("nodes", "edges", "feature_file") for name in self.by_name(role))
        return has_names or any(
            (options.node_type, options.edge_type, options.edge_features, options.outcomes, options.edge_time)
        )

    def open(self, role: str, name: str | None, find_start: FindStart) -> Table:
        """Open all the files that are given under this name, as one table."""
        tables = [self._open(content, role, name, find_start) for content in self.by_name(role)[name]]
        return tables[0] if len(tables) == 1 else Stacked(tables)

    def open_parquet(self, location: Location) -> TypedTable:
        path = self.downloads.local(location)
        if path.is_dir():
            refuse_lakehouse(location, path)
        return TypedTable.of_parquet(path, location.name)

    def _open(self, content: Any, role: str, name: str | None, find_start: FindStart) -> Table:
        options = self.options
        if not isinstance(content, str):
            return TypedTable.of_frame(content, f"the {role[:-1]} table" if name is None else f"the table of {name}")
        location = locate(content)
        path = self.downloads.local(location)
        if is_parquet(path):
            return self.open_parquet(location)
        has_header = (
            None if options.header == "auto" else options.header in (True, "nodes" if role == "examples" else role)
        )
        file = TextFile(path, location.name, options.encoding)
        return DelimitedTable(file, options.delimiter, has_header, find_start)
