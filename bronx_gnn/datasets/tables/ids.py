"""Users' ids, which come back exactly as they were given."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.datasets.tables.cells import Cells, decoded, first, is_text
from bronx_gnn.errors import BadInput

_WHOLE = r"^(0|-?[1-9]\d{0,18})$"


def read_ids(cells: Cells) -> pa.Array:
    """Text stays text, but for a text file's column of plain whole numbers, which print the same either way."""
    ids = as_ids(cells)
    if cells.table.is_text and (whole := _whole_numbers(ids)).null_count == 0:
        ids = whole
    index = pd.Index(ids.to_numpy(False))
    if index.has_duplicates:
        again = int(index.duplicated().argmax())
        before = cells.table.where(int((index == index[again]).argmax())).rpartition(", ")[2]
        raise cells.refusal(again, f"is the id of {before} too. Give each node one row, or name another --id.")
    return ids


def as_ids(cells: Cells) -> pa.Array:
    values = cells.values
    if pa.types.is_floating(values.type):
        exact = pc.and_(
            pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0 ** (values.type.bit_width * 3 // 4))
        )
        if (row := first(pc.invert(exact))) is not None:
            raise cells.refusal(row, "is a floating-point number, and may have lost digits. Store ids as text.")
        values = values.cast(pa.int64())
    elif not pa.types.is_integer(values.type):
        values = pc.if_else(cells.text.is_valid(), values, None) if is_text(values) else cells.text
    if (row := first(values.is_null())) is not None:
        raise cells.refusal(row, "is blank. Give an id, or remove the row.")
    return values


class Lookup:
    """From ids to rows."""

    def __init__(self, ids: pa.Array) -> None:
        self.ids = ids
        self._numeric = pa.types.is_integer(ids.type) and ids.type != pa.uint64()
        self._index = pd.Index(self._comparable(ids).to_numpy(False))

    def rows(self, ids: pa.Array) -> np.ndarray:
        """−1 for an unknown one."""
        comparable = self._comparable(ids)
        rows = self._index.get_indexer(comparable.fill_null(0 if self._numeric else "").to_numpy(False))
        return np.where(comparable.is_valid().to_numpy(False), rows, -1).astype(np.int32)

    def hint(self, unknown: str) -> str:
        """A known id that differs only in how it is written."""

        def loose(text: pa.Array) -> pa.Array:
            return pc.replace_substring_regex(pc.utf8_lower(pc.utf8_trim_whitespace(text)), r"^0+(\d)|\.0+$", r"\1")

        known = self.ids.cast(pa.string())
        row = first(pc.equal(loose(known), loose(pa.array([unknown]))[0]))
        return "" if row is None else f' There is a "{known[row]}", but ids must be written the same way.'

    def _comparable(self, ids: pa.Array) -> pa.Array:
        if not self._numeric:
            return ids.cast(pa.large_string())
        plain = pa.types.is_integer(ids.type) and ids.type != pa.uint64()
        return ids.cast(pa.int64()) if plain else _whole_numbers(ids.cast(pa.string()))


def joined(ids: pa.Array, more: pa.Array) -> pa.Array:
    """In the type of `ids`, if the others fit it."""
    more = more.cast(pa.string())
    if pa.types.is_integer(ids.type) and ids.type != pa.uint64() and (whole := _whole_numbers(more)).null_count == 0:
        return pa.concat_arrays([ids.cast(pa.int64()), whole])
    return decoded(pa.chunked_array([ids.cast(pa.string()), more]))


def choose_id_column(columns: list[str], taken: set[str], table: str) -> str:
    free = [column for column in columns if column not in taken]
    named = (column for column in free if re.fullmatch(r"(node|vertex)?[\W_]?id|node|vertex", column, re.IGNORECASE))
    if not free:
        raise BadInput(f"{table} has no column left for the ids. Add one, and name it with --id.")
    # pandas writes its row numbers as a first column with no name.
    after_row_numbers = (
        free[1:2] if free[0].startswith(("Unnamed: ", "#")) and looks_like_id("".join(free[1:2])) else []
    )
    return next(named, (after_row_numbers or free)[0])


def looks_like_id(column: str) -> bool:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*", column)
    naming = {"id", "uuid", "guid", "name", "username", "email", "url", "index", "idx", "key"}
    return words[-1].lower() in naming or words[0].lower() in {"id", "unnamed"} if words else column == "#"


def _whole_numbers(text: pa.Array) -> pa.Array:
    """Null for any text that is not exactly how an int64 prints."""
    try:
        numbers = text.cast(pa.int64())
        if numbers.cast(text.type).equals(text):
            return numbers
    except pa.ArrowInvalid:
        pass
    wide = pc.if_else(pc.match_substring_regex(text, _WHOLE), text, None).cast(pa.decimal128(20, 0))
    fits = pc.less_equal(pc.abs(wide), pa.scalar(2**63 - 1).cast(pa.decimal128(20, 0)))
    return pc.if_else(fits, wide, None).cast(pa.int64())
