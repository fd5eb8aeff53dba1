"""All nodes in one index space: those of the tables in their order, and then those that only the edges name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from bronx_gnn import console
from bronx_gnn.database.kinds import NodeTable
from bronx_gnn.database.names import Names
from bronx_gnn.database.rows import Reading
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import as_text, is_uuid
from bronx_gnn.graph.schema import NodeKind
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.ids import as_ids, joined, without_point
from bronx_gnn.tables.table import Table, decoded

UNKNOWN = -1
_NAME_THE_ENDS = "Name the kinds of the ends, as in --edges SOURCE_KIND:RELATION:DESTINATION_KIND=FILE."


@dataclass(frozen=True)
class NodeIndex:
    names: Names
    tables: dict[str, NodeTable]
    kinds: np.ndarray
    """Each node's position among the names."""
    ids_by_kind: dict[str, pa.Array]

    @property
    def with_rows(self) -> int:
        return sum(map(len, self.tables.values()))

    def members(self, kind: str) -> np.ndarray:
        return np.flatnonzero(self.kinds == self.names.position(kind))

    @cached_property
    def ids(self) -> pa.Array:
        """Every node's id. They are text, unless all kinds have one type."""
        present = [ids for ids in self.ids_by_kind.values() if len(ids)] or [pa.array([], pa.int64())]
        if len(present) == 1:
            return present[0]
        if len({ids.type for ids in present}) > 1:
            present = [as_text(ids) for ids in present]
        return pa.concat_arrays(present).take(self.kinds.argsort(kind="stable").argsort())

    def ids_of(self, nodes: np.ndarray, kinds: Sequence[str]) -> pa.Array:
        """Give the ids of nodes of these kinds, as numbers if those kinds all have numbers."""
        ids = self.ids.take(nodes)
        are_whole = all(pa.types.is_integer(self.ids_by_kind[kind].type) for kind in kinds)
        return ids.cast(pa.int64()) if are_whole and not pa.types.is_integer(ids.type) else ids


