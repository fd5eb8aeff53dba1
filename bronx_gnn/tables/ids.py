"""Users' ids, which come back exactly as they were given."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import as_text, is_uuid
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.table import Table, decoded, is_text

IsNode = Callable[[pa.Array], np.ndarray]
"""Says of each id whether it is known."""

_UNNAMED_INDEX = "__index_level_0__"
_ID_NAME = re.compile(r"(node|vertex)?[\W_]?id|node|vertex|.*:id(\(.*)?", re.IGNORECASE)
_ROW_NUMBER_NAME = re.compile(
    r"#.*|Unnamed: \d+|__index_level_\d+__|level_\d+|\.+1|index|idx|[inx]|nr|no\.?"
    r"|(row|line)[\W_]?(id|no|nr|num|number)?",
    re.IGNORECASE,
)
_MOST_RIVALS = 200
_ID_WORDS = ("id", "uuid", "guid", "name", "username", "email", "url", "index", "idx", "key")
_WHOLE = r"^(0|-?[1-9]\d{0,18})$"


def read_ids(cells: Cells) -> pa.Array:
    """Read distinct ids. Text stays text, but for a text file's plain whole numbers, which print the same anyway."""
    ids = as_ids(cells)
    if cells.table.is_text and not _whole_numbers(ids).null_count:
        ids = _whole_numbers(ids)
    index = pd.Index((as_text(ids) if is_uuid(ids) else ids).to_numpy(False))
    if index.has_duplicates:
        again = index.duplicated()
        before = cells.table.where(int((index == index[again][0]).argmax())).rpartition(", ")[2]
        cells.require(~again, f"is the id of {before} too. Give each node one row, or name another --id.")
    return ids


