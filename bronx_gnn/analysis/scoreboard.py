"""A run beside simpler models, with an interval for each and for what the graph adds.

The intervals come from the jackknife: the nodes are divided into groups, and the metric is measured without each in
turn. That holds for any metric and any number of workers, and keeps the examples of one node together.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int64
from torch import Tensor

from bronx_gnn import console
from bronx_gnn.noise.addressed import node_hash
from bronx_gnn.tasks.base import Task
from bronx_gnn.tasks.calibration import Calibration, Scored, Workers

MODEL = "this model"
NETWORK = "network alone"
TREES = "trees"
NO_EDGES = "no edges"
"""Trees on the node's own features, or for words a linear model."""
CONSTANT = "constant"
GAIN = "the graph adds"
_GROUPS = 20
_LEVEL = 0.95


class Entrant(NamedTuple):
    """A model's predictions. All entrants have the same examples, in the same order."""

    scored: Scored
    calibration: Calibration


class Estimate(NamedTuple):
    value: float
    margin: float
    """Half the width of its 95% interval, or NaN where the examples are too few for one."""

    def __str__(self) -> str:
        return f"{self.value:.4g}" + (f" ± {self.margin:.2g}" if self.margin > 1e-12 else "")


class Scoreboard(NamedTuple):
    metrics: dict[str, dict[str, float]]
    """Every metric of each model."""
    headline: str
    estimates: dict[str, Estimate]
    """Each model's headline metric. `GAIN` is positive where this model is the better."""

    @classmethod
    def of(
        cls, entrants: Mapping[str, Entrant], nodes: Int64[Tensor, " examples"], task: Task, workers: Workers
    ) -> "Scoreboard":
        """Score the entrants. `nodes` has a key for the node that each example is about. A collective call."""
        metrics = {name: task.metrics(*entrant, workers) for name, entrant in entrants.items()}
        headline = task.headline if task.headline in metrics[MODEL] else "nll"
        groups = (node_hash("scoreboard", nodes) * _GROUPS).long()
        filled = workers.sum(torch.bincount(groups, minlength=_GROUPS)).nonzero().flatten()
        left = [(groups != group).nonzero().flatten() for group in filled]

        measured = {}
        for name, (scored, calibration) in entrants.items():
            without = [task.metrics(scored.take(rows), calibration, workers) for rows in left]
            measured[name] = np.array([each.get(headline, math.nan) for each in (metrics[name], *without)])
        measured[GAIN] = _sign(task, headline) * (measured[MODEL] - measured.get(NO_EDGES, measured[CONSTANT]))
        estimates = {name: Estimate(values[0], _margin(values[1:])) for name, values in measured.items()}
        return cls(metrics, headline, estimates)

    def rows(self) -> list[dict[str, object]]:
        rows = []
        for name, (value, margin) in self.estimates.items():
            ends = {"low": value - margin, "high": value + margin} if math.isfinite(margin) else {}
            rows.append({"model": name, "metric": self.headline, "value": value, "low": None, "high": None} | ends)
        return rows

    def tracked(self) -> dict[str, float]:
        """Give the rows as metrics for MLflow."""
        return {
            f"scoreboard/{row['model']}/{end}".replace(" ", "_").removesuffix("/value"): value
            for row in self.rows()
            for end in ("value", "low", "high")
            if isinstance(value := row[end], float) and math.isfinite(value)
        }

    def say(self, task: Task, split: str) -> None:
        figures = ", ".join(f"{name} {estimate}" for name, estimate in self.estimates.items())
        console.say(f"In {split}/{self.headline}, with 95% intervals: {figures}")
        lead = f"this model's {self.headline} is no better than"
        if _sign(task, self.headline) * (self.estimates[MODEL].value - self.estimates[CONSTANT].value) <= 0:
            console.warn(f"{lead} a constant's. Check the label, or train for longer.")
        elif self.estimates[GAIN].value <= 0:
            console.warn(f"{lead} that of one without edges. The graph may not help here.")


def _sign(task: Task, metric: str) -> int:
    return 1 if task.monitors[f"val/{metric}"] == "maximize" else -1


def _margin(without_each: np.ndarray) -> float:
    from scipy.special import stdtrit

    freedom = len(without_each) - 1
    return stdtrit(freedom, (1 + _LEVEL) / 2) * math.sqrt(freedom * without_each.var()) if freedom > 0 else math.nan
