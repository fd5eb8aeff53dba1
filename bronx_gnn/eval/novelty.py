"""How unlike the training nodes a node's surroundings are, by a measure in which the network has no part.

A network is trained to be sure, and the consistency term makes it sure of unlabelled nodes too, whatever their class.
So this goes by the features' principal components, diffused over the graph, and is fitted in closed form.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.columns.components import principal_components, sample_size, tamed, times
from bronx_gnn.diffusion.solvers import Diffusion
from bronx_gnn.distributed.world import World
from bronx_gnn.eval.by_key import sample_of, share_by_key
from bronx_gnn.eval.predictive import executor_for
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.features import Inputs
from bronx_gnn.graph.halo import Halo
from bronx_gnn.graph.local import LocalGraph, Nodes
from bronx_gnn.model.base import Model
from bronx_gnn.runs.checkpoint import Checkpoint
from bronx_gnn.tasks.base import Task
from bronx_gnn.tasks.calibration import concatenated

COMPONENTS = 64
_MOST_TRAINING_NODES = 20_000
_TIME = 3.0
_SOURCE = 0.5
_TOLERANCE = 1e-2
_RIDGE = 0.01


@dataclass(frozen=True)
class Novelty:
    """Words are judged by how well their direction matches a class, and numbers by their distance from the nearest.

    Methods that take a halo are collective calls.
    """

    basis: Float[Tensor, "features components"]
    centre: Float[Tensor, " components"]
    rarity: Float[Tensor, " features"] | None = None
    """Of each word, the inverse document frequency. Numbers have none."""
    probe: Float[Tensor, "components groups"] | None = None
    """For words of several classes, a ridge regression from a place to the classes."""
    whitening: Float[Tensor, "components components"] | None = None
    means: Float[Tensor, "groups components"] | None = None
    """Otherwise, the map under which the classes have unit spread, and their means after it."""

    @classmethod
    @torch.no_grad()
    def fit(
        cls,
        features: Inputs,
        network: Model,
        task: Task,
        graph: LocalGraph,
        halo: Halo | None,
        world: World,
        seen_in_training: int,
    ) -> tuple[Self, Float[Tensor, " nodes"]]:
        """Fit it, and score this graph. Training has seen the nodes whose indices are below `seen_in_training`."""
        nodes = graph.nodes
        everyone = nodes.ids < seen_in_training
        most = sample_size(features, world.count(everyone))
        chosen = share_by_key("novelty", nodes.keys, everyone, most, world)
        sample = sample_of(chosen.nonzero().squeeze(1), graph, world)
        sample = sample[sample.keys.argsort()]
        assert sample.features is not None
        basis, centre, rarity = principal_components(sample.features, COMPONENTS, is_words=features.is_bag_of_words)
        padding = (0, -len(centre) % 8)  # To a count that pieces divide.
        unfitted = cls(nn.functional.pad(basis, padding), nn.functional.pad(centre, padding), rarity)
        examples = graph.examples
        examples = examples[share_by_key("novelty", examples.keys, examples.trains, _MOST_TRAINING_NODES, world)]
        of_all = unfitted.places(network, graph, halo)
        local = (on_disk.take(of_all, examples.rows), task.groups(examples.labels))
        places, groups = (each.double() for each in concatenated(local, world))
        groups = groups[:, groups.any(0)]
        if unfitted.rarity is not None and groups.shape[1] > 1:
            fitted = replace(unfitted, probe=_ridge(places, groups).float())
        else:
            whitening, means = _whitened_means(places, groups)
            fitted = replace(unfitted, whitening=whitening.float(), means=means.float())
        return fitted, fitted.scores(network, graph, halo, of_all)

    @property
    def stored(self) -> Checkpoint:
        return Checkpoint({name: value for name, value in vars(self).items() if value is not None}, {})

    def places(self, network: Model, graph: LocalGraph, halo: Halo | None) -> Float[Tensor, "nodes components"]:
        """Give each node's principal components, diffused over the graph as the heads of a network are."""
        edges = graph.edges.to(network.device)
        executor = executor_for(network, graph, halo)
        at_once = math.gcd(len(self.centre), executor.heads * network.channels)
        diffusion = Diffusion(executor.backend(network.diffusion.backend, network.device), _TIME, _SOURCE, _TOLERANCE)
        weights = edges.by_chunks(lambda own: own.weigh(torch.ones_like(own.keys, dtype=torch.float32).unsqueeze(1)))

        places = executor.by_rows(self._project, graph.nodes)
        for some in places.split(at_once, dim=1):
            start = executor.on_device(some).unsqueeze(1)
            on_disk.copy(diffusion(edges.adjacency, weights, start, halo).squeeze(1), some)
        for rows in on_disk.chunks(places):
            own = places[rows]
            own /= 1 + _SOURCE * _TIME if self.rarity is None else own.norm(dim=1, keepdim=True).clamp_min(1e-12)
        return places

    def scores(self, network: Model, graph: LocalGraph, halo: Halo | None, places: Tensor | None = None) -> Tensor:
        """Score each node. Their `places` may be known already."""
        places = self.places(network, graph, halo) if places is None else places
        return on_disk.loaded(executor_for(network, graph, halo).by_rows(self._score, places))

    def _project(self, nodes: Nodes) -> Tensor:
        device = nodes.keys.device
        assert nodes.features is not None
        return times(tamed(nodes.features, self.rarity), self.basis.to(device)) - self.centre.to(device)

    def _score(self, places: Tensor) -> Tensor:
        if self.probe is not None:
            return -(places @ self.probe.to(places.device)).amax(1)
        assert self.whitening is not None
        assert self.means is not None
        white = (places @ self.whitening.to(places.device)).double()
        return torch.cdist(white, self.means.to(white.device).double()).amin(1).log1p().float()


def _ridge(places: Tensor, groups: Tensor) -> Tensor:
    gram = places.T @ places + _RIDGE * len(places) * torch.eye(places.shape[1])
    return torch.linalg.solve(gram, places.T @ groups)


def _whitened_means(places: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Give the whitening and the means for Mahalanobis' distance under a shared covariance (Lee et al. 2018)."""
    means = (groups / groups.sum(0)).T @ places
    residuals = places - (groups / groups.sum(1, keepdim=True)) @ means
    covariance = residuals.T @ residuals / len(places)
    # With few nodes for the components, it is mostly taken to be round.
    ridge = (_RIDGE + places.shape[1] / len(places)) * covariance.diagonal().mean() + 1e-6
    lower = torch.linalg.cholesky(covariance + ridge * torch.eye(len(covariance)))
    whitening = torch.linalg.inv(lower).T
    return whitening.contiguous(), means @ whitening
