"""The rows of each relation in the order of time, and what a node has seen of them at any moment.

DuckDB sorts the rows. A moment is then a position among a node's rows, and a summary the difference of two running
sums, so the work follows the moments that are asked for. Window functions would summarise after every row.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from bronx_gnn.graph.records import SECONDS_IN_A_DAY, Records
from bronx_gnn.graph.rows import run_starts
from bronx_gnn.graph.workspace import Columns, Workspace
from bronx_gnn.noise.keys import mixed_keys


class Detail(NamedTuple):
    """Which summaries a node gets."""

    windows: tuple[int, ...]
    """Besides the mean over all rows, a number has one over the last so many."""
    spans: tuple[int, ...]
    """And one over the rows of the last so many days, where times are dates."""
    has_extremes: bool


class Moments(NamedTuple):
    """Some nodes, each with a time of its own."""

    nodes: np.ndarray
    times: np.ndarray
    """What ages are counted from."""
    limits: np.ndarray
    """A row is seen if it is strictly earlier."""
    is_new: np.ndarray
    """Whether the node is made just then, and so also sees the edges that are made with it."""

    @classmethod
    def after(cls, nodes: np.ndarray, times: np.ndarray) -> "Moments":
        """Make moments that see the rows up to and including their times."""
        return cls(nodes, times, np.nextafter(times, np.inf), np.zeros(len(nodes), bool))

    def take(self, rows: np.ndarray | slice) -> "Moments":
        return Moments(*(each[rows] for each in self))


class Number(NamedTuple):
    """One number of a row that summaries cover."""

    name: str
    is_share: bool
    is_outcome: bool
    of_rows: Callable[[slice], np.ndarray]


@dataclass(frozen=True, eq=False)
class History:
    """One relation's rows, sorted by `key`, then by `time`. The key is their destination, or both of their ends."""

    columns: Columns
    first: int
    """The position of its first row among those of all relations."""
    numbers: list[Number]
    delay: float
    workspace: Workspace

    def seen(self, keys: np.ndarray, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
        """Give the start and the stop of the rows that each moment sees."""
        times = self.columns["time"]
        rising = keys.argsort()  # Searches that follow each other then read the same pages.
        starts, stops = np.empty((2, len(keys)), np.int64)
        starts[rising] = np.searchsorted(self.columns["key"], keys[rising], "left")
        stops[rising] = np.searchsorted(self.columns["key"], keys[rising], "right")

        def is_seen(rows: np.ndarray, asked: np.ndarray) -> np.ndarray:
            is_own = moments.is_new[asked] & (times[rows] == moments.limits[asked]) & ~self.columns["is_new"][rows]
            return (times[rows] < moments.limits[asked]) | is_own

        return starts, _bisect(starts, stops, is_seen)

    def summaries(
        self, keys: np.ndarray, moments: Moments, unit: float, detail: Detail
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each summary with its name. Counts and ages are logs."""
        times = self.columns["time"]
        starts, stops = self.seen(keys, moments)
        yield "rows", np.log1p(stops - starts)
        places = {"the first": starts, "the last": stops - 1}
        places |= {f"the {window}th last": stops - window for window in detail.windows if window > 1}
        for name, rows in places.items():
            then = _at(times, rows, (starts <= rows) & (rows < stops))
            yield f"age of {name}", np.log1p(age(moments.times, then, unit))

        recent = {
            f"in {days} days": _bisect(starts, stops, partial(_is_before, times, moments.times - days * unit))
            for days in (detail.spans if unit == SECONDS_IN_A_DAY else ())
        }
        for name, firsts in recent.items():
            yield f"rows {name}", np.log1p(stops - firsts)
        known = stops
        if any(number.is_outcome for number in self.numbers):
            known = _bisect(starts, stops, lambda rows, asked: times[rows] + self.delay < moments.limits[asked])
        for at, number in enumerate(self.numbers):
            ends = known if number.is_outcome else stops
            sums, counts = (self._running[f"{name}{at}"] for name in ("sum", "count"))
            whole = [_at(each, ends - 1, ends > starts, 0) for each in (sums, counts)]
            windows = {f"of the last {window}": ends - window for window in detail.windows}
            for name, firsts in (windows | {name: np.minimum(each, ends) for name, each in recent.items()}).items():
                before = [_at(each, firsts - 1, firsts > starts, 0) for each in (sums, counts)]
                yield f"mean {number.name} {name}", _mean(whole[0] - before[0], whole[1] - before[1])
            yield f"mean {number.name}", _mean(*whole)
            for name in ("minimum", "maximum") if detail.has_extremes and not number.is_share else ():
                yield f"{name} {number.name}", _at(self._running[f"{name}{at}"], ends - 1, whole[1] > 0)

    @cached_property
    def _running(self) -> Columns:
        """The running sums, counts and extremes. They restart with each key, so no node affects another's rounding."""

        def of_chunk(rows: slice) -> Columns:
            keys = self.columns["key"][rows]
            starts = run_starts(keys)
            runs = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(keys)))
            running = {}
            for at, number in enumerate(self.numbers):
                values = number.of_rows(rows).astype(np.float64)
                is_known = ~np.isnan(values)
                running[f"sum{at}"] = pd.Series(np.where(is_known, values, 0)).groupby(runs).cumsum().to_numpy()
                total = is_known.cumsum()
                running[f"count{at}"] = (total - (total - is_known)[starts][runs]).astype(np.int32)
                for name, blank in () if number.is_share else {"minimum": np.inf, "maximum": -np.inf}.items():
                    groups = pd.Series(np.where(is_known, values, blank).astype(np.float32)).groupby(runs)
                    running[f"{name}{at}"] = (groups.cummin() if name == "minimum" else groups.cummax()).to_numpy()
            return running

        return self.workspace.join_columns(map(of_chunk, self.workspace.runs(self.columns["key"])))


