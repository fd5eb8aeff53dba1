"""The rows of all edge tables: their ends, relations, weights, times and attributes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bronx_gnn import console
from bronx_gnn.config.schema import Tables
from bronx_gnn.datasets import understood
from bronx_gnn.datasets.node_values import NodeReader
from bronx_gnn.datasets.tables.cells import DECIMAL_MARKS, Cells
from bronx_gnn.datasets.tables.edges import end_columns, read_weights, unused_columns
from bronx_gnn.datasets.tables.headers import start_of_edges
from bronx_gnn.datasets.tables.table import Table, decoded
from bronx_gnn.datasets.typed.ends import EndFinder, Ends
from bronx_gnn.datasets.typed.names import Names
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.features import DecimalMark
from bronx_gnn.graph.room import Room
from bronx_gnn.graph.schema import Relation


@dataclass(frozen=True)
class EdgeTable:
    """Or a stretch of one."""

    table: Table
    content: pa.Table
    end_columns: list[str]
    found: pa.Table
    """The columns of `names`, and then of both `ends`."""
    decimal: DecimalMark | None
    """The mark that the user or the node tables have given."""
    first_row: int = 0

    def __len__(self) -> int:
        return len(self.content)

    def __getitem__(self, rows: slice) -> "EdgeTable":
        return replace(self, content=self.content[rows], found=self.found[rows], first_row=rows.start)

    @property
    def names(self) -> np.ndarray:
        """The position of each row's relation among the names."""
        return self.found[0].to_numpy()

    @cached_property
    def ends(self) -> list[Ends]:
        sides = (self.found.columns[1:4], self.found.columns[4:])
        return [Ends(kinds.to_numpy(), rows.to_numpy(), ids.combine_chunks()) for kinds, rows, ids in sides]

    def cells(self, name: str, run_mark: DecimalMark | None = None) -> Cells | None:
        """None if this table lacks the column."""
        column = self.table.find(name)
        if column is None:
            return None
        values = decoded(self.content[column])
        return Cells(self.table, column, values, run_mark or self.decimal, run_mark is not None, self.first_row)

    def line(self) -> understood.Line:
        ends = " → ".join(self.end_columns)
        return "edges", f"{self.table.title}: {console.count(len(self), 'row')}, {ends}"


@dataclass(frozen=True)
class EdgeRows:
    """The rows of all edge tables, one after another."""

    tables: Sequence[EdgeTable]
    room: Room

    def __iter__(self) -> Iterator[tuple[slice, EdgeTable]]:
        """Each stretch, with its place among all rows."""
        before = 0
        for table in self.tables:
            for rows in self.room.stretches(len(table)):
                yield slice(before + rows.start, before + rows.stop), table[rows]
            before += len(table)

    def map(self, function: Callable[[slice, EdgeTable], np.ndarray]) -> np.ndarray:
        """An array with an entry for each row."""
        return self.room.join(function(rows, stretch) for rows, stretch in self)

    def cells(self, name: str) -> Iterator[Cells]:
        """Each stretch of a column, in the tables that have it."""
        return filter(None, (stretch.cells(name) for _, stretch in self))


class Spelt(NamedTuple):
    """What `--edges` says before its `=`."""

    source_kind: str | None
    relation: str | None
    destination_kind: str | None

    @classmethod
    def parse(cls, name: str | None, of_run: Sequence[Relation]) -> "Spelt":
        """Names may have colons of their own, as `rdf:type` has. Those of a run's relations are known whole."""
        for relation in of_run:
            if name == relation.spelt:
                return cls(relation.source_kind, relation.name, relation.destination_kind)
        if not name or any(name == relation.name for relation in of_run):
            return cls(None, name or None, None)
        words = [word.strip() for word in name.split(":")]
        if len(words) == 2 or "" in words:
            raise BadInput(f'--edges "{name}=…" should be RELATION=FILE or SOURCE_KIND:RELATION:DESTINATION_KIND=FILE.')
        return cls(words[0], ":".join(words[1:-1]), words[-1]) if len(words) > 1 else cls(None, words[0], None)


