"""What the validation examples settle: the metrics during training, and the calibration. All calls are collective."""

import math
from collections.abc import Iterable

import numpy as np
import torch

from bronx_gnn.distributed.world import World
from bronx_gnn.graph.local import Examples
from bronx_gnn.graph.split import VAL
from bronx_gnn.tasks.base import Task
from bronx_gnn.tasks.calibration import Calibration, Predictive, Scored, validation_roles

_STANDARD_ERRORS = 2.0
"""How far coverage has to fall over the validation period for it to count as a trend."""


def validate(task: Task, pieces: Iterable[tuple[Predictive, Examples]], world: World) -> dict[str, float]:
    """Measure predictions during training. They are calibrated, so that weights are chosen by what users will get."""
    scored = []
    for predictive, examples in pieces:
        choosing, _ = validation_roles(examples, task.settings.conformal_share)
        scored.append(Scored.among(predictive, examples, choosing))
    joined = Scored.join(scored)
    metrics = task.metrics(joined, task.calibrate(joined.pooled(world)), world)
    return {f"val/{name}": value for name, value in metrics.items()}


def calibrate(task: Task, predictive: Predictive, examples: Examples, world: World, *, timed: bool) -> Calibration:
    """Fit the scaling, the conformal scores, the operating points and the scale of `ood_score`."""
    roles = validation_roles(examples, task.settings.conformal_share)
    choosing, kept = (Scored.among(predictive, examples, role).pooled(world) for role in roles)
    calibration = task.with_scores(task.calibrate(choosing), kept)
    if timed:
        calibration = _sized_for_later(task, calibration, predictive, examples, world)
    calibration = task.with_thresholds(calibration, Scored.join([choosing, kept]))
    energy = choosing.predictive.energy.double()
    if len(energy) > 1 and energy.std() > 0:
        scale = {"energy_mean": float(energy.mean()), "energy_spread": float(energy.std())}
        calibration = calibration.model_copy(update=scale)
    return calibration


def _sized_for_later(
    task: Task, calibration: Calibration, predictive: Predictive, examples: Examples, world: World
) -> Calibration:
    """Size the sets on the latest validation examples, and widen them if coverage decays.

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
