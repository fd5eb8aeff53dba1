"""Accuracy and calibration, from sums that add up over parts and workers, so that each node counts once."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float64
from torch import Tensor

from bronx_gnn.tasks.calibration import Workers

BINS = 15
_FINE_BINS = 64 * BINS
LOWEST_PROBABILITY = 1e-30
"""A float32 probability can underflow to 0, and one such node would make the mean NLL infinite."""


@dataclass(frozen=True)
class Tally:
    by_class: Float64[Tensor, "3 classes"]
    """The nodes that have the class, that are predicted to, and both."""
    by_fine_confidence: Float64[Tensor, "3 bins"]
    """Nodes, their summed confidence, and how many are right. Of `n` bins, bin `i` is `(i / n, (i + 1) / n]`."""
    losses: Float64[Tensor, " 2"]
    """Summed NLL and Brier score."""
    ranking: dict[str, float]
    """AUROC and average precision for the positive class. They are not sums, so the scores are gathered."""

    @classmethod
    def of(
        cls, batches: Iterable[tuple[Tensor, Tensor]], classes: int, positive: int | None, workers: Workers
    ) -> "Tally":
        """Tally the probabilities and labels that each worker gives of its own examples. A collective call."""
        sums = torch.zeros(3 * classes + 3 * _FINE_BINS + 2, dtype=torch.float64)
        scores = []
        for probabilities, labels in batches:
            sums += _sums(probabilities, labels)
            if positive is not None:
                scores.append(torch.stack([probabilities[:, positive], labels == positive]))
        by_class, by_confidence, losses = workers.sum(sums).split([3 * classes, 3 * _FINE_BINS, 2])
        ranked = {} if positive is None else _ranking_of_all(scores, workers)
        return cls(by_class.view(3, -1), by_confidence.view(3, -1), losses, ranked)

    @property
    def by_confidence(self) -> Float64[Tensor, "3 bins"]:
        return self.by_fine_confidence.view(3, BINS, -1).sum(-1)

    def metrics(self) -> dict[str, float]:
        """Give the metrics, or nothing if there are no examples."""
        actual, predicted, right = self.by_class
        _, confidence, right_in_bin = self.by_confidence
        nodes = actual.sum()
        if not nodes:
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
        return {name: float(value) for name, value in values.items()}


def _sums(probabilities: Tensor, labels: Tensor) -> Tensor:
    probabilities = probabilities.double()
    classes = probabilities.shape[1]
    confidence, predicted = probabilities.max(1)
    right = predicted == labels
    bins = ((confidence * _FINE_BINS).ceil().long() - 1).clamp(0, _FINE_BINS - 1)
    of_label = probabilities.gather(1, labels.unsqueeze(1))
    nll = -of_label.clamp_min(LOWEST_PROBABILITY).log().sum()
    brier = probabilities.square().sum() - 2 * of_label.sum() + len(labels)
    by_class = [torch.bincount(chosen, minlength=classes) for chosen in (labels, predicted, labels[right])]
    by_confidence = [torch.bincount(bins, weights, _FINE_BINS) for weights in (None, confidence, right.double())]
    return torch.cat([*by_class, *by_confidence, torch.stack([nll, brier])])


def ranking(scores: Tensor, is_positive: Tensor) -> dict[str, float]:
    """Give the AUROC and the average precision from one sort, or nothing where they are undefined.

    The scoreboard asks a hundred times, and scikit-learn's checks of its input would be most of a small run's report.
    """
    if is_positive.all() or not is_positive.any() or not scores.isfinite().all():
        return {}
    _, levels, tied = np.unique(-scores.numpy(), return_inverse=True, return_counts=True)
    positives = np.bincount(levels, is_positive.numpy())
    found = positives.cumsum()
    negatives = tied - positives
    return {
        "auroc": float(np.average(found - positives / 2, weights=negatives) / found[-1]),
        "average_precision": float(np.average(found / tied.cumsum(), weights=positives)),
    }


def _ranking_of_all(local: list[Tensor], workers: Workers) -> dict[str, float]:
    batches = [batch for theirs in workers.gather(local) for batch in theirs]
    scores, labels = torch.cat([torch.empty(2, 0), *batches], dim=1)
    return ranking(scores, labels.bool())
