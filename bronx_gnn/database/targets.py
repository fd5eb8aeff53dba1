"""What is asked of each example: its label, its split, and the time at which it is predicted."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn import console
from bronx_gnn.database.examples import ExampleRows, Joined
from bronx_gnn.database.open import Database
from bronx_gnn.database.rows import Reading, RowTable
from bronx_gnn.graph.categories import as_text, canonical
from bronx_gnn.graph.schema import LabelSchema, Schema
from bronx_gnn.graph.split import NONE, TRAIN
from bronx_gnn.noise.keys import node_keys
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.splits import seeded_split, split_by_column, split_of_pairs
from bronx_gnn.tasks.classes import with_new_classes


@dataclass(frozen=True)
class Targets:
    examples: ExampleRows
    reading: Reading
    of_rows: np.ndarray
    """The labels of the tables' rows."""
    schema: LabelSchema
    splits: np.ndarray
    cuts: dict[int, list[int]]
    """Where a seeded split cuts."""
    how: str
    """How the split was made, in words."""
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


def read_labels(
    joined: Joined, reading: Reading, known: LabelSchema | None, notes: list[str]
) -> tuple[np.ndarray, LabelSchema]:
    """Read a label for each row. The classes are the `known` ones, or else those that are found."""
    task = reading.settings.data.task
    columns = [_blanked(joined.cells(role, known.decimal if known else None), reading) for role in joined.label_roles]
    if not columns:
        classes = known.classes if known else []
        return reading.format.blanks(len(joined), classes), LabelSchema(task=task, classes=classes)
    if len(columns) == 1:
        declared = (*reading.options.classes, *(reading.run.labels.classes if reading.run else ()))
        labels, classes = reading.format.read(columns[0], known, {str(name).lower() for name in declared}, notes)
    else:
        labels, classes = reading.format.read_several(columns, known, notes)
    return labels, LabelSchema(task=task, classes=classes, decimal=columns[0].decimal_mark)


def _blanked(cells: Cells, reading: Reading) -> Cells:
    if not reading.options.unlabelled:
        return cells
    blanks = canonical(pa.array(reading.options.unlabelled, cells.text.type))
    return replace(cells, values=pc.if_else(pc.is_in(canonical(cells.text), blanks), None, cells.values))


def with_classes_of(joined: Joined, reading: Reading, schema: Schema) -> Schema:
    """Add the classes that these rows bring to a run's."""
    _, own = read_labels(joined, reading, None, [])
    classes = with_new_classes(schema.labels.classes, own.classes)
    cuts = reading.format.moved_strata(schema.split_cuts, [classes.index(name) for name in schema.labels.classes])
    grown = schema.with_labels(schema.labels.model_copy(update={"classes": classes}))
    return grown.model_copy(update={"split_cuts": cuts})


def labels_of_examples(examples: ExampleRows, reading: Reading, of_rows: np.ndarray, schema: LabelSchema) -> np.ndarray:
    return examples.spread(of_rows, reading.format.blanks(len(examples.nodes), schema.classes))


def find_targets(
    database: Database, of_rows: np.ndarray, schema: LabelSchema, cuts: dict[int, list[int]], *, may_cut_again: bool
) -> Targets:
    """Split the examples, and say when each is predicted. `cuts` are those of a run's seeded split."""
    reading = database.reading
    options = reading.options
    examples = database.examples
    timeline = database.timeline
    labels = labels_of_examples(examples, reading, of_rows, schema)
    cut_offs = timeline.cut_offs(options) if timeline else None
    splits = np.full(len(labels), NONE, np.int8)
    seed = reading.settings.data.split_seed
    # A run without cuts of a seeded split was split by time, even if these examples have none.
    is_by_time = timeline is not None and (not cuts if reading.run else not np.isnan(timeline.examples).all())
    if timeline and cut_offs is not None and is_by_time and not options.split:
        splits = np.where(np.isnan(timeline.examples), NONE, np.searchsorted(cut_offs, timeline.examples, side="right"))
        how = f"by {examples.joined.roles.get('time', 'time')}, at {options.val_from} and {options.test_from}"
    elif "split" in examples.joined.roles:
        splits = examples.spread(split_by_column(examples.joined.cells("split")), splits)
        how = f"from {examples.joined.roles['split']}"
    elif examples.links:
        splits = split_of_pairs(node_keys(database.nodes.ids)[examples.nodes], seed)
        cuts = {}
        how = f"at random, 85/5/10 by data.split_seed={seed}"
    elif options.split or options.links:
        how = "none, since its column is absent"
    else:
        strata = reading.format.strata(labels)
        splits, cuts = seeded_split(_ids(database), strata, seed, cuts, may_cut_again=may_cut_again)
        how = f"at random, 60/20/20 by data.split_seed={seed}"
    is_blank = (splits != NONE) & ~reading.format.labelled(labels)
    if is_blank.any() and examples.joined.label_roles:
        rows = console.count(int(is_blank.sum()), "row")
        reading.notes.append(f"{rows} of a split without a label, to be predicted and not scored")
    splits = np.where(is_blank, NONE, splits).astype(np.int8)

    as_of = None
    horizon = np.inf
    if timeline is not None:
        as_of = timeline.as_of(options, splits, are_edges=examples.source == "edges")
        if cut_offs is None:
            horizon = np.nextafter(as_of[splits == TRAIN].max(initial=-np.inf), np.inf)
        else:
            horizon = cut_offs[0]
            is_late = (splits == TRAIN) & (as_of > horizon)
            if options.as_of in (None, "own") and is_late.any():
                late = console.count(is_late.sum(), "training example")
                reading.notes.append(f"{late} left out, since --observe passes --val-from")
                splits[is_late] = NONE
    return Targets(examples, reading, of_rows, schema, splits, cuts, how, as_of, float(horizon))


def _ids(database: Database) -> pa.Array:
    """Give what a seeded split hashes. The examples of one node, or of one pair, tend to stay together."""
    first, *others = (database.nodes.ids.take(end) for end in database.examples.nodes.T)
    if not others:
        return first
    return pc.binary_join_element_wise(as_text(first), as_text(others[0]), pa.scalar(" ", pa.large_string()))