def read_edge_tables(reader: NodeReader, finder: EndFinder, relations: Names) -> EdgeRows:
    options = reader.settings.tables
    of_run = reader.like.relations if reader.like else []
    spelt = {name: Spelt.parse(name, of_run) for name in reader.inputs.by_name("edges")}
    opened = {
        name: reader.inputs.open("edges", name, partial(start_of_edges, options, finder.is_node)) for name in spelt
    }
    named: dict[str, Sequence[str | None]] = {
        "edge-weight": [options.edge_weight],
        "edge-time": [options.edge_time],
        "edge-features": options.edge_features,
    }
    for option, columns in named.items():
        for column in filter(None, columns):
            if not any(table.find(column) for table in opened.values()):
                next(iter(opened.values())).need(column, f"--{option}")
    if options.edge_columns and not any(_has_named_ends(table, options) for table in opened.values()):
        end_columns(next(iter(opened.values())), finder.is_node, options.edge_columns, [], [])
    if options.edge_type and None not in opened and reader.like is None:
        raise BadInput("--edge-type and --edges RELATION=FILE each give the relations. Leave one out.")
    tables = [_read(table, spelt[name], reader, finder, relations) for name, table in opened.items()]
    return EdgeRows(tables, reader.inputs.room)


def _has_named_ends(table: Table, options: Tables) -> bool:
    return all(map(table.find, options.edge_columns))


def _read(table: Table, spelt: Spelt, reader: NodeReader, finder: EndFinder, relations: Names) -> EdgeTable:
    options = reader.settings.tables
    type_column = table.need(options.edge_type, "--edge-type") if options.edge_type and not spelt.relation else None
    asked = (type_column, options.edge_weight, options.edge_time, *options.edge_features)
    others = list(dict.fromkeys(filter(None, (table.find(name) for name in asked if name))))
    ends = _end_columns(table, spelt, others, reader, finder)
    table.starts_with_id = table.columns[0] in ends
    reader.notes.extend(unused_columns(table, [*ends, *others], options))
    room = reader.inputs.room
    content = room.hold(table.batches([*ends, *others]), table.name)

    def look_up(rows: slice) -> pa.Table:
        def cells(name: str) -> Cells:
            return Cells(table, name, decoded(content[name][rows]), first_row=rows.start)

        if type_column is None:
            names = np.full(rows.stop - rows.start, relations.position(spelt.relation or Relation().name), np.int16)
        else:
            names = relations.of_cells(cells(type_column), "relation")
        sources = finder.find(cells(ends[0]), spelt.source_kind)
        destinations = finder.find(cells(ends[1]), spelt.destination_kind)
        return pa.table([names, *sources, *destinations], list("1234567"))

    found = room.hold(map(look_up, room.stretches(len(content))), f"the ends of {table.name}")
    marks = {kind.nodes.decimal_mark for kind in finder.tables} - {None}
    decimal = DECIMAL_MARKS[options.decimal] or (marks.pop() if len(marks) == 1 else None)
    return EdgeTable(table, content, ends, found, decimal)


def _end_columns(table: Table, spelt: Spelt, others: list[str], reader: NodeReader, finder: EndFinder) -> list[str]:
    options = reader.settings.tables
    of_run = list(reader.like.relations) if reader.like else []
    of_run.sort(key=lambda relation: relation.name != spelt.relation)
    kinds = [kind for kind in (spelt.source_kind, spelt.destination_kind) if kind]
    # A database's link table names its ends after their kinds.
    usual = [*(relation.end_columns for relation in of_run), kinds, [f"{kind} id" for kind in kinds]]
    pair = next((pair for pair in usual if len({table.find(name) for name in pair} - {None}) == 2), [])
    named = options.edge_columns if _has_named_ends(table, options) else []
    return end_columns(table, finder.is_node, named, others, pair)


def read_all_weights(edges: EdgeRows, column: str, run_mark: DecimalMark | None) -> np.ndarray:
    """The rows of a table without the column weigh 1."""

    def weights(_: slice, stretch: EdgeTable) -> np.ndarray:
        cells = stretch.cells(column, run_mark)
        return np.ones(len(stretch), np.float32) if cells is None else read_weights(cells)

    return edges.map(weights)
