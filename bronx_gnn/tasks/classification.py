"""One class for each node: a categorical likelihood, temperature scaling and conformal sets."""

import functools
import json
import math
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyro.distributions import Categorical
from torch import Tensor

from bronx_gnn import console
from bronx_gnn.config.schema import Eval, Settings
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.indexing import add_at
from bronx_gnn.graph.schema import LabelSchema, has_many_labels, is_unbalanced
from bronx_gnn.tasks import operating, plots
from bronx_gnn.tasks.base import Files
from bronx_gnn.tasks.calibration import Calibration, Predictive, Scored, Workers, concatenated
from bronx_gnn.tasks.classes import ClassLabels, class_weights, positive_class
from bronx_gnn.tasks.label_sets import lists_of
from bronx_gnn.tasks.probabilities import ProbabilityTask, find_skew, flattening, share_left
from bronx_gnn.tasks.tally import LOWEST_PROBABILITY, Tally

_COVERAGE_SLACK = 0.2
_MOST_CONFUSED_CLASSES = 200
_RARE = 0.1
"""A class is rare below this share of the commonest one's training nodes."""


class Classification(ProbabilityTask):
    format = ClassLabels()
    monitors = {  # noqa: RUF012
        "val/nll": "minimize",
        "val/brier": "minimize",
        "val/accuracy": "maximize",
        "val/macro_f1": "maximize",
        "val/average_precision": "maximize",
        "val/auroc": "maximize",
    }
    has_agreement = True

    def __init__(self, schema: LabelSchema, settings: Eval) -> None:
        super().__init__(schema, settings)
        self.classes = schema.classes
        self._log_weights = np.log(schema.class_weights or np.ones(len(self.classes)))

    @classmethod
    def choose(cls, schema: LabelSchema, settings: Settings) -> LabelSchema:
        monitor = settings.train.monitor
        positive = positive_class(schema, settings.data.positive)
        if positive is None and monitor in ("val/average_precision", "val/auroc"):
            raise BadInput(f"train.monitor={monitor} is for one class of the {len(schema.classes)}. Set data.positive.")
        chosen = {"positive": positive, "class_weights": class_weights(schema, settings.train.class_weights)}
        return super().choose(schema.model_copy(update=chosen), settings)

    def advice(self, settings: Settings) -> list[str]:
        lines = []
        if self.schema.positive is not None:
            lines.append(f"The positive class is {self.classes[self.schema.positive]!r} (data.positive).")
        counts = np.array(self.schema.train_nodes)
        if self._has_rare_class:
            judge = "average_precision, and rank by positive_probability"
            if self.schema.positive is None:
                judge = "macro_f1"
            lines.append(
                f"The class {self.classes[counts.argmin()]!r} has {counts.min() / counts.sum():.2%} of the training "
                f"nodes, and accuracy will hide it. Judge by {judge}."
            )
        return lines

    def targets(self, column: pa.ChunkedArray) -> Tensor:
        return torch.from_numpy(self.format.from_arrow(column, self.classes))

    def as_input(self, targets: Tensor) -> Tensor:
        one_hot = torch.zeros(len(targets), self.outputs, device=targets.device)
        return one_hot.scatter_(1, targets.unsqueeze(1), 1.0)

    def likelihood(self, outputs: Tensor) -> Categorical:
        return Categorical(logits=outputs, validate_args=False)

    def loss_weights(self, targets: Tensor) -> Tensor | None:
        weights = self.schema.class_weights
        return None if weights is None else _on_device(tuple(weights), targets.device)[targets]

    def summary(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def consensus(self, summaries: Tensor, temperature: float) -> Tensor:
        """The mean of the samples' probabilities, sharpened."""
        mean = super().consensus(summaries, temperature)
        sharpened = (mean / mean.amax(-1, keepdim=True)).pow(1 / temperature)
        return sharpened / sharpened.sum(-1, keepdim=True)

    def sums(self, outputs: Tensor) -> Predictive:
        each = outputs.softmax(-1)
        return Predictive(each.sum(1), self._entropy(each).sum(1), -outputs.logsumexp(-1).sum(1))

    def widened(self, predictive: Predictive, variance: Tensor) -> Predictive:
        # Log odds are the difference of two logits, and so have twice their variance.
        probabilities = (self._raw_logits(predictive) * flattening(2 * variance).unsqueeze(1)).softmax(1)
        entropy = self._entropy(probabilities)
        share = self._aleatoric_share(predictive) * share_left(entropy, variance, 1 - probabilities.square().sum(1))
        return Predictive(probabilities, share * entropy, predictive.energy)

    def curvature(self, outputs: Tensor) -> Tensor:
        return (1 - outputs.softmax(-1).square().sum(-1)) / (self.outputs - 1)

    def boosting(self, targets: Tensor) -> tuple[dict[str, Any], Tensor]:
        of_many = {"objective": "multiclass", "num_class": self.outputs}
        return of_many if self.outputs > 2 else {"objective": "binary"}, targets.unsqueeze(1)

    @property
    def boosted_scores(self) -> int:
        return self.outputs if self.outputs > 2 else 1

    def from_boosted(self, scores: Tensor) -> Tensor:
        """The trees learn without class weights, so those are put in, for calibration to take out of the blend."""
        logits = scores if self.outputs > 2 else torch.nn.functional.pad(scores, (1, 0))
        return logits + torch.from_numpy(self._log_weights).float()

    def constant(self) -> Tensor:
        return torch.tensor(self.schema.train_nodes).clamp_min(0.5).log() + torch.from_numpy(self._log_weights).float()

    @property
    def headline(self) -> str:
        if self.schema.positive is None:
            return "accuracy"
        return "average_precision" if self._has_rare_class else "auroc"

    @property
    def _has_rare_class(self) -> bool:
        counts = self.schema.train_nodes
        return min(counts, default=0) < _RARE * max(counts, default=0)

    def calibrate(self, choosing: Scored) -> Calibration:
        """The temperature, and with class weights how far to undo them, that give the least NLL.

        From few labels a network learns the classes' shares poorly, and a temperature alone would then leave the
        smaller ones unpredicted. So where those shares differ, each class also gets an intercept.
        """
        import scipy.optimize  # Late, since predicting needs neither.
        import scipy.special

        logs = _logs(choosing.predictive).numpy()
        labels = choosing.labels.numpy()
        counts = self.schema.train_nodes
        has_intercepts = is_unbalanced(counts) and not has_many_labels(sum(counts), counts)
        start = np.pad([0.0, 1.0], (0, self.outputs if has_intercepts else 0))

        def cost(point: np.ndarray) -> tuple[float, np.ndarray]:
            sharpness = np.exp(point[0])
            unweighting = point[1]
            intercepts = point[2:] if has_intercepts else 0.0
            scaled = scipy.special.log_softmax(sharpness * logs - unweighting * self._log_weights + intercepts, axis=1)
            residual = np.exp(scaled)
            residual[np.arange(len(labels)), labels] -= 1
            by_class = residual.sum(0)
            slope = [sharpness * np.sum(residual * logs), -by_class @ self._log_weights, *by_class]
            # A unit normal prior, without which nodes that are all right would drive the temperature to 0.
            away = point - start
            return -scaled[np.arange(len(labels)), labels].sum() + away @ away / 2, slope[: len(point)] + away

        if not np.isfinite(logs).all():
            return Calibration()
        bounds = [(-5, 5)] * len(start)
        tight = {"ftol": 1e-14, "gtol": 1e-8}
        best = scipy.optimize.minimize(cost, start, jac=True, method="L-BFGS-B", bounds=bounds, options=tight).x
        return Calibration(
            temperature=np.exp(-best[0]),
            unweighting=best[1] if self._log_weights.any() else 0.0,
            intercepts=best[2:].tolist(),
        )

    def skewed_label(self, sample: Scored) -> str | None:
        counts = np.bincount(sample.labels, minlength=len(self.classes))
        if np.count_nonzero(counts) == 1:
            return f"all of them are {self.classes[counts.argmax()]!r}"
        if self.schema.positive is not None and not counts[self.schema.positive]:
            return f"none of them is {self.classes[self.schema.positive]!r}"
        shares = np.array(self.schema.train_nodes) / sum(self.schema.train_nodes)
        return find_skew(self.classes, counts, counts.sum(), shares)

    def with_scores(self, calibration: Calibration, kept: Scored) -> Calibration:
        scores = self._scores(kept.predictive, calibration).gather(1, kept.labels.unsqueeze(1)).squeeze(1)
        # Sorted, so that their order says nothing of the nodes.
        scores, order = scores.sort()
        return calibration.model_copy(update={"scores": scores.tolist(), "score_classes": kept.labels[order].tolist()})

    def _tally(self, scored: Scored, calibration: Calibration, workers: Workers) -> Tally:
        batches = ((self.expected(each.predictive, calibration), each.labels) for each in scored.batches())
        return Tally.of(batches, len(self.classes), self.schema.positive, workers)

    def metrics(self, scored: Scored, calibration: Calibration, workers: Workers) -> dict[str, float]:
        metrics = self._tally(scored, calibration, workers).metrics()
        if self.settings.threshold is None or not calibration.operating_points or not metrics:
            return metrics
        is_flagged = self._of_positive(scored, calibration) >= self._threshold(calibration)
        assert self.schema.positive is not None
        is_positive = scored.labels == self.schema.positive
        marks = torch.stack([is_flagged, is_positive, is_flagged & is_positive, torch.ones_like(is_flagged)])
        flagged, positive, found, nodes = workers.sum(marks.sum(1)).tolist()
        shares = {"precision": (found, flagged), "recall": (found, positive), "flagged": (flagged, nodes)}
        return metrics | {name: part / whole for name, (part, whole) in shares.items() if whole}

    def with_thresholds(self, calibration: Calibration, validation: Scored) -> Calibration:
        if self.schema.positive is None:
            return calibration
        is_positive = validation.labels == self.schema.positive
        if is_positive.all() or not is_positive.any():  # Every threshold would then have the same precision.
            return calibration
        points = operating.curve(self._of_positive(validation, calibration).numpy(), is_positive.numpy())
        return calibration.model_copy(update={"operating_points": list(map(tuple, points.tolist()))})

    def threshold_warning(self, calibration: Calibration) -> str | None:
        if self.settings.threshold is None or math.isfinite(self._threshold(calibration)):
            return None
        lead = f"no node is flagged, since eval.threshold={self.settings.threshold}"
        if not calibration.operating_points:
            return f"{lead} needs validation nodes of both classes. Give some to `bronx eval --recalibrate`."
        return f"{lead} is met nowhere on the validation nodes. Ask for less."

    def coverage_warning(self, scored: Scored, calibration: Calibration, workers: Workers) -> str | None:
        nodes, covered, _ = self._set_sums(scored, calibration, workers).T
        wanted = self.settings.coverage
        chance = 2 * (wanted * (1 - wanted) / nodes).sqrt()
        short = (covered / nodes < wanted - _COVERAGE_SLACK - chance).nonzero().flatten().tolist()
        if not short:
            return None
        shares = [f"{covered[at] / nodes[at]:.2f} of {self.classes[at]!r}" for at in short]
        cure = " Set eval.conformal=per_class to cover each class." if self._conformal == "marginal" else ""
        of_all = covered.sum() / nodes.sum()
        return f"the sets cover {of_all:.2f} of all test nodes, but {console.listing(shares, 4)}.{cure}"

    def _set_sums(self, scored: Scored, calibration: Calibration, workers: Workers) -> Tensor:
        """Count for each true class its examples, those whose set holds it, and the sizes of their sets."""
        sums = torch.zeros(len(self.classes), 3, dtype=torch.float64)
        for each in scored.batches():
            sets = self._sets(each.predictive, calibration)
            covered = sets.gather(1, each.labels.unsqueeze(1)).squeeze(1)
            add_at(sums, each.labels, torch.stack([torch.ones(len(sets)), covered, sets.sum(1)], dim=1).double())
        return workers.sum(sums)

    def conformal_metrics(self, scored: Scored, calibration: Calibration, workers: Workers) -> dict[str, float]:
        nodes, covered, sizes = self._set_sums(scored, calibration, workers).sum(0).tolist()
        return {"coverage": covered / nodes, "set_size": sizes / nodes} if nodes else {}

    def expected(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        return self._logits(predictive, calibration).softmax(1)

    def point_predictions(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        return self._logits(predictive, calibration).argmax(1)

    def columns(self, predictive: Predictive, calibration: Calibration, ood_score: pa.Array) -> dict[str, pa.Array]:
        probabilities = self.expected(predictive, calibration)
        confidence, predicted = probabilities.max(1)
        columns = {
            "prediction": pa.array(self.classes).take(predicted.numpy()),
            "confidence": pa.array(confidence.float().numpy()),
            **self._probability_columns(probabilities, predictive),
            "ood_score": ood_score,
            "prediction_set": lists_of(self._sets(predictive, calibration).numpy(), self.classes),
        }
        if self.schema.positive is not None:
            positive = probabilities[:, self.schema.positive]
            columns["positive_probability"] = pa.array(positive.float().numpy())
            if self.settings.threshold is not None:
                columns["flagged"] = pa.array((positive >= self._threshold(calibration)).numpy())
        return columns

    def metadata(self) -> dict[str, str]:
        return {"classes": json.dumps(self.classes), "conformal": self._conformal}

    def report(self, scored: Scored, calibration: Calibration, split: str, workers: Workers) -> Files:
        tally = self._tally(scored, calibration, workers)
        _, covered, sizes = self._set_sums(scored, calibration, workers).T
        files = {"classes.csv": self._table_of_classes(*tally.by_class, coverage=covered, set_size=sizes)}
        if self.outputs <= _MOST_CONFUSED_CLASSES:
            files["confusion.csv"] = self._confusion(scored, calibration, workers)
        positive = self.schema.positive
        if positive is not None:
            local = [self._of_positive(scored, calibration), scored.labels == positive]
            scaled, is_positive = (each.numpy() for each in concatenated(local, workers))
            if workers.leads:
                files |= operating.report(scaled, is_positive, repr(self.classes[positive]), split)
            if self._has_rare_class:  # Nearly every prediction is the common class, so draw the positive's probability.
                [raw] = concatenated([self._of_positive(scored, Calibration())], workers)
                return files | operating.pictures(raw.numpy(), scaled, is_positive, split) if workers.leads else {}
        raw_tally = self._tally(scored, Calibration(), workers)
        if not workers.leads:
            return {}
        files["reliability.png"] = plots.reliability_diagrams(raw_tally, tally, split)
        files["selective.png"] = plots.accuracy_against_share_kept(tally, split)
        return files

    def _confusion(self, scored: Scored, calibration: Calibration, workers: Workers) -> pa.Table:
        """Count the examples, with a row for each true class and a column for each predicted one."""
        count = self.outputs
        predicted = torch.cat([self.point_predictions(each.predictive, calibration) for each in scored.batches()])
        matrix = workers.sum(torch.bincount(scored.labels * count + predicted, minlength=count**2)).view(count, count)
        columns = {f"predicted {name}": column.numpy() for name, column in zip(self.classes, matrix.T, strict=True)}
        return pa.table({"class": self.classes, **columns})

    def _of_positive(self, scored: Scored, calibration: Calibration) -> Tensor:
        positive = self.schema.positive
        return torch.cat([self.expected(each.predictive, calibration)[:, positive] for each in scored.batches()])

    def _threshold(self, calibration: Calibration) -> float:
        assert self.settings.threshold is not None
        return operating.threshold_for(self.settings.threshold, calibration.operating_points)

    def conformal_warning(self, calibration: Calibration) -> str | None:
        return super().conformal_warning(calibration) or self._warning_of_rare_classes(calibration)

    def _raw_logits(self, predictive: Predictive) -> Tensor:
        return _logs(predictive, torch.float32)

    def _entropy(self, probabilities: Tensor) -> Tensor:
        # On a CPU this is several times as quick as `torch.special.entr`, which takes one number at a time.
        return -(probabilities * probabilities.clamp_min(LOWEST_PROBABILITY).log()).sum(-1)

    def _logits(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        offsets = np.array(calibration.intercepts or 0.0) - calibration.unweighting * self._log_weights
        return _logs(predictive) / calibration.temperature + torch.from_numpy(offsets)

    def _scores(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        return -self._logits(predictive, calibration).log_softmax(1)

    @property
    def _conformal(self) -> str:
        if self.settings.conformal != "auto":
            return self.settings.conformal
        return "per_class" if is_unbalanced(self.schema.train_nodes) else "marginal"

    def _thresholds(self, calibration: Calibration) -> np.ndarray:
        coverage = self.settings.coverage
        if self._conformal == "marginal":
            return np.full(self.outputs, calibration.threshold(coverage))
        thresholds = super()._thresholds(calibration)
        if self.settings.conformal == "auto":
            too_few = np.flatnonzero(np.isinf(thresholds))
            thresholds[too_few] = calibration.threshold(coverage, too_few.tolist())
        return thresholds


TASK = Classification


def _logs(predictive: Predictive, dtype: torch.dtype = torch.float64) -> Tensor:
    return predictive.moments.to(dtype).clamp_min(LOWEST_PROBABILITY).log()


@functools.lru_cache(maxsize=4)
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Copy once to a device, since a copy to a GPU waits for all the work before it."""
    return torch.tensor(values, dtype=torch.float32, device=device)
