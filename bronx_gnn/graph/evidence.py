"""What a run keeps in order to weigh the evidence for an edge or a link. `evidence/` fits and applies it."""

import base64
from typing import Self

from pydantic import BaseModel, Field, NonNegativeInt, model_validator


class Space(BaseModel, frozen=True):
    """The features in which two nodes are compared, and their principal components."""

    features: list[NonNegativeInt]
    """The positions of those that the components are made of."""

    centre: list[float]
    basis: str
    """`[features, components]`, as 16-bit floats in Base64. JSON's own numbers would take seven times the room."""

    rarity: str | None = None
    """For sparse features, the inverse document frequency of each of them all, likewise."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if len(base64.b64decode(self.basis)) != 2 * len(self.features) * len(self.centre):
            raise ValueError("the basis should have a number for each feature and component")
        return self


class Classifier(BaseModel, frozen=True):
    """A logistic regression of one relation's edges against random pairs."""

    weights: list[float]
    bias: float
    low_score: float
    low_share: float = Field(gt=0, le=1)
    """The 30th percentile of the random pairs' logits, and the share that are as low, which ties make more."""

    false_share: float = Field(gt=0, lt=1)
    """The share of the training graph's edges that look false."""

    slope: float
    intercept: float
    """The line that takes a logit to the log of how much likelier it is of a real edge than of a false one."""


class EdgeEvidence(BaseModel, frozen=True):
    space: Space | None
    classifiers: list[Classifier | None]
    """One for each relation, or None where its false edges cannot be told from its real ones."""


class LinkEvidence(BaseModel, frozen=True):
    space: Space | None = None
    """With times, links go by the earlier rows alone."""
