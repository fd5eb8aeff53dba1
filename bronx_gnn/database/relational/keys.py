"""Following a key to the rows that it refers to, and finding the ids and keys that are not declared."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.config.layout import Key
from bronx_gnn.graph.categories import is_uuid
from bronx_gnn.storage import mapped
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.derived import Held
from bronx_gnn.tables.ids import Lookup, could_be_ids, is_named_like_a_key, read_ids
from bronx_gnn.tables.table import is_text, plain
from bronx_gnn.tables.times import are_dates, read_dates

ROWS_AT_ONCE = 1 << 20
_ROWS_TO_LOOK_AT = 200_000
_FOUND_UNDER_A_NAME = 0.5
_FOUND_BY_VALUES = 0.95
_FEWEST_VALUES = 10
_SUFFIXES = ("id", "uuid", "key", "code", "no", "nr", "number", "sk")
_OF_THE_SAME_TABLE = re.compile(r"parent|manager|reportsto|replyto|referr|previous")


class Followed(NamedTuple):
    rows: np.ndarray
    """The rows of the other table, with −1 for a key that is blank or that it lacks."""
    blank: int

    @property
    def dangling(self) -> int:
        return int(np.sum(self.rows < 0)) - self.blank

    def finds(self, share: float) -> bool:
        """Whether any key is found, and at least this share of those that are not blank."""
        return bool(np.any(self.rows >= 0)) and 1 - self.dangling / max(1, len(self.rows) - self.blank) >= share


class References:
    """Follows keys, and keeps the index of each column that has been referred to."""

    def __init__(self, tables: Mapping[str, Held]) -> None:
        self._tables = tables
        self._lookups: dict[tuple[str, str], Lookup] = {}

    def lookup(self, table: str, column: str) -> Lookup:
        if (table, column) not in self._lookups:
            self._lookups[table, column] = Lookup(read_ids(self._tables[table].cells(column)))
        return self._lookups[table, column]

    def follow(self, table: str, column: str, target: str, to: str, most_rows: int | None = None) -> Followed:
        own = self._tables[table]
        lookup = self.lookup(target, to)
        pieces = []
        blank = 0
        for rows in mapped.chunks(min(own.count_rows(), most_rows or own.count_rows()), ROWS_AT_ONCE):
            cells = own.cells(column, rows)
            found = lookup.rows(_as_keys(cells))
            # `NA` is a blank only if no row has it for an id.
            lost = Cells(own, column, cells.values.filter(found < 0))
            blank += (lost.values if is_uuid(lost.values) else lost.known).null_count
            pieces.append(found)
        return Followed(np.concatenate(pieces), blank)


def _as_keys(cells: Cells) -> pa.Array:
    """Give cells in a type that ids have. One blank makes pandas save whole numbers as floats."""
    values = cells.values
    if pa.types.is_floating(values.type):
        is_whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**53))
        return pc.if_else(is_whole, values, None).cast(pa.int64())
    return values if pa.types.is_integer(values.type) or is_uuid(values) or is_text(values) else cells.text


def read_times(table: Held, column: str) -> tuple[np.ndarray, bool]:
    """Give a column's times, with NaN for a blank, and whether they are dates."""
    is_date = are_dates(table.cells(column, slice(0, 1 << 16)))
    chunks = (table.cells(column, rows) for rows in mapped.chunks(table.count_rows(), ROWS_AT_ONCE))
    return np.concatenate([read_dates(each) if is_date else each.numbers("Correct it.") for each in chunks]), is_date


def stems(table: str) -> set[str]:
    """Give what a table's rows may be called: `dim_categories` has `dimcategory` and `category`."""
    names = {plain(table), plain(re.sub(r"(?i)^(dim|fact|fct|stg|raw|tbl?|t)[_ ]|_(dataset|table|export)$", "", table))}
    singulars = [(name.removesuffix("s"), name.removesuffix("es"), re.sub("ies$", "y", name)) for name in names]
    return names.union(*singulars) - {""}


