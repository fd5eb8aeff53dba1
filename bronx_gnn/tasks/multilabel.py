"""Any number of labels for each node: a Bernoulli likelihood, with a calibration and a conformal bound for each."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from jaxtyping import Float64
from pyro.distributions import Bernoulli, TorchDistribution
from torch import Tensor, nn

from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.schema import LabelSchema
from bronx_gnn.tasks.base import Files
from bronx_gnn.tasks.calibration import Calibration, Predictive, Scored, Workers
from bronx_gnn.tasks.label_sets import LabelSets, lists_of
from bronx_gnn.tasks.probabilities import ProbabilityTask, find_skew, flattening, share_left
from bronx_gnn.tasks.tally import BINS, ranking

_LEAST_PROBABILITY = 1e-7
"""What float32 can tell from 1."""
_LEAST_CUTOFF = 0.01


class MultiLabel(ProbabilityTask):
    """NLL, the Brier score and entropies are summed over a node's labels."""

    format = LabelSets()
    monitors = {  # noqa: RUF012
        "val/nll": "minimize",
        "val/brier": "minimize",
        "val/accuracy": "maximize",
        "val/micro_f1": "maximize",
        "val/macro_f1": "maximize",
        "val/average_precision": "maximize",
    }
    headline = "micro_f1"

    @classmethod
    def choose(cls, schema: LabelSchema, settings: Settings) -> LabelSchema:
        if settings.data.positive is not None or settings.train.class_weights != "none":
            raise BadInput(
                "With several labels, each is weighed alike. Leave out data.positive and train.class_weights."
            )
        return super().choose(schema, settings)

    def targets(self, column: pa.ChunkedArray) -> Tensor:
        return torch.from_numpy(self.format.from_arrow(column, self.schema.classes) > 0).float()

    def as_input(self, targets: Tensor) -> Tensor:
        """The labels that do not apply count against, so that a node with none differs from one that is not shown."""
        return targets - (1 - targets) / self.outputs

    def likelihood(self, outputs: Tensor) -> TorchDistribution:
        return Bernoulli(logits=outputs, validate_args=False).to_event(1)

    def summary(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def sums(self, outputs: Tensor) -> Predictive:
        """The energy is the joint one of Wang et al. (2021)."""
        each = outputs.sigmoid()
        return Predictive(each.sum(1), self._entropy(each).sum(1), -nn.functional.softplus(outputs).sum((1, 2)))

    def widened(self, predictive: Predictive, variance: Tensor) -> Predictive:
        probabilities = (self._raw_logits(predictive) * flattening(variance).unsqueeze(1)).sigmoid()
        entropy = self._entropy(probabilities)
        left = share_left(entropy, variance, (probabilities * (1 - probabilities)).sum(1))
        return Predictive(probabilities, self._aleatoric_share(predictive) * left * entropy, predictive.energy)

    def curvature(self, outputs: Tensor) -> Tensor:
        return (outputs.sigmoid() * (-outputs).sigmoid()).mean(-1)

    def boosting(self, targets: Tensor) -> tuple[dict[str, Any], Tensor]:
        return {"objective": "binary"}, targets

    def from_boosted(self, scores: Tensor) -> Tensor:
        return scores

    def constant(self) -> Tensor:
        return ((torch.tensor(self.schema.train_nodes) + 0.5) / ((self.schema.all_train_nodes or 0) + 1)).logit()

    def calibrate(self, choosing: Scored) -> Calibration:
        """Platt's scaling for each label, and the cutoff that suits micro-F1."""
        log_odds = _log_odds(choosing.predictive, Calibration())
        if not log_odds.isfinite().all():
            return Calibration()
        slopes, intercepts = _fit_lines(log_odds, choosing.labels.double()).T
        fitted = Calibration(
            temperature=1 / float(slopes.mean().clamp_min(1e-3)), slopes=slopes.tolist(), intercepts=intercepts.tolist()
        )
        cutoff = _best_cutoff(_log_odds(choosing.predictive, fitted).sigmoid(), choosing.labels)
        return fitted.model_copy(update={"cutoff": cutoff})

    def skewed_label(self, sample: Scored) -> str | None:
        shares = np.array(self.schema.train_nodes) / (self.schema.all_train_nodes or 1)
        return find_skew(self.schema.classes, sample.labels.sum(0).numpy(), len(sample.labels), shares)

    def with_scores(self, calibration: Calibration, kept: Scored) -> Calibration:
        """Add the scores of the labels that apply, so that each label's bound rests on its own examples."""
        nodes, labels = kept.labels.nonzero().T
        scores, order = self._scores(kept.predictive, calibration)[nodes, labels].sort()
        return calibration.model_copy(update={"scores": scores.tolist(), "score_classes": labels[order].tolist()})

    def metrics(self, scored: Scored, calibration: Calibration, workers: Workers) -> dict[str, float]:
        log_odds = _log_odds(scored.predictive, calibration)
        probabilities = log_odds.sigmoid()
        labels = scored.labels.double()
        actual, predicted, right = self._by_label(scored, calibration, workers)[:3]
        local_sums = [
            labels.new_tensor(len(labels)),
            ((probabilities > calibration.cutoff) == labels).all(dim=1).sum(),
            nn.functional.binary_cross_entropy_with_logits(log_odds, labels, reduction="sum"),
            (probabilities - labels).square().sum(),
        ]
        nodes, exact, nll, brier = workers.sum(torch.stack(local_sums))
        bins = (probabilities.nan_to_num() * BINS).long().clamp_max(BINS - 1)
        gaps = workers.sum(torch.bincount(bins.flatten(), (probabilities - labels).flatten(), BINS).double())
        sample = scored.pooled(workers)
        if not nodes:
            return {}
        seen = actual + predicted > 0
        values = {
            "micro_f1": 2 * right.sum() / (actual + predicted).sum().clamp_min(1),
            "macro_f1": (2 * right / (actual + predicted))[seen].sum() / seen.sum().clamp_min(1),
            "accuracy": exact / nodes,
            "nll": nll / nodes,
            "brier": brier / nodes,
            "ece": gaps.abs().sum() / (nodes * self.outputs),
        }
        return {name: float(value) for name, value in values.items()} | _ranking(sample, calibration)

    def conformal_metrics(self, scored: Scored, calibration: Calibration, workers: Workers) -> dict[str, float]:
        actual, _, _, covered, in_sets = self._by_label(scored, calibration, workers).sum(1).tolist()
        nodes = int(workers.sum(torch.tensor([len(scored.keys)])))
        return {"coverage": covered / actual, "set_size": in_sets / nodes} if actual else {}

    def point_predictions(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        return self.expected(predictive, calibration) > calibration.cutoff

    def expected(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        return _log_odds(predictive, calibration).sigmoid()

    def columns(self, predictive: Predictive, calibration: Calibration, ood_score: pa.Array) -> dict[str, pa.Array]:
        probabilities = self.expected(predictive, calibration)
        predicted = self.point_predictions(predictive, calibration)
        confidence = probabilities.where(predicted, 1 - probabilities).prod(1)
        return {
            "prediction": lists_of(predicted.numpy(), self.schema.classes),
            "confidence": pa.array(confidence.float().numpy()),
            **self._probability_columns(probabilities, predictive),
            "ood_score": ood_score,
            "prediction_set": lists_of(self._sets(predictive, calibration).numpy(), self.schema.classes),
        }

    def metadata(self) -> dict[str, str]:
        return {"classes": json.dumps(self.schema.classes), "conformal": "per_class"}

    def report(self, scored: Scored, calibration: Calibration, split: str, workers: Workers) -> Files:
        actual, predicted, right, covered, _ = self._by_label(scored, calibration, workers)
        return {"classes.csv": self._table_of_classes(actual, predicted, right, coverage=covered)}

    def conformal_warning(self, calibration: Calibration) -> str | None:
        return self._warning_of_rare_classes(calibration)

    def _by_label(self, scored: Scored, calibration: Calibration, workers: Workers) -> Float64[Tensor, "5 labels"]:
        """Count each label's actual, predicted, rightly predicted and covered nodes, and the sets that hold it."""
        actual = scored.labels > 0
        predicted = self.point_predictions(scored.predictive, calibration)
        sets = self._sets(scored.predictive, calibration)
        return workers.sum(torch.stack([actual, predicted, actual & predicted, actual & sets, sets]).sum(1).double())

    def _raw_logits(self, predictive: Predictive) -> Tensor:
        return predictive.moments.logit(_LEAST_PROBABILITY)

    def _entropy(self, probabilities: Tensor) -> Tensor:
        return (torch.special.entr(probabilities) + torch.special.entr((1 - probabilities).clamp_min(0))).sum(-1)

    def _scores(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        return -nn.functional.logsigmoid(_log_odds(predictive, calibration))


TASK = MultiLabel


def _log_odds(predictive: Predictive, calibration: Calibration) -> Float64[Tensor, "nodes labels"]:
    raw = predictive.moments.double().logit(_LEAST_PROBABILITY)
    if not calibration.slopes:
        return raw
    return raw * raw.new_tensor(calibration.slopes) + raw.new_tensor(calibration.intercepts)


def _fit_lines(log_odds: Tensor, labels: Tensor) -> Float64[Tensor, "labels 2"]:
    """Fit a logistic regression for each label. A unit normal prior holds a rare label's near the identity."""
    import scipy.optimize

    identity = log_odds.new_tensor([1.0, 0.0]).repeat(labels.shape[1], 1)

    def cost(point: np.ndarray) -> tuple[float, np.ndarray]:
        lines = torch.from_numpy(point).view(-1, 2)
        logits = log_odds * lines[:, 0] + lines[:, 1]
        errors = logits.sigmoid() - labels
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        slopes = torch.stack([(errors * log_odds).sum(0), errors.sum(0)], dim=1) + lines - identity
        return float(loss + (lines - identity).square().sum() / 2), slopes.flatten().numpy()

    tight = {"ftol": 1e-14, "gtol": 1e-8}
    best = scipy.optimize.minimize(cost, identity.flatten().numpy(), jac=True, method="L-BFGS-B", options=tight).x
    return torch.from_numpy(best).view(-1, 2)


def _best_cutoff(probabilities: Tensor, labels: Tensor) -> float:
    """Half the best micro-F1 (Lipton et al. 2014), which is far less noisy than the cutoff at which that was found."""
    if not labels.any():
        return 0.5
    right = labels.flatten()[probabilities.flatten().argsort(descending=True, stable=True)].double().cumsum(0)
    f1 = 2 * right / (right[-1] + torch.arange(1, len(right) + 1))
    return max(_LEAST_CUTOFF, float(f1.max()) / 2)


def _ranking(scored: Scored, calibration: Calibration) -> dict[str, float]:
    """Give the average precision over all pairs of a node and a label."""
    found = ranking(_log_odds(scored.predictive, calibration).flatten(), scored.labels.flatten().bool())
    return {"average_precision": found["average_precision"]} if found else {}
