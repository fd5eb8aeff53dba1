"""What node tables say of their nodes: labels, the split and features, each read as the settings or a run say."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from bronx_gnn import console
from bronx_gnn.config.schema import Settings, Tables
from bronx_gnn.datasets.columns import choose_columns, columns_like, is_list, read_column
from bronx_gnn.datasets.feature_file import (
    MAX_WIDTH,
    as_features,
    as_wide_as,
    features_by_id,
    in_order_of,
    is_matrix_file,
    read_feature_file,
    start_of_features,
)
from bronx_gnn.datasets.splits import seeded_split, split_by_column, split_by_time
from bronx_gnn.datasets.table_inputs import TableInputs
from bronx_gnn.datasets.tables.cells import Cells
from bronx_gnn.datasets.tables.ids import Lookup
from bronx_gnn.datasets.tables.nodes import NodeTable
from bronx_gnn.datasets.tables.table import TypedTable
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import canonical, category_codes
from bronx_gnn.graph.features import DecimalMark, FeatureSchema
from bronx_gnn.graph.schema import LabelSchema, Schema
from bronx_gnn.graph.split import NONE
from bronx_gnn.graph.whole import RawFeatures, is_bag_of_words
from bronx_gnn.storage.location import locate
from bronx_gnn.tasks.base import LabelFormat, task_class
from bronx_gnn.tasks.classes import with_new_classes

_FEWEST_LABELS_TO_COMPARE = 20


class NodeRows(Protocol):
    """A node table, or those of several kinds."""

    @property
    def roles(self) -> Mapping[str, str]: ...
    @property
    def ids(self) -> pa.Array: ...
    @property
    def label_columns(self) -> list[str]: ...
    def cells(self, name: str, run_mark: DecimalMark | None = None) -> Cells: ...


class Labels(NamedTuple):
    values: np.ndarray
    schema: LabelSchema
    split: np.ndarray
    cuts: dict[int, list[int]]
    """Of a seeded split."""
    how_split: str


@dataclass(frozen=True)
class NodeReader:
    settings: Settings
    inputs: TableInputs
    like: Schema | None
    """The schema of a run that is to score this graph."""
    optional: set[str]
    """The columns that may be absent."""
    takes_new_classes: bool = False
    """Whether the graph is to be trained on, starting from that run."""
    may_cut_again: bool = False
    """Whether a seeded split may leave the run's cuts, since the caller puts the run's own nodes back in place."""
    notes: list[str] = field(default_factory=list)

    @property
    def format(self) -> LabelFormat:
        return task_class(self.settings.data.task).format

    def labels(self, nodes: NodeRows) -> Labels:
        if self.like is not None and self.takes_new_classes:
            return self._with_classes_of(nodes, self.like).labels(nodes)
        values, schema = self.label_values(nodes)
        split, cuts, how = self._split(nodes, values)
        if self.like is None:
            self.notes.extend(self.format.remarks_on_split(values[split != NONE], schema.classes))
        return Labels(values, schema, split, cuts, how)

    def _with_classes_of(self, nodes: NodeRows, like: Schema) -> "NodeReader":
        """A reader for a run that also had the classes which these nodes bring."""
        _, own = self._read_labels(nodes, None, [])
        classes = with_new_classes(like.labels.classes, own.classes)
        cuts = self.format.moved_strata(like.split_cuts, [classes.index(name) for name in like.labels.classes])
        grown = like.with_labels(like.labels.model_copy(update={"classes": classes}))
        return replace(self, like=grown.model_copy(update={"split_cuts": cuts}), takes_new_classes=False)

    def label_values(self, nodes: NodeRows) -> tuple[np.ndarray, LabelSchema]:
        return self._read_labels(nodes, self.like.labels if self.like else None, self.notes)

    def _read_labels(
        self, nodes: NodeRows, like: LabelSchema | None, notes: list[str]
    ) -> tuple[np.ndarray, LabelSchema]:
        task = self.settings.data.task
        columns = [self._blanked(nodes.cells(name, like.decimal if like else None)) for name in nodes.label_columns]
        if not columns:
            classes = like.classes if like else []
            return self.format.blanks(len(nodes.ids), classes), LabelSchema(task=task, classes=classes)
        if len(columns) == 1:
            declared = (*self.settings.tables.classes, *(self.like.labels.classes if self.like else ()))
            labels, classes = self.format.read(columns[0], like, {str(name).lower() for name in declared}, notes)
        else:
            labels, classes = self.format.read_several(columns, like, notes)
        return labels, LabelSchema(task=task, classes=classes, decimal=columns[0].decimal_mark)

    def _blanked(self, cells: Cells) -> Cells:
        if not self.settings.tables.unlabelled:
            return cells
        blanks = canonical(pa.array(self.settings.tables.unlabelled, cells.text.type))
        return replace(cells, values=pc.if_else(pc.is_in(canonical(cells.text), blanks), None, cells.values))

    def _split(self, nodes: NodeRows, labels: np.ndarray) -> tuple[np.ndarray, dict[int, list[int]], str]:
        """The split, the cuts of a seeded one, and how it was made."""
        options = self.settings.tables
        roles = nodes.roles
        cuts = self.like.split_cuts if self.like else {}
        if "split" in roles:
            split = split_by_column(nodes.cells(roles["split"]))
            how = f"from {roles['split']}"
        elif "time" in roles:
            split = split_by_time(nodes.cells(roles["time"]), options.val_from, options.test_from)
            how = f"by {roles['time']}, at {options.val_from} and {options.test_from}"
        elif options.split or options.time:
            split = np.full(len(labels), NONE, np.int8)
            how = "none, since its column is absent"
        else:
            seed = self.settings.data.split_seed
            strata = self.format.strata(labels)
            split, cuts = seeded_split(nodes.ids, strata, seed, cuts, may_cut_again=self.may_cut_again)
            how = f"60/20/20 by data.split_seed={seed}"
        labelled = self.format.labelled(labels)
        blank = int(np.sum((split != NONE) & ~labelled))
        if blank:
            self.notes.append(
                f"{console.count(blank, 'node')} of a split without a label, to be predicted and not scored"
            )
        return np.where(labelled, split, NONE).astype(np.int8), cuts, how

    def matrix(self, kind: str | None, ids: pa.Array, rows: int, like: FeatureSchema | None) -> RawFeatures:
        """The features that came apart from the node table, which has the first `rows` of `ids`."""
        given = self.inputs.feature_file(kind)
        if self.settings.data.features == "none":
            return RawFeatures()
        matrix, names = (None, []) if given is None else self._read_matrix(given, kind, Lookup(ids), rows)
        if like is None:
            return RawFeatures((), matrix, names)
        if matrix is not None and names and like.matrix and like.matrix.names:
            return RawFeatures((), in_order_of(like.matrix.names, matrix, names), like.matrix.names)
        file = given if isinstance(given, str) else None
        return RawFeatures((), as_wide_as(matrix, like.matrix_width, file, self.notes))

    def _read_matrix(self, given: Any, kind: str | None, lookup: Lookup, rows: int) -> tuple[Any, Sequence[str]]:
        room = self.inputs.room
        if isinstance(given, pd.DataFrame) and given.index.name is not None:
            return features_by_id(TypedTable.of_frame(given, "the features"), lookup, rows, self.notes, room)
        if not isinstance(given, str):
            values = given.to_numpy(float) if isinstance(given, pd.DataFrame) else given
            name = "the feature matrix" if kind is None else f"the feature matrix of {kind}"
            return as_features(values, name, rows, len(lookup.ids), room), list(map(str, getattr(given, "columns", ())))
        if is_matrix_file(Path(given)):
            path = self.inputs.downloads.local(locate(given))
            return read_feature_file(path, locate(given).name, lookup, rows, self.notes, room), ()
        table = self.inputs.open("feature_file", kind, partial(start_of_features, lookup))
        return features_by_id(table, lookup, rows, self.notes, room)

    def features(
        self,
        nodes: NodeTable,
        options: Tables,
        labels: np.ndarray,
        apart: RawFeatures,
        count: int,
        like: FeatureSchema | None,
    ) -> RawFeatures:
        """The table's columns for `count` nodes, of which it has the first, together with the matrix from `apart`."""
        if self.settings.data.features == "none":
            return RawFeatures()
        matrix = apart.matrix
        if self.like is None:
            only_named = matrix is not None or bool(self.settings.tables.feature_columns)
            chosen = choose_columns(nodes, options, self._repeats(labels), self.notes, only_named=only_named)
        else:
            chosen = columns_like(nodes, like)
        columns = [read_column(nodes, cells, column, count) for cells, column in chosen]
        for column, values in (raw for raw in columns if self.like and raw.column.is_categorical):
            unseen = np.sum(category_codes(values, column.categories) < 0) - values.null_count
            if unseen:
                fate = "or rare ones, read as one" if column.pools_others else "read as blank"
                self.notes.append(f"{unseen:,} values of {column.name} are new categories, {fate}")
        if isinstance(matrix, np.ndarray) and not columns and is_bag_of_words([matrix]):
            matrix = csr_array(matrix)
        width = sum(raw.column.length for raw in columns) + (0 if matrix is None else matrix.shape[1])
        if width > MAX_WIDTH:
            raise BadInput(f"There are {width:,} features, and the limit is {MAX_WIDTH:,}. Leave some out.")
        return RawFeatures(columns, matrix, apart.names)

    def _repeats(self, labels: np.ndarray) -> Callable[[Cells], bool]:
        enough = self.format.labelled(labels).sum() >= _FEWEST_LABELS_TO_COMPARE
        return lambda cells: enough and not is_list(cells) and self.format.is_copy(cells, labels)
