"""BRONX with one ingredient taken out, as in section 5 of the paper, and the diffusion of Chamberlain et al."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bronx_gnn.graph.halo import with_halo
from bronx_gnn.graph.local import Nodes
from bronx_gnn.graph.schema import Schema
from bronx_gnn.kernels.reference import EdgeFactors, NormalParameters, normal_kl, weights_of
from bronx_gnn.model.base import Activations
from bronx_gnn.model.bronx import Bronx
from bronx_gnn.model.context import ForwardContext
from bronx_gnn.model.diffuser import Diffuser
from bronx_gnn.model.edge_posterior import Posterior
from bronx_gnn.model.encoder import TableEncoder
from bronx_gnn.model.networks import Layer


class MaximumLikelihood(Diffuser):
    """Every edge has its mean weight and no other."""

    learns_edges = True

    def add_edge_modules(self, layer: Layer) -> None:
        layer.posterior = Posterior(self.width, self.heads, self.settings.edge_channels, queries=1)

    def edge_weights(self, hidden: Tensor, heads: range, context: ForwardContext) -> Tensor:
        keys, queries = self.for_edges(self.layer_of(context).posterior, hidden, heads, context)
        scores = self.edge_scores(with_halo(keys, context.halo), queries, context)
        offsets = self.edge_offsets(heads, 1, context)
        return self.squash(scores if offsets is None else scores + offsets.posterior.unsqueeze(1))

    def squash(self, scores: Tensor) -> Tensor:
        return weights_of(scores)


class GraphNeuralDiffusion(MaximumLikelihood):
    """GRAND-l (Chamberlain et al. 2021): scaled dot-product attention, held fixed through the diffusion."""

    def squash(self, scores: Tensor) -> Tensor:
        return (scores / math.sqrt(self.settings.edge_channels)).clamp(-30, 30).exp()


class PriorAlone(Diffuser):
    """Frozen noise: every edge's logit is a normal with mean 0 and the spread `model.edge_scale`."""

    stochastic = True

    def edge_weights(self, hidden: Tensor, heads: range, context: ForwardContext) -> Tensor:
        adjacency = context.graph.edges.adjacency
        keys = torch.zeros(adjacency.num_columns, len(heads), 1, dtype=hidden.dtype, device=self.device)
        queries = keys[: adjacency.num_rows]
        factors = EdgeFactors(keys, queries, queries, math.log(self.settings.edge_scale))
        unused = NormalParameters(keys[..., 0], keys[..., 0])
        sample = self.backend_for(context).sample_edges(
            adjacency, factors, unused, 0, context.edge_noise(heads, self.heads)
        )
        return sample.weights.unflatten(1, (context.num_samples, len(heads)))


class PlainPrior(Bronx):
    """The prior is LogitNormal(0, 1), whatever the source."""

    def add_edge_modules(self, layer: Layer) -> None:
        super().add_edge_modules(layer)
        layer.prior = _Constant(self.heads, -math.log(self.settings.edge_scale))


class _Constant(nn.Module):
    def __init__(self, heads: int, log_scale: float) -> None:
        super().__init__()
        self._heads = heads
        self._log_scale = log_scale

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean = x.new_zeros(len(x), self._heads)
        return mean, mean + self._log_scale


class WeightUncertainty(MaximumLikelihood):
    """Certain edges, and a normal for each of the encoder's weights, under a unit prior (Blundell et al. 2015)."""

    stochastic = True
    may_encode_late = False  # Each sample's weights are applied to the features before they diffuse.

    def __init__(self, features: int, classes: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(features, classes, settings)
        self._match_encoder()

    def _match_encoder(self) -> None:
        encoder = self.encoder
        if isinstance(encoder, TableEncoder) and len(encoder.amounts):
            self._uncertain = "bins.slopes"
        else:
            self._uncertain = "weight" if encoder.weight is not None else "label_weight"
        self.log_scale = nn.Parameter(torch.full_like(encoder.get_parameter(self._uncertain), -3.0))

    def adapt_to(self, schema: Schema) -> None:
        super().adapt_to(schema)
        self._match_encoder()

    def edge_parameters(self) -> Iterator[nn.Parameter]:
        yield from super().edge_parameters()
        yield self.log_scale

    def run(self, context: ForwardContext) -> Activations:
        mean = self.encoder.get_parameter(self._uncertain)
        kl = normal_kl(mean, self.log_scale, *mean.new_zeros(2)).sum()
        return super().run(context)._replace(kl=context.share * kl)

    def start(self, encoded: Tensor, context: ForwardContext) -> Tensor:
        """Encode again for each sample, with that sample's weights."""
        mean = self.encoder.get_parameter(self._uncertain)
        rows = torch.arange(mean.numel() // self.width, device=self.device)
        standard = context.noise.normal("weights", rows, range(context.num_samples * self.width))
        drawn = [mean + self.log_scale.exp() * each.view_as(mean) for each in standard.split(self.width, dim=1)]

        def encode(nodes: Nodes) -> Tensor:
            arguments = (nodes, context.dropout, context.task, context.fold)
            states = [torch.func.functional_call(self.encoder, {self._uncertain: each}, arguments) for each in drawn]
            return torch.stack(states, dim=1)

        return context.executor.by_rows(encode, context.graph.nodes)
