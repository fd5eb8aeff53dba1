"""When each row came, and when each example is predicted."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bronx_gnn.config.schema import Tables
from bronx_gnn.database.edges import EdgeTable
from bronx_gnn.database.examples import ExampleRows
from bronx_gnn.database.nodes import NodeIndex
from bronx_gnn.database.rows import Reading, RowTable
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.split import TEST, VAL
from bronx_gnn.storage import mapped
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.times import are_dates, as_typed, read_dates, read_duration, read_moment

_SHARES_BEFORE_CUT_OFFS = (0.7, 0.85)
_MICROSECOND = 1e-6
_CURE_OF_EDGES = "Give the edge one, or move it to a table without that column."


@dataclass(frozen=True)
class Timeline:
    """The times of all rows. Dates are in seconds. A node or an edge without a time has −∞, and an example NaN."""

    is_date: bool
    nodes: np.ndarray
    edges: list[np.ndarray]
    """The times of each edge table's rows, as it gives them."""
    examples: np.ndarray
    sample: Cells | None
    """The column in whose zone the times that the user types are."""
    last: float
    """The time of the last row."""

    @property
    def after_last(self) -> float:
        last = self.last if np.isfinite(self.last) else 0.0
        return last + _MICROSECOND if self.is_date else float(np.nextafter(last, np.inf))

    def labelled_until(self, is_labelled: np.ndarray) -> float:
        """Give the time of the latest labelled example, or where examples have none, that of the last row."""
        own = self.examples[is_labelled & ~np.isnan(self.examples)]
        return float(own.max()) if len(own) else self.last

    def cut_offs(self, options: Tables) -> np.ndarray | None:
        if not options.val_from and not options.test_from:
            return None
        if not options.val_from or not options.test_from:
            raise BadInput("Give both --val-from and --test-from, or neither.")
        given = {"--val-from": options.val_from, "--test-from": options.test_from}
        limits = [read_moment(text, option, is_date=self.is_date, like=self.sample) for option, text in given.items()]
        if limits[0] > limits[1]:
            raise BadInput(
                f"--val-from {options.val_from} and --test-from {options.test_from} should be in that order."
            )
        return np.array(limits)

    def usual_cut_offs(self, is_labelled: np.ndarray) -> np.ndarray | None:
        own = self.examples[is_labelled & ~np.isnan(self.examples)]
        return np.quantile(own, _SHARES_BEFORE_CUT_OFFS, method="higher") if len(own) else None

    def as_settings(self, cut_offs: np.ndarray) -> dict[str, str]:
        texts = (as_typed(each, is_date=self.is_date) for each in cut_offs)
        return dict(zip(("tables.val_from", "tables.test_from"), texts, strict=True))

    def delay(self, options: Tables) -> float:
        return 0.0 if options.observe == "all" else read_duration(options.observe, is_date=self.is_date)

    def as_of(self, options: Tables, splits: np.ndarray, *, are_edges: bool) -> np.ndarray:
        """Give the time at which each example is predicted."""
        if are_edges and options.observe == "all":
            raise BadInput("With --observe all, an edge would see its own outcome in later rows. Give a duration.")
        cut_offs = self.cut_offs(options)
        if cut_offs is None:
            starts = [np.fmin.reduce(self.examples[splits >= split], initial=self.after_last) for split in (VAL, TEST)]
            cut_offs = np.array(starts)
        ends_of_splits = np.append(cut_offs, self.after_last)[splits]
        is_open = np.isnan(self.examples) | (options.observe == "all")
        own = np.where(is_open, ends_of_splits, self.examples + self.delay(options))
        if options.as_of in (None, "own"):
            return own
        moment = self.moment(str(options.as_of))
        return np.minimum(own, moment) if are_edges else np.full(len(own), moment)

    def moment(self, given: str) -> float:
        if given == "last":
            return self.after_last
        if given == "now" and self.is_date:
            return round(time.time())
        return read_moment(given, "--as-of", is_date=self.is_date, like=self.sample)


def read_timeline(
    reading: Reading, nodes: NodeIndex, edges: Sequence[EdgeTable], examples: ExampleRows
) -> Timeline | None:
    if not reading.options.are_timed:
        return None
    tables = [*(each.rows for each in edges), *nodes.tables.values(), *examples.joined.tables]
    samples = [each.cells(each.roles["time"], rows=slice(0, 1 << 16)) for each in tables if "time" in each.roles]
    samples = [cells for cells in samples if cells.known.null_count < len(cells.values)]
    if reading.run is not None and reading.run.times is not None:
        is_date = reading.run.times == "dates"
    elif samples:
        # A run from before `Schema.times` has read 20250131 as a number.
        is_date = are_dates(samples[0]) and not (reading.run and samples[0].are_compact_dates)
    else:
        is_date = not (reading.options.val_from or "").replace(".", "").lstrip("-").isdecimal()

    of_nodes = np.full(len(nodes.kinds), -np.inf)
    for kind in (each for each in nodes.tables.values() if "time" in each.roles):
        of_nodes[kind.indices] = np.nan_to_num(_read(kind, is_date, None), nan=-np.inf)
    of_edges = [_read(each.rows, is_date, _CURE_OF_EDGES) for each in edges]
    if examples.source == "nodes":
        own = of_nodes[examples.nodes[:, 0]]
    else:
        times = [_read(each, is_date, "Give the example one.") for each in examples.joined.tables]
        own = np.concatenate(times)[examples.rows]
        own = np.maximum(own, of_nodes[examples.nodes].max(axis=1)) if examples.source == "edges" else own
    of_labels = [cells for cells in samples if any(cells.table is each.table for each in examples.joined.tables)]
    sample = next(iter(of_labels + samples), None)
    counted = of_edges if reading.run and reading.run.times is None else [of_nodes, *of_edges]
    last = max(block.max(initial=-np.inf) for times in counted for block in mapped.blocks(times))
    return Timeline(is_date, of_nodes, of_edges, np.where(np.isfinite(own), own, np.nan), sample, float(last))


def _read(table: RowTable, is_date: bool, cure_of_blanks: str | None) -> np.ndarray:
    if "time" not in table.roles:
        return np.broadcast_to(-np.inf, len(table))

    def read(rows: slice) -> np.ndarray:
        cells = table.cells(table.roles["time"], rows=rows)
        if cells.values.null_count == len(cells.values):
            times = np.full(len(cells.values), np.nan)
        elif are_dates(cells) == is_date or cells.are_compact_dates or cells.known.null_count == len(cells.values):
            times = read_dates(cells) if is_date else cells.numbers("Correct it.")
        else:
            forms = ("a number", "dates") if is_date else ("a date", "numbers")
            cells.require(cells.known.is_null(), "is {}, and the other times are {}. Save them alike.".format(*forms))
        if cure_of_blanks:
            cells.require(~np.isnan(times), f"is no time. {cure_of_blanks}")
        return times

    return table.workspace.join(map(read, table.workspace.chunks(len(table))))
