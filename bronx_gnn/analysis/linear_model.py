"""The model without edges for a bag of words: ridge regression. Quick trees would understate what words say."""

from collections.abc import Callable

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from bronx_gnn.eval.by_key import sample_of, share_by_key
from bronx_gnn.eval.evaluation import Evaluation
from bronx_gnn.graph.local import Nodes, SparseRows
from bronx_gnn.tasks.calibration import Predictive

_MOST_ENTRIES = 1e8
"""Of the sample, times the outputs."""
_STEPS = 12


def fit_linear(evaluation: Evaluation) -> Callable[[Tensor], Predictive]:
    """Give a function that predicts the examples which a mask marks. A collective call."""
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
    features = nodes.features
    assert isinstance(features, SparseRows)
    pattern = features.pattern
    return scipy.sparse.csr_array(
        (features.values.numpy(), pattern.columns.numpy(), pattern.offsets.numpy()), (len(nodes), pattern.num_columns)
    )


def _ridge(rows: scipy.sparse.csr_array, targets: np.ndarray) -> np.ndarray:
    """Solve for all targets at once by a few conjugate gradients. scikit-learn would take one target at a time."""
    squares = np.bincount(rows.indices, np.square(rows.data), rows.shape[1]).astype(np.float32)[:, None]
    penalty = np.float32(squares.sum() / max(1, rows.shape[0]) + 1e-12)
    residual = rows.T @ targets
    weights = np.zeros_like(residual)
    direction = residual / (squares + penalty)
    size = np.sum(residual * direction, axis=0)
    for _ in range(_STEPS):
        stretched = rows.T @ (rows @ direction) + penalty * direction
        step = size / np.sum(direction * stretched, axis=0).clip(1e-30)
        weights += step * direction
        residual -= step * stretched
        eased = residual / (squares + penalty)
        before = size
        size = np.sum(residual * eased, axis=0)
        direction = eased + size / before.clip(1e-30) * direction
    return weights
