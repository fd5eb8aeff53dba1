"""The parts of BRONX that have weights, as plain functions of tensors. Training and prediction both use them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.config.schema import Settings
from bronx_gnn.diffusion.backends import Backend
from bronx_gnn.diffusion.halo import HaloExchange, with_halo
from bronx_gnn.diffusion.noise import Noise
from bronx_gnn.diffusion.solvers import Diffusion
from bronx_gnn.graph.local import Edges
from bronx_gnn.graph.vocabulary import Vocabulary
from bronx_gnn.model.encoder import Encoder

LOG_SCALE_RANGE = (-6.0, 4.0)
LOWEST_LOGIT = -30.0
"""Its weight is 1e-13, so a node's sum of weights cannot underflow however unlucky its sample."""


class Projections(NamedTuple):
    """`Wk x`, `Wμ x` and `Wσ x` of equation 27, each `[nodes, heads, edge_channels]`."""

    keys: Tensor
    mean_queries: Tensor
    scale_queries: Tensor


class Bronx(nn.Module):
    def __init__(self, settings: Settings, vocabulary: Vocabulary, backend: Backend) -> None:
        super().__init__()
        model, diffusion = settings.model, settings.diffusion
        self.settings, self.backend = model, backend
        self.heads, self.channels, self.classes = model.heads, model.width // model.heads, len(vocabulary.classes)
        self.diffusion = Diffusion(backend, diffusion.time, diffusion.source, diffusion.tolerance, diffusion.solver)

        features = vocabulary.features.width if vocabulary.features else 0
        label_share = float(settings.data.label_input)
        self.encoder = Encoder(features, self.classes, model.width, model.input_dropout, label_share)
        # Small and random. The paper starts them constant, which keeps all units the same for good.
        small = 0.1 / math.sqrt(model.width)
        self.posterior_weight = nn.Parameter(small * torch.randn(3, self.heads, model.edge_channels, model.width))
        self.prior_weight = nn.Parameter(small * torch.randn(2 * self.heads, model.width))
        self.prior_bias = nn.Parameter(torch.zeros(2 * self.heads))
        hidden = [nn.LayerNorm(model.width), nn.Linear(model.width, model.width)] if model.readout == "mlp" else []
        self.hidden = nn.Sequential(*hidden)
        self.output = nn.Linear(model.width, self.classes)

    def edge_parameters(self) -> Iterator[nn.Parameter]:
        yield from (self.posterior_weight, self.prior_weight, self.prior_bias)

    def normalise(self, encoded: Float[Tensor, "nodes width"]) -> Float[Tensor, "nodes width"]:
        """Each node by itself, since statistics over nodes would tie the result to the cut."""
        return nn.functional.layer_norm(encoded, encoded.shape[1:])

    def project(self, normalised: Float[Tensor, "nodes width"], heads: slice = slice(None)) -> Projections:
        weights = self.posterior_weight[:, heads]
        return Projections(
            *((normalised @ weight.flatten(0, 1).T).unflatten(1, weight.shape[:2]) for weight in weights)
        )

    def posterior(self, projections: Projections, edges: Edges, halo: HaloExchange | None) -> tuple[Tensor, Tensor]:
        """The mean and log scale of each edge's logit, `[edges, heads]`."""
        keys = with_halo(projections.keys, halo)
        mean = self.backend.edge_scores(edges.adjacency, keys, projections.mean_queries)
        return mean, self._log_scale(self.backend.edge_scores(edges.adjacency, keys, projections.scale_queries))

    def prior(self, normalised: Float[Tensor, "nodes width"], halo: HaloExchange | None) -> tuple[Tensor, Tensor]:
        """The mean and log scale of the logits of the edges out of each node, `[nodes, heads]`."""
        both = with_halo(nn.functional.linear(normalised, self.prior_weight, self.prior_bias), halo)
        return both[:, : self.heads], self._log_scale(both[:, self.heads :])

    def diffuse(
        self,
        logits: Float[Tensor, "edges samples heads"],
        start: Float[Tensor, "nodes samples_or_1 heads channels"],
        edges: Edges,
        halo: HaloExchange | None,
    ) -> Float[Tensor, "nodes samples heads channels"]:
        """One sample of the weights serves the whole diffusion, as the paper's Theorem 1 needs."""
        weights = logits.flatten(1).clamp_min(LOWEST_LOGIT).sigmoid_()
        if edges.weights is not None:
            weights = weights * edges.weights.unsqueeze(1)
        lanes = start.expand(-1, logits.shape[1], -1, -1).flatten(1, 2)
        return self.diffusion(edges.adjacency, weights, lanes, halo).unflatten(1, logits.shape[1:])

    def read_out(
        self, state: Float[Tensor, "nodes samples heads channels"], ids: Tensor, noise: Noise | None = None
    ) -> Float[Tensor, "nodes samples classes"]:
        # The source term makes the state grow by this much.
        hidden = self.hidden(state.flatten(2) / (1 + self.diffusion.source * self.diffusion.time)).relu()
        if noise is not None and (rate := self.settings.output_dropout):
            hidden = hidden * noise.dropout("output_dropout", ids, math.prod(hidden.shape[1:]), rate).view(hidden.shape)
        return self.output(hidden)

    def _log_scale(self, offset: Tensor) -> Tensor:
        return (offset + math.log(self.settings.edge_scale)).clamp(*LOG_SCALE_RANGE)
