"""Boosted trees in folds, as they predict and as they are stored. `boosting.py` grows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Int64
from torch import Tensor

from bronx_gnn.eval.predictive import LargePredictive
from bronx_gnn.eval.tree_inputs import Table, TreeInputs
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.noise.keys import mixed_keys
from bronx_gnn.runs.checkpoint import Checkpoint
from bronx_gnn.tasks.base import Task
from bronx_gnn.tasks.calibration import Predictive

FOLDS = 5
_LARGEST_SCORE = 15.0
"""LightGBM gives -35 to a class that its sample lacks, which would overrule the network in any blend."""


def marks_of(keys: Int64[Tensor, " examples"]) -> Int64[Tensor, " distinct"]:
    """Give each distinct example's digest with the fold that leaves it out, rising. The folds take turns."""
    distinct = keys.unique()
    return (_digests(distinct) * FOLDS + torch.arange(len(distinct)) % FOLDS).sort().values


def _digests(keys: Tensor) -> Tensor:
    """A key may be the user's own id, and trees go to MLflow, so only 48 bits of its hash are kept."""
    return torch.from_numpy(mixed_keys(keys.numpy(), ~keys.numpy())) & ((1 << 48) - 1)


@dataclass(frozen=True)
class Forest:
    inputs: TreeInputs
    learned: Int64[Tensor, " examples"]
    """The examples that it has learned from, as `marks_of` gives them."""
    folds: Sequence[Sequence[str]] = ()
    """For each fold, LightGBM's text for each column of the labels."""
    weight: float = 0.0
    """Its share in the blend with the network."""

    @classmethod
    def of(cls, stored: Checkpoint) -> Self:
        inputs = dict(stored.tensors)
        learned = inputs.pop("learned")
        return cls(TreeInputs(**inputs), learned, stored.facts["folds"], stored.facts["weight"])

    @property
    def stored(self) -> Checkpoint:
        return Checkpoint(vars(self.inputs) | {"learned": self.learned}, {"folds": self.folds, "weight": self.weight})

    def fold_without(self, keys: Int64[Tensor, " examples"]) -> Int64[Tensor, " examples"]:
        """Give the one fold that has not learned from each example, or -1 where none has learned from it."""
        digests = _digests(keys)
        marks = self.learned[torch.searchsorted(self.learned, digests * FOLDS).clamp_(max=len(self.learned) - 1)]
        return torch.where(marks // FOLDS == digests, marks % FOLDS, -1)

    def predict(self, task: Task, table: Table, keys: Int64[Tensor, " examples"]) -> Predictive:
        """Give the mean over the folds, whose disagreement is the epistemic part.

        For a training example they are centred on the fold that left it out, so that its label makes it no surer.
        """
        options = {"raw_score": True, "num_threads": torch.get_num_threads()}
        scores = np.zeros((0, len(self.folds), task.boosted_scores))
        if table.shape[0]:  # LightGBM refuses a table without rows.
            of_folds = [np.column_stack([each.predict(table, **options) for each in fold]) for fold in self._boosters]
            scores = np.stack(of_folds, axis=1)
        without = self.fold_without(keys.cpu()).numpy()
        known = np.flatnonzero(without >= 0)
        scores[known] += (scores[known, without[known]] - scores[known].mean(1))[:, None]
        outputs = task.from_boosted(torch.from_numpy(scores).float().clamp_(-_LARGEST_SCORE, _LARGEST_SCORE))
        return Predictive(*(total / len(self.folds) for total in task.sums(outputs)))

    def blended(self, alone: Predictive, task: Task, graph: LocalGraph, means: Tensor) -> Predictive:
        """Blend the trees into the network's predictions of the graph's examples, which have these means."""

        def of_rows(rows: slice, own: Predictive) -> Predictive:
            examples = graph.examples[rows]
            table = self.inputs.table(graph.nodes[examples.rows].to(torch.device("cpu")), means[rows])
            return task.blended(own, self.predict(task, table, examples.keys), self.weight)

        return LargePredictive(*alone).changed(of_rows)

    @cached_property
    def _boosters(self) -> list[list[Any]]:
        import lightgbm  # Late, since it takes a second, and many runs have no trees.

        return [[lightgbm.Booster(model_str=text) for text in fold] for fold in self.folds]
