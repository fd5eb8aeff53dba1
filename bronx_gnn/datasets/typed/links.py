"""Joining the edge tables: the relations that they hold, and the nodes that only they name."""

import difflib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from bronx_gnn.datasets.node_values import NodeReader
from bronx_gnn.datasets.typed.edge_rows import EdgeRows, EdgeTable
from bronx_gnn.datasets.typed.ends import NO_KIND, NO_ROW, Ends
from bronx_gnn.datasets.typed.names import MOST_NAMES, Names
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.schema import Relation

UNSEEN = -1
_ALIKE = 0.6


class Relations(NamedTuple):
    schema: list[Relation]
    positions: np.ndarray
    """Of each row's relation in the schema, or `UNSEEN` for a row that is left out."""
    reverses: np.ndarray | None
    """Of each relation's way back."""


def find_relations(edges: EdgeRows, periods: np.ndarray, kinds: Names, names: Names, reader: NodeReader) -> Relations:
    """A relation is a name with the kinds of its ends. They are the run's, or else those that training sees."""
    shape = (len(names.spellings), len(kinds.spellings) + 1, len(kinds.spellings) + 1)

    def codes_of(stretch: EdgeTable) -> np.ndarray:
        return np.ravel_multi_index((stretch.names, *(end.kinds for end in stretch.ends)), shape, mode="wrap")

    found: dict[int, Relation | None] = {}
    counts: Counter[int] = Counter()
    in_training = set()
    for rows, stretch in edges:
        codes = codes_of(stretch)
        in_training |= set(np.unique(codes[periods[rows] == 0]))
        for code, first, count in zip(*np.unique(codes, return_index=True, return_counts=True), strict=True):
            counts[code] += count
            found.setdefault(code, _relation_of(stretch, first, kinds, names))
    found = dict(sorted(found.items()))
    trained = (each for code, each in found.items() if code in in_training)
    schema = reader.like.relations if reader.like else _with_reverses(list(filter(None, trained)), reader)
    position_of = {relation.key: position for position, relation in enumerate(schema)}
    if reader.like is not None and not reader.settings.tables.edge_type:
        _refuse_misspelt(list(filter(None, found.values())), schema)
    for code, each in found.items():
        count = counts[code]
        if each is None:
            reader.notes.append(f"edges: {count:,} to unknown nodes dropped")
        elif each.key not in position_of:
            reader.notes.append(f"edges: {count:,} dropped, since training never saw {describe(each)}")
    positions = np.array([position_of.get(each.key, UNSEEN) if each else UNSEEN for each in found.values()], np.int16)
    reverses = None
    if any(relation.is_reversed for relation in schema):
        reverses = np.array([position_of[relation.way_back.key] for relation in schema], np.int16)
    of_rows = edges.map(lambda _, stretch: positions[np.searchsorted(list(found), codes_of(stretch))])
    return Relations(schema, of_rows, reverses)


def _refuse_misspelt(found: list[Relation], of_run: list[Relation]) -> None:
    """Refuse a relation that the run does not know while one with a like name is absent."""
    known = {relation.key for relation in of_run}
    present = {relation.key for relation in found}
    absent = {each.spelt.lower(): each for each in of_run if not each.is_reversed and each.key not in present}
    for relation in (each for each in found if each.key not in known):
        for name in difflib.get_close_matches(relation.spelt.lower(), absent, n=1, cutoff=_ALIKE):
            raise BadInput(
                f"The run never saw {describe(relation)}, and there is no edge of its {describe(absent[name])}. If "
                "they are one relation, name it as the run does. If not, leave the first out."
            )


def _relation_of(stretch: EdgeTable, row: int, kinds: Names, names: Names) -> Relation | None:
    """None where an end is unknown."""
    source, destination = (end.kinds[row] for end in stretch.ends)
    if NO_KIND in (source, destination):
        return None
    return Relation(
        name=names.spellings[stretch.names[row]],
        source_kind=kinds.spellings[source],
        destination_kind=kinds.spellings[destination],
        end_columns=stretch.end_columns,
    )


def describe(relation: Relation) -> str:
    return f"{relation.name} ({relation.source_kind} → {relation.destination_kind})"


def _with_reverses(relations: list[Relation], reader: NodeReader) -> list[Relation]:
    options = reader.settings.tables
    if not relations:
        when = f" before --val-from {options.val_from}" if options.edge_time and options.val_from else ""
        raise BadInput(f"There is no edge between two nodes{when}. Check the edge tables.")
    if len(relations) > MOST_NAMES:
        raise BadInput(f"There are {len(relations):,} relations, and the limit is {MOST_NAMES:,}. Merge some.")
    reverses = [] if options.directed else [relation.way_back for relation in relations]
    return sorted(
        relations + reverses, key=lambda relation: (relation.name.casefold(), relation.is_reversed, relation.key)
    )


class AddedNodes(NamedTuple):
    """Those that have no row in any table. They are sorted, so that each snapshot has the first ones."""

    kinds: np.ndarray
    """Positions among the names."""
    ids: pa.Array
    periods: np.ndarray


def number_ends(
    edges: EdgeRows, kept: np.ndarray, periods: np.ndarray, index_of_row: np.ndarray
) -> tuple[np.ndarray, AddedNodes]:
    """`[rows, 2]` indices of nodes, which mean something where a row is `kept`, and the nodes that this has added."""
    added = _added_nodes(edges, kept, periods)
    first_added = index_of_row.max(initial=-1) + 1
    index = pd.MultiIndex.from_arrays([added.kinds, added.ids.to_numpy(False)])

    def number(end: Ends, kept: np.ndarray) -> np.ndarray:
        indices = index_of_row[end.rows]
        is_new = _is_new(end) & kept
        if is_new.any():
            wanted = pd.MultiIndex.from_arrays([end.kinds[is_new], end.new_ids.filter(is_new).to_numpy(False)])
            indices[is_new] = first_added + index.get_indexer(wanted)
        return indices

    return edges.map(lambda rows, stretch: np.stack([number(end, kept[rows]) for end in stretch.ends], axis=1)), added


def _added_nodes(edges: EdgeRows, kept: np.ndarray, periods: np.ndarray) -> AddedNodes:
    pieces = []
    for rows, stretch in edges:
        for end in stretch.ends:
            named = pa.table({"kind": end.kinds, "id": end.new_ids, "period": periods[rows]})
            pieces.append(named.filter(_is_new(end) & kept[rows]))
        # Merged each time that they have doubled, so that they neither pile up nor are merged over and over.
        if sum(map(len, pieces[1:])) > len(pieces[0]):
            pieces = [_earliest(pieces)]
    new = _earliest(pieces).sort_by([(name, "ascending") for name in ("period", "id", "kind")])
    return AddedNodes(new["kind"].to_numpy(), new["id"].combine_chunks(), new["period"].to_numpy())


def _earliest(pieces: Sequence[pa.Table]) -> pa.Table:
    merged = pa.concat_tables(pieces).group_by(["kind", "id"], use_threads=False).aggregate([("period", "min")])
    return merged.rename_columns({"period_min": "period"}).select(pieces[0].column_names)


def _is_new(end: Ends) -> np.ndarray:
    return (end.rows == NO_ROW) & (end.kinds != NO_KIND)
