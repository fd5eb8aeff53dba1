"""Batch norm whose batch is the whole graph, on any number of workers."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.config.schema import Settings
from bronx_gnn.graph.halo import mean_over_workers
from bronx_gnn.model.context import ForwardContext

_LEAST_VARIANCE = 1e-5
_LEAST_NEWEST = 0.3
"""The least weight of a step in carried statistics. Its parts are few, and older steps had other weights."""


class BatchNorm(nn.Module):
    """Batch norm that keeps the last training step's statistics, so that no prediction depends on unconnected nodes."""

    mean: Float[Tensor, " width"]
    variance: Float[Tensor, " width"]

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def forward(self, state: Float[Tensor, "nodes samples width"]) -> Tensor:
        return self._normalise(state - self.mean, self.variance)

    def fit_and_apply(self, state: Float[Tensor, "owned samples width"], context: ForwardContext) -> Tensor:
        """Normalise by this training step's statistics, and keep them. A collective call."""
        rows = state.shape[:2].numel()
        mean = mean_over_workers(state.sum((0, 1)), rows, context.halo)
        centred = state - mean
        variance = mean_over_workers(centred.square().sum((0, 1)), rows, context.halo)
        self.mean.copy_(mean.detach())
        self.variance.copy_(variance.detach())
        return self._normalise(centred, variance)

    def end_step(self, number: int, share: float, add_up: Callable[[Tensor], Tensor]) -> None:
        """End a step that has seen this share of the graph. `add_up` sums over workers."""

    def _normalise(self, centred: Tensor, variance: Tensor) -> Tensor:
        return torch.addcmul(self.bias, centred, self.weight * (variance + _LEAST_VARIANCE).rsqrt())


class CarriedBatchNorm(BatchNorm):
    """Batch norm for sampled halos, which takes its statistics from the steps before.

    A part's own would take out just what tells its community from the others, and a step's parts come one after
    another, on several workers, so none of them can wait for the sums of the rest. The gradient does go through the
    part's own mean and spread (batch renormalisation, Ioffe 2017). Without that, training spends its steps on shifts
    and scales that the next statistics undo.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self._sums: list[Tensor] = []

    def fit_and_apply(self, state: Float[Tensor, "nodes samples width"], context: ForwardContext) -> Tensor:
        rows = max(1, state.shape[:2].numel())
        centred = state - state.sum((0, 1)) / rows
        spread = (centred.square().sum((0, 1)) / rows + _LEAST_VARIANCE).sqrt()
        with torch.no_grad():
            carried = state - self.mean
            owned = context.graph.owned_rows(carried).flatten(0, 1)
            counts = torch.full_like(self.mean, len(owned))
            self._sums.append(torch.stack([owned.sum(0), owned.square().sum(0), counts]))
            scale = (self.variance + _LEAST_VARIANCE).rsqrt()
            correction = scale * spread
            shift = scale * carried.sum((0, 1)) / rows
        return torch.addcmul(self.bias + self.weight * shift, centred, self.weight * correction / spread)

    def end_step(self, number: int, share: float, add_up: Callable[[Tensor], Tensor]) -> None:
        sums, squares, counts = add_up(torch.stack(self._sums).sum(0))
        self._sums.clear()
        newest = max(share, _LEAST_NEWEST, 1 / (number + 1))
        shift = newest * sums / counts
        self.mean += shift
        self.variance.lerp_(squares / counts, newest).sub_(shift.square()).clamp_min_(0)


def batch_norm_for(settings: Settings) -> type[BatchNorm]:
    return CarriedBatchNorm if settings.halo.mode == "sampled" else BatchNorm
