"""What a graph's labels and features mean. Shards have a vocabulary, and a run keeps the one that it was trained on."""

from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

Label = bool | int | str


class FeatureInfo(BaseModel, frozen=True):
    layout: Literal["dense", "sparse"]
    width: int
    entries: int
    """The values stored, over the whole graph."""
    mean: list[float]
    spread: list[float]
    """Each feature's standard deviation over the whole graph."""

    @model_validator(mode="after")
    def _one_for_each_feature(self) -> Self:
        if not len(self.mean) == len(self.spread) == self.width:
            raise ValueError("mean and spread should have an entry for each feature")
        return self

    def __str__(self) -> str:
        return f"{self.width:,} {self.layout} features"


class Vocabulary(BaseModel, frozen=True):
    classes: list[Label] = Field(min_length=2)
    features: FeatureInfo | None
