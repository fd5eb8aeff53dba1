"""The tables and pictures that a classification adds to a run's report."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from bronx_gnn.graph.schema import LabelSchema
from bronx_gnn.tasks import operating, plots
from bronx_gnn.tasks.calibration import Calibration, Predictive, Scored
from bronx_gnn.tasks.tally import Tally
from bronx_gnn.tasks.workers import Workers

_MOST_CONFUSED_CLASSES = 200

Files = dict[str, pa.Table | bytes]


class Classifier(Protocol):
    schema: LabelSchema

    @property
    def has_rare_class(self) -> bool: ...

    def tally(self, scored: Scored, calibration: Calibration, workers: Workers) -> Tally: ...

    def set_sums(self, scored: Scored, calibration: Calibration, workers: Workers) -> Tensor: ...

    def point_predictions(self, predictive: Predictive, calibration: Calibration) -> Tensor: ...

    def of_positive(self, scored: Scored, calibration: Calibration) -> Tensor: ...


@dataclass(frozen=True)
class ClassReport:
    task: Classifier
    scored: Scored
    calibration: Calibration
    split: str
    workers: Workers

    def files(self) -> Files:
        """Give them by name, on the leader. A collective call."""
        found = self._by_class() | self._confusion() | self._operating_points() | self._pictures()
        return found if self.workers.leads else {}

    @cached_property
    def _tally(self) -> Tally:
        return self.task.tally(self.scored, self.calibration, self.workers)

    def _by_class(self) -> Files:
        actual, predicted, right = self._tally.by_class
        _, covered, sizes = self.task.set_sums(self.scored, self.calibration, self.workers).T
        shares = {
            "precision": right / predicted,
            "recall": right / actual,
            "f1": 2 * right / (actual + predicted),
            "coverage": covered / actual,
            "set_size": sizes / actual,
        }
        columns = {name: pa.array(values.numpy(), from_pandas=True) for name, values in shares.items()}
        return {"classes.csv": pa.table({"class": self.task.schema.classes, "nodes": actual.long().numpy(), **columns})}

    def _confusion(self) -> Files:
        """A row for each true class, and a column for each predicted one."""
        classes = self.task.schema.classes
        count = len(classes)
        if count > _MOST_CONFUSED_CLASSES:
            return {}
        pairs = [
            each.labels * count + self.task.point_predictions(each.predictive, self.calibration)
            for each in self.scored.batches()
        ]
        matrix = self.workers.sum(torch.bincount(torch.cat(pairs), minlength=count**2)).view(count, count)
        columns = {f"predicted {name}": column.numpy() for name, column in zip(classes, matrix.T, strict=True)}
        return {"confusion.csv": pa.table({"class": classes, **columns})}

    def _operating_points(self) -> Files:
        schema = self.task.schema
        if schema.positive is None:
            return {}
        probabilities, is_positive = self._of_all_workers(self.calibration)
        name = repr(schema.classes[schema.positive])
        return operating.report(probabilities, is_positive, name, self.split) if self.workers.leads else {}

    def _pictures(self) -> dict[str, bytes]:
        """Nearly every prediction is the common class, so with a rare one they are of the positive's probability."""
        if self.task.schema.positive is not None and self.task.has_rare_class:
            before, _ = self._of_all_workers(Calibration())
            after, is_positive = self._of_all_workers(self.calibration)
            return operating.pictures(before, after, is_positive, self.split) if self.workers.leads else {}
        raw = self.task.tally(self.scored, Calibration(), self.workers)
        if not self.workers.leads:
            return {}
        return {
            "reliability.png": plots.reliability_diagrams(raw, self._tally, self.split),
            "selective.png": plots.accuracy_against_share_kept(self._tally, self.split),
        }

    def _of_all_workers(self, calibration: Calibration) -> list[np.ndarray]:
        """Gather the positive class's probabilities, and whether each example has that class."""
        own = (self.task.of_positive(self.scored, calibration), self.scored.labels == self.task.schema.positive)
        return [torch.cat(each).numpy() for each in zip(*self.workers.gather(own), strict=True)]
