"""BRONX: the diffusion's edge weights are samples of a learned posterior."""

import math

from torch import Tensor, nn

from bronx_gnn.graph.halo import with_halo
from bronx_gnn.kernels.reference import EdgeFactors, NormalParameters, absolute_log_scale
from bronx_gnn.model.context import ForwardContext
from bronx_gnn.model.diffuser import Diffuser
from bronx_gnn.model.edge_posterior import EdgePosterior, EdgePrior, EdgeSite, Posterior, Prior
from bronx_gnn.model.networks import Layer


class Bronx(Diffuser):
    """A Bayesian graph network: features diffuse over samples of learned, uncertain edge weights.

    `prior` and `posterior` may be replaced by modules that give tensors of the same shapes, as `docs/python.md` shows.

    Args:
        features: The number of features that a node has.
        classes: The number of outputs for each node.
        settings: Keys such as `model.width` and `diffusion.time`, with their values.
    """

    posterior: nn.Module
    prior: nn.Module
    stochastic = True
    learns_edges = True
    samples_in_lanes = True

    def add_edge_modules(self, layer: Layer) -> None:
        layer.posterior = Posterior(self.width, self.heads, self.settings.edge_channels)
        layer.prior = Prior(self.width, self.heads)

    def edge_weights(self, hidden: Tensor, heads: range, context: ForwardContext) -> Tensor:
        factors = self.edge_posterior(hidden, heads, context)
        offsets = self.edge_offsets(heads, hidden.shape[1], context)
        factors = factors._replace(offsets=offsets)
        of_sources = self.edge_prior(hidden, heads, context)
        prior = EdgePrior(
            context.graph, context.num_samples, len(heads), of_sources, offsets.prior if offsets else None
        )
        posterior = EdgePosterior(factors, prior, context.edge_noise(heads, self.heads), self.backend_for(context))
        return context.sample_edges(EdgeSite(context.named("edge_weights"), posterior, prior))

    def edge_posterior(self, hidden: Tensor, heads: range, context: ForwardContext) -> EdgeFactors:
        """The keys, the halo's too, and the queries that give the mean and the log scale of each edge's logit."""
        of_nodes = self.for_edges(self.layer_of(context).posterior, hidden, heads, context)
        keys, mean_queries, scale_queries = (each.flatten(1, 2).contiguous() for each in of_nodes)
        base = math.log(self.settings.edge_scale)
        return EdgeFactors(with_halo(keys, context.halo), mean_queries, scale_queries, base)

    def edge_prior(self, hidden: Tensor, heads: range, context: ForwardContext) -> NormalParameters:
        """The mean and the log scale of the logits of the edges out of each node, the halo's too."""
        of_nodes = self.for_edges(self.layer_of(context).prior, hidden, heads, context)
        mean, log_scale = (with_halo(each.flatten(1), context.halo) for each in of_nodes)
        return NormalParameters(mean, absolute_log_scale(log_scale, math.log(self.settings.edge_scale)))
