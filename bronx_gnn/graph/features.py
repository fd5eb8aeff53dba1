"""How raw values become a model's features: columns, matrices, their scales, and their order."""

import itertools
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, model_validator

DecimalMark = Literal[".", ","]
SUMMARIES = "summaries"

_FEWEST_IN_A_CATEGORY = 5
_MOST_DENSE_FEATURES_OF_GROUPS = 64
MOST_UNNAMED_AMOUNTS = 64
"""A dense matrix or list that is wider is taken for an embedding, whose single entries mean little."""


class Scaling(BaseModel, frozen=True):
    """Statistics over the training graph, with an entry for each number of a column or a matrix."""

    shift: list[float] = []
    scale: list[float] = []
    """What `data.scaling=standard` subtracts from a number, and then divides it by."""
    low: list[float] | None = None
    high: list[float] | None = None
    """What a number is held between, so that one wild cell cannot flood the graph. None is no bound."""
    unit: list[float] | None = None
    """An edge's number `x` first becomes `asinh(x / unit)`."""

    @model_validator(mode="after")
    def _equally_long(self) -> Self:
        if any(len(each) != len(self.shift) for each in (self.scale, self.low, self.high) if each is not None):
            raise ValueError("every statistic should have an entry for each number")
        return self


class Column(BaseModel, frozen=True):
    """How a column of any table becomes numbers. `columns/codecs.py` has a codec for each type."""

    name: str
    type: Literal["numeric", "boolean", "categorical", "list", "text", "date", "count"]
    """A date is in days since 1970, or where time is unrolled, in days before the node's own time."""
    length: int = 1
    """The numbers in a cell, or the buckets into which a text's words are hashed."""
    decimal: DecimalMark | None = None
    """The decimal mark of its text, where that is known."""
    marks_missing: bool = False
    """Whether one more feature says which cells are blank."""
    fill: float = 0.0
    """What stands for a blank number."""
    scaling: Scaling = Scaling()
    is_amount: bool = False
    """Whether it counts as an amount even though it is sparse and not centred."""
    is_outcome: bool = False
    """Whether it is known only after its own row has been predicted."""
    categories: list[str] = []
    counts: list[int] = []
    """The nodes in each category. Where they are not known, none is rare."""
    holds_tags: bool = False
    """Whether a cell may have several of the categories."""
    pools_others: bool = False
    """Whether one more feature stands for every value that is not among the categories."""

    @property
    def is_categorical(self) -> bool:
        return self.type == "categorical"

    @property
    def holds_text(self) -> bool:
        """Whether its raw values are text, and not numbers."""
        return self.type in ("categorical", "text")

    @property
    def width(self) -> int:
        """The number of features that it becomes."""
        return len(self.categories) + self.pools_others if self.is_categorical else self.length + self.marks_missing

    @property
    def number_names(self) -> list[str]:
        """The names of the numbers in which it can be averaged over rows."""
        if self.is_categorical:
            return [f"{self.name}={each}" for each in self.categories]
        return [self.name] if self.length == 1 else [f"{self.name}[{at}]" for at in range(self.length)]

    def pooling_rare(self) -> Self:
        """Merge the rare categories into one, which also takes the unseen. The rare teach it what to make of those."""
        if not self.is_categorical:
            return self
        counts = self.counts or [_FEWEST_IN_A_CATEGORY] * len(self.categories)
        pairs = zip(self.categories, counts, strict=True)
        common = {name: count for name, count in pairs if count >= _FEWEST_IN_A_CATEGORY}
        changes = {"categories": list(common), "counts": list(common.values()), "pools_others": True}
        return self.model_copy(update=changes)


class Matrix(BaseModel, frozen=True):
    """Features that came apart from the node table."""

    sparse: bool
    scaling: Scaling
    names: list[str] = []
    """The names of its columns, if it came as a table."""

    @property
    def width(self) -> int:
        return len(self.scaling.shift)


