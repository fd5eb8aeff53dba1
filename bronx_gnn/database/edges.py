"""The edge tables: which columns have which role, and the nodes at each row's ends."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bronx_gnn import console
from bronx_gnn.database.names import Names
from bronx_gnn.database.nodes import EndFinder
from bronx_gnn.database.rows import Reading, RowTable, find_roles, find_time, sole_date_column, time_names
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.schema import Relation
from bronx_gnn.tables.headers import USUAL_ENDS, again, start_of_edges
from bronx_gnn.tables.ids import could_be_ids
from bronx_gnn.tables.table import Table


@dataclass(frozen=True, eq=False)
class EdgeTable:
    rows: RowTable
    """The columns other than the ends."""
    end_columns: list[str]
    ends: np.ndarray
    """`[rows, 2]` indices of nodes."""
    names: np.ndarray
    """The position of each row's relation among the relations' names."""


class Spelt(NamedTuple):
    """What `--edges` says before its `=`."""

    source_kind: str | None
    relation: str | None
    destination_kind: str | None

    @classmethod
    def parse(cls, name: "str | Spelt | None", of_run: Sequence[Relation]) -> "Spelt":
        """Parse a name, which may have colons of its own, as `rdf:type` has. A run's relations are known whole."""
        if isinstance(name, Spelt):
            return name
        for relation in of_run:
            if name and name == relation.spelt:
                return cls(relation.source_kind, relation.name, relation.destination_kind)
        if not name or any(name == relation.name for relation in of_run):
            return cls(None, name or None, None)
        words = [word.strip() for word in name.split(":")]
        if len(words) == 2 or "" in words:
            raise BadInput(f'--edges "{name}=…" should be RELATION=FILE or SOURCE_KIND:RELATION:DESTINATION_KIND=FILE.')
        return cls(words[0], ":".join(words[1:-1]), words[-1]) if len(words) > 1 else cls(None, words[0], None)


def open_edges(reading: Reading, finder: EndFinder, relations: Names, *, may_have_labels: bool) -> list[EdgeTable]:
    options = reading.options
    of_run = reading.run.relations if reading.run else []
    spelt = {name: Spelt.parse(name, of_run) for name in reading.inputs.by_name("edges")}
    find_start = partial(start_of_edges, options, finder.is_node)
    opened = {name: reading.inputs.open("edges", name, find_start) for name in spelt}
    first = next(iter(opened.values()))
    named: dict[str, Sequence[str | None]] = {
        "edge-weight": [options.edge_weight],
        "edge-features": options.edge_features,
        "outcomes": options.outcomes,
    }
    for option, columns in named.items():
        for column in (each for each in columns if each and each not in reading.optional):
            if not any(table.find(column) for table in opened.values()):
                first.need(column, f"--{option}")
    if not any(all(map(table.find, options.edge_columns)) for table in opened.values()):
        for column in options.edge_columns:
            first.need(column, "--edge-columns")
    if options.edge_type and None not in opened and reading.run is None:
        raise BadInput("--edge-type and --edges RELATION=FILE each give the relations. Leave one out.")
    return [_read(table, spelt[name], reading, finder, relations, may_have_labels) for name, table in opened.items()]


