"""Sets of labels: reading them from a column of lists or from columns of 0 and 1, and storing them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn import console
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import NULLS, positions_in
from bronx_gnn.graph.schema import Label, LabelSchema
from bronx_gnn.graph.split import NONE
from bronx_gnn.tasks.base import LabelCells, LabelFormat
from bronx_gnn.tasks.classes import caseless
from bronx_gnn.tasks.markers import ambiguity, is_marker

MAX_LABELS = 1000
_BRACKETED = r"(?s)^[\[({].*[\])}]$"
_IN_BRACKETS = r"""'[^']*'|"[^"]*"|[^\s,;'"\[\](){}][^,;'"\[\](){}]*"""
_NOT_AVAILABLE = ("na", "n/a")
_WHOLE = r"^(0|-?[1-9]\d{0,14})(\.0*)?$"


class LabelSets(LabelFormat):
    """A `Graph` holds `[nodes, classes]`: 1 where a label applies, 0 where not, and a row of `NONE` for no answer."""

    def blanks(self, nodes: int, classes: list[Label]) -> np.ndarray:
        return np.full((nodes, max(1, len(classes))), NONE, np.int8)

    def read(
        self, cells: LabelCells, like: LabelSchema | None, declared: set[str], notes: list[str]
    ) -> tuple[np.ndarray, list[Label]]:
        lists = cells.values if hasattr(cells.values.type, "value_type") else _parse_lists(cells.text)
        if _is_matrix(lists):
            return _read_matrix(cells, lists, like, notes)
        lists = _without_markers(cells.name, lists, declared, notes, is_scored=like is not None)
        as_text = bool(like and like.classes and isinstance(like.classes[0], str))
        names = _names(cells.name, pc.list_flatten(lists), declared, as_text=as_text)
        counts = {each["values"]: each["counts"] for each in pc.value_counts(names.drop_null()).to_pylist()}
        spellings: dict[Label, Label] = {}
        for name in sorted(counts, key=lambda name: (-counts[name], name)):
            spellings.setdefault(caseless(name), name)
        classes = like.classes if like else sorted(spellings.values())
        positions = np.array([*_positions(cells.name, list(counts), classes, notes), NONE])
        return _as_matrix(lists, positions[positions_in(names, list(counts))], classes), classes

    def read_several(
        self, columns: Sequence[LabelCells], like: LabelSchema | None, notes: list[str]
    ) -> tuple[np.ndarray, list[Label]]:
        """The classes are the columns' names."""
        columns = sorted(columns, key=lambda cells: caseless(cells.name))
        classes: list[Label] = [cells.name for cells in columns]
        if like and list(map(caseless, like.classes)) != list(map(caseless, classes)):
            raise BadInput(f"The run's labels are {console.listing(like.classes)}. Name those with --label.")
        values = np.column_stack([_truths(cells) for cells in columns])
        answered = ~np.isnan(values).all(axis=1)
        for cells, column in zip(columns, values.T, strict=True):
            cells.require(~(answered & np.isnan(column)), "is blank, and the node's other labels are not. Give 0 or 1.")
        return np.where(answered[:, None], values, NONE).astype(np.int8), like.classes if like else classes

    def one_for_each_node(self, values: np.ndarray) -> np.ndarray:
        """A matrix of 0 and 1 becomes lists of truth values. A row with NaN or a negative has no answer."""
        if values.ndim != 2:
            return values
        answered = np.asarray((values >= 0).all(axis=1))
        if not np.isin(values[answered], (0, 1)).all():
            raise BadInput("A matrix of labels should hold 0 and 1, with a column for each label.")
        lists = (row if is_known else None for row, is_known in zip(values > 0, answered, strict=True))
        return np.fromiter(lists, object, len(values))

    def labelled(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, 0] != NONE

    def is_copy(self, cells: LabelCells, labels: np.ndarray) -> bool:
        """Whether it is one of the labels, as a column of truth values."""
        truths = cells.truths(or_digits=True)
        if truths is None:
            return False
        known = self.labelled(labels)
        return bool(np.ptp(truths[known]) > 0 and (labels[known] == truths[known, None]).all(axis=0).any())

    def assortativity(self, first: np.ndarray, second: np.ndarray) -> float | None:
        """The labels' covariances along edges over their variances, each summed."""
        mean = np.concatenate([first, second]).mean(axis=0)
        variance = np.sum(mean * (1 - mean))
        return float(np.sum((first * second).mean(axis=0) - mean**2) / variance) if variance else None

    def fit(self, train_labels: np.ndarray, classes: list[Label]) -> dict[str, Any]:
        counts = train_labels.sum(axis=0)[: len(classes)]
        return {"classes": classes, "train_nodes": counts.tolist(), "all_train_nodes": len(train_labels)}

    def to_arrow(self, labels: np.ndarray, classes: list[Label]) -> pa.Array:
        return lists_of(labels > 0, classes, blank=~self.labelled(labels))

    def from_arrow(self, column: pa.ChunkedArray, classes: list[Label]) -> np.ndarray:
        lists = column.combine_chunks()
        return _as_matrix(lists, positions_in(pc.list_flatten(lists), classes), classes)

    def describe(self, schema: LabelSchema) -> str:
        return console.count(len(schema.classes), "label")

    def summarise(self, known: np.ndarray, classes: list[Label]) -> str:
        shares = known.mean(axis=0)[: len(classes)]
        listed = [f"{classes[at]} {shares[at]:.1%}" for at in np.argsort(-shares, kind="stable")]
        return f"{console.count(len(classes), 'label')}, {shares.sum():.2g} a node: {console.listing(listed)}"

    def check_trainable(self, schema: LabelSchema, graph: str) -> None:
        if not any(schema.train_nodes):
            raise BadInput(f"No label applies to any training node of {graph}. Check --label.")


