"""Times in a column, as ISO dates or as plain numbers, and those that the user types."""

import datetime
import functools
import re
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn import console
from bronx_gnn.errors import BadInput
from bronx_gnn.tables.cells import DAY_AND_MONTH, Cells

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_NO_DATE = r"^(0000|0001|9999)-"
"""What databases write for none."""
_YEAR_2 = -62_104_060_800
_YEAR_9999 = 253_370_764_800
_ZONE = r":\d\d(?:\.\d+)? ?(?P<zone>Z|[+-]\d\d(?::?\d\d)?)$"
_HAS_ZONE = r":\d\d(?:\.\d+)? ?(?:Z|[+-]\d\d(?::?\d\d)?)$"
_NAMED_ZONE = r"^(?P<time>.*\dZ?) ?\[?(?P<zone>[A-Za-z]{3,4}|[A-Za-z]+/[\w/+-]+)\]?$"
_WITH_MONTHS_NAME = rf"(?i){DAY_AND_MONTH}\d{{4}}(,? [\d:.]+ ?([ap]m)?( ?[+-][\d:]+)?)?"
_ZONES_OF_EURASIA = {"UTC": 0, "GMT": 0, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
_ABBREVIATIONS = _ZONES_OF_EURASIA | {"EDT": -4, "EST": -5, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8}
"""In hours east of Greenwich. Those that stand for several zones, such as CST and IST, are not read."""


def are_dates(cells: Cells) -> bool:
    """Whether a column of times has dates, as against numbers."""
    return cells.looks_like_times() or cells.share_of_numbers() < 0.5


def are_iso_dates(cells: Cells) -> bool:
    if pa.types.is_timestamp(cells.values.type) or pa.types.is_date(cells.values.type):
        return not np.isnan(read_dates(cells)).all()
    text = _date_text(cells).drop_null()
    return len(text) > 0 and not np.isnan(_seconds(text.to_pandas())).any()


def read_dates(cells: Cells) -> np.ndarray:
    """Give seconds since 1970, with NaN for a blank."""
    if pa.types.is_timestamp(cells.values.type) or pa.types.is_date(cells.values.type):
        exact = cells.values.cast(pa.timestamp("us", getattr(cells.values.type, "tz", None)), safe=False)
        seconds = exact.cast(pa.int64()).to_numpy(False) / 1e6
        return np.where((seconds < _YEAR_2) | (seconds >= _YEAR_9999), np.nan, seconds)
    text = _date_text(cells)
    times = _seconds(text.to_pandas())
    is_read = ~np.isnan(times) | text.is_null().to_numpy(False)
    cells.require(is_read, "is not an ISO date. Write the year first, as in 2024-01-31.")
    return times


def read_moment(given: str, option: str, *, is_date: bool, like: Cells | None) -> float:
    """Read a time that the user has typed, in seconds if it is a date. `like` is a column that gives its zone."""
    moment = _moment(given, like) if is_date else pd.to_numeric(given, errors="coerce")
    if not np.isfinite(moment):
        form = "ISO dates, such as 2024-01-31" if is_date else "numbers"
        raise BadInput(f"{option} {given} should be like the times in the tables, which are {form}.")
    return float(moment)


def read_duration(given: str, *, is_date: bool) -> float:
    """Read `--observe`. Beside dates, a bare number is days."""
    number, unit = re.fullmatch(r"([\d.]+) *([a-z]*)", given).groups()  # type: ignore[union-attr]
    if unit and not is_date:
        raise BadInput(f"--observe {given} has a unit, and the times are plain numbers. Give a number in their unit.")
    return float(number) * (_SECONDS[unit or "d"] if is_date else 1)


def as_typed(moment: float, *, is_date: bool) -> str:
    """The inverse of `read_moment`."""
    if not is_date:
        return np.format_float_positional(moment, trim="-")
    return pd.Timestamp(round(moment * 1e6), unit="us", tz="UTC").isoformat().replace("+00:00", "Z")


def as_arrow(times: np.ndarray, *, is_date: bool) -> pa.Array:
    """Give times as timestamps or as numbers, with null for one that is not finite."""
    blank = ~np.isfinite(times)
    if not is_date:
        return pa.array(times, mask=blank)
    return pa.array(np.round(np.where(blank, 0, times) * 1e6).astype(np.int64), pa.timestamp("us", "UTC"), mask=blank)


def _date_text(cells: Cells) -> pa.Array:
    return pc.utf8_upper(pc.if_else(pc.match_substring_regex(cells.known, _NO_DATE), None, cells.known))


def _moment(given: str, cells: Cells | None) -> float:
    """Give a date in seconds. One without a zone is in the column's."""
    [in_utc] = _seconds(pd.Series([given]))
    if np.isnan(in_utc) or cells is None or re.search(_ZONE, given.upper()) or re.match(_NAMED_ZONE, given):
        return in_utc
    zone = getattr(cells.values.type, "tz", None)
    if zone is None:
        offsets = pc.struct_field(pc.extract_regex(_date_text(cells), _ZONE), [0]).drop_null().unique().to_pylist()
        if len(offsets) > 1:
            raise BadInput(
                f"{cells.name} has times in several zones ({console.listing(sorted(offsets), 3)}), so {given} could "
                f"mean any. Give its zone, as in {pd.Timestamp(in_utc, unit='s').isoformat()}{min(offsets)}."
            )
        zone = pd.Timestamp(f"2000-01-01T00:00{offsets[0] if offsets else 'Z'}").tz
    return pd.Timestamp(in_utc, unit="s").tz_localize(zone, ambiguous=True, nonexistent="shift_forward").timestamp()


@functools.cache
def _zones() -> dict[str, datetime.tzinfo | str]:
    fixed = {name: datetime.timezone(datetime.timedelta(hours=hours)) for name, hours in _ABBREVIATIONS.items()}
    return {**{name.upper(): name for name in zoneinfo.available_timezones()}, **fixed}


def _parsed(text: pd.Series) -> pd.Series:
    """Read the two forms that can mean only one day: ISO dates, and those with a month's name and a whole year."""
    times = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
    others = text[times.isna() & text.notna()].astype(str)
    spelt = others[others.str.fullmatch(_WITH_MONTHS_NAME).astype(bool)]
    times[spelt.index] = pd.to_datetime(spelt, format="mixed", utc=True, errors="coerce").dt.as_unit("us")
    return times


def _seconds(text: pd.Series) -> np.ndarray:
    """Seconds since 1970, or NaN. A time with no zone is UTC."""
    times = _parsed(text)
    named = text[times.isna() & text.notna()].astype(str).str.extract(_NAMED_ZONE).dropna()
    for name, own in named.groupby("zone"):
        zone = _zones().get(str(name).upper())
        if zone is not None:
            local = _parsed(own["time"])
            if not own["time"].str.contains(_HAS_ZONE).any():
                options = {"ambiguous": np.ones(len(own), bool), "nonexistent": "shift_forward"}
                local = local.dt.tz_localize(None).dt.tz_localize(zone, **options).dt.tz_convert("UTC")
            times[own.index] = local
    return (times - pd.Timestamp(0, tz="UTC").as_unit("us")).dt.total_seconds().to_numpy(float, na_value=np.nan)