def as_ids(cells: Cells, is_absent: np.ndarray | None = None) -> pa.Array:
    """Give cells as ids. Those that `is_absent` marks come as nulls, and no other may be blank."""
    if is_absent is not None and is_absent.any():
        kept = as_ids(replace(cells, values=cells.values.filter(~is_absent)))
        return kept.take(pa.array((~is_absent).cumsum() - 1, mask=is_absent))
    values = cells.values
    if pa.types.is_floating(values.type):
        is_small = pc.less(pc.abs(values), 2.0 ** (values.type.bit_width * 3 // 4))
        is_exact = pc.and_(pc.equal(pc.floor(values), values), is_small)
        cells.require(is_exact, "is a floating-point number, and may have lost digits. Store ids as text.")
        values = values.cast(pa.int64())
    elif not pa.types.is_integer(values.type) and not is_uuid(values):
        values = pc.if_else(cells.text.is_valid(), values, None) if is_text(values) else cells.text
    cells.require(values.is_valid(), "is blank. Give an id, or remove the row.")
    return values


class Lookup:
    """An index from ids to rows."""

    def __init__(self, ids: pa.Array) -> None:
        self.ids = ids
        are_floats = is_text(ids) and pc.all(pc.match_substring_regex(ids, r"^(0|[1-9]\d{0,14})\.0$")).as_py()
        self._numeric = _fits_int64(ids) or are_floats

    @cached_property
    def _index(self) -> pd.Index:
        ids = self._comparable(self.ids).to_numpy(False)
        is_gapless = ids.dtype == np.int64 and len(ids) and int(ids[-1]) - int(ids[0]) == len(ids) - 1
        if is_gapless and (np.diff(ids) == 1).all():
            return pd.RangeIndex(int(ids[0]), int(ids[-1]) + 1)  # It subtracts, where any other would search.
        return pd.Index(ids, copy=False)

    def release(self) -> None:
        """Free the index, which takes several times the memory of the ids. It is made again if it is needed."""
        vars(self).pop("_index", None)

    def rows(self, ids: pa.Array) -> np.ndarray:
        """The row of each id, or −1 for an unknown one."""
        comparable = self._comparable(ids)
        rows = self._index.get_indexer(comparable.fill_null(0 if self._numeric else "").to_numpy(False))
        return np.where(comparable.is_valid().to_numpy(False), rows, -1).astype(np.int32)

    def has(self, ids: pa.Array) -> np.ndarray:
        return self.rows(ids) >= 0

    def spelt_alike(self, ids: pa.Array) -> pa.Array:
        """Give ids as text in which one node has one spelling."""
        return without_point(as_text(ids)) if self._numeric else as_text(ids)

    def hint(self, unknown: str) -> str:
        """A sentence that names a known id which differs only in how it is written."""
        known = as_text(self.ids)
        text = pc.utf8_trim_whitespace(pa.concat_arrays([known, pa.array([unknown], known.type)]))
        loose = pc.replace_substring_regex(pc.utf8_lower(text), r"^0+(\d)|\.0+$", r"\1")
        row = pc.index(loose[:-1], loose[-1]).as_py()
        return "" if row < 0 else f' There is a "{known[row]}", but ids must be written the same way.'

    def _comparable(self, ids: pa.Array) -> pa.Array:
        if not self._numeric:
            return as_text(ids)
        return ids.cast(pa.int64()) if _fits_int64(ids) else _whole_numbers(without_point(as_text(ids)))


def joined(ids: pa.Array, more: pa.Array) -> pa.Array:
    """Append the text `more` to `ids`. The result is numbers if all of them are."""
    numbers = _whole_numbers(more)
    if _fits_int64(ids) and not numbers.null_count:
        return pa.concat_arrays([ids.cast(pa.int64()), numbers])
    return decoded(pa.chunked_array([as_text(ids), more]))


def without_point(text: pa.Array) -> pa.Array:
    """Turn `2.0` into `2`, since one blank makes pandas save a column of ids that way."""
    return pc.replace_substring_regex(text, r"\.0+$", "") if pc.any(pc.ends_with(text, ".0")).as_py() else text


def _fits_int64(ids: pa.Array) -> bool:
    return pa.types.is_integer(ids.type) and ids.type != pa.uint64()


def guess_id_column(table: Table, free: list[str]) -> str:
    """Choose the column of ids among the `free` ones, which have no other role."""
    guess = _likeliest_id_column(table, free)
    rival = _rival_of_row_numbers(table, guess, [name for name in free if name != guess])
    if rival is not None:
        raise BadInput(f'{table.name}: either "{guess}" or "{rival}" could be the ids. Name one with --id.')
    return guess


def _likeliest_id_column(table: Table, free: list[str]) -> str:
    named = [*filter(_ID_NAME.fullmatch, free), *(name for name in free if name in table.index_columns)]
    if named and named[0] != _UNNAMED_INDEX:
        return named[0]
    if _UNNAMED_INDEX in free and not are_ids(table.sample(free[:1])[0]):
        return _UNNAMED_INDEX
    # pandas writes its row numbers as a first column with no name.
    is_unnamed = len(free) > 1 and free[0].startswith(("Unnamed: ", "#"))
    return free[1] if is_unnamed and looks_like_id(free[1]) else free[0]


def _rival_of_row_numbers(table: Table, guess: str, others: list[str]) -> str | None:
    """Find another column of ids that edges would fit as well, where the guessed one may only number the rows.

    Edges that fit only one of the two need no care, since their unknown nodes are refused with that column's name.
    """
    if _ID_NAME.fullmatch(guess):
        others = list(filter(_ID_NAME.fullmatch, others))
    elif not _ROW_NUMBER_NAME.fullmatch(guess):
        others = [] if looks_like_id(guess) else list(filter(looks_like_id, others))
    others = [name for name in others[:_MOST_RIVALS] if not _ROW_NUMBER_NAME.fullmatch(name)]
    samples = zip(others, table.sample(others) if others else (), strict=True)
    suspects = [name for name, values in samples if are_ids(values) and not _whole_numbers(as_text(values)).null_count]
    if not suspects:
        return None
    own, *rivals = map(decoded, pa.concat_tables(table.batches([guess, *suspects])).columns)
    if not are_ids(own):
        return None
    lookup = Lookup(own)
    for name, values in zip(suspects, rivals, strict=True):
        rows = lookup.rows(values)
        if are_ids(values) and np.sum((rows >= 0) & (rows != np.arange(len(rows)))) > len(rows) / 2:
            return name
    return None


def are_ids(values: pa.Array) -> bool:
    return could_be_ids(values) and pc.count_distinct(values).as_py() == len(values)


def could_be_ids(values: pa.Array) -> bool:
    return pa.types.is_integer(values.type) or is_text(values) or is_uuid(values)


def is_named_like_a_key(column: str) -> bool:
    words = _words(column)
    return words[-1] in ("id", "uuid", "guid", "key", "code", "by") or words[0] in ("id", "fk")


def _words(column: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*", column)] or [column]


def looks_like_id(column: str) -> bool:
    words = _words(column)
    return words[-1] in _ID_WORDS or words[0] in ("id", "unnamed", "#") or column.startswith("__index_")


def _whole_numbers(text: pa.Array) -> pa.Array:
    """Parse text as int64, with null for any that is not exactly how one prints."""
    with contextlib.suppress(pa.ArrowInvalid):
        numbers = text.cast(pa.int64())
        if numbers.cast(text.type).equals(text):
            return numbers
    wide = pc.if_else(pc.match_substring_regex(text, _WHOLE), text, None).cast(pa.decimal128(20, 0))
    fits = pc.less_equal(pc.abs(wide), pa.scalar(2**63 - 1).cast(pa.decimal128(20, 0)))
    return pc.if_else(fits, wide, None).cast(pa.int64())
