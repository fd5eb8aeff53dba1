"""Where the examples are: in the node tables, in a table of their own, or in the rows of edge tables."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import pyarrow as pa

from bronx_gnn import console
from bronx_gnn.database.edges import EdgeTable, Spelt
from bronx_gnn.database.names import Names
from bronx_gnn.database.nodes import UNKNOWN, NodeIndex
from bronx_gnn.database.rows import Reading, RowTable, find_roles, find_time, sole_date_column, time_names
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.features import DecimalMark
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.derived import joined_cells
from bronx_gnn.tables.headers import USUAL_ENDS, start_of_nodes
from bronx_gnn.tables.ids import Lookup, as_ids, could_be_ids, looks_like_id
from bronx_gnn.tables.table import Table, plain


class Joined(Table):
    """The columns that have a role in all of some tables, one table after another."""

    def __init__(self, tables: Sequence[RowTable]) -> None:
        self.tables = tables
        roles = tables[0].roles if tables else {}
        self.roles = {role: name for role, name in roles.items() if all(role in each.roles for each in tables)}
        self.label_roles = [role for role in self.roles if role.startswith("label")]
        super().__init__(console.listing([each.table.name for each in tables], 3), [])

    def __len__(self) -> int:
        return sum(map(len, self.tables))

    def cells(self, role: str, known_mark: DecimalMark | None = None) -> Cells:
        first, *others = (each.cells(each.roles[role], known_mark) for each in self.tables)
        if not others:
            return first
        return replace(first, table=self, values=joined_cells([each.values for each in (first, *others)]))

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        yield pa.table({role: self.cells(role).values for role in columns})

    def where(self, row: int) -> str:
        for each in self.tables:
            if row < len(each):
                return each.table.where(row)
            row -= len(each)
        return self.name


@dataclass(frozen=True)
class ExampleRows:
    source: Literal["nodes", "examples", "edges"]
    nodes: np.ndarray
    """`[examples, ends]`."""
    joined: Joined
    rows: np.ndarray
    """Each example's row there, or `UNKNOWN` for a node that only the edges name."""
    id_columns: list[str]
    """The user's names for the ends, unless the examples are the nodes."""
    links: Sequence[str] = ()
    """The names of the relations whose rows these are, where those are links."""

    def spread(self, of_rows: np.ndarray, blanks: np.ndarray) -> np.ndarray:
        """Turn a value for each row of the tables into one for each example, by overwriting `blanks`."""
        blanks[self.rows >= 0] = of_rows[self.rows[self.rows >= 0]]
        return blanks


def find_examples(reading: Reading, nodes: NodeIndex, edges: Sequence[EdgeTable], relations: Names) -> ExampleRows:
    run = reading.run
    if reading.inputs.by_name("examples"):
        if reading.options.links and run is None:
            raise BadInput("--links makes its own examples. Leave out --examples, and give them to `bronx predict`.")
        return _of_their_table(reading, nodes, edges)
    if reading.options.links:
        return _of_links(reading, edges, relations)
    source = run.examples.source if run else "edges" if any(each.rows.label_columns for each in edges) else "nodes"
    if source == "edges":
        return _of_edges(reading, edges, relations)
    if run is None:
        return _of_nodes(nodes, [name for name, table in nodes.tables.items() if table.has_labels])
    if source == "nodes":
        wanted = [kind.name for kind in run.kinds if kind.has_labels]
        if not nodes.tables.keys() & set(wanted):
            cure = f"Give those nodes, as in --nodes {shlex.quote(wanted[0])}=FILE."
            raise BadInput(f"The run predicts for {console.listing(wanted)}. {cure}")
        return _of_nodes(nodes, wanted)
    if len(run.examples.id_columns) > 1 or run.examples.features:
        raise BadInput("The run predicts the rows of a table of examples. Give one with --examples.")
    return _of_nodes(nodes, run.examples.ends[0])


