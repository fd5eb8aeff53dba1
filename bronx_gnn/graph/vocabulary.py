"""What a graph's labels and features mean. Shards have a vocabulary, and a run keeps the one that it was trained on."""

from typing import Literal, Self

from pydantic import BaseModel, model_validator

Label = bool | int | str


class Column(BaseModel, frozen=True):
    """How a column of a node table becomes features."""

    name: str
    kind: Literal["numeric", "boolean", "categorical", "list"]
    fill: float = 0.0
    """What stands for a missing number."""
    marks_missing: bool = False
    """Whether a second feature says where that was done."""
    categories: list[str] = []
    length: int = 1
    """Of a list."""

    @property
    def width(self) -> int:
        return len(self.categories) if self.kind == "categorical" else self.length + self.marks_missing


class FeatureInfo(BaseModel, frozen=True):
    layout: Literal["dense", "sparse"]
    width: int
    entries: int
    """The values stored, over the whole graph."""
    shift: list[float]
    scale: list[float]
    """What `data.scaling=standard` subtracts from each feature, and then divides it by."""
    columns: list[Column] = []
    """Those that the first features came from. Any others came from a matrix."""

    @model_validator(mode="after")
    def _one_for_each_feature(self) -> Self:
        if not len(self.shift) == len(self.scale) == self.width:
            raise ValueError("shift and scale should have an entry for each feature")
        return self

    @property
    def matrix_width(self) -> int:
        return self.width - sum(column.width for column in self.columns)

    def __str__(self) -> str:
        return f"{self.width:,} {self.layout} features"


class Target(BaseModel, frozen=True):
    """A numeric label, over the training nodes."""

    mean: float
    spread: float


class LabelInfo(BaseModel, frozen=True):
    classes: list[Label]
    """Sorted, and empty for regression."""
    train_nodes: list[int]
    """Of each class."""
    target: Target | None


class Vocabulary(BaseModel, frozen=True):
    classes: list[Label]
    target: Target | None = None
    features: FeatureInfo | None
    positive: int | None = None
    """The position of the class that AUROC and average precision are for. A run chooses it."""
    class_weights: list[float] | None = None
    """What a training node of each class weighs in a run, where they differ."""
