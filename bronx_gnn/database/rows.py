"""A table that has been read, with a role for some of its columns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import PurePath

import numpy as np
import pyarrow as pa

from bronx_gnn import console
from bronx_gnn.columns.codecs import codec_of
from bronx_gnn.config.schema import Settings, Tables
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.features import Column, DecimalMark
from bronx_gnn.graph.raw import RawColumn, in_enough_precision, padded
from bronx_gnn.graph.schema import Schema
from bronx_gnn.storage import mapped
from bronx_gnn.tables.cells import DECIMAL_MARKS, Cells, elect_mark
from bronx_gnn.tables.clocks import is_named_like_a_time, may_be_on_a_clock, rough_numbers
from bronx_gnn.tables.ids import is_named_like_a_key
from bronx_gnn.tables.inputs import TableInputs
from bronx_gnn.tables.table import Table, decoded, plain
from bronx_gnn.tasks.base import LabelFormat, task_class

_SHARE_OF_DATES = 0.9
"""A few slips must not hide a table's time, since all of its rows would then be seen from the start."""
_ALL = slice(0, None)


@dataclass(frozen=True)
class Reading:
    """The settings and inputs of one reading of some tables, and the notes that it makes for the user."""

    settings: Settings
    inputs: TableInputs
    run: Schema | None = None
    """The schema of a run's own tables. It says under which names to look for things."""
    optional: frozenset[str] = frozenset()
    """The columns that may be absent."""
    notes: list[str] = field(default_factory=list)

    @property
    def options(self) -> Tables:
        return self.settings.tables

    @property
    def format(self) -> LabelFormat:
        return task_class(self.settings.data.task).format


class RowTable:
    def __init__(self, table: Table, content: pa.Table, roles: dict[str, str], reading: Reading) -> None:
        """`roles` has the column for each of `id`, `split`, `time`, `label`, `label 1` and so on."""
        self.table = table
        self.roles = roles
        self.workspace = reading.inputs.workspace
        self.usual_mark: DecimalMark | None = None
        """The decimal mark of other tables, for where this one leaves it open."""
        self.content = content
        self._given_mark = DECIMAL_MARKS[reading.options.decimal]

    def __len__(self) -> int:
        return len(self.content)

    @property
    def columns(self) -> list[str]:
        """The columns that have been kept."""
        return self.content.column_names

    @property
    def label_columns(self) -> list[str]:
        return [name for role, name in self.roles.items() if role.startswith("label")]

    def cells(self, name: str, known_mark: DecimalMark | None = None, rows: slice = _ALL) -> Cells:
        """Give a column. An open decimal mark is decided by the user, then the schema, then the other columns."""
        mark = known_mark or self.decimal_mark or self.usual_mark
        if known_mark is not None and not self._decimal_votes.get(name, Counter())[known_mark]:
            mark = elect_mark(sum(self._decimal_votes.values(), Counter()), known_mark) or known_mark
        return replace(self.plain_cells(name, rows), decimal=self._given_mark or mark, is_settled=bool(known_mark))

    def plain_cells(self, name: str, rows: slice = _ALL) -> Cells:
        values = decoded(self.content[name][rows])
        mapped.release()
        return Cells(self.table, name, values, first_row=rows.start)

    def head(self, name: str) -> Cells:
        """Give enough cells to tell a column of lists by."""
        return self.plain_cells(name, slice(0, 100))

    def read(self, column: Column, count: int) -> RawColumn:
        """Read a column for `count` nodes. Those past the table's rows are blank."""
        name = self.table.need(column.name, "the run's features")
        codec = codec_of(column)
        workspace = self.workspace
        if column.holds_text:
            text = codec.read(self.plain_cells(name), column)
            text = pa.concat_arrays([text, pa.nulls(count - len(self), text.type)])
            return RawColumn(column, workspace.hold([pa.table([text], ["text"])])["text"].chunk(0) if count else text)
        if column.type == "list":  # It may be all of the features.
            chunks = workspace.chunks(len(self), column.length)
            lists = (codec.read(self.plain_cells(name, rows), column) for rows in chunks)
            values = in_enough_precision(workspace.join(lists), workspace)
        else:
            values = workspace.join([codec.read(self.cells(name, column.decimal), column)])
        return RawColumn(column, padded(values, count - len(self), np.nan, workspace))

    @cached_property
    def decimal_mark(self) -> DecimalMark | None:
        """The decimal mark that all columns agree on."""
        marks = {elect_mark(votes, None) for votes in self._decimal_votes.values()} - {None}
        return marks.pop() if len(marks) == 1 else None

    @cached_property
    def _decimal_votes(self) -> dict[str, Counter[str | None]]:
        others = [name for name in self.columns if name != self.roles.get("id")]
        return {name: self.plain_cells(name, slice(0, 2000)).decimal_votes() for name in others[:200]}