def find_id(name: str, table: Held) -> str | None:
    """Give the column that is named as the table's own id, or else the first if no two rows have the same."""
    own = ["id", "uuid", *(stem + suffix for stem in sorted(stems(name)) for suffix in _SUFFIXES)]
    named = [column for wanted in own for column in table.columns if plain(column) == wanted]
    for column in dict.fromkeys([*named, *table.index_columns[:1], table.columns[0]]):
        cells = table.cells(column) if column in table.columns else None
        if cells and could_be_ids(cells.values) and not cells.looks_like_times() and _are_distinct(cells.values):
            is_named = column in named or is_named_like_a_key(column) or plain(column) in stems(name)
            if is_named or cells.share_of_numbers() <= 0.5:  # Any other numbers are amounts.
                return column
    return None


def _are_distinct(values: pa.Array) -> bool:
    values = getattr(values, "storage", values)
    has_blanks = values.null_count or (pa.types.is_string(values.type) and pc.any(pc.equal(values, "")).as_py())
    if pa.types.is_integer(values.type):  # Sorting is several times as quick as a hash table that outgrows the cache.
        return not has_blanks and bool(np.diff(np.sort(values.to_numpy(False))).all())
    return not has_blanks and pc.count_distinct(values).as_py() == len(values)


def find_keys(
    name: str, tables: Mapping[str, Held], ids: Mapping[str, str], references: References, left_out: list[str]
) -> Iterator[Key]:
    """Find a table's keys by their names, or by which values contain which. `ids` has the tables to refer to."""
    table = tables[name]

    def follow(column: str, target: str) -> Followed:
        return references.follow(name, column, target, ids[target], _ROWS_TO_LOOK_AT)

    for column in table.columns:
        values = table.cells(column, slice(0, _ROWS_TO_LOOK_AT)).values
        if not (could_be_ids(values) or pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)):
            continue
        is_id = column == ids.get(name)
        named = [target for target in _named_by(column, name, ids) if not (is_id and target == name)]
        targets = [target for target in named if follow(column, target).finds(_FOUND_UNDER_A_NAME)][:1]
        if named and not targets and is_named_like_a_key(column):
            left_out.append(f"{name}.{column} (few of its values are ids of {named[0]})")
        elif not named and not is_id:
            is_number = table.cells(column, slice(0, 1000)).share_of_numbers() > 0.5
            for target, own in ids.items() if is_named_like_a_key(column) or not is_number else ():
                if _could_refer(follow(column, target), references.lookup(target, own).ids, is_number=is_number):
                    targets.append(target)
        if len(targets) > 1:
            left_out.append(f"{name}.{column} (it could refer to {' or '.join(targets[:3])})")
        elif targets:
            yield Key(column=column, table=targets[0])


def _named_by(column: str, table: str, ids: Mapping[str, str]) -> list[str]:
    """List the tables that a column's name points to, the likeliest first."""
    name = plain(column)
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\dA-Z_]*|\d+", column)]
    endings = ["".join(words[start:]) for start in range(len(words))] or [name]
    is_id = column == ids.get(table)
    found = []
    for ending in endings[:1] if is_id else endings:  # `order_item_id` is its own table's, and no item's.
        for target, own in ids.items():
            spellings = {stem + suffix for stem in stems(target) for suffix in (*_SUFFIXES, plain(own))}
            if ending in spellings or (ending == name and name in stems(target)):
                found.append(target)
    # Two tables whose ids have one name of their own: the first is taken to be the one that is referred to.
    if not found and name not in _SUFFIXES:
        found = [target for target, own in ids.items() if plain(own) == name and not (is_id and target >= table)]
    return found or ([table] if _OF_THE_SAME_TABLE.match(name) and table in ids else [])


def _could_refer(followed: Followed, ids: pa.Array, *, is_number: bool) -> bool:
    """Small codes are among the ids of any table, so numbers have to reach into the upper half of these."""
    rows = followed.rows[followed.rows >= 0]
    if not followed.finds(_FOUND_BY_VALUES) or len(np.unique(rows)) < min(_FEWEST_VALUES, max(2, len(ids) / 2)):
        return False
    if not (is_number and pa.types.is_integer(ids.type)):
        return True
    numbers = ids.to_numpy()
    return bool(numbers[rows].max() >= np.median(numbers))
