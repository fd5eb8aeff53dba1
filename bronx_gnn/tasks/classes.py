"""Classes as labels: reading and storing them, and finding those that settings name."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn import console
from bronx_gnn.errors import BadInput, suggest
from bronx_gnn.graph.categories import NO_VALUE, NULLS, names_at, positions_in
from bronx_gnn.graph.schema import Label, LabelSchema
from bronx_gnn.graph.split import NONE
from bronx_gnn.tasks.base import LabelCells, LabelFormat
from bronx_gnn.tasks.calibration import T
from bronx_gnn.tasks.markers import ambiguity, ambiguous_class

MAX_CLASSES = 10_000
_BLANK_CODES = (-1, -100)
_REGRESSION = "To predict a number, set data.task=regression."


class ClassLabels(LabelFormat):
    """A `Graph` holds each node's position among the sorted classes."""

    def blanks(self, nodes: int, classes: list[Label]) -> np.ndarray:
        return np.full(nodes, NONE)

    def read(
        self, cells: LabelCells, like: LabelSchema | None, declared: set[str], notes: list[str]
    ) -> tuple[np.ndarray, list[Label]]:
        if hasattr(cells.values.type, "value_type"):
            raise BadInput(f"{cells.name} holds lists. For several labels a node, set data.task=multilabel.")
        known = like.classes if like else []
        values = _typed(cells, type(known[0]) if known else None, declared)
        counts = {each["values"]: each["counts"] for each in pc.value_counts(values.drop_null()).to_pylist()}
        if len(counts) > MAX_CLASSES:
            raise BadInput(f"{cells.name} has {len(counts):,} classes, and the limit is {MAX_CLASSES:,}. {_REGRESSION}")
        names = sorted(counts, key=lambda name: (-counts[name], name))
        spellings: dict[Label, Label] = {}
        for name in (*known, *names):
            spellings.setdefault(caseless(name), name)
        classes = known or sorted(spellings.values())
        position_of = {caseless(name): position for position, name in enumerate(classes)}
        remarks = {
            "merged with their spelling in another case": [each for each in names if spellings[caseless(each)] != each],
            "that the run does not know, read as blank": [each for each in names if caseless(each) not in position_of],
            "that only one node has, so perhaps slips": [
                each for each in names if counts[each] == 1 < len(values) / 20
            ],
        }
        notes += [f"labels {remark}: {console.listing(found)}" for remark, found in remarks.items() if found]
        ambiguous = None if known else ambiguous_class(classes, declared, has_blanks=values.null_count > 0)
        if ambiguous is not None:
            raise ambiguity(cells.name, ambiguous)
        positions = np.array([*(position_of.get(caseless(name), NONE) for name in names), NONE])
        return positions[positions_in(values, names)], classes

    def with_blanks(self, values: pa.Array) -> pa.Array:
        if not pa.types.is_signed_integer(values.type) and not pa.types.is_floating(values.type):
            return values
        return pc.if_else(pc.is_in(values, pa.array(_BLANK_CODES).cast(values.type)), None, values)

    def labelled(self, labels: np.ndarray) -> np.ndarray:
        return labels != NONE

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def moved_strata(self, by_stratum: dict[int, T], positions: Sequence[int]) -> dict[int, T]:
        return {positions[stratum]: value for stratum, value in by_stratum.items()}

    def is_copy(self, cells: LabelCells, labels: np.ndarray) -> bool:
        """Whether its values and the classes match one to one, as a class's name and its code do."""
        if pc.count_distinct(cells.text).as_py() > labels.max() + 2:
            return False
        known = self.labelled(labels)
        codes = cells.text.dictionary_encode(null_encoding="encode").indices.to_numpy()[known]
        pairs = np.unique(codes * (labels.max() + 1) + labels[known])
        return 1 < len(pairs) == len(np.unique(codes)) == len(np.unique(labels[known]))

    def assortativity(self, first: np.ndarray, second: np.ndarray) -> float | None:
        """Newman's, which Platonov et al. call adjusted homophily."""
        by_chance = np.square(np.bincount(np.concatenate([first, second])) / (2 * len(first))).sum()
        return float((np.mean(first == second) - by_chance) / (1 - by_chance)) if by_chance < 1 else None

    def fit(self, train_labels: np.ndarray, classes: list[Label]) -> dict[str, Any]:
        return {"classes": classes, "train_nodes": np.bincount(train_labels, minlength=len(classes)).tolist()}

    def to_arrow(self, labels: np.ndarray, classes: list[Label]) -> pa.Array:
        return names_at(labels, classes)

    def from_arrow(self, column: pa.ChunkedArray, classes: list[Label]) -> np.ndarray:
        return positions_in(column, classes)

    def describe(self, schema: LabelSchema) -> str:
        return console.count(len(schema.classes), "class", "classes")

    def summarise(self, known: np.ndarray, classes: list[Label]) -> str:
        counts = np.bincount(known, minlength=len(classes))
        shares = [f"{classes[at]} {counts[at] / len(known):.1%}" for at in np.argsort(-counts, kind="stable")]
        return f"{console.count(len(classes), 'class', 'classes')}: {console.listing(shares)}"

    def remarks_on_split(self, in_a_split: np.ndarray, classes: list[Label]) -> list[str]:
        outside = [classes[at] for at in np.setdiff1d(np.arange(len(classes)), in_a_split)]
        if not outside:
            return []
        return [f"classes that are in no split or mask, and so never learned: {console.listing(outside)}"]

    def check_trainable(self, schema: LabelSchema, graph: str) -> None:
        if len(schema.classes) == 1:
            raise BadInput(f"{graph} has only the class {schema.classes[0]!r}. Label nodes of two classes or more.")


