"""The paper's posterior and prior, as functions of a node's encoded features. Any module of the same shape may serve.

They see one node at a time, so a worker needs no more than its own rows. The kernels then pair nodes along edges.
"""

import math

import torch
from jaxtyping import Float
from torch import Tensor, nn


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
        return tuple((x @ weight.flatten(0, 1).T).unflatten(1, weight.shape[:2]) for weight in self.weight)


class Prior(nn.Module):
    """Equation 28: the mean and the relative log scale of the logits of a node's outgoing edges, `[nodes, heads]`."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.weight, self.bias = _small(2 * heads, width), nn.Parameter(torch.zeros(2 * heads))

    def forward(self, x: Float[Tensor, "nodes width"]) -> tuple[Tensor, ...]:
        return nn.functional.linear(x, self.weight, self.bias).chunk(2, dim=1)
