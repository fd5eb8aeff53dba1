"""Batch norm whose batch is the whole graph, on any number of workers."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.graph.halo import Halo, mean_over_workers

_LEAST_VARIANCE = 1e-5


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

    def fit_and_apply(self, state: Float[Tensor, "owned samples width"], halo: Halo | None) -> Tensor:
        """Normalise by this training step's statistics, and keep them. A collective call."""
        rows = state.shape[:2].numel()
        mean = mean_over_workers(state.sum((0, 1)), rows, halo)
        centred = state - mean
        variance = mean_over_workers(centred.square().sum((0, 1)), rows, halo)
        self.mean.copy_(mean.detach())
        self.variance.copy_(variance.detach())
        return self._normalise(centred, variance)

    def _normalise(self, centred: Tensor, variance: Tensor) -> Tensor:
        return torch.addcmul(self.bias, centred, self.weight * (variance + _LEAST_VARIANCE).rsqrt())
