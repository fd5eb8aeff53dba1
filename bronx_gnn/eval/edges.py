"""What the posterior says of each edge."""

from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from bronx_gnn.eval.predictive import evaluation_passes
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.halo import Halo
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.kernels.reference import normal_kl
from bronx_gnn.model.base import Model
from bronx_gnn.model.edge_posterior import EdgeSite
from bronx_gnn.tasks.base import Task

_VALUES_AT_ONCE = 1 << 13


class EdgeSummary(NamedTuple):
    mean: Float[Tensor, " edges"]
    spread: Float[Tensor, " edges"]
    """The mean and the standard deviation of the weight `sigmoid(z)`, each averaged over heads and blocks."""
    kl: Float[Tensor, " edges"]
    """Summed over heads and blocks."""


@torch.no_grad()
def summarise_edges(
    network: Model, task: Task, graph: LocalGraph, halo: Halo | None, seed: int, samples: int
) -> EdgeSummary | None:
    """Summarise each edge but the self-loops, on the host. Give None if the model samples no edges.

    A later block's posterior depends on the earlier ones' samples, so it is averaged over those. A collective call.
    """
    if network.settings.blocks < 2:
        samples = 1
    between = graph.edges.adjacency.num_edges - len(graph.nodes)
    is_on_disk = isinstance(graph.edges, on_disk.MappedEdges)
    totals = on_disk.empty((between, 3), torch.float32) if is_on_disk else torch.zeros(between, 3)
    lanes = 0

    def summarise_and_draw(site: EdgeSite) -> Tensor:
        nonlocal lanes
        _, passing, heads = site.posterior.event_shape
        lanes += passing * heads
        _add_site(site, totals, passing)
        return site.posterior.sample()

    passes = evaluation_passes(network, task, graph, halo, seed, samples)
    for member, context in passes:
        member.run(replace(context, sample_edges=summarise_and_draw))
    samples = sum(each.context.num_samples for each in passes)
    if not lanes:
        return None
    for edges in on_disk.chunks(totals):
        totals[edges] /= torch.tensor([lanes, lanes, samples])
    return EdgeSummary(*totals.unbind(1))


def _add_site(site: EdgeSite, totals: Float[Tensor, "between 3"], times: int) -> None:
    """Add each edge's mean, spread and KL, summed over the site's heads and averaged over its samples."""
    adjacency = site.posterior.graph.edges.adjacency
    step = max(1, _VALUES_AT_ONCE // site.posterior.factors.keys.shape[1])
    for rows, edges, own in adjacency.chunks():
        values = torch.empty(own.num_edges, 3)
        for start in range(0, own.num_edges, step):
            some = slice(edges.start + start, min(edges.start + start + step, edges.stop))
            posterior = site.posterior.of_edges(some)
            kl = normal_kl(*posterior, *site.prior.of_edges(some))
            values[start : start + step] = torch.stack([*logit_normal_moments(*posterior), kl], dim=1).mean(2).sum(2)
        if adjacency.num_edges > len(totals):
            values = values[(own.columns != own.rows + rows.start).cpu()]
            edges = slice(edges.start - rows.start, edges.stop - rows.stop)
        totals[edges].add_(values, alpha=times)


def logit_normal_moments(mean: Tensor, log_scale: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of the sigmoid of a normal, which have no closed form.

    An even grid, unlike Gauss-Hermite's, stays accurate as the sigmoid nears a step.
    """
    grid = torch.linspace(-5, 5, 101, device=mean.device)
    mass = torch.softmax(-grid.square() / 2, dim=0)
    weights = torch.addcmul(mean.unsqueeze(-1), log_scale.exp().unsqueeze(-1), grid).sigmoid_()
    first = weights @ mass
    return first, (weights.sub_(first.unsqueeze(-1)).square_() @ mass).sqrt()
