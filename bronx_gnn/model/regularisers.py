"""The terms of the loss that need no label. They read the forward pass's output, and never run it again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bronx_gnn.config.schema import Train
from bronx_gnn.graph.halo import with_halo
from bronx_gnn.kernels.backends import Backend
from bronx_gnn.model.base import Activations
from bronx_gnn.model.context import ForwardContext
from bronx_gnn.model.edge_posterior import EdgeSite
from bronx_gnn.tasks.base import Task


class Totals(NamedTuple):
    """The counts of the whole graph."""

    nodes: int
    edges: int
    """Directed, with the self-loops."""
    train_nodes: int


@dataclass(frozen=True)
class Regularisers:
    task: Task
    settings: Train
    totals: Totals
    backend: Backend

    def __call__(
        self, activations: Activations, sites: Sequence[EdgeSite], context: ForwardContext
    ) -> dict[str, Tensor]:
        """This graph's share of each term. A term is a mean that is made to weigh as much as the labels' own."""
        means = {}
        if self.settings.consistency and context.wanted is None:
            means["consistency"] = self.settings.consistency * self._inconsistency(activations) / self.totals.nodes
        if self.settings.agreement and self.task.has_agreement and sites and activations.without_dropout:
            disagreement = self._disagreement(activations, sites, context)
            means["agreement"] = self.settings.agreement * disagreement / self.totals.edges
        warmth = min(1.0, (context.noise.step + 1) / (self.settings.warmup + 1))
        return {name: warmth * self.totals.train_nodes * mean for name, mean in means.items()}

    def _inconsistency(self, activations: Activations) -> Tensor:
        """How far each node's predictions lie from their own consensus, summed over nodes."""
        summaries = self.task.summary(activations.logits)
        consensus = self.task.consensus(summaries, self.settings.consistency_temperature)
        distance = (summaries - consensus).square().sum() / summaries.shape[1]
        if not self.settings.distillation or activations.without_edges is None:
            return distance
        alone = self.task.summary(activations.without_edges())
        return distance + self.settings.distillation * (alone - consensus).square().sum()

    def _disagreement(self, activations: Activations, sites: Sequence[EdgeSite], context: ForwardContext) -> Tensor:
        """The cross-entropy of each edge's typical weight against the chance that its two ends have the same class.

        A few labels say next to nothing of a single edge. The network's own predictions speak of them all.
        It is summed over edges, and averaged over heads and sites.
        """
        assert activations.without_dropout is not None
        graph = sites[0].posterior.graph
        owned = slice(graph.num_owned_edges)
        with torch.no_grad():
            summaries = self.task.summary(activations.without_dropout())
            beliefs = self.task.consensus(summaries, self.settings.consistency_temperature)
            beliefs = with_halo(beliefs, context.halo)
            same = self.backend.edge_scores(graph.edges.adjacency, beliefs, beliefs)[owned]

        def of_site(site: EdgeSite) -> Tensor:
            mean = site.posterior.means()[owned]
            total = nn.functional.binary_cross_entropy_with_logits(mean, same.expand_as(mean), reduction="sum")
            return total / mean.shape[1]

        return graph.kl_scale * torch.stack([of_site(site) for site in sites]).mean()
