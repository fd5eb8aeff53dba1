"""What is fitted to validation nodes once the weights are settled, and stored with the run."""

import math
from typing import NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, PositiveFloat
from torch import Tensor

from bronx_gnn.diffusion.noise import Noise
from bronx_gnn.graph.local import Nodes
from bronx_gnn.graph.split import VAL
from bronx_gnn.model.likelihoods import Predictive
from bronx_gnn.storage.layout import Layout
from bronx_gnn.world import World

CALIBRATION = Layout("a calibration", format="bronx-calibration", version=1, marker="calibration.json", entries=())
_MOST_VALUES = 5_000_000
"""The probabilities that a fit looks at, which every worker holds."""


class Calibration(BaseModel, frozen=True):
    format: str = CALIBRATION.format
    version: int = CALIBRATION.version
    temperature: PositiveFloat = 1.0
    """Log probabilities are divided by it. A variance is multiplied."""
    unweighting: float = 0.0
    """The power of the class weights that the probabilities are divided by."""
    scores: list[float] = []
    """How badly each conformal node's label was predicted."""
    score_classes: list[int] = []
    energy_mean: float = 0.0
    energy_spread: PositiveFloat = 1.0

    def threshold(self, coverage: float, of_class: int | None = None) -> float:
        """A new node's score is at most this with probability `coverage` or more. With too few nodes, infinite."""
        scores = np.array(self.scores)
        if of_class is not None:
            scores = scores[np.array(self.score_classes) == of_class]
        rank = math.ceil(round((len(scores) + 1) * coverage, 9))
        return float(np.sort(scores)[rank - 1]) if rank <= len(scores) else math.inf


class Scored(NamedTuple):
    """Some labelled nodes, on the host."""

    predictive: Predictive
    labels: Tensor
    ids: Tensor

    @classmethod
    def among(cls, predictive: Predictive, nodes: Nodes, chosen: Tensor) -> "Scored":
        """`predictive` is for the first of `nodes`: the owned ones."""
        rows = chosen[: len(predictive.energy)].nonzero().squeeze(1)
        of_rows = Predictive(*(each.cpu() for each in predictive.take(rows)))
        return cls(of_rows, nodes.labels[rows].cpu(), nodes.ids[rows].cpu())

    @classmethod
    def join(cls, pieces: "list[Scored]") -> "Scored":
        predictives, labels, ids = zip(*pieces, strict=True)
        return cls(Predictive(*map(torch.cat, zip(*predictives, strict=True))), torch.cat(labels), torch.cat(ids))

    def take(self, rows: Tensor) -> "Scored":
        return Scored(self.predictive.take(rows), self.labels[rows], self.ids[rows])

    def pooled(self, world: World) -> "Scored":
        """All workers' nodes, or a random sample of them, in an order that does not depend on the workers."""
        total = int(world.sum(torch.tensor([len(self.ids)])))
        share = _MOST_VALUES / max(10, self.predictive.moments.shape[1]) / max(1, total)
        everyone = Scored.join(world.gather(self.take(_lot("calibration", self.ids) < share)))
        return everyone.take(everyone.ids.argsort())


def validation_roles(nodes: Nodes, conformal_share: float) -> tuple[Tensor, Tensor]:
    """The validation nodes that choose the weights and the temperature, and those that are kept for conformal sets.

    A node that has helped to choose the model fits it better than a new one will, so sets sized on it would be small.
    """
    validates, kept = nodes.split == VAL, _lot("conformal", nodes.ids) < conformal_share
    return validates & ~kept, validates & kept


def _lot(purpose: str, ids: Tensor) -> Tensor:
    """The same for every seed, so that runs are compared on the same nodes."""
    return Noise(0, 0).uniform(purpose, ids).squeeze(1)
