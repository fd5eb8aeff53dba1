"""Turning tables and their layout into a node table for each, and an edge table for each key."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from bronx_gnn import console
from bronx_gnn.config.layout import Key, TableLayout
from bronx_gnn.database.edges import Spelt
from bronx_gnn.database.relational.keys import ROWS_AT_ONCE, Followed, References, read_times
from bronx_gnn.errors import BadInput
from bronx_gnn.noise.keys import mixed_keys, node_keys
from bronx_gnn.storage import mapped
from bronx_gnn.tables.derived import Held
from bronx_gnn.tables.inputs import ByName
from bronx_gnn.tables.times import as_arrow

_MADE_ID = "(row)"
_MADE_TIME = "(time)"
_MOST_ROUNDS = 1000


class JoinedTables(NamedTuple):
    layout: list[TableLayout]
    by_role: dict[str, ByName]
    """The `nodes` and the `edges`."""
    lines: list[tuple[str, str]]
    """What was understood, as titles and texts."""


def join(tables: Mapping[str, Held], layout: Sequence[TableLayout]) -> JoinedTables:
    layout = [_as_spelt(own, tables) for own in layout]
    joiner = _Joiner(tables, layout)
    nodes = ByName({own.name: joiner.nodes(own) for own in layout})
    edges: dict[Any, Held] = {
        Spelt(name, key.column, key.table): _edges(nodes[name], key, nodes[key.table], found.rows)
        for (name, key), found in joiner.followed.items()
    }
    lines = [line for own in layout for line in joiner.describe(own)]
    return JoinedTables(layout, {"nodes": nodes, "edges": ByName(edges)}, lines)


def _as_spelt(own: TableLayout, tables: Mapping[str, Held]) -> TableLayout:
    """Give the columns the names that they have in the table. One that is left out need not be there."""
    table = tables[own.name]

    def need(column: str) -> str:
        return table.need(column, "tables.layout")

    return TableLayout(
        name=own.name,
        id=own.id and need(own.id),
        time=own.time and need(own.time),
        keys=[key.model_copy(update={"column": need(key.column)}) for key in own.keys],
        categories=list(map(need, own.categories)),
        left_out=[table.find(column) or column for column in own.left_out],
    )


class _Joiner:
    """Follows every key, and gives every row its time."""

    def __init__(self, tables: Mapping[str, Held], layout: Sequence[TableLayout]) -> None:
        self._tables = tables
        self._ids = {own.name: own.id for own in layout}
        self._references = References(tables)
        self.followed = {(own.name, key): self._follow(own.name, key) for own in layout for key in own.keys}

        read = {own.name: read_times(tables[own.name], own.time) for own in layout if own.time}
        forms = {is_date: name for name, (times, is_date) in read.items() if not np.isnan(times).all()}
        if len(forms) > 1:
            raise BadInput(
                f"The times of {forms[True]} are dates, and those of {forms[False]} numbers. Save them alike."
            )
        self._is_date = next(iter(forms), True)
        self._times = {name: own.copy() for name, (own, _) in read.items()}
        """With NaN for a row that has none."""
        self._hold_back()
        self._moved = {name: int(np.sum(self._times[name] > own)) for name, (own, _) in read.items()}
        """The number of rows that refer to later ones."""

    def _follow(self, name: str, key: Key) -> Followed:
        to = key.table in self._ids and (key.to or self._ids[key.table])
        if not to:
            raise BadInput(f"{name}.{key.column} refers to {key.table}, which has no id in tables.layout. Add it.")
        return self._references.follow(name, key.column, key.table, self._tables[key.table].need(to, "tables.layout"))

    def _hold_back(self) -> None:
        """Give each row the latest of its own time and those of the rows that it refers to, through any chain."""
        for _ in range(_MOST_ROUNDS):
            has_changed = False
            for (name, key), (rows, _) in self.followed.items():
                if key.table in self._times:
                    theirs = np.append(self._times[key.table], np.nan)[rows]
                    has_changed |= name not in self._times
                    own = self._times.setdefault(name, np.full(len(rows), np.nan))
                    is_later = ~np.isnan(theirs) & ~(own >= theirs)
                    own[is_later] = theirs[is_later]
                    has_changed |= bool(is_later.any())
            if not has_changed:
                break

    def _made_ids(self, own: TableLayout) -> pa.Array:
        """Name rows without an id by their keys and their time, so that neither their order nor other rows matter."""
        parts = [self._times[own.name]] if own.name in self._times else []
        for key in own.keys:
            ids = self._references.lookup(key.table, key.to or self._ids[key.table] or "").ids
            parts.append(np.append(node_keys(ids), -1)[self.followed[own.name, key].rows])
        if not parts:
            return pa.array(np.arange(self._tables[own.name].count_rows()))
        keys = mixed_keys(np.zeros(len(parts[0]), np.int64), *parts)
        return pa.array(mixed_keys(keys, _repeats_before(keys)))

    def nodes(self, own: TableLayout) -> Held:
        """Make a table's nodes. A key is no feature, unless it is a category too."""
        table = self._tables[own.name]
        hidden = {*own.left_out, *(key.column for key in own.keys)} - {own.id, own.time, *own.categories}
        roles = {"id": own.id or _MADE_ID}
        made = {_MADE_ID: self._made_ids(own)} if own.id is None else {}
        if own.name in self._times:
            roles["time"] = own.time or _MADE_TIME
            # The user's own column stays where it can, since it has the zone in which typed times are meant.
            if own.time is None or self._moved[own.name] or np.isnan(read_times(table, own.time)[0]).any():
                made[roles["time"]] = as_arrow(self._times[own.name], is_date=self._is_date)
        content = table.content.drop_columns([name for name in table.columns if name in hidden or name in made])
        for name, values in made.items():
            content = content.append_column(name, mapped.hold([pa.table([values], [name])])[name])
        nodes = Held(table.name, content, table)
        nodes.known_roles = roles
        nodes.categories = own.categories
        return nodes

    def describe(self, own: TableLayout) -> Iterator[tuple[str, str]]:
        rows = console.count(self._tables[own.name].count_rows(), "row")
        named = f"named by {own.id}" if own.id else "with no id"
        if own.time:
            moved = self._moved[own.name]
            timed = f"timed by {own.time}" + (f" ({moved:,} held back until a row that they refer to)" if moved else "")
        else:
            timed = "timed by the rows that it refers to" if own.name in self._times else "with no time"
        yield "table", f"{own.name}: {rows}, {named}, {timed}"
        for key in own.keys:
            found = self.followed[own.name, key]
            counts = {"blank": found.blank, "dangling": found.dangling}
            remarks = [f"{count:,} {what}" for what, count in counts.items() if count]
            if key.column in own.categories:
                remarks.append("also a category")
            yield "", f"  {key.column} → {key.table}" + (f" ({', '.join(remarks)})" if remarks else "")


