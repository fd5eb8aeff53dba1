"""BRONX as a plain `nn.Module`. The Pyro program and the predictive call the same steps that `run` does."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.diffusion.halo import HaloExchange, with_halo
from bronx_gnn.diffusion.noise import Noise
from bronx_gnn.diffusion.solvers import Diffusion
from bronx_gnn.graph.local import Edges, Nodes
from bronx_gnn.model.amortised import Posterior, Prior
from bronx_gnn.model.base import Model, Output, Pass
from bronx_gnn.model.edges import Clamp, draw_logits, owned_kl, weights_of

LOG_SCALE_RANGE = (-6.0, 4.0)


class Diffuser(Model):
    """Encode, diffuse and read out. Subclasses say where the edges' weights come from."""

    def __init__(self, features: int, classes: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(features, classes, settings)
        self.add_edge_modules()
        hidden = [nn.LayerNorm(self.width), nn.Linear(self.width, self.width)] if self.settings.readout == "mlp" else []
        self.hidden = nn.Sequential(*hidden)
        self.output = nn.Linear(self.width, classes)

    def add_edge_modules(self) -> None:
        pass

    def normalise(self, encoded: Float[Tensor, "nodes width"]) -> Float[Tensor, "nodes width"]:
        """Each node by itself, since statistics over nodes would tie the result to the cut."""
        return nn.functional.layer_norm(encoded, encoded.shape[1:])

    def start(
        self, encoded: Float[Tensor, "nodes width"], nodes: Nodes, samples: int, noise: Noise | None
    ) -> Float[Tensor, "nodes samples_or_1 heads channels"]:
        return self.drop_nodes(encoded.unflatten(1, (1, self.heads, self.channels)), nodes.ids, samples, noise)

    def diffuse(
        self,
        weights: Float[Tensor, "edges samples heads"],
        start: Float[Tensor, "nodes samples_or_1 heads channels"],
        edges: Edges,
        halo: HaloExchange | None,
    ) -> Float[Tensor, "nodes samples heads channels"]:
        """One sample of the weights serves the whole diffusion, as the paper's Theorem 1 needs."""
        lanes, chosen = start.expand(-1, weights.shape[1], -1, -1).flatten(1, 2), self.diffusion
        diffusion = Diffusion(self.backend, chosen.time, chosen.source, chosen.tolerance, chosen.solver)
        flow = functools.partial(diffusion, edges.adjacency, edges.weigh(weights.flatten(1)), halo=halo)
        if chosen.symmetric:  # Any series in `D^½ P D^−½` is that series in `P`, with `D^±½` on the outside alone.
            root = edges.adjacency.offsets.diff().to(lanes.dtype).sqrt().view(-1, 1, 1)
            return (root * flow(lanes / root)).unflatten(1, weights.shape[1:])
        return flow(lanes).unflatten(1, weights.shape[1:])

    def read_out(
        self, state: Float[Tensor, "nodes samples heads channels"], ids: Tensor, noise: Noise | None = None
    ) -> Float[Tensor, "nodes samples classes"]:
        # The source term makes the state grow by this much.
        hidden = self.hidden(state.flatten(2) / (1 + self.diffusion.source * self.diffusion.time)).relu()
        return self.output(self.drop_units(hidden, ids, noise))

    def read_out_undiffused(self, encoded: Float[Tensor, "nodes width"]) -> Float[Tensor, "nodes 1 classes"]:
        """What each node would be taken for if it had no edge."""
        return self.output(self.hidden(encoded).relu()).unsqueeze(1)

    def logits_under(self, weights: Float[Tensor, "edges samples_or_1 heads"], encoded: Tensor, step: Pass) -> Tensor:
        start = self.start(encoded, step.graph.nodes, step.samples, step.dropout)
        state = self.diffuse(weights.expand(-1, step.samples, -1), start, step.graph.edges, step.halo)
        return self.read_out(state, step.graph.nodes.ids, step.dropout)


class Bronx(Diffuser):
    """A Bayesian graph network: features diffuse over samples of learned, uncertain edge weights.

    `prior` and `posterior` may be replaced by modules that give tensors of the same shapes, as `docs/python.md` shows.

    Args:
        features: The number of features that a node has.
        classes: The number of outputs for each node.
        settings: Keys such as `model.width` and `diffusion.time`, with their values.
    """

    stochastic = True

    def add_edge_modules(self) -> None:
        self.posterior: nn.Module = Posterior(self.width, self.heads, self.settings.edge_channels)
        self.prior: nn.Module = Prior(self.width, self.heads)

    def run(self, step: Pass) -> Output:
        graph, encoded = step.graph, self.encoder(step.graph.nodes, step.dropout)
        normalised = self.normalise(encoded)
        posterior = self.edge_posterior(self.posterior(normalised), graph.edges, step.halo)
        logits = draw_logits(graph.edges.keys, *posterior, step.noise, range(step.samples * self.heads))
        kl = owned_kl(self.backend, graph, posterior, self.edge_prior(normalised, step.halo))
        return Output(self.logits_under(weights_of(logits), encoded, step), kl)

    def edge_parameters(self) -> Iterator[nn.Parameter]:
        yield from self.posterior.parameters()
        yield from self.prior.parameters()

    def edge_posterior(
        self, of_nodes: Sequence[Tensor], edges: Edges, halo: HaloExchange | None
    ) -> tuple[Tensor, Tensor]:
        """The mean and log scale of each edge's logit, `[edges, heads]`, from what `posterior` gave."""
        keys, mean_queries, scale_queries = of_nodes
        keys = with_halo(keys, halo)
        mean = self.backend.edge_scores(edges.adjacency, keys, mean_queries)
        return mean, self._log_scale(self.backend.edge_scores(edges.adjacency, keys, scale_queries))

    def edge_prior(self, normalised: Float[Tensor, "nodes width"], halo: HaloExchange | None) -> tuple[Tensor, Tensor]:
        """The mean and log scale of the logits of the edges out of each node, `[nodes, heads]`."""
        mean, log_scale = with_halo(torch.stack(tuple(self.prior(normalised)), dim=1), halo).unbind(1)
        return mean, self._log_scale(log_scale)

    def _log_scale(self, relative: Tensor) -> Tensor:
        return Clamp.apply(relative, math.log(self.settings.edge_scale), *LOG_SCALE_RANGE)
