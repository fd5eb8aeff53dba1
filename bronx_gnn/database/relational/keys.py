"""Finding a table's id and keys where none are declared: by names, and by which values contain which."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.config.layout import Key
from bronx_gnn.database.relational.references import References
from bronx_gnn.tables.derived import Held
from bronx_gnn.tables.ids import could_be_ids, is_named_like_a_key
from bronx_gnn.tables.table import plain

_ROWS_TO_LOOK_AT = 200_000
_FOUND_UNDER_A_NAME = 0.5
_FOUND_BY_VALUES = 0.95
_FEWEST_VALUES = 10
_SUFFIXES = ("id", "uuid", "key", "code", "no", "nr", "number", "sk")
_OF_THE_SAME_TABLE = re.compile(r"parent|manager|reportsto|replyto|referr|previous")


def stems(table: str) -> set[str]:
    """Give what a table's rows may be called: `dim_categories` has `dimcategory` and `category`."""
    names = {plain(table), plain(re.sub(r"(?i)^(dim|fact|fct|stg|raw|tbl?|t)[_ ]|_(dataset|table|export)$", "", table))}
    return {
        stem
        for name in names
        for stem in (name, name.removesuffix("s"), name.removesuffix("es"), re.sub("ies$", "y", name))
        if stem
    }


def find_id(name: str, table: Held) -> str | None:
    """Give the column that is named as the table's own id, or else the first if no two rows have the same."""
    own = ["id", "uuid", *(stem + suffix for stem in sorted(stems(name)) for suffix in _SUFFIXES)]
    named = [column for wanted in own for column in table.columns if plain(column) == wanted]
    for column in dict.fromkeys([*named, *table.index_columns[:1], table.columns[0]]):
        cells = table.cells(column) if column in table.columns else None
        if cells and could_be_ids(cells.values) and not cells.looks_like_times() and _are_distinct(cells.values):
            is_amount = (
                column not in named
                and not is_named_like_a_key(column)
                and plain(column) not in stems(name)
                and cells.share_of_numbers() > 0.5
            )
            if not is_amount:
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
    """`ids` has the tables that can be referred to."""
    table = tables[name]
    for column in table.columns:
        values = table.cells(column, slice(0, _ROWS_TO_LOOK_AT)).values
        if not (could_be_ids(values) or pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)):
            continue
        is_id = column == ids.get(name)

        def found_in(target: str, column: str = column) -> tuple[np.ndarray, float]:
            followed = references.follow(name, column, target, ids[target], _ROWS_TO_LOOK_AT)
            return followed.rows[followed.rows >= 0], followed.share_found

        named = [target for target in _named_by(column, name, ids) if not (is_id and target == name)]
        targets = [
            target for target in named if len(found_in(target)[0]) and found_in(target)[1] >= _FOUND_UNDER_A_NAME
        ][:1]
        if named and not targets and is_named_like_a_key(column):
            left_out.append(f"{name}.{column} (few of its values are ids of {named[0]})")
        elif not named and not is_id:
            is_number = table.cells(column, slice(0, 1000)).share_of_numbers() > 0.5
            if is_named_like_a_key(column) or not is_number:
                targets = [
                    target
                    for target in ids
                    if _could_refer(*found_in(target), references.lookup(target, ids[target]).ids, is_number=is_number)
                ]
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
    found += [
        target
        for target, own in ids.items()
        if plain(own) == name not in _SUFFIXES and not found and not (is_id and target >= table)
    ]
    return found or ([table] if _OF_THE_SAME_TABLE.match(name) and table in ids else [])


def _could_refer(rows: np.ndarray, share_found: float, ids: pa.Array, *, is_number: bool) -> bool:
    """Small codes are among the ids of any table, so numbers have to reach into the upper half of these."""
    if share_found < _FOUND_BY_VALUES or len(np.unique(rows)) < min(_FEWEST_VALUES, max(2, len(ids) / 2)):
        return False
    if not (is_number and pa.types.is_integer(ids.type)):
        return True
    numbers = ids.to_numpy()
    return bool(numbers[rows].max() >= np.median(numbers))
