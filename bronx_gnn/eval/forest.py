"""Boosted trees in folds, as they predict and as they are stored. `boosting.py` grows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bronx_gnn.eval.predictive import LargePredictive
from bronx_gnn.eval.tree_inputs import Table, TreeInputs
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.runs.checkpoint import Checkpoint
from bronx_gnn.tasks.base import Task
from bronx_gnn.tasks.calibration import Predictive

_LARGEST_SCORE = 15.0
"""LightGBM gives -35 to a class that its sample lacks, which would overrule the network in any blend."""


@dataclass(frozen=True)
class Forest:
    inputs: TreeInputs
    folds: Sequence[Sequence[str]] = ()
    """For each fold, LightGBM's text for each column of the labels."""
    weight: float = 0.0
    """Its share in the blend with the network."""

    @classmethod
    def of(cls, stored: Checkpoint) -> Self:
        return cls(TreeInputs(**stored.tensors), stored.facts["folds"], stored.facts["weight"])

    @property
    def stored(self) -> Checkpoint:
        return Checkpoint(vars(self.inputs), {"folds": self.folds, "weight": self.weight})

    def predict(self, task: Task, table: Table) -> Predictive:
        """Give the mean over the folds, whose disagreement is the epistemic part."""
        options = {"raw_score": True, "num_threads": torch.get_num_threads()}
        scores = np.zeros((0, len(self.folds), task.boosted_scores))
        if table.shape[0]:  # LightGBM refuses a table without rows.
            of_folds = [np.column_stack([each.predict(table, **options) for each in fold]) for fold in self._boosters]
            scores = np.stack(of_folds, axis=1)
        outputs = task.from_boosted(torch.from_numpy(scores).float().clamp_(-_LARGEST_SCORE, _LARGEST_SCORE))
        return Predictive(*(total / len(self.folds) for total in task.sums(outputs)))

    def blended(self, alone: Predictive, task: Task, graph: LocalGraph, means: Tensor) -> Predictive:
        """Blend the trees into the network's predictions of the graph's examples, which have these means."""

        def of_rows(rows: slice, own: Predictive) -> Predictive:
            table = self.inputs.table(graph.nodes[graph.examples[rows].rows].to(torch.device("cpu")), means[rows])
            return task.blended(own, self.predict(task, table), self.weight)

        return LargePredictive(*alone).changed(of_rows)

    @cached_property
    def _boosters(self) -> list[list[Any]]:
        import lightgbm  # Late, since it takes a second, and many runs have no trees.

        return [[lightgbm.Booster(model_str=text) for text in fold] for fold in self.folds]
