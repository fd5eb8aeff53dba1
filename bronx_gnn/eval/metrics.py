"""Scoring a predictive on the validation and the test examples. Every function here is a collective call."""

from collections.abc import Iterable

from bronx_gnn.distributed.world import World
from bronx_gnn.graph.local import Examples
from bronx_gnn.graph.split import TEST, VAL
from bronx_gnn.tasks.base import Task
from bronx_gnn.tasks.calibration import Calibration, Predictive, Scored, validation_roles


def validate(task: Task, pieces: Iterable[tuple[Predictive, Examples]], world: World) -> dict[str, float]:
    """The metrics during training. Each time is calibrated, so that weights are chosen by what users will get."""
    scored = []
    for predictive, examples in pieces:
        choosing, _ = validation_roles(examples, task.settings.conformal_share)
        scored.append(Scored.among(predictive, examples, choosing))
    joined = Scored.join(scored)
    metrics = task.metrics(joined, task.calibrate(joined.pooled(world)), world)
    return {f"val/{name}": value for name, value in metrics.items()}


def score(
    task: Task, predictive: Predictive, examples: Examples, calibration: Calibration, world: World
) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for prefix, split in (("val", VAL), ("test", TEST)):
        scored = Scored.among(predictive, examples, examples.split == split)
        found = task.metrics(scored, calibration, world)
        raw = task.metrics(scored, Calibration(), world)
        found |= {f"raw_{name}": raw[name] for name in task.calibrated_metrics if name in raw}
        if split == TEST:  # Some of the validation examples have sized the sets.
            found |= task.conformal_metrics(scored, calibration, world)
        metrics |= {f"{prefix}/{name}": value for name, value in found.items()}
    return metrics
