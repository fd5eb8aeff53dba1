"""What the cells of a column mean: blanks, truth values, and numbers as any locale writes them."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import NAN_AS_INTEGER, NO_VALUE
from bronx_gnn.graph.features import DecimalMark
from bronx_gnn.tables.table import Table, is_text

DECIMAL_MARKS: dict[str, DecimalMark | None] = {"auto": None, "point": ".", "comma": ","}
_TRUTHS = dict.fromkeys(("true", "yes", "t", "y"), 1.0) | dict.fromkeys(("false", "no", "f", "n"), 0.0)
_matches = pc.match_substring_regex
_DECORATION = r"\s*([$€£¥%]|([-−+()]))\s*|[\s'’](\d{3}\b)"
"""Signs of units, spaces beside signs, and marks before thousands. Any other space parts two numbers."""
_NUMBER = r"(?i)^[+-]?((\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?|inf|infinity)$"
_COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DAY_AND_MONTH = rf"(?:[a-z]+,? )?(?:\d\d?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ]"
"""What comes before the year where the month has its name, as in `7 Jan 2025` and `Tue, January 7, 2025`."""
_DATE = rf"(?i)^(\d{{4}}[-/]\d\d?([-/]\d\d?)?|(\d\d?[-/.]\d\d?[-/.]|{DAY_AND_MONTH})\d{{2,4}})(,?[ t].*)?$"
_OPEN = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
"""1,234 and 1.234 could be either a decimal or a thousand."""


def _written_with(mark: str) -> str:
    other = re.escape("." if mark == "," else ",")
    return rf"(?i)^[+-]?((\d*|[1-9]\d{{0,2}}({other}\d{{3}})+)({re.escape(mark)}\d*)?(e[+-]?\d+)?|inf|infinity)$"


def elect_mark(votes: Counter[str | None], settled: DecimalMark | None) -> DecimalMark | None:
    """Choose the decimal mark with most votes. Numbers that could be read either way vote for the `settled` one."""
    point = votes["."] + votes[None] * (settled == ".")
    comma = votes[","] + votes[None] * (settled == ",")
    return None if not point + comma else "." if point >= comma else ","


@dataclass(frozen=True)
class Cells:
    table: Table
    name: str
    values: pa.Array
    decimal: DecimalMark | None = None
    """The mark that the user, a run or the rest of the table has given."""
    is_settled: bool = False
    """Whether that mark is a run's, which a few odd cells cannot overturn."""
    first_row: int = 0
    """The row of the table at which `values` start."""

    def require(self, sound: pa.Array | np.ndarray, problem: str) -> None:
        """Refuse the first cell that is not `sound`, with its place and its value."""
        row = pc.index(pa.array(sound), False).as_py()
        if row >= 0:
            value = str(self.values[row].as_py())[:80] if self.values[row].is_valid else ""
            raise BadInput(f'{self.table.where(self.first_row + row)}: "{value}" in {self.name} {problem}')

    def only(self, rows: np.ndarray | None) -> "Cells":
        """Blank all but the marked cells, so that those keep their line numbers."""
        if rows is None:
            return self
        return replace(self, values=self.values.take(pa.array(np.arange(len(rows)), mask=~rows)))

    def without_nulls(self) -> "Cells":
        return replace(self, values=self.values.drop_null())

    @cached_property
    def text(self) -> pa.Array:
        """The cells as trimmed text, with null for a blank."""
        values = self.values
        if pa.types.is_floating(values.type):
            values = values.cast(pa.float64())
            values = pc.if_else(pc.is_nan(values), None, values)
        try:
            text = pc.utf8_trim_whitespace(values if is_text(values) else values.cast(pa.string()))
        except pa.ArrowException:
            raise BadInput(f"{self.table.name}: {self.name} holds {values.type}, not text or numbers.") from None
        return pc.if_else(pc.equal(text, ""), None, text)

    @cached_property
    def known(self) -> pa.Array:
        """The text in lower case, with null for every way of writing no value."""
        lower = pc.utf8_lower(self.text)
        return pc.if_else(pc.is_in(lower, pa.array(NO_VALUE)), None, lower)

    @cached_property
    def _bare(self) -> pa.Array:
        bare = pc.replace_substring_regex(pc.utf8_normalize(self.known, "NFKC"), _DECORATION, r"\2\3")
        # Accounts write a negative number in brackets, or with the sign behind.
        return pc.replace_substring_regex(bare, r"^(?:−(.+)|\((.+)\)|(.+)-)$", r"-\1\2\3")

    @cached_property
    def _plain_numbers(self) -> np.ndarray | None:
        """The numbers, where a plain cast reads them, which is much quicker than the patterns."""
        kind = self.values.type
        numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
        if not numeric and not (is_text(self.values) and self.decimal != ","):
            return None
        try:
            return (self.values if numeric else self.text).cast(pa.float64(), safe=False).to_numpy(False, True)
        except pa.ArrowInvalid:
            return None

    def share_of_numbers(self) -> float:
        """The share of numbers among the cells that are not blank."""
        if self._plain_numbers is not None:
            return 1.0
        if not is_text(self.values):
            return 0.0
        share = pc.mean(_matches(self._bare, _NUMBER)).as_py()
        return 1.0 if share is None else share

    def decimal_votes(self) -> Counter[str | None]:
        """The numbers that can be read only with a point or only with a comma, and under None those left open."""
        if not is_text(self.values) or self.share_of_numbers() < 1:
            return Counter()
        marked = self._bare.filter(_matches(self._bare, "[.,]"))
        telling = marked.filter(pc.invert(_matches(marked, _OPEN)))
        votes = {mark: pc.sum(_matches(telling, _written_with(mark))).as_py() or 0 for mark in ".,"}
        return Counter(votes | {None: len(marked) - len(telling)})

    @cached_property
    def decimal_mark(self) -> DecimalMark | None:
        if self._plain_numbers is None:
            return elect_mark(self.decimal_votes(), self.decimal if self.is_settled else None) or self.decimal
        return "." if is_text(self.values) and pc.any(pc.match_substring(self.text, ".")).as_py() else self.decimal

    def numbers(self, cure: str) -> np.ndarray:
        """Give the cells as float64, with NaN for a blank. `cure` ends the message about one that is no number."""
        numbers = self._plain_numbers if self._plain_numbers is not None else self._local_numbers(cure)
        numbers[np.isin(numbers, NAN_AS_INTEGER)] = np.nan
        too_large = np.abs(numbers) > np.finfo(np.float32).max
        self.require(~too_large, "is infinite or too large. Correct it, or leave it blank.")
        return numbers

    def _local_numbers(self, cure: str) -> np.ndarray:
        self.require(_matches(self._bare, _NUMBER), f"is not a number. {cure}")
        if self.decimal_mark is None:
            problem = "could be a decimal or a thousand. Set tables.decimal to point or comma."
            self.require(pc.invert(_matches(self._bare, ",")), problem)
        mark = self.decimal_mark or "."
        problem = f'is not a number with "{mark}" for its decimal mark, as others are. {cure} Or set tables.decimal.'
        self.require(_matches(self._bare, _written_with(mark)), problem)
        ungrouped = pc.replace_substring(self._bare, "." if mark == "," else ",", "")
        return pc.replace_substring(ungrouped, ",", ".").cast(pa.float64()).to_numpy(False, True)

    def truths(self, *, or_digits: bool = False) -> np.ndarray | None:
        """Give 1 for true, 0 for false and NaN for a blank, or None if the column holds anything else."""
        if not (is_text(self.values) or pa.types.is_boolean(self.values.type) or or_digits):
            return None
        meanings = _TRUTHS | ({"1": 1.0, "0": 0.0} if or_digits else {})
        if not set(pc.utf8_lower(self.text[:100]).drop_null().to_pylist()) <= {*meanings, *NO_VALUE}:
            return None
        if not or_digits and all(pc.any(pc.is_in(self.known, pa.array(list(pair)))).as_py() for pair in ("tf", "yn")):
            return None  # Letters of both pairs are codes.
        truths = pa.array(list(meanings.values())).take(pc.index_in(self.known, pa.array(list(meanings))))
        return truths.to_numpy(False, True) if len(truths) > truths.null_count == self.known.null_count else None

    @cached_property
    def are_compact_dates(self) -> bool:
        """Whether the cells are days such as 20250131."""
        if not (is_text(self.values) or pa.types.is_integer(self.values.type)):
            return False
        first = replace(self, values=self.values.drop_null()[:1000])
        return bool(pc.all(_matches(first.known, _COMPACT_DATE)).as_py())

    def looks_like_times(self, least_share: float = 1.0) -> bool:
        if pa.types.is_temporal(self.values.type) or self.are_compact_dates:
            return True
        if not is_text(self.values):
            return False
        first = replace(self, values=self.values.drop_null()[:1000])
        return (pc.mean(_matches(first.known, _DATE)).as_py() or 0) >= least_share