def _repeats_before(keys: np.ndarray) -> np.ndarray:
    """Count the earlier rows with each row's key. Few have any, and sorting finds those quicker than grouping all."""
    rising = np.sort(keys)
    is_repeated = pd.Series(keys, copy=False).isin(rising[1:][rising[1:] == rising[:-1]]).to_numpy()
    counts = np.zeros(len(keys), np.int64)
    counts[is_repeated] = pd.Series(keys[is_repeated]).groupby(keys[is_repeated]).cumcount()
    return counts


def _edges(sources: Held, key: Key, destinations: Held, rows: np.ndarray) -> Held:
    """Make a key's edges. The ends are named as the user's columns are, so that examples can name them alike."""
    own, theirs = ((each.known_roles or {})["id"] for each in (sources, destinations))
    names = [own if own != key.column else _MADE_ID, key.column]
    ids = destinations.cells(theirs).values

    def batches() -> Iterator[pa.Table]:
        for some in mapped.chunks(len(rows), ROWS_AT_ONCE):
            is_found = rows[some] >= 0
            yield pa.table([sources.cells(own, some).values.filter(is_found), ids.take(rows[some][is_found])], names)

    edges = Held(f"{sources.name}, {key.column}", mapped.hold(batches()))
    edges.known_roles = dict(zip(("source", "destination"), names, strict=True))
    return edges