def with_new_classes(known: list[Label], found: list[Label]) -> list[Label]:
    """Add the new classes to the known ones, and sort them. A known class keeps its spelling."""
    spelt = {caseless(str(name)) for name in known}
    new = [name for name in found if caseless(str(name)) not in spelt]
    if known and isinstance(known[0], str):
        new = [str(name) for name in new]
    if known and any(type(name) is not type(known[0]) for name in new):
        raise BadInput(
            f"The run's classes are {console.listing(known)}, so {new[0]!r} cannot be a new one. Correct it."
        )
    return sorted([*known, *new])


def positive_class(labels: LabelSchema, given: str | None) -> int | None:
    """The position of the class that is named, or else of two: true, the larger number, or the rarer text."""
    if given is not None:
        return _position("data.positive", given, labels.classes)
    if len(labels.classes) != 2:
        return None
    first, second = labels.train_nodes
    return 0 if isinstance(labels.classes[0], str) and first < second else 1


def class_weights(labels: LabelSchema, given: str) -> list[float] | None:
    if given == "none":
        return None
    counts = np.maximum(labels.train_nodes, 1)
    weights = 1 / counts if given == "balanced" else np.ones(len(counts))
    for pair in () if given == "balanced" else given.split(","):
        name, _, weight = pair.rpartition(":")
        weights[_position("train.class_weights", name.strip(), labels.classes)] = float(weight)
    return (weights * counts.sum() / (weights @ counts)).tolist()  # A training node weighs 1 on average.


def _position(key: str, name: str, classes: list[Label]) -> int:
    names = [str(each) for each in classes]
    for spelling in (str, str.lower):
        known = [spelling(each) for each in names]
        if spelling(name) in known:
            return known.index(spelling(name))
    raise BadInput(f'{key}: there is no class "{name}". {suggest(name, names[:50])}')


def _typed(cells: LabelCells, kind: type | None, declared: set[str]) -> pa.Array:
    """The labels as truth values, whole numbers or text. `kind` is the type that a run's classes have."""
    lower = pc.utf8_lower(cells.text)
    # Among yes and no, as among numbers, NA is no answer.
    blanks = set(NULLS if cells.truths() is None else NO_VALUE) - declared
    text = pc.if_else(pc.is_in(lower, pa.array(blanks, lower.type)), None, cells.text)
    if kind is str or pc.any(pc.is_in(lower, pa.array(declared & set(NO_VALUE), lower.type))).as_py():
        return text
    # Letters such as F and N are truth values only beside their opposites, and yes and no read well as they are.
    spelt_out = pc.any(pc.is_in(lower, pa.array(["true", "false"]))).as_py()
    truths = cells.truths(or_digits=True) if spelt_out or kind is bool else None
    if truths is not None:
        return pa.array(truths, from_pandas=True).cast(pa.bool_())
    padded = pc.any(pc.match_substring_regex(cells.text, r"^0\d|^\d{16}|[%$€£¥]")).as_py()
    if cells.share_of_numbers() < 1 or (padded and kind is None):
        return text
    numbers = cells.numbers("Correct it.")
    cells.require(np.nan_to_num(numbers) % 1 == 0, f"is not a class. {_REGRESSION}")
    return pa.array(numbers, from_pandas=True).cast(pa.int64(), safe=False)


def caseless(name: Label) -> Label:
    return unicodedata.normalize("NFKC", name).casefold() if isinstance(name, str) else name


def grown_labels(earlier: LabelSchema, own: LabelSchema) -> LabelSchema:
    """A new graph's labels for a run that starts from an earlier one, whose classes and scale stay."""
    if own.task != earlier.task:
        raise BadInput(f"The graph is for {own.task}, and the run to start from for {earlier.task}.")
    classes = with_new_classes(earlier.classes, own.classes)
    counts = dict(zip(own.classes, own.train_nodes, strict=False))
    kept = {"classes": classes, "train_nodes": [counts.get(name, 0) for name in classes], "target": earlier.target}
    return own.model_copy(update=kept)
