"""The baselines of the paper's Table 1 that pass messages a fixed number of times. They run on the same kernels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.diffusion.halo import with_halo
from bronx_gnn.diffusion.reference import SMALLEST_TOTAL
from bronx_gnn.graph.local import Edges
from bronx_gnn.model.base import Model, Output, Pass

_ONE_HOP = (0.0, 1.0)


class Gcn(Model):
    """Two layers (Kipf and Welling 2017). The encoder is the first one's weights."""

    def __init__(self, features: int, classes: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(features, classes, settings)
        self.output = nn.Linear(self.width, classes)

    def run(self, step: Pass) -> Output:
        state = self.layer(self.encode(step), 0, step) + self.encoder.bias
        state = self.layer(self.drop_units(state.relu(), step.graph.nodes.ids, step.dropout), 1, step)
        return Output(self.output(state), state.new_zeros(()))

    def encode(self, step: Pass) -> Float[Tensor, "nodes samples width"]:
        """Without the bias, which comes after the messages."""
        encoded = self.encoder(step.graph.nodes, step.dropout) - self.encoder.bias
        return encoded.unsqueeze(1).expand(-1, step.samples, -1)

    def layer(self, state: Float[Tensor, "nodes samples width"], depth: int, step: Pass) -> Tensor:
        return self.convolve(state.new_ones(len(step.graph.edges.keys), step.samples), state, step)

    def convolve(
        self,
        weights: Float[Tensor, "edges lanes"],
        state: Float[Tensor, "nodes lanes channels"],
        step: Pass,
        coefficients: Sequence[float] = _ONE_HOP,
    ) -> Tensor:
        """A polynomial in `D^−½ A D^−½`, which is `D^½ P D^−½` for the row-normalised `P` of the kernels."""
        edges = step.graph.edges
        root = _row_sums(edges, weights := edges.weigh(weights)).sqrt().unsqueeze(-1)
        return root * self.backend.series(edges.adjacency, weights, state / root, coefficients, step.halo)


class DropEdge(Gcn):
    """A GCN that trains with `model.edge_dropout` of its edges gone, the same in both layers (Rong et al. 2020)."""

    def layer(self, state: Tensor, depth: int, step: Pass) -> Tensor:
        if not step.training:
            return super().layer(state, depth, step)
        edges = step.graph.edges
        kept = step.noise.uniform("edges", edges.keys, range(step.samples)) >= self.settings.edge_dropout
        return self.convolve((kept | _is_loop(edges)).to(state.dtype), state, step)


class GraphDropConnect(Gcn):
    """Each layer and head has its own mask of the edges, in prediction too (Hasanzadeh et al. 2020).

    A layer's rate is learned through the concrete relaxation. It is a point estimate under a Bernoulli prior at
    `model.edge_dropout`, where the original gives it a distribution of its own.
    """

    stochastic = True
    _TEMPERATURE = 0.67

    def __init__(self, features: int, classes: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(features, classes, settings)
        self._prior_logit = float(torch.tensor(1 - self.settings.edge_dropout).logit(1e-3))
        self.keep_logits = nn.Parameter(torch.full((2,), self._prior_logit))

    def edge_parameters(self) -> Iterator[nn.Parameter]:
        yield self.keep_logits

    def run(self, step: Pass) -> Output:
        prior = torch.distributions.Bernoulli(logits=torch.full_like(self.keep_logits, self._prior_logit))
        of_one = torch.distributions.kl_divergence(torch.distributions.Bernoulli(logits=self.keep_logits), prior).sum()
        masks = step.graph.kl_scale * step.graph.num_owned_edges * self.heads
        return super().run(step)._replace(kl=masks * of_one)

    def layer(self, state: Tensor, depth: int, step: Pass) -> Tensor:
        edges, lanes = step.graph.edges, step.samples * self.heads
        logistic = step.noise.uniform(f"edges/{depth}", edges.keys, range(lanes)).logit_()
        masks = torch.sigmoid((self.keep_logits[depth] + logistic) / self._TEMPERATURE).where(~_is_loop(edges), 1.0)
        return self.convolve(masks, state.reshape(len(state), lanes, self.channels), step).reshape(state.shape)


class RandomPropagation(Gcn):
    """GRAND (Feng et al. 2020): drop whole nodes, then average over 0 to `diffusion.time` hops.

    It is meant to train with the consistency term. The first layer, being linear, comes before the hops, not after.
    """

    def run(self, step: Pass) -> Output:
        ids, hops = step.graph.nodes.ids, max(1, round(self.diffusion.time))
        state = self.drop_nodes(self.encode(step), ids, step.samples, step.dropout)
        weights = state.new_ones(len(step.graph.edges.keys), step.samples)
        hidden = self.convolve(weights, state, step, (1 / (hops + 1),) * (hops + 1)) + self.encoder.bias
        return Output(self.output(self.drop_units(hidden.relu(), ids, step.dropout)), state.new_zeros(()))


class Gat(Gcn):
    """Two layers of attention, the second with one head (Veličković et al. 2018)."""

    def __init__(self, features: int, classes: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(features, classes, settings)
        shapes = ((self.heads, self.channels), (1, classes))
        self.attention = nn.ParameterList(torch.randn(2, *shape) / math.sqrt(shape[1]) for shape in shapes)

    def run(self, step: Pass) -> Output:
        hidden = nn.functional.elu(self.layer(self.encode(step), 0, step) + self.encoder.bias)
        state = self.drop_units(hidden, step.graph.nodes.ids, step.dropout) @ self.output.weight.T
        return Output(self.layer(state, 1, step) + self.output.bias, state.new_zeros(()))

    def layer(self, state: Tensor, depth: int, step: Pass) -> Tensor:
        edges, vectors = step.graph.edges, self.attention[depth]
        by_head = state.unflatten(2, vectors.shape[1:])
        as_source, as_destination = ((by_head * vector).sum(-1).flatten(1) for vector in vectors)
        scores = with_halo(as_source, step.halo)[edges.adjacency.columns] + as_destination[edges.adjacency.rows()]
        weights = kept = edges.weigh(nn.functional.leaky_relu(scores, 0.2).clamp(-30, 30).exp())
        if step.training:
            kept = weights * step.noise.dropout(
                f"edges/{depth}", edges.keys, weights.shape[1], self.settings.edge_dropout
            )
        # Attention drops out after it is normalised, so the kernel's second normalisation is undone.
        share_kept = (_row_sums(edges, kept) / _row_sums(edges, weights)).unsqueeze(-1)
        mixed = self.backend.series(
            edges.adjacency, kept + SMALLEST_TOTAL**0.5, by_head.flatten(1, 2), _ONE_HOP, step.halo
        )
        return (share_kept * mixed).reshape(state.shape)


def _row_sums(edges: Edges, weights: Float[Tensor, "edges lanes"]) -> Float[Tensor, "nodes lanes"]:
    return weights.new_zeros(edges.adjacency.num_rows, weights.shape[1]).index_add(0, edges.adjacency.rows(), weights)


def _is_loop(edges: Edges) -> Tensor:
    return (edges.adjacency.columns == edges.adjacency.rows()).unsqueeze(1)