def lists_of(applies: np.ndarray, classes: list[Label], blank: np.ndarray | None = None) -> pa.Array:
    """List the classes that each row of a mask marks."""
    ends = pa.array(np.pad(applies.sum(axis=1).cumsum(), (1, 0)), pa.int32())
    names = pa.array(classes) if classes else pa.array([], pa.string())
    mask = None if blank is None else pa.array(blank)
    return pa.ListArray.from_arrays(ends, names.take(applies.nonzero()[1]), mask=mask)


def _as_matrix(lists: pa.Array, positions: np.ndarray, classes: list[Label]) -> np.ndarray:
    """Turn lists into a `Graph`'s labels. `positions` has the class of each of their entries, or `NONE`."""
    labels = np.zeros((len(lists), max(1, len(classes))), np.int8)
    rows = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    labels[rows[positions != NONE], positions[positions != NONE]] = 1
    labels[lists.is_null().to_numpy(False)] = NONE
    return labels


def _positions(column: str, names: Sequence[Label], classes: list[Label], notes: list[str]) -> list[int]:
    """Find each name among the classes, in any case. Those that are not there get `NONE`, and a note."""
    if len(classes) > MAX_LABELS:
        raise BadInput(f"{column} has {len(classes):,} labels, and the limit is {MAX_LABELS:,}. Keep fewer.")
    position_of = {caseless(name): position for position, name in enumerate(classes)}
    unknown = [name for name in names if caseless(name) not in position_of]
    if unknown:
        notes.append(f"labels that the run does not know, left out: {console.listing(unknown)}")
    return [position_of.get(caseless(name), NONE) for name in names]


def _is_matrix(lists: pa.Array) -> bool:
    """Whether the lists are rows of truth values or of 0 and 1, with an entry for each label."""
    entries = pc.list_flatten(lists)
    if pa.types.is_boolean(entries.type):
        return True
    widths = pc.list_value_length(lists).drop_null().unique().to_pylist()
    if len(widths) != 1 or widths[0] < 2 or pa.types.is_nested(entries.type):
        return False
    is_digit = pc.match_substring_regex(entries.unique().cast(pa.string()), r"^ *[01](\.0*)? *$")
    return pc.all(is_digit, skip_nulls=False).as_py()


