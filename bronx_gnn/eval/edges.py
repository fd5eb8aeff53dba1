"""What the posterior says of each edge."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from bronx_gnn.diffusion.halo import HaloExchange
from bronx_gnn.diffusion.reference import normal_kl
from bronx_gnn.eval.predictive import HeadBlock, blocks_of_heads, encode
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.model.network import Bronx

_VALUES_AT_ONCE = 1 << 13


class EdgeSummary(NamedTuple):
    mean: Float[Tensor, " edges"]
    spread: Float[Tensor, " edges"]
    """The mean and the standard deviation of the weight `sigmoid(z)`, each averaged over heads."""
    kl: Float[Tensor, " edges"]
    """Summed over heads."""


@torch.no_grad()
def summarise_edges(network: Bronx, graph: LocalGraph, halo: HaloExchange | None) -> EdgeSummary:
    """In the order of the graph's edges, on the host. A collective call."""
    edges, encoded = graph.edges.to(network.device), encode(network, graph)
    prior = network.edge_prior(network.normalise(encoded).to(network.device), halo)
    totals = torch.zeros(3, edges.adjacency.num_edges)
    for heads in blocks_of_heads(network, edges, halo)[0]:
        block, step = HeadBlock(network, encoded, edges, halo, heads), max(1, _VALUES_AT_ONCE // len(heads))
        for start in range(0, totals.shape[1], step):
            some = slice(start, start + step)
            posterior = block.mean[some], block.log_scale[some]
            of_sources = (each[edges.adjacency.columns[some], heads.start : heads.stop] for each in prior)
            mean, spread = logit_normal_moments(*posterior)
            each_head = torch.stack([mean / network.heads, spread / network.heads, normal_kl(*posterior, *of_sources)])
            totals[:, some] += each_head.sum(-1).cpu()
    return EdgeSummary(*totals)


def logit_normal_moments(mean: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor]:
    """They have no closed form. An even grid, unlike Gauss-Hermite's, stays accurate as the sigmoid nears a step."""
    grid = torch.linspace(-5, 5, 101, device=mean.device)
    mass = torch.softmax(-grid.square() / 2, dim=0)
    weights = torch.addcmul(mean.unsqueeze(-1), log_scale.exp().unsqueeze(-1), grid).sigmoid_()
    first = weights @ mass
    return first, (weights.sub_(first.unsqueeze(-1)).square_() @ mass).sqrt()