class EndFinder:
    """Finds the nodes at the ends of edges. Those without a row get their indices once all tables have been seen."""

    def __init__(self, tables: Sequence[NodeTable], names: Names, reading: Reading) -> None:
        self._tables = tables
        self._names = names
        self._reading = reading
        self._workspace = reading.inputs.workspace
        self._new: list[tuple[np.ndarray, int, pa.Table]] = []
        """For each column of ends: its indices, its kind, and the `row` and `id` of those that are to be added."""

    def is_node(self, ids: pa.Array) -> np.ndarray:
        if not self._tables:
            return np.zeros(len(ids), bool)
        return np.any([kind.lookup.has(ids) for kind in self._tables], axis=0)

    def find(
        self, table: Table, columns: Sequence[str], kinds: Sequence[str | None], batches: Iterator[pa.Table]
    ) -> np.ndarray:
        """Give `[rows, 2]` indices, with `UNKNOWN` for a node that is dropped. `kinds` are the relation's, if known."""
        names = [self._names.spelling(kind or NodeKind().name) if kind or not self._tables else None for kind in kinds]
        candidates = [[each for each in self._tables if name in (None, each.name)] for name in names]
        found = self._workspace.appendable()
        blanks: list[int] = []

        def strays() -> Iterator[pa.Table]:
            """Yield the edges that have an unknown end, with null for an end that is known."""
            first_row = 0
            for batch in batches:
                both = [Cells(table, name, decoded(batch[name]), first_row=first_row) for name in columns]
                is_blank = np.any([self._blanks(each) for each in both], axis=0)
                blanks.append(int(is_blank.sum()))
                ids = [as_ids(each, is_blank) for each in both]
                pairs = np.stack(list(map(self._look_up, both, ids, candidates)), axis=1)
                found.append(pairs)
                rows = np.flatnonzero((pairs < 0).any(axis=1) & ~is_blank)
                unknown = [each.take(pa.array(rows, mask=pairs[rows, side] >= 0)) for side, each in enumerate(ids)]
                yield pa.table([first_row + rows, *map(_spelt_alike, unknown, candidates)], ["row", "0", "1"])
                first_row += len(batch)

        unknown = self._workspace.hold(strays())
        pairs = found.finish()
        if sum(blanks):
            rows = console.count(sum(blanks), "row")
            self._reading.notes.append(f"{table.name}: {rows} with a blank end, and so no edge")
        policy = self._reading.settings.data.unknown_nodes
        may_add = [not own or (policy == "add" and len(own) == 1) for own in candidates]
        refused = [side for side in range(2) if not may_add[side] and unknown[side + 1].null_count < len(unknown)]
        if refused and policy != "drop":
            raise self._unknown(table, columns, unknown, refused, candidates)
        for side in np.flatnonzero(may_add).tolist():
            kind = self._names.position(names[side] or candidates[side][0].name)
            self._new.append((pairs[:, side], kind, unknown.select([0, side + 1]).rename_columns(["row", "id"])))
        return pairs

    def finish(self) -> NodeIndex:
        """Add the nodes that only edges name, and fill in their indices."""
        tables = {table.name: table for table in self._tables}
        kinds = np.empty(sum(map(len, self._tables)), np.int16)
        for table in self._tables:
            kinds[table.indices] = self._names.position(table.name)
        ids_by_kind = {}
        for position, name in enumerate(self._names.spellings):
            ids = tables[name].lookup.ids if name in tables else pa.array([], pa.int64())
            own = [(ends, new) for ends, kind, new in self._new if kind == position]
            added = pa.chunked_array([chunk for _, new in own for chunk in new["id"].chunks], pa.large_string())
            added = added.unique().drop_null()
            index = pd.Index(added.to_numpy(False))
            for ends, new in own:
                for some in (new[rows].drop_null() for rows in self._workspace.chunks(len(new))):
                    ends[some["row"].to_numpy()] = len(kinds) + index.get_indexer(some["id"].to_numpy())
            kinds = np.pad(kinds, (0, len(added)), constant_values=position)
            ids_by_kind[name] = joined(ids, added) if len(added) else ids
        return NodeIndex(self._names, tables, kinds, ids_by_kind)

    def _blanks(self, cells: Cells) -> np.ndarray:
        """Mark the blank ends. They are refused as unknown nodes are, unless those are dropped."""
        if self._reading.settings.data.unknown_nodes != "drop":
            return np.zeros(len(cells.values), bool)
        return (cells.values if is_uuid(cells.values) else cells.text).is_null().to_numpy(False)

    def _look_up(self, cells: Cells, ids: pa.Array, candidates: Sequence[NodeTable]) -> np.ndarray:
        if len(self._tables) == len(candidates) == 1:
            return candidates[0].lookup.rows(ids)
        indices = np.full(len(ids), UNKNOWN, np.int32)
        for table in candidates:
            rows = table.lookup.rows(ids)
            shared = (rows >= 0) & (indices >= 0)
            if shared.any():
                other = next(each for each in candidates if indices[shared.argmax()] in each.indices)
                cells.require(~shared, f"is an id among both {other.name} and {table.name}. {_NAME_THE_ENDS}")
            indices[rows >= 0] = table.indices[rows[rows >= 0]]
        return indices

    def _unknown(
        self, table: Table, columns: Sequence[str], strays: pa.Table, sides: list[int], tables: list[list[NodeTable]]
    ) -> BadInput:
        is_stray = np.stack([strays[side + 1].is_valid().to_numpy() for side in sides], axis=1)
        first = int(is_stray.any(axis=1).argmax())
        side = sides[is_stray[first].argmax()]
        own = tables[side]
        ids = strays[side + 1].unique().drop_null()
        name = ids[0].as_py()
        start = f'{table.where(strays["row"][first].as_py())}: node "{name}"'
        start += f" in {columns[side]}" if len(self._names.spellings) > 1 else ""
        count = console.count(is_stray.any(axis=1).sum(), "such edge")
        other = next((each for each in self._tables if each.lookup.has(ids[:1])[0]), None)
        if other is not None:
            return BadInput(
                f"{start} is of the kind {other.name}, and should be of {own[0].name} ({count}). Correct the row or "
                "the relation's kinds, or swap the ends with --edge-columns."
            )
        hint = "".join(each.lookup.hint(name) for each in own)
        likely = own if len(own) == 1 else [each for each in own if each.other_column_with(ids[:1])]
        if likely:
            problem = likely[0].explain_unknown(ids if len(own) == 1 else ids[:1])
            cure = "Add the nodes, or set data.unknown_nodes to drop or add."
            return BadInput(f"{start} {problem} ({count}).{hint} {cure}")
        return BadInput(
            f"{start} is in no node table ({count}).{hint} Add the nodes, or set data.unknown_nodes=drop. If they are "
            f"of a kind without a table: {_NAME_THE_ENDS}"
        )


def _spelt_alike(ids: pa.Array, tables: Sequence[NodeTable]) -> pa.Array:
    return tables[0].lookup.spelt_alike(ids) if tables else without_point(as_text(ids))
