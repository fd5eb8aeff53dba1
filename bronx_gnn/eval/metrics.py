"""Accuracy and calibration, from sums that add up over parts and workers, so that each node counts once."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float, Float64, Int64
from torch import Tensor

from bronx_gnn.graph.local import Nodes
from bronx_gnn.world import World

BINS = 15
_LOWEST_PROBABILITY = 1e-30
"""A float32 probability can underflow to 0, and one such node would make the mean NLL infinite."""


class Scored(NamedTuple):
    probabilities: Float[Tensor, "nodes classes"]
    labels: Int64[Tensor, " nodes"]


@dataclass(frozen=True)
class Tally:
    by_class: Float64[Tensor, "3 classes"]
    """The nodes that have the class, that are predicted to, and both."""
    by_confidence: Float64[Tensor, "3 bins"]
    """Nodes, their summed confidence, and how many are right. Bin `i` is `(i / BINS, (i + 1) / BINS]`."""
    losses: Float64[Tensor, " 2"]
    """Summed NLL and Brier score."""
    ranking: dict[str, float]
    """With two classes, AUROC and average precision for the second. They are not sums, so the scores are gathered."""

    @classmethod
    def of(cls, batches: Iterable[Scored], classes: int, world: World) -> "Tally":
        """A collective call. Each worker gives the nodes that it owns."""
        sums = torch.zeros(3 * classes + 3 * BINS + 2, dtype=torch.float64)
        two_class = []
        for probabilities, labels in batches:
            probabilities, labels = probabilities.cpu(), labels.cpu()
            sums += sum(map(_sums, probabilities.split(1 << 16), labels.split(1 << 16)))
            if classes == 2:
                two_class.append(torch.stack([probabilities[:, 1], labels]))
        by_class, by_confidence, losses = world.sum(sums).split([3 * classes, 3 * BINS, 2])
        ranking = _ranking([batch for local in world.gather(two_class) for batch in local]) if classes == 2 else {}
        return cls(by_class.view(3, -1), by_confidence.view(3, -1), losses, ranking)

    def metrics(self, prefix: str) -> dict[str, float]:
        """Nothing, if there are no nodes."""
        actual, predicted, right = self.by_class
        _, confidence, right_in_bin = self.by_confidence
        if not (nodes := actual.sum()):
            return {}
        seen = actual + predicted > 0
        values = {
            "accuracy": right.sum() / nodes,
            "macro_f1": (2 * right / (actual + predicted))[seen].mean(),
            "nll": self.losses[0] / nodes,
            "brier": self.losses[1] / nodes,
            "ece": (confidence - right_in_bin).abs().sum() / nodes,
            **self.ranking,
        }
        return {f"{prefix}/{name}": float(value) for name, value in values.items()}


def _sums(probabilities: Tensor, labels: Tensor) -> Tensor:
    probabilities, classes = probabilities.double(), probabilities.shape[1]
    confidence, predicted = probabilities.max(1)
    right = predicted == labels
    bins = ((confidence * BINS).ceil().long() - 1).clamp(0, BINS - 1)
    of_label = probabilities.gather(1, labels.unsqueeze(1))
    nll = -of_label.clamp_min(_LOWEST_PROBABILITY).log().sum()
    brier = probabilities.square().sum() - 2 * of_label.sum() + len(labels)
    by_class = [torch.bincount(chosen, minlength=classes) for chosen in (labels, predicted, labels[right])]
    by_confidence = [torch.bincount(bins, weights, BINS) for weights in (None, confidence, right.double())]
    return torch.cat([*by_class, *by_confidence, torch.stack([nll, brier])])


def _ranking(batches: list[Tensor]) -> dict[str, float]:
    from sklearn.metrics import average_precision_score, roc_auc_score

    scores, labels = torch.cat([torch.empty(2, 0), *batches], dim=1)
    if len(labels.unique()) < 2 or not scores.isfinite().all():
        return {}
    return {"auroc": roc_auc_score(labels, scores), "average_precision": average_precision_score(labels, scores)}


def in_split(probabilities: Tensor, nodes: Nodes, split: int) -> Scored:
    """`probabilities` are for the first of `nodes`: the owned ones."""
    chosen = nodes.split[: len(probabilities)] == split
    return Scored(probabilities[chosen], nodes.labels[: len(probabilities)][chosen])
