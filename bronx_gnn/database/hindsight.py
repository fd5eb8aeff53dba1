"""Finding the columns of a row that were filled in later, as a loan's fine is on the day of its return.

A date is hidden until it comes. A column that tells whether that date is blank would still show what is to come.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.database.rows import date_columns
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.derived import Held
from bronx_gnn.tables.table import Table, decoded, is_text
from bronx_gnn.tables.times import are_iso_dates, read_dates

_ROWS_AT_EACH_END = 100_000
"""The rows that still wait for their date are the latest, and an export has those first or last."""
_FEWEST_ROWS = 10
_MOST_VALUES_WHILE_WAITING = 5
_SHARE_OF_LATER_DATES = 0.2


def filled_in_later(
    table: Table, content: pa.Table, time: str | None, spared: Collection[str | None]
) -> dict[str, str]:
    """Give each column that tells whether a later date of its row is blank, with that date's name."""
    last = max(_ROWS_AT_EACH_END, len(content) - _ROWS_AT_EACH_END)
    sample = pa.concat_tables([content[:_ROWS_AT_EACH_END], content[last:]])

    def cells(name: str) -> Cells:
        return Cells(table, name, decoded(sample[name]))

    simple = [name for name in sample.column_names if name != time and _reads_as_text(sample[name])]
    dates = date_columns(Held(table.name, sample), simple)
    if not dates:
        return {}
    # A row without a time has always existed, so any of its dates is a later one.
    own_times = read_dates(cells(time)) if time and are_iso_dates(cells(time)) else np.nan
    others = [name for name in simple if name not in (*spared, *dates)]

    found: dict[str, str] = {}
    for date in dates:
        times = _times_or_later(cells(date))
        is_blank = np.isnan(times)
        is_later = ~(times <= own_times)[~is_blank]
        if min(is_blank.sum(), is_later.sum()) >= _FEWEST_ROWS and is_later.mean() > _SHARE_OF_LATER_DATES:
            found = {name: date for name in others if _tells_apart(cells(name), is_blank)} | found
    return found


def _times_or_later(cells: Cells) -> np.ndarray:
    """Read dates, with NaN for a blank. Those such as 01/02/2025 cannot be compared, and are taken to be later."""
    if are_iso_dates(cells):
        return read_dates(cells)
    return np.where(cells.known.is_null().to_numpy(False), np.nan, np.inf)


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
