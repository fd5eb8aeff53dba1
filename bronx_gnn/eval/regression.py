"""From the predictive to a calibrated normal for each node, conformal intervals, and their metrics."""

import math

import pyarrow as pa
import torch
from torch import Tensor

from bronx_gnn.config.schema import Eval
from bronx_gnn.eval.calibration import Calibration, Scored
from bronx_gnn.graph.vocabulary import Target
from bronx_gnn.model.likelihoods import Predictive
from bronx_gnn.world import World


class Regression:
    """The mixture over samples is summed up by the normal with its mean and variance."""

    def __init__(self, target: Target, settings: Eval) -> None:
        self._target, self._settings = target, settings

    def fit(self, choosing: Scored) -> Calibration:
        # As if one more node had been predicted with just the right spread.
        squares = self._scores(choosing, Calibration()).square()
        temperature = (float(squares.sum()) + 1) / (len(squares) + 1)
        return Calibration(temperature=temperature) if math.isfinite(temperature) else Calibration()

    def with_scores(self, calibration: Calibration, kept: Scored) -> Calibration:
        return calibration.model_copy(update={"scores": self._scores(kept, calibration).sort().values.tolist()})

    def metrics(self, scored: Scored, calibration: Calibration, world: World) -> dict[str, float]:
        spread, scores = self._spread(scored.predictive, calibration), self._scores(scored, calibration)
        error, nll = scores * spread, scores.square() / 2 + spread.log() + math.log(2 * math.pi) / 2
        means = _means({"rmse": error.square(), "mae": error, "nll": nll}, world)
        return means and means | {"rmse": math.sqrt(means["rmse"])}

    def conformal_metrics(self, scored: Scored, calibration: Calibration, world: World) -> dict[str, float]:
        threshold = calibration.threshold(self._settings.coverage)
        values = {"coverage": (self._scores(scored, calibration) <= threshold).double()}
        if math.isfinite(threshold):
            values["interval_width"] = 2 * threshold * self._spread(scored.predictive, calibration)
        return _means(values, world)

    def columns(self, predictive: Predictive, calibration: Calibration) -> dict[str, pa.Array]:
        mean = self._target.mean + self._target.spread * predictive.moments[:, 0].double()
        spread, unit = self._spread(predictive, calibration), calibration.temperature * self._target.spread**2
        margin = calibration.threshold(self._settings.coverage) * spread
        values = {
            "prediction": mean,
            "std": spread,
            "epistemic": unit * _variance_of_means(predictive),
            "aleatoric": unit * predictive.aleatoric.double(),
            "lower": mean - margin,
            "upper": mean + margin,
        }
        return {name: pa.array(column.numpy()) for name, column in values.items()}

    def _spread(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        """In the label's own units."""
        variance = _variance_of_means(predictive) + predictive.aleatoric
        return self._target.spread * (calibration.temperature * variance).sqrt()

    def _scores(self, scored: Scored, calibration: Calibration) -> Tensor:
        error = self._target.spread * (scored.labels.double() - scored.predictive.moments[:, 0]).abs()
        return error / self._spread(scored.predictive, calibration)


def _variance_of_means(predictive: Predictive) -> Tensor:
    mean, square = predictive.moments.double().unbind(1)
    return (square - mean.square()).clamp_min(0)


def _means(values: dict[str, Tensor], world: World) -> dict[str, float]:
    columns = torch.stack(tuple(values.values()))
    *sums, nodes = world.sum(torch.cat([columns.sum(1), torch.tensor([columns.shape[1]])])).tolist()
    return {name: total / nodes for name, total in zip(values, sums, strict=True)} if nodes else {}
