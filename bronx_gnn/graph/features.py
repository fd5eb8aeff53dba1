"""How a node's raw values become features: columns, matrices, their scales, and how kinds of node lie side by side."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, model_validator

DecimalMark = Literal[".", ","]

_FEWEST_IN_A_CATEGORY = 5
_MOST_DENSE_FEATURES_OF_KINDS = 512
MOST_UNNAMED_AMOUNTS = 64
"""A dense matrix or list that is wider is taken for an embedding, whose single entries mean little."""


class Scaling(BaseModel, frozen=True):
    """Statistics over the whole graph, with an entry for each number of a column or a matrix."""

    shift: list[float] = []
    scale: list[float] = []
    """What `data.scaling=standard` subtracts from a number, and then divides it by."""
    low: list[float] | None = None
    high: list[float] | None = None
    """What a number is held between, so that one wild cell cannot flood the graph. None is no bound."""

    @model_validator(mode="after")
    def _equally_long(self) -> Self:
        if any(len(each) != len(self.shift) for each in (self.scale, self.low, self.high) if each is not None):
            raise ValueError("every statistic should have an entry for each number")
        return self


class Column(BaseModel, frozen=True):
    """How a column of a table becomes features."""

    name: str
    kind: Literal["numeric", "boolean", "categorical", "list", "text", "date"]
    """A date is a number of days: since 1970, or in a graph with cut-offs, before the cut-off."""
    length: int = 1
    """The numbers in a cell, or the buckets into which a text's words are hashed."""
    decimal: DecimalMark | None = None
    """The decimal mark of its text, where that is known."""
    marks_missing: bool = False
    """Whether one more feature says which cells are blank."""
    fill: float = 0.0
    """What stands for a blank number."""
    scaling: Scaling = Scaling()
    categories: list[str] = []
    counts: list[int] = []
    """The nodes in each category. Where they are not known, none is rare."""
    pools_others: bool = False
    """Whether one more feature stands for every value that is not among the categories."""

    @property
    def is_categorical(self) -> bool:
        return self.kind == "categorical"

    @property
    def holds_text(self) -> bool:
        """Whether its raw values are text, and not numbers."""
        return self.kind in ("categorical", "text")

    @property
    def width(self) -> int:
        """The features that it becomes."""
        return len(self.categories) + self.pools_others if self.is_categorical else self.length + self.marks_missing

    def pooling_rare(self) -> Self:
        """With one category for the rare and the unseen. The rare ones teach it what to make of the unseen."""
        if not self.is_categorical:
            return self
        counts = self.counts or [_FEWEST_IN_A_CATEGORY] * len(self.categories)
        common = {
            name: count for name, count in zip(self.categories, counts, strict=True) if count >= _FEWEST_IN_A_CATEGORY
        }
        return self.model_copy(
            update={"categories": list(common), "counts": list(common.values()), "pools_others": True}
        )


class Matrix(BaseModel, frozen=True):
    """Features that came apart from the node table."""

    sparse: bool
    scaling: Scaling
    names: list[str] = []
    """Of its columns, if it came as a table."""

    @property
    def width(self) -> int:
        return len(self.scaling.shift)


