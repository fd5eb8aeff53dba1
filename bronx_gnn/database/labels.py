"""The examples' labels, and their split."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn import console
from bronx_gnn.database.examples import Joined
from bronx_gnn.database.rows import Reading
from bronx_gnn.graph.categories import canonical
from bronx_gnn.graph.schema import LabelSchema, Schema
from bronx_gnn.graph.split import NONE
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tasks.classes import with_new_classes


class Split(NamedTuple):
    splits: np.ndarray
    cuts: dict[int, list[int]]
    """Where a seeded split cuts."""
    how: str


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


def labels_of_links(joined: Joined, *, are_links: bool) -> tuple[np.ndarray, LabelSchema]:
    """Every row of a predicted relation is a true link. A table of pairs to score has no labels."""
    return np.full(len(joined), 1 if are_links else NONE), LabelSchema(classes=[False, True])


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


def only_labelled(splits: np.ndarray, labels: np.ndarray, reading: Reading) -> np.ndarray:
    labelled = reading.format.labelled(labels)
    blank = int(np.sum((splits != NONE) & ~labelled))
    if blank:
        reading.notes.append(
            f"{console.count(blank, 'row')} of a split without a label, to be predicted and not scored"
        )
    return np.where(labelled, splits, NONE).astype(np.int8)