def _read(
    table: Table, spelt: Spelt, reading: Reading, finder: EndFinder, relations: Names, may_have_labels: bool
) -> EdgeTable:
    options = reading.options
    roles = find_roles(table, reading, must_have=False) if may_have_labels else {}
    if options.edge_type and not spelt.relation:
        roles["type"] = table.need(options.edge_type, "--edge-type")
    weight = table.find(options.edge_weight or "")
    roles |= {"weight": weight} if weight else {}
    asked = (*roles.values(), *options.edge_features, *options.outcomes)
    others = list(dict.fromkeys(filter(None, (table.find(name) for name in asked if name))))
    time = _time_column(table, spelt, others, reading)
    if time:
        roles["time"] = time
        others = list(dict.fromkeys([*others, time]))
    ends = _end_columns(table, spelt, others, reading, finder)
    table.starts_with_id = table.columns[0] in ends
    unused = [name for name in table.columns if name not in (*ends, *others) and not name.startswith("Unnamed: ")]
    if unused:
        needs_hint = not (options.edge_weight or options.edge_features or options.links)
        hint = " (see --edge-weight and --edge-features)" if needs_hint else ""
        reading.notes.append(f"edge columns left out: {console.listing(unused)}{hint}")

    workspace = reading.inputs.workspace
    kinds = (spelt.source_kind, spelt.destination_kind)
    if others:
        content = workspace.hold(table.batches([*ends, *others]), table.name)
        batches: Iterator[pa.Table] = (content[rows] for rows in workspace.chunks(len(content)))
    else:
        batches = console.counting(f"Reading {table.name}, row", table.batches(ends), len)
    pairs = finder.find(table, ends, kinds, batches)
    if not others:  # Only the number of rows is kept.
        content = pa.table([pa.nulls(len(pairs))], ["_"])
    rows = RowTable(table, content.select(others), roles, reading)
    if "type" in roles:
        chunks = workspace.chunks(len(pairs))
        names = workspace.join(relations.of_cells(rows.plain_cells(roles["type"], some), "relation") for some in chunks)
    else:
        names = np.broadcast_to(np.int16(relations.position(spelt.relation or Relation().name)), len(pairs))
    return EdgeTable(rows, ends, pairs, names)


def _time_column(table: Table, spelt: Spelt, taken: list[str], reading: Reading) -> str | None:
    """Find the column of an edge table's times. Where anything has a time, its dates are never passed over."""
    options = reading.options
    named = find_time(table, [spelt.relation], time_names(options.edge_time))
    if named or not options.are_timed or table.known_roles is not None:
        return named
    if reading.run is not None:
        of_run = [each for each in reading.run.relations if spelt.relation in (None, each.name) and each.time_column]
        names = [each.time_column or "" for each in of_run]
        found = table.find(*names)
        return found or (table.need(names[0], "the time of its edges") if names and not options.edge_type else None)
    dropped = set(map(table.find, options.drop_columns))
    free = [name for name in table.columns if name not in taken and name not in dropped]
    return find_time(table, [spelt.relation], time_names(options.time)) or sole_date_column(table, free, "--edge-time")


def _end_columns(table: Table, spelt: Spelt, others: list[str], reading: Reading, finder: EndFinder) -> list[str]:
    """Find the columns of the source and the destination. The `others` have another role."""
    if table.known_roles is not None:
        return [table.known_roles["source"], table.known_roles["destination"]]
    named = reading.options.edge_columns
    if named and all(map(table.find, named)):
        ends = [table.need(name, "--edge-columns") for name in named]
        if len(ends) != 2 or len(set(ends) - set(others)) != 2:
            raise BadInput("--edge-columns takes two different columns, as in from,to, and neither has another role.")
        return ends
    of_run = sorted(reading.run.relations if reading.run else [], key=lambda relation: relation.name != spelt.relation)
    kinds = [kind for kind in (spelt.source_kind, spelt.destination_kind) if kind]
    # A database's link table names its ends after their kinds.
    likely = [*(relation.end_columns for relation in of_run), kinds, [f"{kind} id" for kind in kinds]]
    usual = next((pair for pair in likely if len({table.find(name) for name in pair} - {None}) == 2), [])
    repeated = [(name, again(name)) for name in table.columns if again(name) in table.columns]
    for pair in (usual, *USUAL_ENDS, *(repeated if len(repeated) == 1 else ())):
        ends = [found for found in map(table.find, pair) if found and found not in others]
        if len(ends) == 2:
            return ends
    free = [name for name in table.columns if name not in others]
    if len(free) > 2:
        free = [name for name in free if not name.startswith("Unnamed: ")]
    if len(free) > 2 and table.columns[0] != "1":
        sample = zip(free, table.sample(free), strict=True)
        free = [name for name, ids in sample if could_be_ids(ids) and np.sum(finder.is_node(ids)) > len(ids) / 2]
        if len(free) != 2:
            known = console.listing(table.columns)
            raise BadInput(f"{table.name}: which of {known} are the ends? Give --edge-columns.")
    if len(free) < 2:
        raise BadInput(f"{table.name} has only the column {console.listing(free)}. An edge needs two, for its ends.")
    return free[:2]
