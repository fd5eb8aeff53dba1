"""Conformal sets for examples that come later than the validation examples did."""

import math

import numpy as np
import torch

from bronx_gnn.distributed.world import World
from bronx_gnn.graph.local import Examples
from bronx_gnn.graph.split import VAL
from bronx_gnn.tasks.base import Task
from bronx_gnn.tasks.calibration import Calibration, Predictive, Scored

_STANDARD_ERRORS = 2.0
"""How far coverage has to fall over the validation period for it to count as a trend."""


def sized_for_later(
    task: Task, calibration: Calibration, predictive: Predictive, examples: Examples, world: World
) -> Calibration:
    """Size the sets on the latest validation examples, and widen them if coverage decays. A collective call.

    The score that gives the coverage is taken to go on rising, at the pace from the first half of the validation period
    to the second, until the last example's time.
    """
    validates = examples.split == VAL
    times = torch.cat(world.gather(examples.times[validates].cpu())).numpy()
    horizon = max(world.gather(float(examples.times.nan_to_num(-math.inf).max()) if len(examples) else -math.inf))
    if not len(times) or np.isnan(times).any() or not np.ptp(times):
        return calibration

    def sized_on(start: float, stop: float) -> tuple[Calibration, float]:
        """Size the sets on the examples of one period, and give their mean time too."""
        chosen = validates & (start <= examples.times) & (examples.times < stop)
        scored = Scored.among(predictive, examples, chosen).pooled(world)
        return task.with_scores(calibration, scored), times[(start <= times) & (times < stop)].mean()

    middle = max(np.median(times), times[times > times.min()].min())
    early, then = sized_on(-math.inf, middle)
    late, since = sized_on(middle, math.inf)
    latest, now = sized_on(np.quantile(times, 1 - task.settings.conformal_share, method="lower"), math.inf)
    wanted = task.settings.coverage
    before, after = (each.threshold(wanted) for each in (early, late))
    if not math.isfinite(before + after):
        return latest
    chance = math.sqrt(wanted * (1 - wanted) * (1 / len(early.scores) + 1 / len(late.scores)))
    if np.mean(np.array(late.scores) <= before) >= wanted - _STANDARD_ERRORS * chance:
        return latest
    margin = (after - before) / (since - then) * (horizon - now)
    return latest.model_copy(update={"scores": [score + margin for score in latest.scores]})
