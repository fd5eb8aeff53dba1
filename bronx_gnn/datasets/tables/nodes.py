"""The node table: its columns, and the role of each."""

from collections import defaultdict
from functools import cached_property

import numpy as np
import pyarrow as pa

from bronx_gnn import console
from bronx_gnn.config.schema import Settings
from bronx_gnn.datasets.tables import features, labelling
from bronx_gnn.datasets.tables.cells import DECIMAL_MARKS, Cells, decoded
from bronx_gnn.datasets.tables.ids import Lookup, choose_id_column, read_ids
from bronx_gnn.datasets.tables.table import Table, plain
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.split import NONE
from bronx_gnn.graph.vocabulary import Column, Label, Vocabulary

_TOTALS = ("total", "totals", "grandtotal", "sum")


class NodeTable:
    """With `like`, the vocabulary of a run, labels are optional and the features are that run's."""

    def __init__(self, table: Table, settings: Settings, like: Vocabulary | None, notes: list[str]) -> None:
        self.table, self._settings, self._like, self._notes = table, settings, like, notes
        options = settings.tables
        if options.label is None and like is None:
            raise BadInput(
                f"Name the column to predict with --label. {table.name} has: {console.listing(table.columns, 20)}."
            )
        if options.split and options.time:
            raise BadInput("--split and --time each give a split. Leave one out.")
        if (options.val_from or options.test_from) and not options.time:
            raise BadInput("--val-from and --test-from need --time, the column that they cut.")
        asked = {"label": options.label, "split": options.split, "time": options.time}
        found = {
            role: name and (table.find(name) if like else table.need(name, f"--{role}")) for role, name in asked.items()
        }
        self.roles = {role: name for role, name in found.items() if name}
        taken = set(self.roles.values())
        self.roles["id"] = (
            table.need(options.id, "--id") if options.id else choose_id_column(table.columns, taken, table.name)
        )
        if len(set(self.roles.values())) < len(self.roles):
            raise BadInput(
                f"One column of {table.name} cannot have two roles. Check --id, --label, --split and --time."
            )

        self._content = pa.concat_tables(table.batches(table.columns))
        self._drop_total()
        if not len(self._content):
            raise BadInput(f"{table.name} has a header and no rows.")
        self.lookup = Lookup(read_ids(Cells(table, self.roles["id"], decoded(self._content[self.roles["id"]]))))

    def _drop_total(self) -> None:
        """A spreadsheet's last row of sums, which would throw the scaling of every column."""
        for last in self._content[-1:].to_pylist() if self.table.is_text else ():
            first_cell = next(filter(None, last.values()), "")
            if plain(first_cell).rstrip(":") in _TOTALS and not last.get(self.roles.get("label"), "").isalpha():
                self._content = self._content[:-1]
                self._notes.append(f'the last row of {self.table.name}, "{first_cell}", is left out')

    def __len__(self) -> int:
        return len(self._content)

    def cells(self, name: str) -> Cells:
        return Cells(self.table, name, decoded(self._content[name]), self._decimal)

    @cached_property
    def _decimal(self) -> str | None:
        """Where a column's own numbers leave the mark open, those of the others decide."""
        if given := DECIMAL_MARKS[self._settings.tables.decimal]:
            return given
        top, others = self._content[:2000], [name for name in self.table.columns if name != self.roles["id"]]
        marks = {Cells(self.table, name, decoded(top[name])).own_decimal() for name in others[:200]} - {None}
        return marks.pop() if len(marks) == 1 else None

    def explain_unknown(self, ids: pa.Array) -> str:
        said = f"is not in the column {self.roles['id']} of {self.table.name}"
        for name in self.table.columns[:200]:
            values = decoded(self._content[name])
            if name not in self.roles.values() and (
                pa.types.is_integer(values.type) or pa.types.is_string(values.type)
            ):
                distinct = values.drop_null().unique()
                if len(distinct) == len(values) and (Lookup(distinct).rows(ids) >= 0).all():
                    return f"{said}, but it is in {name}: try --id {name}"
        return said

    def labels(self) -> tuple[np.ndarray, list[Label]]:
        regression, classes = self._settings.data.task == "regression", self._like.classes if self._like else None
        if "label" not in self.roles:
            return np.full(len(self), np.nan if regression else NONE), classes or []
        cells = self.cells(self.roles["label"])
        if regression:
            return cells.numbers("Correct it, or leave out data.task=regression."), []
        return labelling.read_classes(cells, self._notes, classes)

    def split(self, labels: np.ndarray, labelled: np.ndarray) -> tuple[np.ndarray, str]:
        """Also how it was made."""
        options, seed = self._settings.tables, self._settings.data.split_seed
        if "split" in self.roles:
            split, how = labelling.split_by_column(self.cells(self.roles["split"])), f"from {self.roles['split']}"
        elif "time" in self.roles:
            split = labelling.split_by_time(self.cells(self.roles["time"]), options.val_from, options.test_from)
            how = f"by {self.roles['time']}, at {options.val_from} and {options.test_from}"
        elif options.split or options.time:
            split, how = np.full(len(self), NONE, np.int8), "none, since its column is absent"
        else:
            strata = np.where(labelled, 0, NONE) if labels.dtype.kind == "f" else labels
            split, how = labelling.seeded_split(self.lookup.ids, strata, seed), f"60/20/20 by data.split_seed={seed}"
        if blank := int(np.sum((split != NONE) & ~labelled)):
            self._notes.append(
                f"{console.count(blank, 'node')} of a split without a label, to be predicted and not scored"
            )
        return np.where(labelled, split, NONE).astype(np.int8), how

    def feature_columns(
        self, labels: np.ndarray, labelled: np.ndarray, *, has_matrix: bool
    ) -> list[tuple[Cells, Column]]:
        table, options = self.table, self._settings.tables
        if self._like is not None:
            columns = self._like.features.columns if self._like.features else []
            return [(self.cells(table.need(column.name, "the run's features")), column) for column in columns]
        named, dropped, categorical = (
            {table.need(name, f"--{key.replace('_', '-')}") for name in getattr(options, key)}
            for key in ("feature_columns", "drop_columns", "categorical")
        )
        if self.roles["label"] in named | categorical:
            raise BadInput(
                f"{self.roles['label']} is the label, so it cannot be a feature. For that, see data.label_input."
            )
        chosen, left_out = [], defaultdict(list)
        for name in table.columns:
            asked_for, cells = name in named | categorical, self.cells(name)
            if name in self.roles.values() and not asked_for:
                continue
            if name in dropped or (not asked_for and (named or has_matrix)):
                left_out["dropped" if name in dropped else "not among --feature-columns"].append(name)
            elif reason := None if asked_for else features.reason_to_leave_out(cells, labels, labelled):
                left_out[reason].append(name)
            else:
                chosen.append((cells, features.fit_column(cells, categorical=name in categorical)))
        self._notes += [f"left out ({reason}): {console.listing(names)}" for reason, names in left_out.items()]
        return chosen
