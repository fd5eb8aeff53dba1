"""Telling the numbers that stand for times, by their column's name or by their size."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.records import SECONDS_IN_A_DAY
from bronx_gnn.tables.cells import Cells

_NAME_OF_A_TIME = re.compile(r"(?i:(^|[\W_])(ts|at|day|date|time)|timestamp|datetime)$|[a-z](At|Date|Time)$")
_EARLIEST, _LATEST = 6.3e8, 2.2e9
"""The years 1990 and 2040, in Unix time."""
_TICKS_IN_A_SECOND = (1, 1e3, 1e6, 1e9)
_SPREADSHEETS_1970 = 25_569
_FEWEST_TIMES = 20


def is_named_like_a_time(column: str) -> bool:
    return bool(_NAME_OF_A_TIME.search(column))


def rough_numbers(cells: Cells) -> np.ndarray:
    """Read numbers to tell their size. A faulty column is all blank here, and is refused if it comes to be used."""
    try:
        return replace(cells, decimal=cells.decimal or ".").numbers(cure="")
    except BadInput:
        return np.full(len(cells.values), np.nan)


def may_be_on_a_clock(numbers: np.ndarray) -> bool:
    return as_moments(numbers) is not None or as_spreadsheet_days(numbers) is not None


def as_moments(numbers: np.ndarray) -> np.ndarray | None:
    """Give seconds since 1970, if all numbers are like 20250131, or Unix times in a usual unit. NaN is a blank."""
    if np.all(np.isnan(numbers) | ((numbers > 1990e4) & (numbers < 2040e4))):
        days = pd.to_datetime(pd.Series(numbers // 1, dtype="Int64").astype("string"), format="%Y%m%d", errors="coerce")
        seconds = (days - pd.Timestamp(0)).dt.total_seconds().to_numpy(float, na_value=np.nan)
        return seconds if np.array_equal(np.isnan(seconds), np.isnan(numbers)) and _are_recent(seconds) else None
    return next(filter(_are_recent, (numbers / ticks for ticks in _TICKS_IN_A_SECOND)), None)


def as_spreadsheet_days(numbers: np.ndarray) -> np.ndarray | None:
    """Give seconds since 1970, if all numbers could be a spreadsheet's days. NaN is a blank."""
    seconds = (numbers - _SPREADSHEETS_1970) * SECONDS_IN_A_DAY
    return seconds if _are_recent(seconds) else None


def _are_recent(seconds: np.ndarray) -> bool:
    known = seconds[~np.isnan(seconds)]
    return len(known) >= _FEWEST_TIMES and known.min() >= _EARLIEST and known.max() <= _LATEST
