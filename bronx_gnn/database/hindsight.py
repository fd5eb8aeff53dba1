"""Finding the columns of a row that were filled in later, as a loan's fine is on the day of its return.

A date is hidden until it comes. A column that tells whether that date is blank would still show what is to come, and
so would a later time that cannot be hidden, because it or the run's times are numbers.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.database.rows import date_columns
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.clocks import (
    as_moments,
    as_spreadsheet_days,
    is_named_like_a_time,
    may_be_on_a_clock,
    rough_numbers,
)
from bronx_gnn.tables.derived import Held
from bronx_gnn.tables.ids import is_named_like_a_key
from bronx_gnn.tables.table import Table, decoded, is_text
from bronx_gnn.tables.times import are_dates, are_iso_dates, read_dates

_ROWS_AT_EACH_END = 100_000
"""The rows that still wait for their date are the latest, and an export has those first or last."""
_VALUES_TO_TELL_A_TIME_BY = 1000
_FEWEST_ROWS = 10
_MOST_VALUES_WHILE_WAITING = 5
_SHARE_OF_LATER_TIMES = 0.2
_SHARE_OF_LATER_STEPS = 0.9
"""Only a name says that small numbers are times. One that is often below its row's time is taken for a duration."""


def filled_in_later(
    table: Table,
    content: pa.Table,
    time: str | None,
    spared: Collection[str | None],
    *,
    keys: Collection[str | None] = (),
    hides_dates: bool = True,
) -> dict[str, str]:
    """Give each column that shows what came after its row, with the reason. `keys` are no times, whatever they hold."""
    last = max(_ROWS_AT_EACH_END, len(content) - _ROWS_AT_EACH_END)
    sample = pa.concat_tables([content[:_ROWS_AT_EACH_END], content[last:]])

    def cells(name: str) -> Cells:
        return Cells(table, name, decoded(sample[name]))

    simple = [name for name in sample.column_names if name != time and _reads_as_text(sample[name])]
    dates = date_columns(Held(table.name, sample), simple)
    numbers = [name for name in simple if name not in (*dates, *keys) and _may_be_times(cells(name))]
    if not (dates or numbers):
        return {}
    own = _OwnTimes(cells(time) if time else None)
    leads = {name: own.lead_of_dates(cells(name)) for name in dates}
    for name in numbers:
        if (lead := own.lead_of_numbers(cells(name))) is not None:
            leads[name] = lead

    found: dict[str, str] = {}
    others = [name for name in simple if name not in (*spared, *leads)]
    for later in (name for name, lead in leads.items() if _share_ahead(lead) > _SHARE_OF_LATER_TIMES):
        if later not in spared and not (hides_dates and later in dates):
            found[later] = "a later time, which is hidden only if it and the run's times are dates"
        is_blank = np.isnan(leads[later])
        if min(is_blank.sum(), (~is_blank).sum()) >= _FEWEST_ROWS:
            told = (name for name in others if _tells_apart(cells(name), is_blank))
            found = dict.fromkeys(told, f"filled in with {later}, which is later") | found
    return found


class _OwnTimes:
    """The times of a table's rows. A *lead* is by how much another time comes after them, or NaN for a blank.

    What cannot be compared leads by infinity. So does any time in a row that has none, and so has always existed.
    """

    def __init__(self, cells: Cells | None) -> None:
        self._numbers = None if cells is None or are_dates(cells) else rough_numbers(cells)
        self._are_days = False
        self._seconds: np.ndarray | None = None
        if self._numbers is not None:
            by_days = as_spreadsheet_days(self._numbers)
            self._are_days = by_days is not None
            self._seconds = by_days if self._are_days else as_moments(self._numbers)
        elif cells is not None and are_iso_dates(cells):
            self._seconds = read_dates(cells)

    def lead_of_dates(self, cells: Cells) -> np.ndarray:
        if are_iso_dates(cells):
            return _lead(read_dates(cells), self._seconds)
        return np.where(cells.known.is_null().to_numpy(False), np.nan, np.inf)

    def lead_of_numbers(self, cells: Cells) -> np.ndarray | None:
        """Give None if the numbers are no times."""
        numbers = _times_or_blanks(cells)
        is_named = is_named_like_a_time(cells.name)
        seconds = as_moments(numbers)
        if seconds is None and (is_named or self._are_days):  # Postcodes and salaries have the size of such days.
            seconds = as_spreadsheet_days(numbers)
        if seconds is not None:
            return _lead(seconds, self._seconds)
        if not is_named or self._numbers is None:
            return None
        lead = _lead(numbers, self._numbers)
        return lead if 1 - _share_ahead(-lead) >= _SHARE_OF_LATER_STEPS else None


def _lead(times: np.ndarray, own: np.ndarray | None) -> np.ndarray:
    return times - (-np.inf if own is None else np.nan_to_num(own, nan=-np.inf))


def _share_ahead(lead: np.ndarray) -> float:
    return np.sum(lead > 0) / max(1, np.sum(~np.isnan(lead)))


def _may_be_times(cells: Cells) -> bool:
    """Look at a column's first values, which spares reading all of most columns."""
    if is_named_like_a_key(cells.name):
        return False
    first = replace(cells, values=cells.values.unique()[:_VALUES_TO_TELL_A_TIME_BY])
    if first.share_of_numbers() < 1:
        return False
    return is_named_like_a_time(cells.name) or may_be_on_a_clock(_times_or_blanks(first))


def _times_or_blanks(cells: Cells) -> np.ndarray:
    """Read numbers. Tables write 0 or -1 for a time that has not come."""
    numbers = rough_numbers(cells)
    return np.where(numbers > 0, numbers, np.nan)


def _reads_as_text(column: pa.ChunkedArray) -> bool:
    values = decoded(column[:1])
    is_plain = pa.types.is_primitive(values.type) and not pa.types.is_interval(values.type)
    return is_plain or is_text(values) or pa.types.is_decimal(values.type)


def _tells_apart(cells: Cells, is_waiting: np.ndarray) -> bool:
    """Whether the waiting rows have a few values, such as a blank or `open`, that no other row has."""

    def values_of(rows: np.ndarray) -> pa.Array:
        return replace(cells, values=cells.values.filter(rows).unique()).known.unique()

    waiting = values_of(is_waiting)
    return len(waiting) <= _MOST_VALUES_WHILE_WAITING and not pc.any(pc.is_in(values_of(~is_waiting), waiting)).as_py()