class FeatureSchema(BaseModel, frozen=True):
    """A node's features: those of each column in turn, and then the matrix's."""

    columns: list[Column] = []
    matrix: Matrix | None = None
    layout: Literal["dense", "sparse"]
    """The form in which the model takes them."""
    entries: int
    """The values in that form, over the whole graph."""
    by_name: bool = False
    """Whether the model takes the columns sorted by name, so that their order in the table does not matter."""

    @property
    def order(self) -> list[int] | None:
        """For each of the model's features, its position as described above. None where that is the same."""
        if not self.by_name:
            return None
        keys = [(0, column.name) for column in self.columns for _ in range(column.width)]
        keys += [(1, name) for name in self.matrix.names or [""] * self.matrix_width] if self.matrix else []
        order = sorted(range(len(keys)), key=keys.__getitem__)
        return None if order == list(range(len(keys))) else order

    @property
    def matrix_width(self) -> int:
        return self.matrix.width if self.matrix else 0

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns) + self.matrix_width

    @property
    def is_bag_of_words(self) -> bool:
        """Whether they are sparse, with no amount among them that has to be centred."""
        sources: list[Column | Matrix] = [*self.columns, *filter(None, [self.matrix])]
        return self.layout == "sparse" and not any(any(source.scaling.shift) for source in sources)

    @property
    def amounts(self) -> list[int]:
        """The positions of the model's features that are amounts, as against flags, words and embeddings."""
        if self.is_bag_of_words:
            return []
        positions: list[int] = []
        start = 0
        for column in self.columns:
            is_short_list = column.kind == "list" and column.length <= MOST_UNNAMED_AMOUNTS
            is_number = column.kind in ("numeric", "date")
            if is_short_list or (is_number and (self.layout == "dense" or any(column.scaling.shift))):
                positions += range(start, start + column.length)
            start += column.width
        if self.layout == "dense" and self.matrix_width <= MOST_UNNAMED_AMOUNTS:
            positions += range(start, start + self.matrix_width)
        elif self.layout == "sparse" and self.matrix:
            positions += (start + at for at, shift in enumerate(self.matrix.scaling.shift) if shift)
        order = self.order
        return positions if order is None else sorted(map(order.index, positions))

    @property
    def has_words(self) -> bool:
        """Whether some of them are many and sparse, so that a model can learn them by heart."""
        has_text = any(column.kind == "text" for column in self.columns)
        return self.is_bag_of_words or has_text or bool(self.matrix and self.matrix.sparse)

    def pooling_rare(self) -> Self:
        return self.model_copy(update={"columns": [column.pooling_rare() for column in self.columns]})

    def __str__(self) -> str:
        return f"{self.width:,} {self.layout} features"


class Group(NamedTuple):
    """Some features of one kind of node: its own, or the summaries of its edges."""

    kind: int
    role: Literal["features", "summaries"]

    @property
    def column(self) -> str:
        """Its name in the shards."""
        return f"{self.role}_{self.kind}"


@dataclass(frozen=True)
class TypedFeatures:
    """The features of a typed graph: a flag for each kind, and then each group's side by side.

    A node has zeros in the other kinds' places, so one linear map of them all is an encoder for each kind.
    """

    kinds: int
    groups: dict[Group, FeatureSchema]
    order = None
    is_bag_of_words = False

    @property
    def starts(self) -> dict[Group, int]:
        starts = {}
        start = self.kinds
        for group, features in self.groups.items():
            starts[group] = start
            start += features.width
        return starts

    @property
    def width(self) -> int:
        return self.kinds + sum(features.width for features in self.groups.values())

    def without_summaries(self) -> "TypedFeatures":
        """The leading features, which owe nothing to edges."""
        return TypedFeatures(
            self.kinds, {group: each for group, each in self.groups.items() if group.role == "features"}
        )

    @property
    def layout(self) -> Literal["dense", "sparse"]:
        is_dense = all(features.layout == "dense" for features in self.groups.values())
        return "dense" if is_dense and self.width <= _MOST_DENSE_FEATURES_OF_KINDS else "sparse"

    @property
    def entries(self) -> int:
        return sum(features.entries for features in self.groups.values())

    @property
    def has_words(self) -> bool:
        return any(features.has_words for features in self.groups.values())

    @property
    def amounts(self) -> list[int]:
        return [start + place for group, start in self.starts.items() for place in self.groups[group].amounts]

    @property
    def flags_of_amounts(self) -> list[int]:
        """For each amount, the position of the feature that says whether a node has it."""
        return [group.kind for group, features in self.groups.items() for _ in features.amounts]

    def __str__(self) -> str:
        return f"{self.width:,} {self.layout} features"
