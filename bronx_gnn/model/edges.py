"""The distributions of the edge logits. All of a graph's edges, samples and heads are one event.

Plain `Normal` sites would draw from a generator, and keep some twenty tensors of edges × heads for the backward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributions import Normal, constraints, register_kl

from bronx_gnn.diffusion.backends import Backend
from bronx_gnn.diffusion.noise import Noise
from bronx_gnn.graph.local import LocalGraph

_LEAST_WEIGHT = 1e-13
"""So that a node's sum of weights cannot underflow, however unlucky its sample."""


class _EdgeNormal(TorchDistribution):
    """A normal for each edge and head. Densities cover the edges that the graph owns, and average over samples."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012 (torch's own convention)
    support = constraints.independent(constraints.real, 3)

    def __init__(self, graph: LocalGraph, samples: int, mean: Tensor, log_scale: Tensor) -> None:
        self.graph, self.loc, self.log_scale = graph, mean, log_scale
        shape = torch.Size([graph.edges.adjacency.num_edges, samples, mean.shape[1]])
        super().__init__(event_shape=shape, validate_args=False)

    def for_each_edge(self, values: Tensor) -> Float[Tensor, "edges heads"]:
        return values

    def log_prob(self, value: Float[Tensor, "edges samples heads"]) -> Tensor:
        owned = slice(self.graph.num_owned_edges)
        mean, log_scale = (self.for_each_edge(values)[owned, None] for values in (self.loc, self.log_scale))
        return Normal(mean, log_scale.exp()).log_prob(value[owned]).sum() / value.shape[1]


class EdgePrior(_EdgeNormal):
    """Equation 28. Its parameters are `[nodes, heads]`, and an edge takes those of its source."""

    def for_each_edge(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.graph.edges.adjacency.columns)


class EdgePosterior(_EdgeNormal):
    """Equation 27. Its parameters are `[edges, heads]`, and its sample is fixed by `noise`."""

    has_rsample = True

    def __init__(
        self, graph: LocalGraph, samples: int, mean: Tensor, log_scale: Tensor, noise: Noise, backend: Backend
    ) -> None:
        super().__init__(graph, samples, mean, log_scale)
        self.noise, self.backend = noise, backend
        self.kl: Tensor | None = None
        """The last KL worked out, detached. Pyro gives back only the whole loss."""

    def rsample(self, sample_shape: torch.Size | tuple[int, ...] = ()) -> Float[Tensor, "edges samples heads"]:
        if sample_shape:
            raise NotImplementedError("The samples are an axis of the event.")
        _, samples, heads = self.event_shape
        return draw_logits(self.graph.edges.keys, self.loc, self.log_scale, self.noise, range(samples * heads))


def draw_logits(
    keys: Tensor, mean: Tensor, log_scale: Tensor, noise: Noise, lanes: range
) -> Float[Tensor, "edges samples heads"]:
    """Lane `s · all_heads + h` is sample `s` of head `h`, so a block of lanes gets the numbers that the whole would."""
    edges, heads = mean.shape
    standard = noise.normal("edges", keys, lanes).view(edges, len(lanes) // heads, heads).to(mean.dtype)
    return _Reparameterise.apply(mean, log_scale, standard)


def weights_of(logits: Tensor) -> Tensor:
    """It may overwrite `logits`."""
    if not logits.requires_grad:
        return logits.sigmoid_().clamp_min_(_LEAST_WEIGHT)
    weights = logits.sigmoid()
    # Behind autograd's back, which would keep another tensor of all the edges to undo it.
    weights.data.clamp_min_(_LEAST_WEIGHT)
    return weights


class _Reparameterise(torch.autograd.Function):
    """`mean + exp(log_scale) · standard`. It overwrites `standard`, and keeps one tensor where autograd keeps two."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor, log_scale: Tensor, standard: Tensor) -> Tensor:
        deviation = standard.mul_(log_scale.exp().unsqueeze(1))
        if not any(ctx.needs_input_grad):
            return deviation.add_(mean.unsqueeze(1))
        ctx.save_for_backward(deviation)
        return deviation + mean.unsqueeze(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        [deviation] = ctx.saved_tensors
        if grad.shape[1] == 1:
            return grad.squeeze(1), (grad * deviation).squeeze(1), None
        return grad.sum(1), (grad * deviation).sum(1), None


class Clamp(torch.autograd.Function):
    """`(values + shift).clamp(low, high)`. It keeps its result, which the KL keeps anyway, and not its input."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, shift: float, low: float, high: float) -> Tensor:
        result, ctx.range = (values + shift).clamp_(low, high), (low, high)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return torch.ops.aten.hardtanh_backward(grad, *ctx.saved_tensors, *ctx.range), None, None, None


@register_kl(EdgePosterior, EdgePrior)
def _kl(posterior: EdgePosterior, prior: EdgePrior) -> Tensor:
    """In closed form between the normals. The sigmoid is one-to-one, so it is also the KL of the logit-normals."""
    kl = owned_kl(
        posterior.backend, posterior.graph, (posterior.loc, posterior.log_scale), (prior.loc, prior.log_scale)
    )
    posterior.kl = kl.detach()
    return kl


def owned_kl(backend: Backend, graph: LocalGraph, posterior: Sequence[Tensor], prior: Sequence[Tensor]) -> Tensor:
    """Each is a mean and a log scale: the posterior's for each edge, and the prior's for each source."""
    if graph.num_owned_edges < len(posterior[0]):
        posterior = [values[: graph.num_owned_edges] for values in posterior]
    return graph.kl_scale * backend.edge_kl(graph.edges.adjacency, *posterior, *prior)
