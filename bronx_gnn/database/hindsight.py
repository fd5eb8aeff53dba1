"""Finding the columns of a row that were filled in later, as a loan's fine is on the day of its return.

A date is hidden until it comes. A column that tells whether that date is blank would still show what is to come.
"""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.tables.cells import Cells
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
    """Give each column that tells whether a later date of its row is blank, with that date's name.

    A row without a `time` has always existed, so any of its dates is a later one.
    """
    last = max(_ROWS_AT_EACH_END, len(content) - _ROWS_AT_EACH_END)
    sample = pa.concat_tables([content[:_ROWS_AT_EACH_END], content[last:]])
    columns = {name: Cells(table, name, decoded(sample[name])) for name in sample.column_names}
    dates = {
        name: read_dates(each) for name, each in columns.items() if each.looks_like_times() and are_iso_dates(each)
    }
    own_times = dates.pop(time, np.nan) if time else np.nan
    others = [cells for name, cells in columns.items() if name not in (time, *spared, *dates) and _is_simple(cells)]

    found: dict[str, str] = {}
    for date, times in dates.items():
        is_blank = np.isnan(times)
        is_later = ~is_blank & ~(times <= own_times)
        if is_blank.sum() >= _FEWEST_ROWS and is_later.sum() >= max(
            _FEWEST_ROWS, _SHARE_OF_LATER_DATES * np.sum(~is_blank)
        ):
            found = {cells.name: date for cells in others if _tells_apart(cells, is_blank)} | found
    return found


def _is_simple(cells: Cells) -> bool:
    kind = cells.values.type
    return is_text(cells.values) or pa.types.is_primitive(kind) or pa.types.is_decimal(kind)


def _tells_apart(cells: Cells, is_waiting: np.ndarray) -> bool:
    """Whether the waiting rows have a few values, such as a blank or `open`, that no other row has."""
    values = cells.known.filter(is_waiting).unique()
    if len(values) > _MOST_VALUES_WHILE_WAITING:
        return False
    return not pc.any(pc.is_in(cells.known.filter(~is_waiting), values)).as_py()
