"""Predictions, their labels as workers share them, and the calibration that is fitted to the two and stored."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from pydantic import BaseModel, Field, PositiveFloat
from torch import Tensor

from bronx_gnn.graph.local import Examples
from bronx_gnn.graph.split import VAL
from bronx_gnn.noise.addressed import node_hash

T = TypeVar("T")
_ROWS_AT_ONCE = 1 << 16
_MOST_VALUES = 5_000_000
"""The probabilities that a fit looks at, which every worker holds."""


class Workers(Protocol):
    """The workers among which the examples are shared. `sum` and `gather` are collective calls."""

    @property
    def leads(self) -> bool:
        """Whether this worker is the one that draws the report."""

    def sum(self, local: Tensor) -> Tensor:
        """Sum over all workers."""

    def gather(self, local: T) -> list[T]:
        """Give every worker's value to every worker."""


def concatenated(local: Sequence[Tensor], workers: Workers) -> list[Tensor]:
    """Join each of these tensors with its counterparts on all workers, on the host. A collective call."""
    return [torch.cat(pieces) for pieces in zip(*workers.gather([each.cpu() for each in local]), strict=True)]


class Calibration(BaseModel, frozen=True):
    format: str = "bronx-calibration"
    version: int = 1
    temperature: PositiveFloat = 1.0
    """What log probabilities are divided by, or a variance is multiplied by."""
    unweighting: float = 0.0
    """The power of the class weights that the probabilities are divided by."""
    slopes: list[float] = []
    intercepts: list[float] = []
    """With several labels, the line through which each one's log odds go. Classes may have the intercepts alone."""
    cutoff: float = 0.5
    """With several labels, the probability above which one is predicted."""
    scores: list[float] = []
    """How badly each conformal node's label was predicted."""
    score_classes: list[int] = []
    operating_points: list[tuple[float, float, float, float]] = []
    """With a positive class: thresholds, each with its precision, recall and flagged share on the validation nodes."""
    has_novelty: bool = False
    """Whether `ood_score` comes from the run's measure of novelty, and not from its network's energy."""
    has_doubt: bool = False
    """Whether the run has a posterior of its last layer, and the range of its examples' features."""
    has_trees: bool = False
    samples: Annotated[int, Field(ge=1)] | None = None
    """What `eval.samples=auto` has come to."""
    energy_mean: float = 0.0
    energy_spread: PositiveFloat = 1.0

    def threshold(self, coverage: float, classes: Sequence[int] | None = None) -> float:
        """A new node's score is at most this with probability `coverage` or more. With too few nodes, infinite."""
        scores = np.array(self.scores)
        return _bound(scores if classes is None else scores[np.isin(self.score_classes, classes)], coverage)

    def thresholds(self, coverage: float, classes: int) -> np.ndarray:
        """Give the `threshold` of each class by itself."""
        scores = np.array(self.scores)
        of_scores = np.array(self.score_classes)
        return np.array([_bound(scores[of_scores == each], coverage) for each in range(classes)])


def _bound(scores: np.ndarray, coverage: float) -> float:
    rank = math.ceil(round((len(scores) + 1) * coverage, 9))
    return float(np.sort(scores)[rank - 1]) if rank <= len(scores) else math.inf


class Predictive(NamedTuple):
    """The posterior predictive of some examples: means over samples."""

    moments: Float[Tensor, "nodes moments"]
    """What the task keeps of each sample, such as its class probabilities."""
    aleatoric: Float[Tensor, " nodes"]
    """A single sample's doubt, such as its entropy or its variance."""
    energy: Float[Tensor, " nodes"]
    """Higher where the network has found less evidence for anything."""

    def take(self, rows: Tensor | slice) -> "Predictive":
        return type(self)(*(each[rows] for each in self))

    def chunks(self) -> Iterator["Predictive"]:
        """Yield one chunk or more, each small enough to work on."""
        yield self

    def to(self, device: torch.device | str) -> "Predictive":
        return type(self)(*(each.to(device) for each in self))


class Scored(NamedTuple):
    """Some labelled examples, on the host."""

    predictive: Predictive
    labels: Tensor
    keys: Tensor

    @classmethod
    def among(cls, predictive: Predictive, examples: Examples, chosen: Tensor) -> "Scored":
        rows = chosen.nonzero().squeeze(1)
        return cls(predictive.take(rows).to("cpu"), examples.labels[rows].cpu(), examples.keys[rows].cpu())

    @classmethod
    def join(cls, pieces: "list[Scored]") -> "Scored":
        predictives, labels, keys = zip(*pieces, strict=True)
        return cls(Predictive(*map(torch.cat, zip(*predictives, strict=True))), torch.cat(labels), torch.cat(keys))

    def take(self, rows: Tensor) -> "Scored":
        return Scored(self.predictive.take(rows), self.labels[rows], self.keys[rows])

    def batches(self) -> Iterator["Scored"]:
        return map(self.take, torch.arange(len(self.keys)).split(_ROWS_AT_ONCE))

    def pooled(self, workers: Workers) -> "Scored":
        """Gather all workers' examples, or a random sample of them, in an order that does not depend on the workers."""
        total = int(workers.sum(torch.tensor([len(self.keys)])))
        share = _MOST_VALUES / max(10, self.predictive.moments.shape[1]) / max(1, total)
        everyone = Scored.join(workers.gather(self.take(node_hash("calibration", self.keys) < share)))
        return everyone.take(everyone.keys.argsort(stable=True))


def validation_roles(examples: Examples, conformal_share: float) -> tuple[Tensor, Tensor]:
    """Mark the validation examples that choose the weights and the temperature, and those kept for conformal sets.

    An example that has helped to choose the model fits it better than a new one, so sets sized on it would be small.
    """
    validates = examples.split == VAL
    kept = node_hash("conformal", examples.keys) < conformal_share
    return validates & ~kept, validates & kept