def label_names(options: Tables, table: Table) -> list[str]:
    """`--label` is one column's name, or else several with commas between."""
    if options.label is None:
        return []
    return [options.label] if table.find(options.label) else [name.strip() for name in options.label.split(",")]


def find_roles(table: Table, reading: Reading, *, must_have: bool) -> dict[str, str]:
    """Find the columns of the labels and of the split. With `must_have`, only the optional ones may be absent."""
    options = reading.options
    needs_label, needs_split = (must_have and name not in reading.optional for name in (options.label, options.split))
    labels = {f"label {at}" if at else "label": name for at, name in enumerate(label_names(options, table))}
    if not needs_label and not any(map(table.find, labels.values())):
        labels = {}
    roles = {role: table.need(name, "--label") for role, name in labels.items()}
    if options.split and (needs_split or table.find(options.split)):
        roles["split"] = table.need(options.split, "--split")
    return roles


def time_names(*options: str | None) -> list[str]:
    return [name.strip() for option in options if option for name in option.split(",")]


def find_time(table: Table, titles: Sequence[str | None], names: Sequence[str]) -> str | None:
    """Find the table's column among `names`. `TABLE.COLUMN` goes by the file's name or by one of `titles`."""
    own = {plain(title) for title in (*titles, PurePath(table.name).name.partition(".")[0]) if title}
    named = [column for title, _, column in (name.partition(".") for name in names) if plain(title) in own and column]
    found = list(dict.fromkeys(filter(None, map(table.find, named or names))))
    if len(found) > 1:
        raise BadInput(f"{table.name} has the times {console.listing(found)}. Name one, as in TABLE.{found[0]}.")
    return found[0] if found else None


def date_columns(table: Table, among: Sequence[str]) -> list[str]:
    """Find the columns that start with dates."""
    dates = []
    for name, values in zip(among, table.sample(among) if among else (), strict=True):
        has_no_day = pa.types.is_time(values.type) or pa.types.is_duration(values.type)
        if not has_no_day and Cells(table, name, values).looks_like_times(_SHARE_OF_DATES):
            dates.append(name)
    return dates


def may_be_a_time(table: Table, column: str) -> bool:
    """Whether a column is named like a time, or all of its numbers could be read off one of the usual clocks."""
    if is_named_like_a_time(column):
        return True
    cells = Cells(table, column, *table.sample([column]))
    if pa.types.is_nested(cells.values.type) or is_named_like_a_key(column) or cells.share_of_numbers() < 1:
        return False
    numbers = rough_numbers(cells)
    return not np.isnan(numbers).any() and may_be_on_a_clock(numbers)


def sole_date_column(table: Table, among: Sequence[str], option: str) -> str | None:
    """Find a table's time by its dates. Numbers are not guessed to be times, nor passed over if they may be."""
    dates = date_columns(table, among)
    if len(dates) > 1:
        raise BadInput(f"{table.name} has dates in {console.listing(dates)}. Name its time with {option}.")
    for name in () if dates else filter(partial(may_be_a_time, table), among):
        raise BadInput(f"{table.name}: {name} may be its time. Name it with {option}, or else with --drop-columns.")
    return dates[0] if dates else None
