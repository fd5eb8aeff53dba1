"""Opening a user's tables: each is read, and its nodes are found. No value has been given a type yet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from bronx_gnn import console
from bronx_gnn.database.edges import EdgeTable, open_edges
from bronx_gnn.database.examples import ExampleRows, find_examples
from bronx_gnn.database.feature_file import read_matrices
from bronx_gnn.database.kinds import open_kinds
from bronx_gnn.database.names import Names
from bronx_gnn.database.nodes import EndFinder, NodeIndex
from bronx_gnn.database.rows import Reading, RowTable, time_names
from bronx_gnn.database.timeline import Timeline, read_timeline
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.raw import RawFeatures
from bronx_gnn.graph.schema import Relation


class EdgeChunk(NamedTuple):
    table: EdgeTable
    rows: slice
    times: np.ndarray | None
    """The rows' times, as the table gives them."""

    @property
    def ends(self) -> np.ndarray:
        return self.table.ends[self.rows]


@dataclass(frozen=True)
class Database:
    reading: Reading
    nodes: NodeIndex
    edges: list[EdgeTable]
    relation_names: Names
    examples: ExampleRows
    timeline: Timeline | None
    matrices: dict[str, RawFeatures]
    """For each kind, the features that came apart from its table."""

    def edge_chunks(self) -> Iterator[EdgeChunk]:
        for number, table in enumerate(self.edges):
            for rows in self.reading.inputs.workspace.chunks(len(table.ends)):
                yield EdgeChunk(table, rows, self.timeline.edges[number][rows] if self.timeline else None)

    def relations_in(self, chunk: EdgeChunk) -> tuple[np.ndarray, list[Relation | None]]:
        """Number the rows by their relation, which is a name with the kinds of its ends. None is for an unknown end."""
        kinds = self.nodes.names.spellings
        shape = (len(self.relation_names.spellings), len(kinds) + 1, len(kinds) + 1)
        if shape == (1, 2, 2) and chunk.ends.size and chunk.ends.min() >= 0:  # There is only one to be of.
            codes = np.broadcast_to(np.int8(0), len(chunk.ends))
            distinct = np.zeros(1, int)
        else:
            of_ends = self._kinds_and_none[chunk.ends]
            codes, distinct = pd.factorize(np.ravel_multi_index((chunk.table.names[chunk.rows], *of_ends.T), shape))

        def relation(name: int, source: int, destination: int) -> Relation | None:
            if len(kinds) in (source, destination):
                return None
            return Relation(
                name=self.relation_names.spellings[name],
                source_kind=kinds[source],
                destination_kind=kinds[destination],
                is_bare=False,
                end_columns=chunk.table.end_columns,
                time_column=chunk.table.rows.roles.get("time"),
            )

        return codes, list(map(relation, *np.unravel_index(distinct, shape)))

    @cached_property
    def _kinds_and_none(self) -> np.ndarray:
        return np.append(self.nodes.kinds, np.int16(len(self.nodes.names.spellings)))


def open_database(reading: Reading) -> Database:
    options = reading.options
    run = reading.run
    if (options.val_from or options.test_from) and not options.are_timed:
        raise BadInput("--val-from and --test-from need --time, the column that they cut.")
    kind_names = Names(run.kind_names if run else ())
    relation_names = Names([relation.name for relation in run.relations] if run else ())
    kinds = open_kinds(reading, kind_names)
    if options.label is None and options.links is None and run is None:
        columns = f" {kinds[0].table.name} has: {console.listing(kinds[0].columns, 20)}." if kinds else ""
        raise BadInput(f"Name the column to predict with --label, or give --links.{columns}")
    finder = EndFinder(kinds, kind_names, reading)
    has_labels = reading.inputs.by_name("examples") or any(kind.has_labels for kind in kinds)
    edges = open_edges(reading, finder, relation_names, may_have_labels=bool(options.links) or not has_labels)
    nodes = finder.finish()
    examples = find_examples(reading, nodes, edges, relation_names)
    for kind in kinds:
        kind.lookup.release()

    marks = {kind.decimal_mark for kind in kinds} - {None}
    for table in (each.rows for each in edges if len(marks) == 1):
        table.usual_mark = min(filter(None, marks))
    own = examples.joined.tables if examples.source == "examples" else []
    _check_names(reading, [*kinds, *own], [each.rows for each in edges])
    if run is None and not (examples.joined.label_roles or options.links):
        raise BadInput(f"{options.label} is blank in every node table. Label some nodes.")
    timeline = read_timeline(reading, nodes, edges, examples)
    return Database(reading, nodes, edges, relation_names, examples, timeline, read_matrices(reading, nodes))


def _check_names(reading: Reading, of_nodes: list[RowTable], of_edges: list[RowTable]) -> None:
    """Refuse a column's name that no table has."""
    options = reading.options
    plain = {"--id": options.id, "--label": options.label, "--split": options.split}  # These name no table.
    named: dict[str, Sequence[str | None]] = {option: [name] for option, name in plain.items()}
    if reading.run is None and not options.layout:
        for name in ("feature_columns", "drop_columns", "categorical", "text"):
            named[f"--{name.replace('_', '-')}"] = getattr(options, name)
        named |= {"--time": time_names(options.time), "--edge-time": time_names(options.edge_time)}
    tables = [each.table for each in (*of_nodes, *of_edges)]
    for option, names in named.items():
        for name in (name for name in names if name and name not in reading.optional):
            spellings = (name, name.partition(",")[0], name if option in plain else name.partition(".")[2])
            if any(table.find(*spellings) for table in tables):
                continue
            likely = tables[len(of_nodes) :] if option == "--edge-time" or not of_nodes else tables[: len(of_nodes)]
            if len(likely) == 1:
                likely[0].need(name, option)
            known = console.listing(list(dict.fromkeys(each for table in likely for each in table.columns)), 30)
            raise BadInput(f'No table has a column "{name}" for {option}. They have: {known}.')
