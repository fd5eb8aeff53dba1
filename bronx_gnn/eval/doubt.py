"""Doubt about the weights, as a variance of each example's outputs. It is fitted in closed form after training.

Within what training has seen, it comes from a Laplace approximation of the last layer. Beyond that, the encoder and the
trees are flat and would be as sure as ever, so the outputs get a prior on their slope there. The idea of such a
residual is from Kristiadi et al. (2021).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float, Int64
from torch import Tensor, nn

from bronx_gnn.config.defaults import BASELINES
from bronx_gnn.distributed.world import World
from bronx_gnn.eval.predictive import LargePredictive, Pass
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.features import Inputs
from bronx_gnn.graph.local import LocalGraph, dense_columns
from bronx_gnn.graph.split import TRAIN, VAL
from bronx_gnn.model.base import Model
from bronx_gnn.model.folds import in_fold
from bronx_gnn.model.heads import NodeHead
from bronx_gnn.runs.checkpoint import Checkpoint
from bronx_gnn.tasks.base import Task
from bronx_gnn.tasks.calibration import Predictive

_SLOPE = 6.0
"""The prior's standard deviation of what an output gains over the width of one feature's range."""
_ROWS_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class Doubt:
    whitening: Float[Tensor, "members inputs inputs"]
    """A root of the covariance of the last layer's weights and bias, which all outputs share."""
    positions: Int64[Tensor, " features"]
    low: Float[Tensor, " features"]
    high: Float[Tensor, " features"]
    """The range of the numbers at those positions, over the training and validation examples."""

    @staticmethod
    def suits(network: Model) -> bool:
        """Whether it is BRONX or an ablation, with a head that ends in a linear layer."""
        return network.settings.kind not in BASELINES and isinstance(network.members()[0].head, NodeHead)

    @classmethod
    @torch.no_grad()
    def fit(cls, passes: Sequence[Pass], task: Task, features: Inputs | None, world: World) -> Self:
        """Fit it from one pass of each member. A collective call."""
        whitening = torch.stack([_whitening(each, task, world) for each in passes])
        return cls(whitening, *_ranges(passes[0].context.graph, features, world))

    @property
    def stored(self) -> Checkpoint:
        return Checkpoint(vars(self), {})

    def of_last_layer(
        self, number: int, member: Model, state: Float[Tensor, "nodes samples width"]
    ) -> Float[Tensor, "nodes samples"]:
        """Give the variance of an output of the member with this number."""
        whitening = self.whitening[number].to(state.device)
        return nn.functional.linear(_hidden(member, state), whitening[:, :-1], whitening[:, -1]).square_().sum(-1)

    def beyond_the_range(self, predictive: Predictive, task: Task, graph: LocalGraph) -> Predictive:
        """Widen the predictions of the examples that have a number outside its range."""
        if not len(self.positions):
            return predictive

        def of_rows(rows: slice, own: Predictive) -> Predictive:
            numbers = _numbers(graph, graph.examples.rows[rows], self.positions)
            excess = (numbers - numbers.clamp(self.low, self.high)) / (self.high - self.low)
            return task.widened(own, _SLOPE**2 * excess.square_().sum(1))

        return LargePredictive(*predictive).changed(of_rows)


def _hidden(member: Model, state: Tensor) -> Tensor:
    assert isinstance(member.head, NodeHead)
    return member.head.hidden(state)


def _whitening(one: Pass, task: Task, world: World) -> Tensor:
    """Give the inverse root of the precision: the prior's, plus Fisher's matrix over all training examples."""
    member, context = one
    assert isinstance(member.head, NodeHead)
    graph = context.graph
    rows = graph.examples.training.rows
    scale = 1.0
    if member.encoder.label_share:  # A node that is told its label is too sure of it, so one fold stands for all.
        is_held_back = in_fold(graph.nodes, 0)[rows]
        scale = world.count(graph.examples.trains) / max(1, world.count(is_held_back))
        rows = rows[is_held_back]
    state = member.run(context).state
    assert state is not None
    layer = member.head.output
    local = torch.zeros(layer.in_features + 1, layer.in_features + 1, dtype=torch.float64)
    for some in rows.split(_ROWS_AT_ONCE):
        hidden = _hidden(member, on_disk.take(state, some)[:, :1].to(member.device))
        inputs = nn.functional.pad(hidden[:, 0], (0, 1), value=1.0).double()
        local += (inputs.T @ (inputs * task.curvature(layer(hidden)))).cpu()
    # The prior is as wide as the weights have turned out to be.
    prior = torch.eye(len(local)) / layer.weight.square().mean().cpu().clamp_min(1e-6)
    lower, _ = torch.linalg.cholesky_ex(prior + scale * world.sum(local))
    return torch.linalg.solve_triangular(lower, torch.eye(len(lower), dtype=lower.dtype), upper=False).float()


def _ranges(graph: LocalGraph, features: Inputs | None, world: World) -> tuple[Tensor, Tensor, Tensor]:
    positions = torch.tensor(features.without_summaries().measures if features else [], dtype=torch.int64)
    examples = graph.examples
    ends = [torch.full((2, len(positions)), torch.inf)]
    for rows in examples.rows[(examples.split == TRAIN) | (examples.split == VAL)].split(_ROWS_AT_ONCE):
        if len(rows) and len(positions):
            numbers = _numbers(graph, rows, positions)
            ends.append(torch.stack([numbers.amin(0), -numbers.amax(0)]))
    low, minus_high = torch.stack(world.gather(torch.stack(ends).amin(0))).amin(0)
    varies = low < -minus_high
    return positions[varies], low[varies], -minus_high[varies]


def _numbers(graph: LocalGraph, rows: Tensor, positions: Tensor) -> Tensor:
    features = graph.nodes[rows].features
    assert features is not None
    return dense_columns(features, positions.to(rows.device)).cpu()
