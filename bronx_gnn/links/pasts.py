"""The evidence for a link at a time: what has passed between and around its two ends, and how busy each has been."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from bronx_gnn.graph.rows import distinct
from bronx_gnn.graph.workspace import Columns
from bronx_gnn.links.pairs import codes_of

_RECENT_ROWS = 200
"""Of the whole graph, among which one kind of negative is drawn."""

_WIDTH = 32
"""The latest rows of a node, among which a walk takes one."""

_LEAST_CHANCE = 1e-4


class Span(NamedTuple):
    """For each question, the rows of one key that are strictly earlier than its time."""

    starts: np.ndarray
    stops: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        return self.stops - self.starts


class Ledger:
    """Rows sorted by a key and then by their moment, which is the rank of their time."""

    def __init__(self, keys: np.ndarray, moments: np.ndarray, ties: np.ndarray) -> None:
        self._keys = distinct(keys)
        self._stride = int(moments.max(initial=0)) + 2
        codes = np.searchsorted(self._keys, keys) * self._stride + moments
        self.rows = np.lexsort((ties, codes))
        self._codes = codes[self.rows]
        self._starts = np.searchsorted(self._codes, np.arange(len(self._keys) + 1) * self._stride)
        self._moments = np.append(moments[self.rows], -1)

    def before(self, keys: np.ndarray, moments: np.ndarray) -> Span:
        places = np.searchsorted(self._keys, keys)
        starts = self._starts[places]
        stops = starts.copy()
        known = np.flatnonzero(np.append(self._keys, -1)[places] == keys)
        codes = places[known] * self._stride + np.minimum(moments[known], self._stride - 1)
        stops[known] = np.searchsorted(self._codes, codes)
        return Span(starts, stops)

    def moment_of(self, span: Span, back: int | None) -> np.ndarray:
        """Give the moment of the row that is so far from the end, or for None of the first, or −1 if there is none."""
        rows = span.starts if back is None else span.stops - back
        return self._moments[np.where((span.starts <= rows) & (rows < span.stops), rows, -1)]


class Pasts:
    """All rows of the predicted relations. A pair at a time sees only those that are strictly earlier."""

    def __init__(self, sources: np.ndarray, destinations: np.ndarray, times: np.ndarray, keys: np.ndarray) -> None:
        """`keys` has one for each node. They order the rows of one time."""
        self._sources = sources
        self._destinations = destinations
        self._times, self._moments = np.unique(times, return_inverse=True)
        self._nodes = len(keys)
        self._ties = keys[sources] * 31 + keys[destinations]
        self._out, self._in, self._between = map(self._ledger, (sources, destinations, codes_of(sources, destinations)))

    def columns(self, sources: np.ndarray, destinations: np.ndarray, times: np.ndarray) -> Columns:
        """Describe some pairs. Counts and ages are logs, and blank where there is no such row."""
        moments = np.searchsorted(self._times, times)
        times_or_blank = np.append(self._times, np.nan)
        found = {}

        def add(title: str, ledger: Ledger, keys: np.ndarray, ages: dict[str, int | None]) -> Span:
            span = ledger.before(keys, moments)
            found[f"{title}: rows"] = np.log1p(span.counts, dtype=np.float32)
            for name, back in ages.items():
                age = times - times_or_blank[ledger.moment_of(span, back)]
                found[f"{title}: age of the {name}"] = np.log1p(age.astype(np.float32))
            return span

        ages = {"last": 1, "2nd last": 2, "4th last": 4, "first": None}
        between = add("between them", self._between, codes_of(sources, destinations), ages)
        back = add("the other way", self._between, codes_of(destinations, sources), {"last": 1, "2nd last": 2})
        sent = add("out of the source", self._out, sources, {"last": 1, "4th last": 4})
        heard = add("into the source", self._in, sources, {"last": 1})
        add("into the destination", self._in, destinations, {"last": 1, "4th last": 4, "16th last": 16, "first": None})
        add("out of the destination", self._out, destinations, {"last": 1})
        ways = [("between them", between, self._out, sent), ("the other way", back, self._in, heard)]
        for title, span, ledger, of_all in ways:
            some = np.flatnonzero(span.counts)
            since = np.full(len(times), np.nan, np.float32)
            last = self._between.moment_of(span, 1)[some]
            since[some] = np.log1p(of_all.stops[some] - ledger.before(sources[some], last + 1).stops)
            found[f"{title}: the source's other rows since"] = since
            found[f"{title}: share of the source's rows"] = (span.counts / of_all.counts.clip(1)).astype(np.float32)
        return found | self._walks(sources, destinations, moments)

    def _walks(self, sources: np.ndarray, destinations: np.ndarray, moments: np.ndarray) -> Columns:
        """Say how near the two ends are through other nodes, which is all that tells one new partner from another."""
        from bronx_gnn.kernels.cpu.walks import meeting_chances  # Late, so that only those who walk wait for Numba.

        chances = meeting_chances(*self._both_ways, (sources, destinations, moments), _WIDTH)
        logs = np.log1p(chances / _LEAST_CHANCE)
        return {f"chance of a walk of {hops} hops": each for hops, each in enumerate(logs, start=2)}

    def likely_destinations(self, sources: np.ndarray, times: np.ndarray, tickets: np.ndarray) -> np.ndarray:
        """Draw three for each source, or −1: one that it has sent to, one that has sent to it, and one that is busy.

        `tickets` has three whole numbers for each source.
        """
        moments = np.searchsorted(self._times, times)
        draws = [
            (self._out, self._out.before(sources, moments), self._destinations),
            (self._in, self._in.before(sources, moments), self._sources),
            (self._all, self._recent(moments), self._destinations),
        ]
        drawn = []
        for (ledger, span, ends), own in zip(draws, tickets.T, strict=True):
            rows = ledger.rows.take(span.starts + own % span.counts.clip(1), mode="clip")
            drawn.append(np.where(span.counts > 0, ends[rows], -1))
        return np.column_stack(drawn)

    def times_drawn(self, sources: np.ndarray, destinations: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Give how often `likely_destinations` draws each destination, on average."""
        moments = np.searchsorted(self._times, times)
        recent = self._recent(moments)
        among_recent = [self._in_by_place.before(destinations, places).stops for places in recent]
        sent = self._between.before(codes_of(sources, destinations), moments).counts
        heard = self._between.before(codes_of(destinations, sources), moments).counts
        of_sent = sent / self._out.before(sources, moments).counts.clip(1)
        of_heard = heard / self._in.before(sources, moments).counts.clip(1)
        return of_sent + of_heard + (among_recent[1] - among_recent[0]) / recent.counts.clip(1)

    def _recent(self, moments: np.ndarray) -> Span:
        stops = self._all.before(np.zeros(len(moments), int), moments).stops
        return Span((stops - _RECENT_ROWS).clip(0), stops)

    @cached_property
    def _both_ways(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where each node's rows start, and each row's other end and moment."""
        ends = np.concatenate([self._sources, self._destinations])
        moments = np.tile(self._moments, 2)
        order = np.lexsort((np.tile(self._ties, 2), moments, ends))
        offsets = np.searchsorted(ends[order], np.arange(self._nodes + 1))
        return offsets, np.roll(ends, len(self._sources))[order].astype(np.int64), moments[order]

    @cached_property
    def _all(self) -> Ledger:
        return self._ledger(np.zeros(len(self._sources), int))

    @cached_property
    def _in_by_place(self) -> Ledger:
        return Ledger(self._destinations, self._all.rows.argsort(), self._ties)

    def _ledger(self, keys: np.ndarray) -> Ledger:
        return Ledger(keys, self._moments, self._ties)
