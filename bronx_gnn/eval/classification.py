"""From the predictive to calibrated class probabilities, conformal sets, and their metrics."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import scipy.optimize
import scipy.special
import torch
from torch import Tensor

from bronx_gnn.config.schema import Eval
from bronx_gnn.eval.calibration import Calibration, Scored
from bronx_gnn.eval.tally import LOWEST_PROBABILITY, Tally
from bronx_gnn.graph.vocabulary import Vocabulary
from bronx_gnn.model.likelihoods import Predictive
from bronx_gnn.world import World

_ROWS_AT_ONCE = 1 << 16


class Classification:
    def __init__(self, vocabulary: Vocabulary, settings: Eval) -> None:
        self.classes, self._positive, self._settings = vocabulary.classes, vocabulary.positive, settings
        self._log_weights = np.log(vocabulary.class_weights or np.ones(len(self.classes)))

    def fit(self, choosing: Scored) -> Calibration:
        """The temperature, and with class weights how far to undo them, that give the least NLL."""
        logs, labels = _logs(choosing.predictive).numpy(), choosing.labels.numpy()

        def cost(point: np.ndarray) -> tuple[float, np.ndarray]:
            sharpness, unweighting = np.exp(point[0]), point[1]
            scaled = scipy.special.log_softmax(sharpness * logs - unweighting * self._log_weights, axis=1)
            residual = np.exp(scaled)
            residual[np.arange(len(labels)), labels] -= 1
            slope = np.array([sharpness * np.sum(residual * logs), -residual.sum(0) @ self._log_weights])
            # A unit normal prior, without which nodes that are all right would drive the temperature to 0.
            away = point - (0, 1)
            return -scaled[np.arange(len(labels)), labels].sum() + away @ away / 2, slope + away

        if not np.isfinite(logs).all():
            return Calibration()
        bounds, tight = [(-5, 5), (-5, 5)], {"ftol": 1e-14, "gtol": 1e-8}
        best = scipy.optimize.minimize(cost, [0.0, 1.0], jac=True, method="L-BFGS-B", bounds=bounds, options=tight).x
        return Calibration(temperature=np.exp(-best[0]), unweighting=best[1] if self._log_weights.any() else 0.0)

    def with_scores(self, calibration: Calibration, kept: Scored) -> Calibration:
        scores = self._scores(kept.predictive, calibration).gather(1, kept.labels.unsqueeze(1)).squeeze(1)
        # Sorted, so that their order says nothing of the nodes.
        scores, order = scores.sort()
        return calibration.model_copy(update={"scores": scores.tolist(), "score_classes": kept.labels[order].tolist()})

    def tally(self, scored: Scored, calibration: Calibration, world: World) -> Tally:
        batches = ((self.probabilities(each.predictive, calibration), each.labels) for each in _batches(scored))
        return Tally.of(batches, len(self.classes), self._positive, world)

    def metrics(self, scored: Scored, calibration: Calibration, world: World) -> dict[str, float]:
        return self.tally(scored, calibration, world).metrics()

    def set_sums(self, scored: Scored, calibration: Calibration, world: World) -> Tensor:
        """For each true class: its nodes, those whose set holds it, and the sizes of their sets."""
        sums = torch.zeros(len(self.classes), 3, dtype=torch.float64)
        for each in _batches(scored):
            sets = self._sets(each.predictive, calibration)
            covered = sets.gather(1, each.labels.unsqueeze(1)).squeeze(1)
            sums.index_add_(0, each.labels, torch.stack([torch.ones(len(sets)), covered, sets.sum(1)], dim=1).double())
        return world.sum(sums)

    def conformal_metrics(self, scored: Scored, calibration: Calibration, world: World) -> dict[str, float]:
        nodes, covered, sizes = self.set_sums(scored, calibration, world).sum(0).tolist()
        return {"coverage": covered / nodes, "set_size": sizes / nodes} if nodes else {}

    def probabilities(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        return self._logits(predictive, calibration).softmax(1)

    def columns(self, predictive: Predictive, calibration: Calibration) -> dict[str, pa.Array]:
        probabilities, names = self.probabilities(predictive, calibration), pa.array(self.classes)
        entropy = torch.special.entr(probabilities).sum(1)
        # Scaling acts on the mean of the samples, so its entropy is divided as that of the raw mean is.
        raw_entropy = torch.special.entr(predictive.moments).sum(1)
        aleatoric = entropy * (predictive.aleatoric / raw_entropy).nan_to_num(1.0).clamp(0, 1)
        confidence, predicted = probabilities.max(1)
        sets = self._sets(predictive, calibration).numpy()
        ends = np.concatenate([[0], sets.sum(1).cumsum()]).astype(np.int32)
        flat = probabilities.float().numpy().ravel()
        return {
            "prediction": names.take(predicted.numpy()),
            "confidence": pa.array(confidence.float().numpy()),
            "probabilities": pa.FixedSizeListArray.from_arrays(flat, len(names)),
            "entropy": pa.array(entropy.float().numpy()),
            "epistemic": pa.array((entropy - aleatoric).float().numpy()),
            "aleatoric": pa.array(aleatoric.float().numpy()),
            "prediction_set": pa.ListArray.from_arrays(ends, names.take(sets.nonzero()[1])),
        }

    def _logits(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        unweighting = torch.from_numpy(calibration.unweighting * self._log_weights)
        return _logs(predictive) / calibration.temperature - unweighting

    def _scores(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        """Thresholding the probability itself gives the smallest sets on average (Sadinle et al. 2019)."""
        return -self._logits(predictive, calibration).log_softmax(1)

    def _sets(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        groups = range(len(self.classes)) if self._settings.conformal == "per_class" else [None]
        thresholds = [calibration.threshold(self._settings.coverage, group) for group in groups]
        return self._scores(predictive, calibration) <= torch.tensor(thresholds, dtype=torch.float64)


def _logs(predictive: Predictive) -> Tensor:
    return predictive.moments.double().clamp_min(LOWEST_PROBABILITY).log()


def _batches(scored: Scored) -> Iterator[Scored]:
    return map(scored.take, torch.arange(len(scored.ids)).split(_ROWS_AT_ONCE))