def _of_nodes(nodes: NodeIndex, kinds: list[str]) -> ExampleRows:
    tables = [table for name, table in nodes.tables.items() if name in kinds]
    row_of = np.full(len(nodes.kinds), UNKNOWN, np.int32)
    indices = np.concatenate([np.empty(0, int), *(table.indices for table in tables)])
    row_of[indices] = np.arange(len(indices))
    chosen = np.flatnonzero(np.isin(nodes.kinds, list(map(nodes.names.position, kinds)))).astype(np.int32)
    return ExampleRows("nodes", chosen[:, None], Joined(tables), row_of[chosen], [])


def _of_edges(reading: Reading, edges: Sequence[EdgeTable], relations: Names) -> ExampleRows:
    if reading.run is None:
        tables = [each for each in edges if each.rows.label_columns]
    else:
        positions = list(map(relations.position, reading.run.examples.relations))
        tables = [each for each in edges if np.isin(each.names, positions).any()]
    if not tables:
        raise BadInput("The run predicts edges, and there is none of its relations. Give some, or give --examples.")
    ends = np.concatenate([each.ends for each in tables])
    rows = np.flatnonzero((ends >= 0).all(axis=1))
    return ExampleRows("edges", ends[rows], Joined([each.rows for each in tables]), rows, tables[0].end_columns)


def _of_links(reading: Reading, edges: Sequence[EdgeTable], relations: Names) -> ExampleRows:
    asked = str(reading.options.links)
    known = list(relations.spellings)
    if reading.run is not None:
        names = reading.run.examples.relations
    elif asked.lower() == "all":
        names = known
    else:
        names = [name for name in known if Names([name]).position(asked) == 0]
        names = names or [name for name in known if asked.count(":") > 1 and name == Spelt.parse(asked, []).relation]
    if not names:
        raise BadInput(f'--links names "{asked}", which is no relation. Give all, or one of: {console.listing(known)}.')
    positions = list(map(relations.position, names))
    tables = [each for each in edges if np.isin(each.names, positions).any()] or edges[:1]
    ends = np.concatenate([each.ends for each in tables])
    is_link = np.concatenate([np.isin(each.names, positions) for each in tables])
    rows = np.flatnonzero(is_link & (ends >= 0).all(axis=1) & (ends[:, 0] != ends[:, 1]))
    links = [relations.spelling(name) for name in names]
    return ExampleRows("edges", ends[rows], Joined([each.rows for each in tables]), rows, tables[0].end_columns, links)


def _of_their_table(reading: Reading, nodes: NodeIndex, edges: Sequence[EdgeTable]) -> ExampleRows:
    options = reading.options
    if list(reading.inputs.by_name("examples")) != [None]:
        raise BadInput("--examples takes a file without a name. Name the kinds of its ids with --example-ids.")
    table = reading.inputs.open("examples", None, partial(start_of_nodes, options, None))
    roles = find_roles(table, reading, must_have=True)
    time = _time_column(table, list(roles.values()), reading)
    roles |= {"time": time} if time else {}
    lookups = {kind: Lookup(ids) for kind, ids in nodes.ids_by_kind.items() if len(ids)}
    named = _id_columns(table, [name for name in table.columns if name not in roles.values()], reading, nodes, edges)
    table.starts_with_id = table.columns[0] in named
    rows = RowTable(table, reading.inputs.workspace.hold(table.batches(table.columns), table.name), roles, reading)
    if not len(rows):
        raise BadInput(f"{table.name} has a header and no rows.")
    ends = []
    for column, kind in named.items():
        cells = rows.plain_cells(column)
        ids = as_ids(cells)
        kind = kind or _kind_of(cells, lookups)
        if kind not in lookups:
            raise BadInput(f'There is no node of the kind "{kind}". The kinds are: {console.listing(list(lookups))}.')
        places = lookups[kind].rows(ids)
        if reading.settings.data.unknown_nodes != "drop" and places.min() < 0:
            hint = lookups[kind].hint(str(ids[places.argmin()]))
            count = console.count(int(np.sum(places < 0)), "such row")
            cells.require(places >= 0, f"is no {kind} ({count}).{hint} Add the node, or set data.unknown_nodes=drop.")
        ends.append(np.where(places < 0, UNKNOWN, nodes.members(kind)[places]).astype(np.int32))
    known = np.flatnonzero(np.min(ends, axis=0) >= 0)
    if len(known) < len(rows):
        reading.notes.append(f"examples: {len(rows) - len(known):,} of unknown nodes dropped")
    return ExampleRows("examples", np.stack(ends, axis=1)[known], Joined([rows]), known, list(named))


