"""The models on a run's scoreboard: the run, its network alone, trees with and without the graph, and the constant."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from bronx_gnn.analysis.linear_model import fit_linear
from bronx_gnn.analysis.scoreboard import CONSTANT, MODEL, NETWORK, NO_EDGES, TREES, Entrant, Scoreboard, nodes_of
from bronx_gnn.eval.by_key import share_by_key
from bronx_gnn.eval.evaluation import Evaluation
from bronx_gnn.tasks.calibration import Predictive, Scored, validation_roles

_MOST_CHOOSING = 10_000
_MOST_SCORED = 200_000
_MOST_SCORES = 500_000
"""Of the examples times a round's trees, which is what the trees' time follows."""


def compare(evaluation: Evaluation, split: int) -> Scoreboard:
    """Score each on a split, with a calibration of its own. A collective call."""
    task = evaluation.predictor.task
    world = evaluation.world
    examples = evaluation.examples
    most = min(_MOST_SCORED, _MOST_SCORES / task.boosted_scores)
    is_scored = share_by_key("entrants", examples.keys, examples.split == split, most, world)
    is_choosing, _ = validation_roles(examples, task.settings.conformal_share)
    is_choosing = share_by_key("entrants", examples.keys, is_choosing, min(_MOST_CHOOSING, most / 4), world)
    entrants = {MODEL: Entrant(evaluation.scored(is_scored), evaluation.calibration)}
    for name, predict in _others(evaluation).items():
        labelled = [evaluation.scored(among)._replace(predictive=predict(among)) for among in (is_choosing, is_scored)]
        entrants[name] = Entrant(labelled[1], task.calibrate(labelled[0].pooled(world)))
    return Scoreboard.of(entrants, nodes_of(evaluation, is_scored), task, world)


def _others(evaluation: Evaluation) -> dict[str, Callable[[Tensor], Predictive]]:
    """Give for each a function that predicts the examples which a mask marks."""
    task = evaluation.predictor.task
    trees = evaluation.trees
    member = evaluation.predictor.forest
    others: dict[str, Callable[[Tensor], Predictive]] = {}
    if member is not None:
        others[NETWORK] = lambda among: Scored.among(trees.alone, evaluation.examples, among).predictive
    if member is not None or trees.is_possible:
        others[TREES] = partial(trees.predict, member or trees.with_neighbours)
    features = evaluation.predictor.schema.features
    if trees.is_possible and features is not None and features.is_bag_of_words:
        others[NO_EDGES] = fit_linear(evaluation)
    elif trees.is_possible and trees.without_edges is not None:
        others[NO_EDGES] = partial(trees.predict, trees.without_edges)
    others[CONSTANT] = lambda among: task.sums(task.constant().expand(int(among.sum()), 1, -1))
    return others