def _read_matrix(
    cells: LabelCells, lists: pa.Array, like: LabelSchema | None, notes: list[str]
) -> tuple[np.ndarray, list[Label]]:
    """Read each column as a label that is named by its number, even one that applies to no node."""
    lengths = pc.list_value_length(lists)
    width = pc.max(lengths).as_py() or 0
    cells.require(pc.equal(lengths, width).fill_null(True), f"is not a list of {width} truth values. Complete it.")
    classes: list[Label] = like.classes if like else list(range(width))
    applies = pc.match_substring_regex(pc.list_flatten(lists).cast(pa.string()), "1|true").fill_null(False)
    positions = np.resize(_positions(cells.name, range(width), classes, notes), len(applies))
    return _as_matrix(lists, np.where(applies, positions, NONE).astype(np.int64), classes), classes


def _parse_lists(text: pa.Array) -> pa.Array:
    """Cells as Python, JSON, NumPy or PostgreSQL print a list, or with bars, semicolons or else commas between."""
    is_bracketed = pc.match_substring_regex(text, _BRACKETED)
    bracketed = pc.if_else(is_bracketed, text, None).to_pandas()
    # NumPy parts numbers by spaces alone.
    entries = bracketed.str.replace(r"(?<=[\d.])\s+(?=-?\d)(?=[-\d.\s]*\]$)", ",", regex=True).str.findall(_IN_BRACKETS)
    unquoted = [[entry.strip("'\"") for entry in row] if isinstance(row, list) else None for row in entries]
    bare = pc.if_else(is_bracketed, None, text).cast(pa.string())
    separator = next((each for each in "|;" if pc.any(pc.match_substring(bare, each)).as_py()), ",")
    return pc.coalesce(pa.array(unquoted, pa.list_(pa.string())), pc.split_pattern(bare, separator))


def _without_markers(
    column: str, lists: pa.Array, declared: set[str], notes: list[str], *, is_scored: bool
) -> pa.Array:
    """Blank the lists that only say that there is no answer, and refuse a name that could mean either."""
    entries = _as_text(column, pc.list_flatten(lists))
    rows = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    is_alone = np.bincount(rows)[rows] == 1
    is_blank = np.zeros(len(lists), bool)
    for name in entries.drop_null().unique().to_pylist():
        if not is_marker(name) or name.lower() in declared:
            continue
        is_here = pc.equal(entries, name).fill_null(False).to_numpy(False)
        # Beside other names, NA may be North America.
        is_no_answer = name.lower() in NULLS or (name.lower() in _NOT_AVAILABLE and is_alone[is_here].all())
        if not is_no_answer and not is_scored:
            raise ambiguity(column, name)
        blanks = rows[is_here & is_alone]
        is_blank[blanks] = True
        if len(blanks):
            notes.append(f'{console.count(len(blanks), "node")} with "{name}" in {column}, read as unlabelled')
    return lists.take(pa.array(np.arange(len(lists)), mask=is_blank))


def _as_text(column: str, entries: pa.Array) -> pa.Array:
    try:
        return pc.utf8_trim_whitespace(entries.cast(pa.string()))
    except pa.ArrowException:
        raise BadInput(f"{column} should hold lists of names or of whole numbers.") from None


def _names(column: str, entries: pa.Array, declared: set[str], *, as_text: bool) -> pa.Array:
    """Give the names as whole numbers if all of them are, or else as text. A blank one is null."""
    text = _as_text(column, entries)
    text = pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array({"", *NULLS} - declared)), None, text)
    if as_text or not pc.all(pc.match_substring_regex(text, _WHOLE)).as_py():
        return text
    return text.cast(pa.float64()).cast(pa.int64())


def _truths(cells: LabelCells) -> np.ndarray:
    """Read a column as 1 and 0, with NaN for a blank."""
    truths = cells.truths(or_digits=True)
    if truths is None:
        truths = cells.numbers("Give 0 or 1.")
        cells.require(np.isnan(truths) | np.isin(truths, (0, 1)), "is neither 0 nor 1. Correct it.")
    return truths
