"""Calibrating a predictive and scoring it, for either kind of label. Every function here is a collective call."""

from collections.abc import Iterable

from bronx_gnn.config.schema import Eval
from bronx_gnn.eval.calibration import Calibration, Scored, validation_roles
from bronx_gnn.eval.classification import Classification
from bronx_gnn.eval.regression import Regression
from bronx_gnn.graph.local import Nodes
from bronx_gnn.graph.split import TEST, VAL
from bronx_gnn.graph.vocabulary import Vocabulary
from bronx_gnn.model.likelihoods import Predictive
from bronx_gnn.world import World

Task = Classification | Regression

_CHANGED_BY_SCALING = ("nll", "brier", "ece")


def task_for(vocabulary: Vocabulary, settings: Eval) -> Task:
    return (
        Classification(vocabulary, settings) if vocabulary.target is None else Regression(vocabulary.target, settings)
    )


def validate(task: Task, pieces: Iterable[tuple[Predictive, Nodes]], settings: Eval, world: World) -> dict[str, float]:
    """During training. The temperature is fitted each time, so that weights are chosen by what users will get."""
    choosing = Scored.join(
        [Scored.among(each, nodes, validation_roles(nodes, settings.conformal_share)[0]) for each, nodes in pieces]
    )
    metrics = task.metrics(choosing, task.fit(choosing.pooled(world)), world)
    return {f"val/{name}": value for name, value in metrics.items()}


def calibrate(task: Task, predictive: Predictive, nodes: Nodes, settings: Eval, world: World) -> Calibration:
    roles = validation_roles(nodes, settings.conformal_share)
    choosing, kept = (Scored.among(predictive, nodes, role).pooled(world) for role in roles)
    calibration, energy = task.with_scores(task.fit(choosing), kept), choosing.predictive.energy.double()
    if len(energy) > 1 and energy.std() > 0:
        return calibration.model_copy(
            update={"energy_mean": float(energy.mean()), "energy_spread": float(energy.std())}
        )
    return calibration


def score(task: Task, predictive: Predictive, nodes: Nodes, calibration: Calibration, world: World) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for prefix, split in (("val", VAL), ("test", TEST)):
        scored = Scored.among(predictive, nodes, nodes.split == split)
        found, raw = task.metrics(scored, calibration, world), task.metrics(scored, Calibration(), world)
        found |= {f"raw_{name}": raw[name] for name in _CHANGED_BY_SCALING if name in raw}
        if split == TEST:  # Some of the validation nodes have sized the sets.
            found |= task.conformal_metrics(scored, calibration, world)
        metrics |= {f"{prefix}/{name}": value for name, value in found.items()}
    return metrics
