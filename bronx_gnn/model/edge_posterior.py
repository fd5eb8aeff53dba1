"""The posterior and the prior of the edge weights: the modules that give their parameters, and the distributions.

The modules see one node at a time, so a worker needs no more than its own rows. The kernels pair nodes along edges.
All of a graph's edges, samples and heads are one event of a distribution. Plain sites would draw from a
generator, and keep some twenty tensors of edges × heads for the backward pass.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Float
from pyro.distributions import TorchDistribution
from torch import Tensor, nn
from torch.distributions import Normal, SigmoidTransform, TransformedDistribution, constraints, register_kl

from bronx_gnn.graph.indexing import take
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.kernels.backends import Backend
from bronx_gnn.kernels.reference import EdgeFactors, EdgeNoise, EdgeSample, NormalParameters


def _small(*shape: int) -> nn.Parameter:
    # Random, since the paper's constant start keeps all units the same for good.
    return nn.Parameter(0.1 / math.sqrt(shape[-1]) * torch.randn(shape))


class Posterior(nn.Module):
    """Equation 27: a key, a query for the mean, and a query for the log scale, each `[nodes, heads, channels]`.

    The edge u→v has the mean `key[u] · mean_query[v]`, and likewise a log scale, relative to `model.edge_scale`.
    """

    def __init__(self, width: int, heads: int, channels: int, queries: int = 2) -> None:
        super().__init__()
        self.weight = _small(1 + queries, heads, channels, width)

    def forward(self, x: Float[Tensor, "nodes width"]) -> tuple[Tensor, ...]:
        return (x @ self.weight.flatten(0, 2).T).unflatten(1, self.weight.shape[:3]).unbind(1)


class Prior(nn.Module):
    """Equation 28: the mean and the relative log scale of the logits of a node's outgoing edges, `[nodes, heads]`."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.weight = _small(2 * heads, width)
        self.bias = nn.Parameter(torch.zeros(2 * heads))

    def forward(self, x: Float[Tensor, "nodes width"]) -> tuple[Tensor, ...]:
        return nn.functional.linear(x, self.weight, self.bias).chunk(2, dim=1)


class _EdgeLogitNormal(TorchDistribution):
    """A logit-normal for each edge and head. Densities cover the graph's own edges, and average over samples.

    Parameters have a lane for each head where all samples share them, and otherwise one for each sample and head.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012 (torch's own convention)
    support = constraints.independent(constraints.unit_interval, 3)

    def __init__(self, graph: LocalGraph, samples: int, heads: int) -> None:
        self.graph = graph
        self.heads = heads
        super().__init__(event_shape=torch.Size([graph.edges.adjacency.num_edges, samples, heads]), validate_args=False)

    def of_edges(self, edges: slice) -> NormalParameters:
        """Give the parameters of some edges, each `[edges, samples or 1, heads]`."""
        return NormalParameters(*(each.unflatten(1, (-1, self.heads)) for each in self._by_lane(edges)))

    def _by_lane(self, edges: slice) -> Iterator[Tensor]:
        raise NotImplementedError

    def log_prob(self, value: Float[Tensor, "edges samples heads"]) -> Tensor:
        owned = slice(self.graph.num_owned_edges)
        mean, log_scale = self.of_edges(owned)
        logit_normal = TransformedDistribution(Normal(mean, log_scale.exp()), SigmoidTransform(), validate_args=False)
        return logit_normal.log_prob(value[owned]).sum() / value.shape[1]


class EdgePrior(_EdgeLogitNormal):
    """Equation 28. Its parameters have a row for each node, and an edge takes those of its source."""

    def __init__(
        self, graph: LocalGraph, samples: int, heads: int, parameters: NormalParameters, offsets: Tensor | None = None
    ) -> None:
        super().__init__(graph, samples, heads)
        self.parameters = parameters
        self._offsets = offsets

    def _by_lane(self, edges: slice) -> Iterator[Tensor]:
        sources = self.graph.edges.adjacency.columns[edges]
        mean, log_scale = (take(each, sources) for each in self.parameters)
        return iter((mean if self._offsets is None else mean + self._offsets[edges], log_scale))


class EdgePosterior(_EdgeLogitNormal):
    """Equation 27. Its sample is fixed by `noise`. It knows its prior, since one kernel gives the sample and the KL."""

    has_rsample = True

    def __init__(self, factors: EdgeFactors, prior: EdgePrior, noise: EdgeNoise, backend: Backend) -> None:
        super().__init__(prior.graph, *prior.event_shape[1:])
        self.factors = factors
        self.prior = prior
        self._noise = noise
        self._backend = backend

    def rsample(self, sample_shape: Sequence[int] = ()) -> Float[Tensor, "edges samples heads"]:
        return self._drawn.weights.view(*sample_shape, *self.event_shape)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Float[Tensor, "edges samples heads"]:
        """The same sample, without the work of the KL."""
        return self._draw(counted=0).weights.view(*sample_shape, *self.event_shape)

    @cached_property
    def kl(self) -> Float[Tensor, ""]:
        """The normals' KL, in closed form. The sigmoid is one-to-one, so it is also that of the logit-normals."""
        samples = self.factors.keys.shape[1] // self.heads
        return self._drawn.kl * (self.graph.kl_scale / samples)

    def means(self) -> Float[Tensor, "edges lanes"]:
        """Give the means of the logits."""
        factors = self.factors
        scores = self._backend.edge_scores(self.graph.edges.adjacency, factors.keys, factors.mean_queries)
        return scores if factors.offsets is None else scores + factors.offsets.posterior

    @cached_property
    def _drawn(self) -> EdgeSample:
        return self._draw(self.graph.num_owned_edges)

    def _draw(self, counted: int) -> EdgeSample:
        adjacency = self.graph.edges.adjacency
        return self._backend.sample_edges(adjacency, self.factors, self.prior.parameters, counted, self._noise)

    @cached_property
    def _normals(self) -> NormalParameters:
        return self._backend.edge_normals(self.graph.edges.adjacency, self.factors)

    def _by_lane(self, edges: slice) -> Iterator[Tensor]:
        return (each[edges] for each in self._normals)


class EdgeSite(NamedTuple):
    """A place in the forward pass where edge weights are sampled."""

    name: str
    posterior: EdgePosterior
    prior: EdgePrior


@register_kl(EdgePosterior, EdgePrior)
def _kl(posterior: EdgePosterior, prior: EdgePrior) -> Tensor:
    assert prior is posterior.prior
    return posterior.kl