def _time_column(table: Table, taken: list[str], reading: Reading) -> str | None:
    options = reading.options
    of_run = reading.run.examples.time_column if reading.run else None
    names = time_names(options.time) or time_names(options.edge_time)
    found = table.find(of_run or "") or find_time(table, ["examples"], names)
    if found or not options.are_timed:
        return found
    features = reading.run.examples.features if reading.run else None
    of_features = [each.name for each in features.columns] if features else []
    named = {*taken, *options.feature_columns, *options.categorical, *options.drop_columns, *of_features}
    free = [name for name in table.columns if name not in named]
    return table.find("as_of") or sole_date_column(table, free, "--time")


def _id_columns(
    table: Table, free: list[str], reading: Reading, nodes: NodeIndex, edges: Sequence[EdgeTable]
) -> dict[str, str | None]:
    """Find the one or two columns that name nodes, each with its kind if that is known."""
    given = [name.rpartition("=") if not table.find(name) else ("", "", name) for name in reading.options.example_ids]
    if len(given) > 2:
        raise BadInput("--example-ids takes one column, or two for a pair.")
    if given:
        return {table.need(name, "--example-ids"): kind and nodes.names.spelling(kind) for kind, _, name in given}

    kinds_by_name: dict[str, set[str]] = {}
    for kind in nodes.ids_by_kind:
        own = nodes.tables[kind].roles["id"] if kind in nodes.tables else kind
        for name in (own, kind, f"{kind} id"):
            kinds_by_name.setdefault(plain(name), set()).add(kind)
    for each in (each for each in edges if len(each.ends) and each.ends[0].min() >= 0):
        for name, node in zip(each.end_columns, each.ends[0], strict=True):
            kinds_by_name.setdefault(plain(name), {nodes.names.spellings[nodes.kinds[node]]})

    of_run = reading.run.examples if reading.run else None
    usual = [of_run.id_columns] if of_run else []
    wanted = len(of_run.ends[0]) if of_run and of_run.ends else None
    usual += [] if wanted == 1 else [*(each.end_columns for each in edges if wanted), *USUAL_ENDS]
    found = next((pair for pair in (list(map(table.find, names)) for names in usual if names) if all(pair)), None)
    columns = list(filter(None, found or ())) or [name for name in free if plain(name) in kinds_by_name]
    columns = columns or [name for name in free if looks_like_id(name) and could_be_ids(table.sample([name])[0])]
    columns = columns or free[:1] * (len(free) == 1)
    if len(columns) not in ((wanted,) if wanted else (1, 2)):
        if wanted == 2 and len(free) < 2:
            raise BadInput(f"{table.name} needs two columns of ids, since this run predicts pairs of nodes.")
        raise BadInput(f"{table.name}: which of {console.listing(free)} name nodes? Give --example-ids.")
    if of_run and len(of_run.ends) == 1:
        return dict(zip(columns, of_run.ends[0], strict=True))
    named = [kinds_by_name.get(plain(name), set()) for name in columns]
    return {name: min(kinds) if len(kinds) == 1 else None for name, kinds in zip(columns, named, strict=True)}


def _kind_of(cells: Cells, lookups: dict[str, Lookup]) -> str:
    found = {kind: int(lookup.has(as_ids(cells)).sum()) for kind, lookup in lookups.items()}
    best = [kind for kind, count in found.items() if count == max(found.values())]
    if len(best) > 1:
        raise BadInput(
            f"{cells.table.name}: {cells.name} could name a {' or a '.join(best[:3])}. Say which, as in "
            f"--example-ids {shlex.quote(f'{best[0]}={cells.name}')}."
        )
    return best[0]
