"""BRONX as a plain `nn.Module`. The trainer and the predictive call the same steps that `forward` does."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.config import resolve
from bronx_gnn.diffusion.backends import Backend, choose_backend
from bronx_gnn.diffusion.halo import HaloExchange, with_halo
from bronx_gnn.diffusion.noise import Noise
from bronx_gnn.diffusion.solvers import Diffusion
from bronx_gnn.graph.local import Edges, Nodes
from bronx_gnn.model.amortised import Posterior, Prior
from bronx_gnn.model.edges import Clamp, draw_logits, weights_of
from bronx_gnn.model.encoder import Encoder
from bronx_gnn.model.inputs import edges_from_tensors, nodes_from_tensors

LOG_SCALE_RANGE = (-6.0, 4.0)


class Output(NamedTuple):
    logits: Float[Tensor, "nodes samples classes"]
    kl: Float[Tensor, ""]
    """Of the edge posterior from its prior, summed over edges and heads."""


class Bronx(nn.Module):
    """A Bayesian graph network: features diffuse over samples of learned, uncertain edge weights.

    `prior` and `posterior` may be replaced by modules that give tensors of the same shapes, as `docs/python.md` shows.

    Args:
        features: The number of features that a node has.
        classes: The number of outputs for each node.
        settings: Keys such as `model.width` and `diffusion.time`, with their values.
    """

    def __init__(self, features: int, classes: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        everything = resolve.build(settings or {})
        self.settings, self._of_diffusion = (model := everything.model), everything.diffusion
        self.backend_name: str = everything.diffusion.backend
        self.width, self.heads, self.channels = model.width, model.heads, model.width // model.heads

        label_share = 0.0 if everything.data.label_input == "auto" else everything.data.label_input
        self.encoder = Encoder(features, classes, model.width, model.input_dropout, label_share)
        self.posterior: nn.Module = Posterior(model.width, model.heads, model.edge_channels)
        self.prior: nn.Module = Prior(model.width, model.heads)
        hidden = [nn.LayerNorm(model.width), nn.Linear(model.width, model.width)] if model.readout == "mlp" else []
        self.hidden = nn.Sequential(*hidden)
        self.output = nn.Linear(model.width, classes)

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None, samples: int = 4) -> Output:
        """Each call draws fresh samples, from torch's generator. Dropout is on in training mode.

        Args:
            x: `[nodes, features]`, dense or sparse.
            edge_index: `[2, edges]`, sources and then destinations. Every node is given one self-loop.
            edge_weight: `[edges]`, positive.
            samples: How many samples of the edge weights to diffuse over.
        """
        nodes, edges = nodes_from_tensors(x), edges_from_tensors(edge_index, edge_weight, x.shape[0])
        noise = Noise(int(torch.randint(2**62, (), device="cpu")), 0)
        dropout = noise if self.training else None
        encoded = self.encoder(nodes, dropout)
        normalised = self.normalise(encoded)
        posterior = self.edge_posterior(self.posterior(normalised), edges, None)
        logits = draw_logits(edges.keys, *posterior, noise, range(samples * self.heads))
        state = self.diffuse(logits, self.start(encoded, nodes, samples, dropout), edges, None)
        kl = self.backend.edge_kl(edges.adjacency, *posterior, *self.edge_prior(normalised, None))
        return Output(self.read_out(state, nodes.ids, dropout), kl)

    @property
    def device(self) -> torch.device:
        return self.output.weight.device

    @property
    def backend(self) -> Backend:
        return choose_backend(self.backend_name, self.device)

    def edge_parameters(self) -> Iterator[nn.Parameter]:
        yield from self.posterior.parameters()
        yield from self.prior.parameters()

    def normalise(self, encoded: Float[Tensor, "nodes width"]) -> Float[Tensor, "nodes width"]:
        """Each node by itself, since statistics over nodes would tie the result to the cut."""
        return nn.functional.layer_norm(encoded, encoded.shape[1:])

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

    def start(
        self, encoded: Float[Tensor, "nodes width"], nodes: Nodes, samples: int, noise: Noise | None
    ) -> Float[Tensor, "nodes samples_or_1 heads channels"]:
        start = encoded.unflatten(1, (1, self.heads, self.channels))
        if noise is not None and (rate := self.settings.node_dropout):
            return start * noise.dropout("node_dropout", nodes.ids, samples, rate)[..., None, None]
        return start

    def diffuse(
        self,
        logits: Float[Tensor, "edges samples heads"],
        start: Float[Tensor, "nodes samples_or_1 heads channels"],
        edges: Edges,
        halo: HaloExchange | None,
    ) -> Float[Tensor, "nodes samples heads channels"]:
        """One sample of the weights serves the whole diffusion, as the paper's Theorem 1 needs."""
        weights, chosen = weights_of(logits.flatten(1)), self._of_diffusion
        if edges.weights is not None:
            weights = weights * edges.weights.unsqueeze(1)
        lanes = start.expand(-1, logits.shape[1], -1, -1).flatten(1, 2)
        diffusion = Diffusion(self.backend, chosen.time, chosen.source, chosen.tolerance, chosen.solver)
        return diffusion(edges.adjacency, weights, lanes, halo).unflatten(1, logits.shape[1:])

    def read_out(
        self, state: Float[Tensor, "nodes samples heads channels"], ids: Tensor, noise: Noise | None = None
    ) -> Float[Tensor, "nodes samples classes"]:
        # The source term makes the state grow by this much.
        hidden = self.hidden(state.flatten(2) / (1 + self._of_diffusion.source * self._of_diffusion.time)).relu()
        if noise is not None and (rate := self.settings.output_dropout):
            hidden = hidden * noise.dropout("output_dropout", ids, math.prod(hidden.shape[1:]), rate).view(hidden.shape)
        return self.output(hidden)

    def _log_scale(self, relative: Tensor) -> Tensor:
        return Clamp.apply(relative, math.log(self.settings.edge_scale), *LOG_SCALE_RANGE)
