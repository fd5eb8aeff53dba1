"""BRONX with one ingredient taken out, as in section 5 of the paper, and the diffusion of Chamberlain et al."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from bronx_gnn.diffusion.halo import with_halo
from bronx_gnn.diffusion.reference import normal_kl
from bronx_gnn.model.amortised import Posterior
from bronx_gnn.model.base import Output, Pass
from bronx_gnn.model.edges import weights_of
from bronx_gnn.model.network import Bronx, Diffuser


class MaximumLikelihood(Diffuser):
    """Every edge has its mean weight and no other."""

    def add_edge_modules(self) -> None:
        self.attention = Posterior(self.width, self.heads, self.settings.edge_channels, queries=1)

    def edge_parameters(self) -> Iterator[nn.Parameter]:
        return self.attention.parameters()

    def run(self, step: Pass) -> Output:
        encoded = self.encoder(step.graph.nodes, step.dropout)
        return Output(self.logits_under(self.edge_weights(encoded, step), encoded, step), encoded.new_zeros(()))

    def edge_weights(self, encoded: Tensor, step: Pass) -> Tensor:
        keys, queries = self.attention(self.normalise(encoded))
        scores = self.backend.edge_scores(step.graph.edges.adjacency, with_halo(keys, step.halo), queries)
        return self.squash(scores).unsqueeze(1)

    def squash(self, scores: Tensor) -> Tensor:
        return weights_of(scores)


class GraphNeuralDiffusion(MaximumLikelihood):
    """GRAND-l (Chamberlain et al. 2021): scaled dot-product attention, held fixed through the diffusion."""

    def squash(self, scores: Tensor) -> Tensor:
        return (scores / math.sqrt(self.settings.edge_channels)).clamp(-30, 30).exp()


class PriorAlone(Diffuser):
    """Frozen noise: every edge's logit is a normal with mean 0 and the spread `model.edge_scale`."""

    stochastic = True

    def run(self, step: Pass) -> Output:
        encoded, keys = self.encoder(step.graph.nodes, step.dropout), step.graph.edges.keys
        standard = step.noise.normal("edges", keys, range(step.samples * self.heads)).unflatten(1, (step.samples, -1))
        return Output(
            self.logits_under(weights_of(self.settings.edge_scale * standard), encoded, step), encoded.new_zeros(())
        )


class PlainPrior(Bronx):
    """The prior is LogitNormal(0, 1), whatever the source."""

    def add_edge_modules(self) -> None:
        super().add_edge_modules()
        self.prior = _Constant(self.heads, -math.log(self.settings.edge_scale))


class _Constant(nn.Module):
    def __init__(self, heads: int, log_scale: float) -> None:
        super().__init__()
        self._heads, self._log_scale = heads, log_scale

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean = x.new_zeros(len(x), self._heads)
        return mean, mean + self._log_scale


class WeightUncertainty(MaximumLikelihood):
    """Certain edges, and a normal for each of the encoder's weights, under a unit prior (Blundell et al. 2015)."""

    stochastic = True

    def add_edge_modules(self) -> None:
        super().add_edge_modules()
        self._uncertain = "weight" if self.encoder.weight is not None else "label_weight"
        self.log_scale = nn.Parameter(torch.full_like(self.encoder.get_parameter(self._uncertain), -3.0))

    def edge_parameters(self) -> Iterator[nn.Parameter]:
        yield from super().edge_parameters()
        yield self.log_scale

    def run(self, step: Pass) -> Output:
        mean, nodes, edges = self.encoder.get_parameter(self._uncertain), step.graph.nodes, step.graph.edges
        rows = torch.arange(len(mean), device=self.device)
        standard = step.noise.normal("weights", rows, range(step.samples * self.width)).unflatten(1, (step.samples, -1))
        drawn = ({self._uncertain: mean + self.log_scale.exp() * each} for each in standard.unbind(1))
        encoded = [torch.func.functional_call(self.encoder, weights, (nodes, step.dropout)) for weights in drawn]
        start = torch.stack(encoded, dim=1).unflatten(2, (self.heads, self.channels))
        weights = torch.cat([self.edge_weights(each, step) for each in encoded], dim=1)
        state = self.diffuse(weights, self.drop_nodes(start, nodes.ids, step.samples, step.dropout), edges, step.halo)
        kl = normal_kl(mean, self.log_scale, *mean.new_zeros(2)).sum()
        return Output(self.read_out(state, nodes.ids, step.dropout), step.share * kl)
