"""What the tasks that predict probabilities share: one class for each node, and any number of labels."""

import abc
import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from jaxtyping import Bool
from torch import Tensor

from bronx_gnn import console
from bronx_gnn.graph.schema import Label
from bronx_gnn.tasks.base import Task
from bronx_gnn.tasks.calibration import Calibration, Predictive

_LEAST_ENTROPY = 1e-12
_MOST_SHIFT = 8.0
"""In a class's odds. Its share may well double or triple over time, and a calibration should then follow."""
_BY_CHANCE = 1e-3


class ProbabilityTask(Task):
    """The moments of its predictive are a probability for each class, and its doubt is their entropy in nats."""

    calibrated_metrics = ("nll", "brier", "ece")

    @property
    def outputs(self) -> int:
        return len(self.schema.classes)

    @abc.abstractmethod
    def _raw_logits(self, predictive: Predictive) -> Tensor:
        """Give the outputs that `summary` would turn into these probabilities."""

    @abc.abstractmethod
    def _entropy(self, probabilities: Tensor) -> Tensor:
        """Give the entropy of each row."""

    @abc.abstractmethod
    def _scores(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        """Give negative log probabilities, which make the smallest sets on average (Sadinle et al. 2019)."""

    def _thresholds(self, calibration: Calibration) -> np.ndarray:
        """Give the highest score at which each class is in a set."""
        return calibration.thresholds(self.settings.coverage, self.outputs)

    def _sets(self, predictive: Predictive, calibration: Calibration) -> Bool[Tensor, "nodes classes"]:
        return self._scores(predictive, calibration) <= torch.from_numpy(self._thresholds(calibration))

    def _warning_of_rare_classes(self, calibration: Calibration) -> str | None:
        rare = [self.schema.classes[at] for at in np.flatnonzero(np.isinf(self._thresholds(calibration)))]
        return f"{console.listing(rare)}: too few conformal nodes, so they are in every set." if rare else None

    def _aleatoric_share(self, predictive: Predictive) -> Tensor:
        return (predictive.aleatoric / self._entropy(predictive.moments)).nan_to_num(1.0).clamp(0, 1)

    def blended(self, network: Predictive, trees: Predictive, weight: float) -> Predictive:
        probabilities = self.summary(self._raw_logits(network).lerp(self._raw_logits(trees), weight))
        share = self._aleatoric_share(network).lerp(self._aleatoric_share(trees), weight)
        return Predictive(probabilities, share * self._entropy(probabilities), network.energy)

    def _probability_columns(self, probabilities: Tensor, predictive: Predictive) -> dict[str, pa.Array]:
        entropy = self._entropy(probabilities)
        # Scaling acts on the mean of the samples, so its entropy is divided as that of the raw mean is.
        aleatoric = entropy * self._aleatoric_share(predictive)
        return {
            "probabilities": pa.FixedSizeListArray.from_arrays(probabilities.float().numpy().ravel(), self.outputs),
            "entropy": pa.array(entropy.float().numpy()),
            "epistemic": pa.array((entropy - aleatoric).float().numpy()),
            "aleatoric": pa.array(aleatoric.float().numpy()),
        }

    def _table_of_classes(self, actual: Tensor, predicted: Tensor, right: Tensor, **sums: Tensor) -> pa.Table:
        """Make `classes.csv` from each class's counts. Each of `sums` becomes a mean over the class's nodes."""
        shares = {"precision": right / predicted, "recall": right / actual, "f1": 2 * right / (actual + predicted)}
        shares |= {name: values / actual for name, values in sums.items()}
        columns = {name: pa.array(values.numpy(), from_pandas=True) for name, values in shares.items()}
        return pa.table({"class": self.schema.classes, "nodes": actual.long().numpy(), **columns})


def flattening(variance: Tensor) -> Tensor:
    """Give what log odds are multiplied by, to average over noise of this variance in them (MacKay 1992)."""
    return (1 + math.pi / 8 * variance).rsqrt()


def share_left(entropy: Tensor, variance: Tensor, information: Tensor) -> Tensor:
    """Give the share of the entropy that is no fault of the noise. `information` is the trace of Fisher's matrix.

    Weak noise accounts for `variance · information / 2`, and under strong noise the rest falls as the root of its
    variance. This joins the two, and for even odds it is the formula of Houlsby et al. (2011).
    """
    return (1 + variance * information / entropy.clamp_min(_LEAST_ENTROPY)).rsqrt()


def find_skew(classes: Sequence[Label], counts: np.ndarray, nodes: int, usual_shares: np.ndarray) -> str | None:
    """Describe the commonest class whose count no shift of its usual share could explain.

    That tells labels that were picked by their value, such as the confirmed frauds, from a sample of the nodes.
    """
    from scipy.stats import binom

    usual = usual_shares.clip(1e-9, 1 - 1e-9)
    least, most = (usual * shift / (usual * shift + 1 - usual) for shift in (1 / _MOST_SHIFT, _MOST_SHIFT))
    chance = np.minimum(binom.cdf(counts, nodes, least), binom.sf(counts - 1, nodes, most))
    is_skewed = (chance < _BY_CHANCE) & (usual_shares > 0)
    if not is_skewed.any():
        return None
    at = int(np.where(is_skewed, counts, -1).argmax())
    return f"{classes[at]!r} is {counts[at] / nodes:.0%} of them, and was {usual_shares[at]:.1%} in training"
