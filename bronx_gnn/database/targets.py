"""What is asked of each example: its label, its split, and the time at which it is predicted."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn.database.examples import ExampleRows
from bronx_gnn.database.labels import Split, only_labelled
from bronx_gnn.database.open import Database
from bronx_gnn.database.rows import Reading, RowTable
from bronx_gnn.database.timeline import without_late_training
from bronx_gnn.graph.categories import as_text
from bronx_gnn.graph.schema import LabelSchema
from bronx_gnn.graph.split import NONE, TRAIN
from bronx_gnn.noise.keys import node_keys
from bronx_gnn.tables.splits import seeded_split, split_by_column, split_of_pairs


@dataclass(frozen=True)
class Targets:
    examples: ExampleRows
    reading: Reading
    of_rows: np.ndarray
    """The labels of the tables' rows."""
    schema: LabelSchema
    split: Split
    as_of: np.ndarray | None
    horizon: float
    """Training sees no row from this time on."""

    @property
    def labels(self) -> np.ndarray:
        return labels_of_examples(self.examples, self.reading, self.of_rows, self.schema)

    def labels_in(self, table: RowTable, rows: np.ndarray | None) -> np.ndarray | None:
        """Give the labels of one table, if it has any, with blanks for all but the marked rows."""
        tables = list(self.examples.joined.tables)
        if table not in tables:
            return None
        start = sum(map(len, tables[: tables.index(table)]))
        labels = self.of_rows[start : start + len(table)].copy()
        if rows is not None:
            labels[~rows] = self.reading.format.blanks(1, self.schema.classes)[0]
        return labels


def labels_of_examples(examples: ExampleRows, reading: Reading, of_rows: np.ndarray, schema: LabelSchema) -> np.ndarray:
    return examples.spread(of_rows, reading.format.blanks(len(examples.nodes), schema.classes))


def find_targets(
    database: Database, of_rows: np.ndarray, schema: LabelSchema, cuts: dict[int, list[int]], *, may_cut_again: bool
) -> Targets:
    """`cuts` are those of a run's seeded split."""
    reading = database.reading
    options = reading.options
    examples = database.examples
    timeline = database.timeline
    labels = labels_of_examples(examples, reading, of_rows, schema)
    cut_offs = timeline.cut_offs(options) if timeline else None
    in_none = np.full(len(labels), NONE, np.int8)
    # A run without cuts of a seeded split was split by time, even if these examples have none.
    is_by_time = timeline is not None and (not cuts if reading.run else not np.isnan(timeline.examples).all())
    if timeline and cut_offs is not None and is_by_time and not options.split:
        time = examples.joined.roles.get("time", "time")
        split = Split(timeline.split(cut_offs), cuts, f"by {time}, at {options.val_from} and {options.test_from}")
    elif "split" in examples.joined.roles:
        named = examples.spread(split_by_column(examples.joined.cells("split")), in_none)
        split = Split(named, cuts, f"from {examples.joined.roles['split']}")
    elif examples.links:
        seed = reading.settings.data.split_seed
        split = Split(
            split_of_pairs(node_keys(database.nodes.ids)[examples.nodes], seed),
            {},
            f"at random, 85/5/10 by data.split_seed={seed}",
        )
    elif options.split or options.links:
        split = Split(in_none, cuts, "none, since its column is absent")
    else:
        seed = reading.settings.data.split_seed
        drawn, cuts = seeded_split(
            _ids(database), reading.format.strata(labels), seed, cuts, may_cut_again=may_cut_again
        )
        split = Split(drawn, cuts, f"at random, 60/20/20 by data.split_seed={seed}")
    splits = only_labelled(split.splits, labels, reading)

    as_of = None
    horizon = np.inf
    if timeline is not None:
        as_of = timeline.as_of(options, splits, are_edges=examples.source == "edges")
        if cut_offs is None:
            horizon = np.nextafter(as_of[splits == TRAIN].max(initial=-np.inf), np.inf)
        else:
            horizon = cut_offs[0]
            is_trained = options.as_of in (None, "own")
            splits = without_late_training(splits, as_of, horizon, reading.notes) if is_trained else splits
    return Targets(examples, reading, of_rows, schema, split._replace(splits=splits), as_of, float(horizon))


def _ids(database: Database) -> pa.Array:
    """Give what a seeded split hashes. The examples of one node, or of one pair, tend to stay together."""
    first, *others = (database.nodes.ids.take(end) for end in database.examples.nodes.T)
    return (
        pc.binary_join_element_wise(as_text(first), as_text(others[0]), pa.scalar(" ", pa.large_string()))
        if others
        else first
    )
