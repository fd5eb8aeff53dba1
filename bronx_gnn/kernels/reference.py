"""The `torch` backend: each operation as its formula, differentiated by autograd, on any device.

It makes tensors of edges × width, so it is for checking the other backends and for devices that they do not serve.
"""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.halo import Halo, with_halo
from bronx_gnn.graph.indexing import add_at, take
from bronx_gnn.noise.addressed import Noise

SMALLEST_TOTAL = 1e-30
"""The floor under a node's sum of weights, so that weights which underflow give zeros and not NaN."""

LEAST_WEIGHT = 1e-13
"""So that a node's sum of weights cannot underflow, however unlucky its sample."""

LOG_SCALE_RANGE = (-6.0, 4.0)

ONE_HOP = (0.0, 1.0)
"""The coefficients of a series that is a single product."""


class NormalParameters(NamedTuple):
    mean: Float[Tensor, "rows ..."]
    log_scale: Float[Tensor, "rows ..."]


class EdgeOffsets(NamedTuple):
    """What an edge's relation and attributes add to the mean of its logit."""

    posterior: Float[Tensor, "edges lanes"]
    prior: Float[Tensor, "edges lanes"]


class EdgeFactors(NamedTuple):
    """A normal for each edge and lane, told by its two ends.

    The edge u→v has the mean `keys[u] · mean_queries[v]`, and likewise a log scale, relative to `base_log_scale`.
    """

    keys: Float[Tensor, "columns lanes channels"]
    mean_queries: Float[Tensor, "rows lanes channels"]
    scale_queries: Float[Tensor, "rows lanes channels"]
    base_log_scale: float
    offsets: EdgeOffsets | None = None


class EdgeSample(NamedTuple):
    weights: Float[Tensor, "edges lanes"]
    kl: Float[Tensor, ""]


class EdgeNoise(NamedTuple):
    """The address of a standard normal number for each edge and lane."""

    noise: Noise
    purpose: str
    keys: Int64[Tensor, " edges"]
    lanes: range

    @property
    def stream(self) -> int:
        return self.noise.stream(self.purpose)

    def normal(self) -> Float[Tensor, "edges lanes"]:
        return self.noise.normal(self.purpose, self.keys, self.lanes)


class Reference:
    name: ClassVar[str] = "torch"

    def series(
        self,
        adjacency: Adjacency,
        weights: Float[Tensor, "edges lanes"],
        x: Float[Tensor, "rows lanes channels"],
        coefficients: Sequence[float],
        halo: Halo | None = None,
        sharing: int = 1,
        state_type: torch.dtype | None = None,
    ) -> Float[Tensor, "rows lanes channels"]:
        rows = adjacency.rows.long()
        columns = adjacency.columns.long()
        totals = add_at(weights.new_zeros(x.shape[:2]), rows, weights).clamp_min(SMALLEST_TOTAL)
        shares = (weights / take(totals, rows)).unsqueeze(-1)
        state = coefficients[-1] * x
        for coefficient in reversed(coefficients[:-1]):
            state = add_at(coefficient * x, rows, shares * take(with_halo(state, halo), columns))
        return state

    def edge_scores(
        self,
        adjacency: Adjacency,
        keys: Float[Tensor, "columns lanes channels"],
        queries: Float[Tensor, "rows lanes channels"],
    ) -> Float[Tensor, "edges lanes"]:
        return (take(keys, adjacency.columns) * take(queries, adjacency.rows)).sum(-1)

    def edge_normals(self, adjacency: Adjacency, factors: EdgeFactors) -> NormalParameters:
        """The mean and the log scale of each edge's logit."""
        mean = self.edge_scores(adjacency, factors.keys, factors.mean_queries)
        if factors.offsets is not None:
            mean = mean + factors.offsets.posterior
        log_scale = self.edge_scores(adjacency, factors.keys, factors.scale_queries)
        return NormalParameters(mean, absolute_log_scale(log_scale, factors.base_log_scale))

    def sample_edges(
        self, adjacency: Adjacency, posterior: EdgeFactors, prior: NormalParameters, counted: int, noise: EdgeNoise
    ) -> EdgeSample:
        mean, log_scale = self.edge_normals(adjacency, posterior)
        standard = noise.normal().to(mean.dtype).unflatten(1, (-1, mean.shape[1]))
        logits = mean.unsqueeze(1) + log_scale.exp().unsqueeze(1) * standard
        prior_mean, prior_log_scale = (take(each, adjacency.columns[:counted]) for each in prior)
        if posterior.offsets is not None:
            prior_mean = prior_mean + posterior.offsets.prior[:counted]
        kl = normal_kl(mean[:counted], log_scale[:counted], prior_mean, prior_log_scale)
        return EdgeSample(weights_of(logits).flatten(1), kl.sum())


def absolute_log_scale(relative: Tensor, base: float) -> Tensor:
    """A log scale that is relative to `base`, made absolute and held to a safe range."""
    return torch.nn.functional.hardtanh(relative + base, *LOG_SCALE_RANGE)


def normal_kl(mean: Tensor, log_scale: Tensor, prior_mean: Tensor, prior_log_scale: Tensor) -> Tensor:
    log_ratio = log_scale - prior_log_scale
    distance = (mean - prior_mean) * torch.exp(-prior_log_scale)
    return 0.5 * (torch.expm1(2 * log_ratio) + distance.square()) - log_ratio


def weights_of(logits: Tensor) -> Tensor:
    """The sigmoid of the logits, kept above zero. It may overwrite `logits`."""
    if not logits.requires_grad:
        return logits.sigmoid_().clamp_min_(LEAST_WEIGHT)
    weights = logits.sigmoid()
    # Behind autograd's back, which would keep another tensor of all the edges to undo it.
    weights.data.clamp_min_(LEAST_WEIGHT)
    return weights
