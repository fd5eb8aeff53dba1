"""The baselines of the paper's Table 1 that pass messages a fixed number of times. They run on the same kernels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.config import dotted
from bronx_gnn.graph.halo import summed_over_workers, with_halo
from bronx_gnn.graph.indexing import add_at, take
from bronx_gnn.graph.local import Edges
from bronx_gnn.kernels.reference import ONE_HOP, SMALLEST_TOTAL
from bronx_gnn.model.base import Activations, Model
from bronx_gnn.model.context import ForwardContext
from bronx_gnn.model.heads import NodeHead
from bronx_gnn.model.late_encoding import LateEncoding


class Gcn(Model):
    """Two layers (Kipf and Welling 2017). The encoder is the first one's weights."""

    head: NodeHead

    def __init__(self, features: int, classes: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(features, classes, settings)
        self.head = NodeHead(nn.Identity(), self.width, classes, drops=False)

    def run(self, context: ForwardContext) -> Activations:
        context = context.in_one_piece()
        # The bias comes after the messages.
        start = (self.encode(context) - self.encoder.bias).unsqueeze(1).expand(-1, context.num_samples, -1)
        logits = self.layers(start, context)
        wanted = context.wanted
        return Activations(logits[: context.graph.num_owned] if wanted is None else take(logits, wanted[:, 0]))

    def layers(self, start: Tensor, context: ForwardContext) -> Float[Tensor, "nodes samples outputs"]:
        hidden = self.layer(start, 0, context) + self.encoder.bias
        hidden = self.dropout(context.graph.nodes.keys, context)(hidden.relu())
        return self.head.output(self.layer(hidden, 1, context))

    def layer(self, state: Float[Tensor, "nodes samples width"], depth: int, context: ForwardContext) -> Tensor:
        return self.convolve(state.new_ones(len(context.graph.edges.keys), context.num_samples), state, context)

    def convolve(
        self,
        weights: Float[Tensor, "edges lanes"],
        state: Float[Tensor, "nodes lanes channels"],
        context: ForwardContext,
        coefficients: Sequence[float] = ONE_HOP,
    ) -> Tensor:
        """A polynomial in `D^−½ A D^−½`, which is `D^½ P D^−½` for the row-normalised `P` of the kernels."""
        edges = context.graph.edges
        weights = edges.weigh(weights)
        root = _row_sums(edges, weights).sqrt().unsqueeze(-1)
        return root * self.backend_for(context).series(
            edges.adjacency, weights, state / root, coefficients, context.halo
        )


class DropEdge(Gcn):
    """A GCN that trains with `model.edge_dropout` of its edges gone, the same in both layers (Rong et al. 2020)."""

    def layer(self, state: Tensor, depth: int, context: ForwardContext) -> Tensor:
        if not context.training:
            return super().layer(state, depth, context)
        edges = context.graph.edges
        kept = context.noise.uniform("edges", edges.keys, range(context.num_samples)) >= self.settings.edge_dropout
        return self.convolve((kept | _is_loop(edges)).to(state.dtype), state, context)


class GraphDropConnect(Gcn):
    """A GCN with a mask of the edges for each layer and head, in prediction too (Hasanzadeh et al. 2020).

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

    def run(self, context: ForwardContext) -> Activations:
        prior = torch.distributions.Bernoulli(logits=torch.full_like(self.keep_logits, self._prior_logit))
        of_one = torch.distributions.kl_divergence(torch.distributions.Bernoulli(logits=self.keep_logits), prior).sum()
        masks = context.graph.kl_scale * context.graph.num_owned_edges * self.heads
        return super().run(context)._replace(kl=masks * of_one)

    def layer(self, state: Tensor, depth: int, context: ForwardContext) -> Tensor:
        edges = context.graph.edges
        lanes = context.num_samples * self.heads
        logistic = context.noise.uniform(f"edges/{depth}", edges.keys, range(lanes)).logit_()
        masks = torch.sigmoid((self.keep_logits[depth] + logistic) / self._TEMPERATURE).where(~_is_loop(edges), 1.0)
        return self.convolve(masks, state.reshape(len(state), lanes, self.channels), context).reshape(state.shape)


class RandomPropagation(Gcn):
    """GRAND (Feng et al. 2020): drop whole nodes, then average over 0 to `diffusion.time` hops.

    It is meant to train with the consistency term. The first layer, being linear, comes before the hops, where it
    is cheaper. Under `model.feature_norm` it cannot: the features are normalised and dropped after their hops.
    """

    def __init__(self, features: int, classes: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(features, classes, settings)
        weight = self.encoder.weight
        self.norms: LateEncoding | None = None
        if self.settings.feature_norm and weight is not None:
            self.norms = LateEncoding(len(weight), dotted.build(settings or {}))

    def reach(self) -> Sequence[float]:
        return [1.0] * max(1, round(self.diffusion.time))

    def encode(self, context: ForwardContext) -> Tensor:
        if self.norms is None:
            return super().encode(context)
        return self.encoder(replace(context.graph.nodes, features=None), context.dropout, context.task, context.fold)

    def layers(self, start: Tensor, context: ForwardContext) -> Tensor:
        hidden = self._propagated(start, context) + self.encoder.bias
        if self.norms is None:
            hidden = hidden.relu()
        else:
            inputs = self.encoder.inputs(context.graph.nodes).unsqueeze(1).expand(-1, context.num_samples, -1)
            hidden = self.norms(self.encoder, self._propagated(inputs, context), hidden, context)
        return self.head.output(self.dropout(context.graph.nodes.keys, context)(hidden))

    def _propagated(self, state: Float[Tensor, "nodes samples channels"], context: ForwardContext) -> Tensor:
        terms = 1 + len(self.reach())
        weights = state.new_ones(len(context.graph.edges.keys), context.num_samples)
        return self.convolve(weights, self.drop_nodes(state, context), context, (1 / terms,) * terms)


class Sgc(Gcn):
    """A linear map of the features after `diffusion.time` hops (Wu et al. 2019).

    The map is the product of the encoder and the output layer, and the encoder comes before the hops.
    """

    def reach(self) -> Sequence[float]:
        return [1.0] * max(1, round(self.diffusion.time))

    def layers(self, start: Tensor, context: ForwardContext) -> Tensor:
        weights = start.new_ones(len(context.graph.edges.keys), context.num_samples)
        last_power = (*[0.0] * len(self.reach()), 1.0)
        return self.head.output(self.convolve(weights, start, context, last_power) + self.encoder.bias)


class FastGcn(Gcn):
    """A GCN whose second layer trains on a sample of the nodes, drawn by importance (Chen et al. 2018).

    A node is kept in proportion to the squared length of its column of the adjacency, about `model.node_dropout` of
    them being left out. Each is drawn by itself, where the original draws a fixed number.
    """

    def layer(self, state: Tensor, depth: int, context: ForwardContext) -> Tensor:
        if context.training and depth:
            chance = self._chance_of_being_kept(context).view(-1, 1)
            drawn = context.noise.uniform("nodes", context.graph.nodes.keys, range(context.num_samples))
            state = state * ((drawn < chance) / chance).unsqueeze(2)
        return super().layer(state, depth, context)

    @torch.no_grad()
    def _chance_of_being_kept(self, context: ForwardContext) -> Tensor:
        edges = context.graph.edges
        weights = edges.weigh(self.encoder.bias.new_ones(len(edges.keys), 1))
        inverse_degrees = 1 / _row_sums(edges, weights).unsqueeze(-1)
        importance = (
            self.backend_for(context).series(edges.adjacency, weights, inverse_degrees, ONE_HOP, context.halo).flatten()
        )
        local_sums = torch.stack([importance.double().sum(), torch.ones_like(importance).double().sum()])
        total, nodes = summed_over_workers(local_sums, context.halo)
        return (importance * ((1 - self.settings.node_dropout) * nodes / total)).clamp_max(1.0)


class Gat(Gcn):
    """Two layers of attention, the second with one head (Veličković et al. 2018)."""

    def __init__(self, features: int, classes: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(features, classes, settings)
        shapes = ((self.heads, self.channels), (1, classes))
        self.attention = nn.ParameterList(torch.randn(2, *shape) / math.sqrt(shape[1]) for shape in shapes)

    def layers(self, start: Tensor, context: ForwardContext) -> Tensor:
        hidden = nn.functional.elu(self.layer(start, 0, context) + self.encoder.bias)
        hidden = self.dropout(context.graph.nodes.keys, context)(hidden)
        return self.layer(hidden @ self.head.output.weight.T, 1, context) + self.head.output.bias

    def layer(self, state: Tensor, depth: int, context: ForwardContext) -> Tensor:
        edges = context.graph.edges
        vectors = self.attention[depth]
        by_head = state.unflatten(2, vectors.shape[1:])
        as_source, as_destination = ((by_head * vector).sum(-1).flatten(1) for vector in vectors)
        scores = take(with_halo(as_source, context.halo), edges.adjacency.columns) + take(
            as_destination, edges.adjacency.rows
        )
        weights = kept = edges.weigh(nn.functional.leaky_relu(scores, 0.2).clamp(-30, 30).exp())
        if context.training:
            kept = weights * context.noise.dropout(
                f"edges/{depth}", edges.keys, weights.shape[1], self.settings.edge_dropout
            )
        # Attention drops out after it is normalised, so the kernel's second normalisation is undone.
        share_kept = (_row_sums(edges, kept) / _row_sums(edges, weights)).unsqueeze(-1)
        mixed = self.backend_for(context).series(
            edges.adjacency, kept + SMALLEST_TOTAL**0.5, by_head.flatten(1, 2), ONE_HOP, context.halo
        )
        return (share_kept * mixed).reshape(state.shape)


def _row_sums(edges: Edges, weights: Float[Tensor, "edges lanes"]) -> Float[Tensor, "nodes lanes"]:
    return add_at(weights.new_zeros(edges.adjacency.num_rows, weights.shape[1]), edges.adjacency.rows, weights)


def _is_loop(edges: Edges) -> Tensor:
    return (edges.adjacency.columns == edges.adjacency.rows).unsqueeze(1)
