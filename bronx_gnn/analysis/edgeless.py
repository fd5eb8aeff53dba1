"""What the graph is worth: the same metrics from a model that sees no edge, and from the constant prediction."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.distributed.world import World
from bronx_gnn.eval.evaluation import Evaluation
from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.graph.features import FeatureSchema, TypedFeatures
from bronx_gnn.graph.local import Nodes, SparseRows
from bronx_gnn.model.adam import Adam
from bronx_gnn.model.encoder import TableEncoder
from bronx_gnn.noise.addressed import Noise, node_hash
from bronx_gnn.tasks.base import Task
from bronx_gnn.tasks.calibration import Scored, validation_roles

_MOST_NODES = 20_000
"""The training nodes that the model without edges learns from, and likewise the validation nodes."""
_MOST_SCORED = 200_000
_MOST_STEPS = 200
_STEPS_BETWEEN_VALIDATIONS = 10
_PATIENCE = 40
_WIDTH = 64
_BINS = 16
_DROPOUT = 0.3
_ROWS_AT_ONCE = 1 << 16
_HOST = torch.device("cpu")
MODEL = "this model"
NO_EDGES = "no edges"
CONSTANT = "constant"


class _Edgeless(nn.Module):
    """The encoder of blocks and a hidden layer. It is told no label, and its nodes come without their degrees."""

    def __init__(self, features: FeatureSchema | TypedFeatures, outputs: int) -> None:
        super().__init__()
        self.encoder = TableEncoder(features.width, outputs, _WIDTH, _DROPOUT, 0.0, _BINS)
        self.encoder.adapt_to(features)
        self.hidden = nn.Linear(_WIDTH, _WIDTH)
        self.output = nn.Linear(_WIDTH, outputs)

    def forward(self, nodes: Nodes, noise: Noise | None = None) -> Float[Tensor, "nodes 1 outputs"]:
        state = nn.functional.gelu(self.encoder(nodes, noise))
        hidden = nn.functional.gelu(self.hidden(state))
        if noise is not None:
            hidden = hidden * noise.dropout("output_dropout", nodes.keys, _WIDTH, _DROPOUT)
        return self.output(state + hidden).unsqueeze(1)


def compare(evaluation: Evaluation, split: int) -> dict[str, dict[str, float]]:
    """The metrics on a split of this model, the one without edges and the constant, each calibrated. A collective call.

    Where there are no features, the last two are the same, and only the constant is given.
    """
    predictor = evaluation.predictor
    task = predictor.task
    world = evaluation.world
    nodes = evaluation.graph.nodes
    features = predictor.schema.features
    width = None
    if isinstance(features, TypedFeatures):
        features = features.without_summaries()
        width = features.width

    def some(among: Tensor) -> Nodes:
        chosen = _without_degrees(nodes[among.nonzero().squeeze(1)].to(_HOST))
        return chosen if width is None else _with_first_features(chosen, width)

    choosing = some(_sample(nodes, validation_roles(nodes, task.settings.conformal_share)[0], _MOST_NODES, world))
    is_scored = _sample(nodes, nodes.split == split, _MOST_SCORED, world)
    scored = some(is_scored)
    models: dict[str, Callable[[Nodes], Tensor]] = {}
    if features is not None and world.count(nodes.trains):
        training = some(_sample(nodes, nodes.trains, _MOST_NODES, world))
        models[NO_EDGES] = _train(predictor, features, training, choosing, world)
    models[CONSTANT] = lambda nodes: task.constant().expand(len(nodes), 1, -1)
    results = {MODEL: task.metrics(evaluation.scored(is_scored), evaluation.calibration, world)}
    for name, model in models.items():
        calibration = task.calibrate(_predict(model, choosing, task).pooled(world))
        results[name] = task.metrics(_predict(model, scored, task), calibration, world)
    return results


def _train(
    predictor: Predictor, features: FeatureSchema | TypedFeatures, training: Nodes, choosing: Nodes, world: World
) -> nn.Module:
    """On the host, with each worker's own nodes. It takes no more steps than the run had epochs."""
    task = predictor.task
    settings = predictor.settings
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        model = _Edgeless(features, task.outputs)
    model.encoder.fit(torch.cat(world.gather(model.encoder.numbers(training))))
    optimiser = Adam(model.parameters(), rate=0.01, decay=1e-4)
    count = world.count(training.trains)
    steps = min(_MOST_STEPS, settings.train.epochs)
    best_nll = math.inf
    best_step = 0
    best = copy.deepcopy(model)
    for step in range(1, steps + 1):
        outputs = model(training, Noise(settings.seed, step))
        log_likelihood = task.likelihood(outputs).log_prob(training.labels.unsqueeze(1))
        weights = task.loss_weights(training.labels.unsqueeze(1))
        loss = -(log_likelihood if weights is None else weights * log_likelihood).sum() / count
        gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.grad = world.sum(gradient)
        optimiser.step()
        if step % _STEPS_BETWEEN_VALIDATIONS and step < steps:
            continue
        scored = _predict(model, choosing, task)
        nll = task.metrics(scored, task.calibrate(scored.pooled(world)), world).get("nll", -step)
        if nll < best_nll:
            best_nll = nll
            best_step = step
            best = copy.deepcopy(model)
        elif step - best_step >= _PATIENCE:
            break
    return best


@torch.no_grad()
def _predict(model: Callable[[Nodes], Tensor], nodes: Nodes, task: Task) -> Scored:
    pieces = (nodes[start : start + _ROWS_AT_ONCE].to(_HOST) for start in range(0, max(1, len(nodes)), _ROWS_AT_ONCE))
    return Scored.join([Scored(task.sums(model(piece)), piece.labels, piece.keys) for piece in pieces])


def _sample(nodes: Nodes, among: Tensor, most: int, world: World) -> Tensor:
    return among & (node_hash("edgeless", nodes.keys) < most / max(1, world.count(among)))


def _without_degrees(nodes: Nodes) -> Nodes:
    return replace(nodes, degrees=torch.zeros_like(nodes.degrees))


def _with_first_features(nodes: Nodes, count: int) -> Nodes:
    features = nodes.features
    assert features is not None
    return replace(
        nodes, features=features.first_columns(count) if isinstance(features, SparseRows) else features[:, :count]
    )
