"""Names and their positions in a list: categories, classes and splits."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

NAN_AS_INTEGER = (-(2**63), -(2**31))
"""What a cast makes of NaN."""
NULLS = ("nan", "null", "\\n", "<na>", "#n/a", *map(str, NAN_AS_INTEGER))
"""What programs write for a blank, and nobody calls a class."""
NO_VALUE = ("", "na", "n/a", "none", "nil", "-", "–", "—", "?", "nat", *NULLS)
"""Blanks, among numbers, truth values and times. Among text, `NA` may be North America."""


def canonical(text: pa.Array) -> pa.Array:
    """Give each name one spelling, however it was typed: lower case, composed letters and no full stop.

    `1.0` becomes `1`, since one blank makes pandas save a column of codes that way.
    """
    encoded = text.dictionary_encode()
    names = pa.array(map(_spelled, encoded.dictionary.to_pylist()), text.type)
    return pc.replace_substring_regex(names, r"^(-?\d+)\.0+$", r"\1").take(encoded.indices)


def _spelled(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).lower()
    # Not in Arrow, which would spend a millisecond of every call on compiling a pattern for any letter.
    return name[:-1] if name.endswith(".") and name[-2:-1].isalpha() else name


def category_codes(text: pa.Array, categories: Sequence[str]) -> np.ndarray:
    """Give each cell's position among `categories`, or −1 for a blank or a new one."""
    known = pa.array(categories, text.type)
    # A stored run may have both `1` and `1.0`, so an exact match comes first.
    exact = pc.index_in(pc.utf8_lower(text), known)
    alike = pc.index_in(canonical(text), canonical(known))
    return pc.coalesce(exact, alike).fill_null(-1).to_numpy()


def positions_in(column: pa.Array | pa.ChunkedArray, names: Sequence[Any]) -> np.ndarray:
    """Give each value's position among `names`, or −1."""
    if column.null_count == len(column):  # Its type then says nothing.
        return np.full(len(column), -1)
    return pc.index_in(column, pa.array(names)).fill_null(-1).to_numpy().astype(np.int64)


def names_at(positions: np.ndarray, names: Sequence[Any]) -> pa.Array:
    """The inverse of `positions_in`, with null for −1."""
    known = pa.array(names) if names else pa.array([], pa.string())
    return known.take(pa.array(positions, mask=positions < 0))


def is_uuid(ids: pa.Array) -> bool:
    return getattr(ids.type, "extension_name", None) == "arrow.uuid"


def as_text(ids: pa.Array) -> pa.Array:
    """Cast ids to the text that is printed. Arrow has no such cast for UUIDs."""
    if is_uuid(ids):
        return pa.array([each and str(each) for each in ids.to_pylist()], pa.large_string())
    return ids.cast(pa.large_string())
