"""A number for each node: a normal likelihood whose spread the network gives too, and conformal intervals."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyro.distributions import Normal
from torch import Tensor, nn

from bronx_gnn.config.schema import Eval, Settings
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.schema import Label, LabelSchema, Target
from bronx_gnn.tasks import plots
from bronx_gnn.tasks.base import Files, LabelCells, LabelFormat, Task
from bronx_gnn.tasks.calibration import Calibration, Predictive, Scored, Workers

_LEAST_SPREAD = 1e-3
_LEAST_VARIANCE = 1e-12
"""Labels that vary less are all the same but for rounding, and have no R²."""


class NumericLabels(LabelFormat):
    def blanks(self, nodes: int, classes: list[Label]) -> np.ndarray:
        return np.full(nodes, math.nan)

    def read(
        self, cells: LabelCells, like: LabelSchema | None, declared: set[str], notes: list[str]
    ) -> tuple[np.ndarray, list[Label]]:
        return cells.numbers("Correct it, or leave out data.task=regression."), []

    def labelled(self, labels: np.ndarray) -> np.ndarray:
        return ~np.isnan(labels)

    def is_copy(self, cells: LabelCells, labels: np.ndarray) -> bool:
        if cells.share_of_numbers() < 1:
            return False
        known = self.labelled(labels)
        return np.array_equal(cells.numbers("Correct it.")[known], labels[known])

    def assortativity(self, first: np.ndarray, second: np.ndarray) -> float | None:
        return float(np.corrcoef(first, second)[0, 1]) if first.std() and second.std() else None

    def fit(self, train_labels: np.ndarray, classes: list[Label]) -> dict[str, Any]:
        if not len(train_labels):
            return {"target": Target(mean=0.0, spread=1.0)}
        return {"target": Target(mean=train_labels.mean(), spread=train_labels.std() or 1.0)}

    def to_arrow(self, labels: np.ndarray, classes: list[Label]) -> pa.Array:
        return pa.array(labels, from_pandas=True)

    def from_arrow(self, column: pa.ChunkedArray, classes: list[Label]) -> np.ndarray:
        return column.to_numpy()

    def describe(self, schema: LabelSchema) -> str:
        return "a numeric label"

    def summarise(self, known: np.ndarray, classes: list[Label]) -> str:
        return f"numbers from {known.min():g} to {known.max():g}, with mean {known.mean():g}"


class Regression(Task):
    """The network works in standardised units. The mixture over samples is summed up by its mean and variance."""

    format = NumericLabels()
    monitors = {"val/nll": "minimize", "val/rmse": "minimize", "val/mae": "minimize", "val/r2": "maximize"}  # noqa: RUF012
    headline = "rmse"
    outputs = 2
    boosted_scores = 1

    def __init__(self, schema: LabelSchema, settings: Eval) -> None:
        super().__init__(schema, settings)
        assert schema.target is not None
        self._target = schema.target

    @classmethod
    def choose(cls, schema: LabelSchema, settings: Settings) -> LabelSchema:
        if settings.data.positive is not None or settings.train.class_weights != "none":
            raise BadInput("A numeric label has no classes. Leave out data.positive and train.class_weights.")
        return super().choose(schema, settings)

    def targets(self, column: pa.ChunkedArray) -> Tensor:
        values = column.fill_null(self._target.mean).to_numpy()
        return torch.from_numpy((values - self._target.mean) / self._target.spread).float()

    def as_input(self, targets: Tensor) -> Tensor:
        """One feature says that there is a number, and the other carries it."""
        return torch.stack([torch.ones_like(targets), targets], dim=1)

    def likelihood(self, outputs: Tensor) -> Normal:
        mean, raw_spread = outputs.unbind(-1)
        return Normal(mean, nn.functional.softplus(raw_spread) + _LEAST_SPREAD, validate_args=False)

    def summary(self, outputs: Tensor) -> Tensor:
        return outputs[..., :1]

    def sums(self, outputs: Tensor) -> Predictive:
        """The moments are the predicted mean and its square."""
        each = self.likelihood(outputs)
        moments = torch.stack([each.loc.sum(1), each.loc.square().sum(1)], dim=1)
        return Predictive(moments, each.scale.square().sum(1), each.scale.log().sum(1))

    def widened(self, predictive: Predictive, variance: Tensor) -> Predictive:
        return predictive._replace(moments=predictive.moments + nn.functional.pad(variance.unsqueeze(1), (1, 0)))

    def curvature(self, outputs: Tensor) -> Tensor:
        return self.likelihood(outputs).scale.pow(-2)

    def blended(self, network: Predictive, trees: Predictive, weight: float) -> Predictive:
        """The trees give no spread of the labels, so the network's is kept, for calibration to scale."""
        mean = network.moments[:, 0].lerp(trees.moments[:, 0], weight)
        variance = _variance_of_means(network).lerp(_variance_of_means(trees), weight).float()
        return network._replace(moments=torch.stack([mean, mean.square() + variance], dim=1))

    def boosting(self, targets: Tensor) -> tuple[dict[str, Any], Tensor]:
        return {"objective": "regression"}, targets.unsqueeze(1)

    def from_boosted(self, scores: Tensor) -> Tensor:
        return nn.functional.pad(scores, (0, 1)) + self.constant()

    def from_least_squares(self, fitted: Tensor) -> Tensor:
        return self.from_boosted(fitted[:, 1:])

    def constant(self) -> Tensor:
        return torch.tensor([0.0, math.log(math.expm1(1 - _LEAST_SPREAD))])

    def calibrate(self, choosing: Scored) -> Calibration:
        # As if one more node had been predicted with just the right spread.
        squares = self._scores(choosing, Calibration()).square()
        temperature = (float(squares.sum()) + 1) / (len(squares) + 1)
        return Calibration(temperature=temperature) if math.isfinite(temperature) else Calibration()

    def metrics(self, scored: Scored, calibration: Calibration, workers: Workers) -> dict[str, float]:
        spread = self._spread(scored.predictive, calibration)
        scores = self._scores(scored, calibration)
        error = scores * spread
        nll = scores.square() / 2 + spread.log() + math.log(2 * math.pi) / 2
        labels = scored.labels.double()
        means = _means({"mse": error.square(), "mae": error, "nll": nll, "label": labels, "square": labels**2}, workers)
        if not means:
            return {}
        metrics = {"rmse": math.sqrt(means["mse"]), "mae": means["mae"], "nll": means["nll"]}
        variance = means["square"] - means["label"] ** 2
        if variance > _LEAST_VARIANCE:
            metrics["r2"] = 1 - means["mse"] / (variance * self._target.spread**2)
        return metrics

    def point_predictions(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        return predictive.moments[:, 0].double()

    def columns(self, predictive: Predictive, calibration: Calibration, ood_score: pa.Array) -> dict[str, pa.Array]:
        mean = self._target.mean + self._target.spread * self.point_predictions(predictive, calibration)
        spread = self._spread(predictive, calibration)
        unit = calibration.temperature * self._target.spread**2
        margin = calibration.threshold(self.settings.coverage) * spread
        values = {
            "prediction": mean,
            "std": spread,
            "epistemic": unit * _variance_of_means(predictive),
            "aleatoric": unit * predictive.aleatoric.double(),
            "lower": mean - margin,
            "upper": mean + margin,
        }
        return {name: pa.array(column.numpy()) for name, column in values.items()} | {"ood_score": ood_score}

    def with_scores(self, calibration: Calibration, kept: Scored) -> Calibration:
        return calibration.model_copy(update={"scores": self._scores(kept, calibration).sort().values.tolist()})

    def conformal_metrics(self, scored: Scored, calibration: Calibration, workers: Workers) -> dict[str, float]:
        threshold = calibration.threshold(self.settings.coverage)
        values = {"coverage": (self._scores(scored, calibration) <= threshold).double()}
        if math.isfinite(threshold):
            values["interval_width"] = 2 * threshold * self._spread(scored.predictive, calibration)
        return _means(values, workers)

    def report(self, scored: Scored, calibration: Calibration, split: str, workers: Workers) -> Files:
        sample = scored.pooled(workers)
        if not workers.leads:
            return {}
        both = (self.point_predictions(sample.predictive, calibration), sample.labels.double())
        predictions, labels = (self._target.mean + self._target.spread * each.numpy() for each in both)
        spreads = self._spread(sample.predictive, calibration).numpy()
        return {
            "predictions.png": plots.predictions_against_labels(predictions, labels, split),
            "reliability.png": plots.coverage_of_intervals(self._scores(sample, calibration).numpy(), split),
            "selective.png": plots.errors_against_share_kept(predictions - labels, spreads, split),
        }

    def subject(self, predictive: Predictive, calibration: Calibration) -> tuple[int, str]:
        return 0, "the prediction"

    @property
    def unit(self) -> float:
        return self._target.spread

    def expected(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        return predictive.moments[:, :1].double()

    def _spread(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        """The standard deviation, in the label's own units."""
        variance = _variance_of_means(predictive) + predictive.aleatoric
        return self._target.spread * (calibration.temperature * variance).sqrt()

    def _scores(self, scored: Scored, calibration: Calibration) -> Tensor:
        error = self._target.spread * (scored.labels.double() - scored.predictive.moments[:, 0]).abs()
        return error / self._spread(scored.predictive, calibration)


TASK = Regression


def _variance_of_means(predictive: Predictive) -> Tensor:
    mean, square = predictive.moments.double().unbind(1)
    return (square - mean.square()).clamp_min(0)


def _means(values: dict[str, Tensor], workers: Workers) -> dict[str, float]:
    columns = torch.stack(tuple(values.values()))
    *sums, nodes = workers.sum(torch.cat([columns.sum(1), torch.tensor([columns.shape[1]])])).tolist()
    return {name: total / nodes for name, total in zip(values, sums, strict=True)} if nodes else {}
