"""What the cells of a column mean: blanks, truth values, numbers as any locale writes them, and times."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.datasets.tables.table import Table
from bronx_gnn.errors import BadInput

NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "none", "nil", "-", "–", "—", "?", "\\n", "<na>", "nat")
"""They are blanks among numbers, truth values and times. Among text, `NA` may be North America."""
DECIMAL_MARKS = {"auto": None, "point": ".", "comma": ","}
_TRUE, _FALSE = ("true", "yes", "t", "y"), ("false", "no", "f", "n")
_DECORATION = r"[\s\x{a0}\x{202f}'’$€£¥%]"
_NUMBER = r"(?i)^[+-]?((\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?|inf|infinity)$"
_OPEN = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
"""1,234 and 1.234 could be either a decimal or a thousand."""


def _written_with(mark: str) -> str:
    other = re.escape("." if mark == "," else ",")
    return rf"(?i)^[+-]?((\d*|[1-9]\d{{0,2}}({other}\d{{3}})+)({re.escape(mark)}\d*)?(e[+-]?\d+)?|inf|infinity)$"


def first(mask: pa.Array) -> int | None:
    found = pc.index(mask, True).as_py()
    return None if found < 0 else found


def is_text(values: pa.Array) -> bool:
    return pa.types.is_string(values.type) or pa.types.is_large_string(values.type)


def decoded(column: pa.ChunkedArray) -> pa.Array:
    """In one piece, with categories spelt out and text in one type."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_null(column.type) or is_text(column) or pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string() if column.nbytes >= 2**31 else pa.string())
    return column.combine_chunks()


@dataclass(frozen=True)
class Cells:
    table: Table
    name: str
    values: pa.Array
    decimal: str | None = None
    """The mark that the user or the rest of the table has given."""
    first_row: int = 0
    """Of `values`, in the table."""

    def refusal(self, row: int, problem: str) -> BadInput:
        value = str(self.values[row].as_py())[:80] if self.values[row].is_valid else ""
        return BadInput(f'{self.table.where(self.first_row + row)}: "{value}" in {self.name} {problem}')

    @cached_property
    def text(self) -> pa.Array:
        """Trimmed, with null for a blank."""
        values = self.values
        if pa.types.is_floating(values.type):
            values = pc.if_else(pc.is_nan(values := values.cast(pa.float64())), None, values)
        try:
            text = pc.utf8_trim_whitespace(values if is_text(values) else values.cast(pa.string()))
        except pa.ArrowException:
            raise BadInput(f"{self.table.name}: {self.name} holds {values.type}, not text or numbers.") from None
        return pc.if_else(pc.equal(text, ""), None, text)

    @cached_property
    def _known(self) -> pa.Array:
        """In lower case, with null for every way of writing no value."""
        lower = pc.utf8_lower(self.text)
        return pc.if_else(pc.is_in(lower, pa.array(NO_VALUE)), None, lower)

    @cached_property
    def _bare(self) -> pa.Array:
        bare = pc.replace_substring_regex(pc.utf8_normalize(self._known, "NFKC"), _DECORATION, "")
        # Accounts write a negative number in brackets, or with the sign behind.
        return pc.replace_substring_regex(bare, r"^(?:−(.+)|\((.+)\)|(.+)-)$", r"-\1\2\3")

    @cached_property
    def _plain_numbers(self) -> np.ndarray | None:
        """The quick way, for the columns that need nothing more."""
        kind = self.values.type
        numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
        if not numeric and not (is_text(self.values) and self.decimal != ","):
            return None
        try:
            return (self.values if numeric else self.text).cast(pa.float64(), safe=False).to_numpy(False, True)
        except pa.ArrowInvalid:
            return None

    def share_of_numbers(self) -> float:
        """Of the cells that are not blank."""
        if self._plain_numbers is not None:
            return 1.0
        if not is_text(self.values):
            return 0.0
        share = pc.mean(pc.match_substring_regex(self._bare, _NUMBER)).as_py()
        return 1.0 if share is None else share

    def own_decimal(self) -> str | None:
        """The mark, if some number here can be read only one way."""
        if not is_text(self.values) or self.share_of_numbers() < 1:
            return None
        marked = self._bare.filter(pc.match_substring_regex(self._bare, "[.,]"))
        telling = marked.filter(pc.invert(pc.match_substring_regex(marked, _OPEN)))
        fits = {mark: pc.sum(pc.match_substring_regex(telling, _written_with(mark))).as_py() or 0 for mark in ".,"}
        return max(fits, key=fits.__getitem__) if any(fits.values()) else None

    def numbers(self, cure: str) -> np.ndarray:
        """float64, with NaN for a blank."""
        numbers = self._plain_numbers if self._plain_numbers is not None else self._local_numbers(cure)
        if (too_large := np.abs(numbers) > np.finfo(np.float32).max).any():
            raise self.refusal(int(too_large.argmax()), "is infinite or too large. Correct it, or leave it blank.")
        return numbers

    def _local_numbers(self, cure: str) -> np.ndarray:
        if (row := first(pc.invert(pc.match_substring_regex(self._bare, _NUMBER)))) is not None:
            raise self.refusal(row, f"is not a number. {cure}")
        mark = self.own_decimal() or self.decimal
        if mark is None and (row := first(pc.match_substring(self._bare, ","))) is not None:
            raise self.refusal(row, "could be a decimal or a thousand. Set tables.decimal to point or comma.")
        mark = mark or "."
        if (row := first(pc.invert(pc.match_substring_regex(self._bare, _written_with(mark))))) is not None:
            raise self.refusal(row, f'is not a number with "{mark}" for its decimal mark, as others are. {cure}')
        ungrouped = pc.replace_substring(self._bare, "." if mark == "," else ",", "")
        return pc.replace_substring(ungrouped, ",", ".").cast(pa.float64()).to_numpy(False, True)

    def truths(self, *, or_digits: bool = False) -> np.ndarray | None:
        """1, 0 or NaN, if the column holds nothing else."""
        if not (is_text(self.values) or pa.types.is_boolean(self.values.type) or or_digits):
            return None
        true, false = (_TRUE + ("1",) * or_digits), (_FALSE + ("0",) * or_digits)
        sample = pc.utf8_lower(self.text[:100]).drop_null().to_pylist()
        if not set(sample) <= {*true, *false, *NO_VALUE} or self._known.null_count == len(self._known):
            return None
        if not pc.all(pc.is_in(self._known.drop_null(), pa.array(true + false))).as_py():
            return None
        return (
            pc.if_else(self._known.is_valid(), pc.is_in(self._known, pa.array(true)), None)
            .cast(pa.float64())
            .to_numpy(False, True)
        )

    def looks_like_times(self) -> bool:
        if pa.types.is_temporal(self.values.type):
            return True
        dated = r"^(\d{4}[-/]\d\d?([-/]\d\d?)?|\d\d?[-/.]\d\d?[-/.]\d{2,4})([ t].*)?$"
        return is_text(self.values) and bool(pc.all(pc.match_substring_regex(self._known[:1000], dated)).as_py())

    def times(self) -> np.ndarray:
        """Seconds since 1970, with NaN for a blank. A time with no zone is UTC."""
        text = pc.utf8_upper(self._known)
        seconds = parse_times(text.to_pandas())
        if (unread := np.isnan(seconds) & text.is_valid().to_numpy(False)).any():
            raise self.refusal(int(unread.argmax()), "is not an ISO date. Write the year first, as in 2024-01-31.")
        return seconds


def parse_times(text: pd.Series) -> np.ndarray:
    times = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    return (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(float, na_value=np.nan)