def sort_rows(records: Records, workspace: Workspace, of_pairs: list[int] | None = None) -> Columns:
    """Sort all rows, and their ways back, for `History`. With `of_pairs`, only those relations', by both their ends.

    A row exists no earlier than its ends. Among the rows of one time, those whose source is as new as they are come
    last, and the rest is settled by a hash of their content, in which outcomes have the last say.
    """
    nodes = records.nodes
    is_outcome = np.array([each.is_outcome for each in records.schema.attributes for _ in each.number_names], bool)

    def blocks() -> Iterator[Columns]:
        for rows in records.edges_both_ways():
            rows = rows if of_pairs is None else rows.take(np.isin(rows.relations, of_pairs))
            assert nodes.times is not None
            assert rows.times is not None
            born = nodes.times[rows.sources]
            times = np.maximum(rows.times, np.maximum(born, nodes.times[rows.destinations]))
            numbers = np.nan_to_num(rows.attributes, nan=np.inf, posinf=np.inf).astype(np.float64).T[~is_outcome]
            weights = [] if rows.weights is None else [rows.weights.astype(np.float64)]
            key = rows.destinations if of_pairs is None else pair_key(rows.destinations, rows.sources)
            block = {
                "relation": rows.relations.astype(np.int16),
                "key": key.astype(np.int64, copy=False),
                "time": times,
                "is_new": born == times,
                "luck": mixed_keys(nodes.keys[rows.sources], nodes.keys[rows.destinations], *weights, *numbers),
                "source": rows.sources.astype(np.int32),
            }
            block |= {f"a{at}": values.astype(np.float32) for at, values in enumerate(rows.attributes.T)}
            yield block if rows.weights is None else block | {"weight": rows.weights}

    outcomes = "".join(f", a{at}" for at in np.flatnonzero(is_outcome))
    query = f"SELECT * EXCLUDE luck FROM rows ORDER BY relation, key, time, is_new, luck{outcomes}"
    return workspace.join_columns(workspace.query(query, blocks()))


def pair_key(destinations: np.ndarray, sources: np.ndarray) -> np.ndarray:
    return destinations.astype(np.int64) << 32 | sources


def age(now: np.ndarray, then: np.ndarray, unit: float) -> np.ndarray:
    """Give the time from `then` to `now`, or NaN where either has no time or `then` has not come yet."""
    with np.errstate(invalid="ignore"):
        ages = (now - then) / unit
    return np.where(np.isfinite(ages) & (ages >= 0), ages, np.nan)


def _bisect(starts: np.ndarray, stops: np.ndarray, holds: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    """Find in each span the first row for which `holds(rows, spans)` is false. It is true of all rows before that."""
    low = starts.copy()
    high = stops.copy()
    asked = np.flatnonzero(low < high)
    while len(asked):
        middle = (low[asked] + high[asked]) // 2
        is_before = holds(middle, asked)
        low[asked[is_before]] = middle[is_before] + 1
        high[asked[~is_before]] = middle[~is_before]
        asked = asked[low[asked] < high[asked]]
    return low


def _is_before(times: np.ndarray, limits: np.ndarray, rows: np.ndarray, asked: np.ndarray) -> np.ndarray:
    return times[rows] < limits[asked]


def _at(values: np.ndarray, rows: np.ndarray, exists: np.ndarray, otherwise: float = np.nan) -> np.ndarray:
    found = np.full(len(rows), otherwise, np.float64)
    found[exists] = values[rows[exists]]
    return found


def _mean(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.divide(sums, counts, out=np.full(len(sums), np.nan), where=counts > 0)
