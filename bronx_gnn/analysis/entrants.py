"""The models on a run's scoreboard: the run, its network alone, trees with and without the graph, and the constant."""

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse
import torch
from jaxtyping import Bool, Int64
from torch import Tensor

from bronx_gnn.analysis.scoreboard import CONSTANT, MODEL, NETWORK, NO_EDGES, TREES, Entrant, Scoreboard
from bronx_gnn.eval.by_key import sample_of, share_by_key
from bronx_gnn.eval.evaluation import Evaluation
from bronx_gnn.eval.forest import as_scipy
from bronx_gnn.graph.local import Nodes, SparseRows
from bronx_gnn.noise.keys import node_keys
from bronx_gnn.tasks.calibration import Predictive, Scored, validation_roles

_MOST_CHOOSING = 10_000
_MOST_SCORED = 200_000
_MOST_SCORES = 500_000
"""The most examples times a round's trees, which is what the trees' time follows."""
_MOST_ENTRIES = 1e8
"""The most words in the linear model's sample, times its outputs."""
_RIDGE_STEPS = 12


def compare(evaluation: Evaluation, split: int) -> Scoreboard:
    """Score each model on a split, with a calibration of its own. A collective call."""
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
    return Scoreboard.of(entrants, _nodes_of(evaluation, is_scored), task, world)


def _others(evaluation: Evaluation) -> dict[str, Callable[[Tensor], Predictive]]:
    """Give for each simpler model a function that predicts the examples which a mask marks."""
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
        others[NO_EDGES] = _fit_linear(evaluation)
    elif trees.is_possible and trees.without_edges is not None:
        others[NO_EDGES] = partial(trees.predict, trees.without_edges)
    others[CONSTANT] = lambda among: task.sums(task.constant().expand(int(among.sum()), 1, -1))
    return others


def _nodes_of(evaluation: Evaluation, among: Bool[Tensor, " examples"]) -> Int64[Tensor, " chosen"]:
    """Key these examples by their first node's id, which is the same for all of its versions in time."""
    keys = [np.zeros(0, np.int64)]
    for part, rows in evaluation.own_parts().items():
        ids = evaluation.shards.read("examples", part, ["node_id"])["node_id"]
        keys.append(node_keys(ids.filter(among[rows.examples].cpu().numpy()).combine_chunks()))
    return torch.from_numpy(np.concatenate(keys))


def _fit_linear(evaluation: Evaluation) -> Callable[[Tensor], Predictive]:
    """Fit a ridge regression to a bag of words. Quick trees would understate what words say."""
    task = evaluation.predictor.task
    graph = evaluation.graph
    world = evaluation.world
    examples = graph.examples
    features = evaluation.predictor.schema.features
    assert features is not None
    of_a_node = max(1, features.entries / evaluation.shards.manifest.num_nodes)
    most = _MOST_ENTRIES / (of_a_node * max(task.outputs, 20))
    own = examples[share_by_key("linear", examples.keys, examples.trains, most, world)]
    rows = _as_matrix(sample_of(own.rows, graph, world))
    targets = task.as_input(torch.cat(world.gather(own.labels.cpu())))
    mean = targets.mean(0).numpy()
    weights = _ridge(rows, targets.numpy() - mean)

    def predict(among: Tensor) -> Predictive:
        scores = _as_matrix(graph.nodes[examples.rows[among]].to(torch.device("cpu"))) @ weights + mean
        return task.sums(task.from_least_squares(torch.from_numpy(scores)).unsqueeze(1))

    return predict


def _as_matrix(nodes: Nodes) -> scipy.sparse.csr_array:
    assert isinstance(nodes.features, SparseRows)
    return as_scipy(nodes.features)


def _ridge(rows: scipy.sparse.csr_array, targets: np.ndarray) -> np.ndarray:
    """Solve for all targets at once by a few conjugate gradients. scikit-learn would take one target at a time."""
    squares = np.bincount(rows.indices, np.square(rows.data), rows.shape[1]).astype(np.float32)[:, None]
    penalty = np.float32(squares.sum() / max(1, rows.shape[0]) + 1e-12)
    residual = rows.T @ targets
    weights = np.zeros_like(residual)
    direction = residual / (squares + penalty)
    size = np.sum(residual * direction, axis=0)
    for _ in range(_RIDGE_STEPS):
        stretched = rows.T @ (rows @ direction) + penalty * direction
        step = size / np.sum(direction * stretched, axis=0).clip(1e-30)
        weights += step * direction
        residual -= step * stretched
        eased = residual / (squares + penalty)
        before = size
        size = np.sum(residual * eased, axis=0)
        direction = eased + size / before.clip(1e-30) * direction
    return weights
