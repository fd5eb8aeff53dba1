"""What the graph is worth: the same metrics from a model that sees no edge, and from the constant prediction."""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.analysis.scoreboard import CONSTANT, MODEL, NO_EDGES, Entrant, Scoreboard, nodes_of
from bronx_gnn.distributed.world import World
from bronx_gnn.eval.evaluation import Evaluation
from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.graph.features import Inputs
from bronx_gnn.graph.local import Examples, Nodes, SparseRows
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


class _Rows(NamedTuple):
    """Some examples, each with its first node."""

    nodes: Nodes
    examples: Examples


class _Edgeless(nn.Module):
    """The encoder of blocks and a hidden layer. It is told no label, and its nodes come without their degrees."""

    def __init__(self, features: Inputs, outputs: int) -> None:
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


def compare(evaluation: Evaluation, split: int) -> Scoreboard:
    """Score this model, the one without edges and the constant on a split, each calibrated. A collective call.

    Where there are no features, the last two are the same, and only the constant is given.
    """
    predictor = evaluation.predictor
    task = predictor.task
    world = evaluation.world
    examples = evaluation.examples
    features = predictor.schema.features and predictor.schema.features.without_summaries()

    def some(among: Tensor) -> _Rows:
        own = examples[among]
        nodes = evaluation.graph.nodes[own.rows].to(_HOST)
        nodes = Nodes(nodes.ids, nodes.keys, torch.zeros_like(nodes.degrees), _first_features(nodes, features))
        return _Rows(nodes, own.to(_HOST))

    choosing = some(_sample(examples, validation_roles(examples, task.settings.conformal_share)[0], _MOST_NODES, world))
    is_scored = _sample(examples, examples.split == split, _MOST_SCORED, world)
    scored = some(is_scored)
    models: dict[str, Callable[[Nodes], Tensor]] = {}
    if features is not None and features.groups and world.count(examples.trains):
        training = some(_sample(examples, examples.trains, _MOST_NODES, world))
        models[NO_EDGES] = _train(predictor, features, training, choosing, world)
    models[CONSTANT] = lambda nodes: task.constant().expand(len(nodes), 1, -1)
    entrants = {MODEL: Entrant(evaluation.scored(is_scored), evaluation.calibration)}
    for name, model in models.items():
        calibration = task.calibrate(_predict(model, choosing, task).pooled(world))
        entrants[name] = Entrant(_predict(model, scored, task), calibration)
    return Scoreboard.of(entrants, nodes_of(evaluation, is_scored), task, world)


def _train(predictor: Predictor, features: Inputs, training: _Rows, choosing: _Rows, world: World) -> nn.Module:
    """Train the model without edges on the host, for no more steps than the run had epochs."""
    task = predictor.task
    settings = predictor.settings
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        model = _Edgeless(features, task.outputs)
    model.encoder.fit(Nodes.joined(world.gather(model.encoder.only_amounts(training.nodes))))
    optimiser = Adam(model.parameters(), rate=0.01, decay=1e-4)
    count = world.count(training.examples.trains)
    steps = min(_MOST_STEPS, settings.train.epochs)
    best_nll = math.inf
    best_step = 0
    best = copy.deepcopy(model)
    for step in range(1, steps + 1):
        outputs = model(training.nodes, Noise(settings.seed, step))
        log_likelihood = task.likelihood(outputs).log_prob(training.examples.labels.unsqueeze(1))
        weights = task.loss_weights(training.examples.labels.unsqueeze(1))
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
def _predict(model: Callable[[Nodes], Tensor], rows: _Rows, task: Task) -> Scored:
    chunks = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, max(1, len(rows.nodes)), _ROWS_AT_ONCE))
    own = rows.examples
    return Scored.join(
        [Scored(task.sums(model(rows.nodes[some])), own.labels[some], own.keys[some]) for some in chunks]
    )


def _sample(examples: Examples, among: Tensor, most: int, world: World) -> Tensor:
    return among & (node_hash("edgeless", examples.keys) < most / max(1, world.count(among)))


def _first_features(nodes: Nodes, wanted: Inputs | None) -> Tensor | SparseRows | None:
    features = nodes.features
    if features is None or wanted is None:
        return None
    return (
        features.columns(torch.arange(wanted.width))
        if isinstance(features, SparseRows)
        else features[:, : wanted.width]
    )