class FeatureSchema(BaseModel, frozen=True):
    """One group of features: those of each column in turn, and then the matrix's."""

    columns: list[Column] = []
    matrix: Matrix | None = None
    layout: Literal["dense", "sparse"] = "dense"
    """The form in which the model takes them."""
    entries: int = 0
    """The values in that form, over the whole graph."""
    by_name: bool = False
    """Whether the model takes the columns sorted by name, so that their order in the table does not matter."""

    @property
    def order(self) -> list[int] | None:
        """The position in the table of each of the model's features, or None where the two orders are the same."""
        if not self.by_name:
            return None
        names = [(0, column.name) for column in self.columns]
        names += [(1, name) for name in self.matrix.names or []] if self.matrix else []
        if names == sorted(names):
            return None
        widths = [column.width for column in self.columns] + [1] * (len(names) - len(self.columns))
        starts = [0, *itertools.accumulate(widths)]
        by_name = sorted(range(len(names)), key=names.__getitem__)
        named = [position for at in by_name for position in range(starts[at], starts[at + 1])]
        return [*named, *range(len(named), self.width)]

    @property
    def matrix_width(self) -> int:
        return self.matrix.width if self.matrix else 0

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns) + self.matrix_width

    @property
    def is_bag_of_words(self) -> bool:
        """Whether the features are sparse, with no amount among them."""
        sources: list[Column | Matrix] = [*self.columns, *filter(None, [self.matrix])]
        is_centred = any(any(source.scaling.shift) for source in sources)
        return self.layout == "sparse" and not is_centred and not any(column.is_amount for column in self.columns)

    @property
    def amounts(self) -> list[int]:
        """The positions of the model's features that are amounts, as against flags, words and embeddings."""
        if self.is_bag_of_words:
            return []
        positions: set[int] = set()
        start = 0
        for column in self.columns:
            is_short_list = column.type == "list" and column.length <= MOST_UNNAMED_AMOUNTS
            is_number = column.type in ("numeric", "date", "count")
            is_dense_or_centred = self.layout == "dense" or any(column.scaling.shift)
            if column.is_amount or is_short_list or (is_number and is_dense_or_centred):
                positions.update(range(start, start + column.length))
            start += column.width
        if self.layout == "dense" and self.matrix_width <= MOST_UNNAMED_AMOUNTS:
            positions.update(range(start, start + self.matrix_width))
        elif self.layout == "sparse" and self.matrix:
            positions.update(start + at for at, shift in enumerate(self.matrix.scaling.shift) if shift)
        return [at for at, position in enumerate(self.order or range(self.width)) if position in positions]

    @property
    def has_words(self) -> bool:
        """Whether some features are many and sparse, so that a model can learn them by heart."""
        has_text = any(column.type == "text" for column in self.columns)
        return self.is_bag_of_words or has_text or bool(self.matrix and self.matrix.sparse)

    def pooling_rare(self) -> Self:
        return self.model_copy(update={"columns": [column.pooling_rare() for column in self.columns]})


class Group(NamedTuple):
    """Names one group of the features of one kind of node."""

    kind: int
    role: str = "features"
    """`features` are the node's own, and `summaries` are of its edges. A node that stands for an example has its
    ends' own as `source` and `destination`, or as `node` where it has one end."""

    @property
    def column(self) -> str:
        """The group's column in the shards."""
        return f"{self.role}_{self.kind}"


class FeatureName(NamedTuple):
    group: Group | None
    """None for the flag of a kind."""
    column: str | None
    """None for an entry of the matrix."""
    place: str | int | None
    """A category or a position. None stands for the categories that are rare or unseen."""


@dataclass(frozen=True)
class Inputs:
    """A model's inputs: a flag for each marked kind, and then the groups of features side by side.

    A node has zeros in the other kinds' places, so one linear map of them all is an encoder for each kind.
    """

    flags: int
    groups: dict[Group, FeatureSchema]

    @property
    def starts(self) -> dict[Group, int]:
        widths = (features.width for features in self.groups.values())
        return dict(zip(self.groups, itertools.accumulate(widths, initial=self.flags), strict=False))

    @property
    def width(self) -> int:
        return self.flags + sum(features.width for features in self.groups.values())

    def without_summaries(self) -> "Inputs":
        """Keep the leading features, which owe nothing to edges."""
        return Inputs(self.flags, {group: each for group, each in self.groups.items() if group.role != SUMMARIES})

    @property
    def layout(self) -> Literal["dense", "sparse"]:
        is_dense = all(features.layout == "dense" for features in self.groups.values())
        has_few_gaps = self.flags <= 1 or self.width <= _MOST_DENSE_FEATURES_OF_GROUPS
        return "dense" if is_dense and has_few_gaps else "sparse"

    @property
    def entries(self) -> int:
        return sum(features.entries for features in self.groups.values())

    @property
    def is_bag_of_words(self) -> bool:
        return not self.flags and all(features.is_bag_of_words for features in self.groups.values())

    @property
    def has_words(self) -> bool:
        return any(features.has_words for features in self.groups.values())

    @property
    def amounts(self) -> dict[int, int]:
        """The position of each amount, with the kind of node that has it."""
        return {start + at: group.kind for group, start in self.starts.items() for at in self.groups[group].amounts}

    @property
    def measures(self) -> list[int]:
        """The positions of the amounts and the dense features. Dates are left out, since they always move on."""
        amounts = self.amounts
        dates = {
            (group, each.name) for group, own in self.groups.items() for each in own.columns if each.type == "date"
        }
        dense = {group for group, own in self.groups.items() if own.layout == "dense"}
        if not (amounts or dense):
            return []
        return [
            position
            for position, (group, column, _) in enumerate(self.names)
            if (position in amounts or group in dense) and (group, column) not in dates
        ]

    @property
    def order(self) -> list[int]:
        """The position of each feature when every group is in its table's order."""
        positions = list(range(self.flags))
        for group, start in self.starts.items():
            positions += (start + at for at in self.groups[group].order or range(self.groups[group].width))
        return positions

    @property
    def names(self) -> list[FeatureName]:
        """The group, column and category that each feature has come from."""
        names = [FeatureName(None, None, kind) for kind in range(self.flags)]
        for group, features in self.groups.items():
            for column in features.columns:
                places = [*column.categories, None][: column.width] if column.is_categorical else range(column.width)
                names += [FeatureName(group, column.name, place) for place in places]
            names += [FeatureName(group, None, place) for place in range(features.matrix_width)]
        return [names[position] for position in self.order]

    def __str__(self) -> str:
        return f"{self.width:,} {self.layout} features"
