"""BRONX as a Pyro model and guide, and the loss that one graph adds to a step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro
import torch
from jaxtyping import Float
from pyro import poutine
from pyro.distributions import Categorical
from pyro.infer import TraceMeanField_ELBO
from torch import Tensor, nn

from bronx_gnn.config.schema import Train
from bronx_gnn.diffusion.halo import HaloExchange
from bronx_gnn.diffusion.noise import Noise
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.graph.split import NONE
from bronx_gnn.model.edges import EdgePosterior, EdgePrior
from bronx_gnn.model.network import Bronx


class Terms(NamedTuple):
    """One graph's share of each whole-graph term: sums over what it owns, divided by global counts.

    So shares add up, and unequal parts weigh what they should. A local mean would overweight parts with few labels.
    """

    loss: Tensor
    log_likelihood: Tensor
    kl: Tensor


@dataclass(frozen=True)
class _Step:
    graph: LocalGraph
    halo: HaloExchange | None
    noise: Noise
    encoded: Tensor
    normalised: Tensor


class Objective(nn.Module):
    def __init__(self, network: Bronx, settings: Train, global_nodes: int, global_train_nodes: int) -> None:
        super().__init__()
        self.network, self.settings = network, settings
        self.global_nodes, self.global_train_nodes = global_nodes, global_train_nodes
        # The labels that are not fed in stand for all of them.
        self._label_weight = 1 / (settings.samples * (1 - network.encoder.label_share))

    def forward(self, graph: LocalGraph, halo: HaloExchange | None, noise: Noise) -> Terms:
        encoded = self.network.encoder(graph.nodes, noise)
        elbo = _Elbo()
        step = _Step(graph, halo, noise, encoded, self.network.normalise(encoded))
        with pyro.validation_enabled(False):  # Its checks read the densities that `_Elbo` leaves out.
            loss = elbo.differentiable_loss(self.model, self.guide, step)
        log_likelihood = self._label_weight * elbo.model_trace.nodes["labels"]["unscaled_log_prob"].detach()
        kl = elbo.guide_trace.nodes["edge_logits"]["fn"].kl
        return Terms(*(term / self.global_train_nodes for term in (loss, log_likelihood, kl)))

    def guide(self, step: _Step) -> None:
        """It stops at the logits, so the diffusion runs once a step."""
        network = self.network
        mean, log_scale = network.posterior(network.project(step.normalised), step.graph.edges, step.halo)
        posterior = EdgePosterior(step.graph, self.settings.samples, mean, log_scale, step.noise, network.backend)
        with _weighted(self.settings.kl_weight):
            pyro.sample("edge_logits", posterior)

    def model(self, step: _Step) -> None:
        network, graph, owned = self.network, step.graph, slice(step.graph.num_owned)
        prior = EdgePrior(graph, self.settings.samples, *network.prior(step.normalised, step.halo))
        with _weighted(self.settings.kl_weight):
            edge_logits = pyro.sample("edge_logits", prior)

        state = network.diffuse(edge_logits, self._start(step), graph.edges, step.halo)
        logits = network.read_out(state[owned], graph.nodes.ids[owned], step.noise)

        hidden = network.encoder.shown_labels(graph.nodes, step.noise) == NONE
        labels = graph.nodes.train_labels.where(hidden, NONE)[owned, None]
        likelihood = Categorical(logits=logits, validate_args=False)
        # A mask and `to_event`, because a plate may not be empty and a worker may have no labels.
        with _weighted(self._label_weight):
            pyro.sample("labels", likelihood.mask(labels != NONE).to_event(2), obs=labels.clamp_min(0))
        if self.settings.consistency:
            weight = self.settings.consistency * self.global_train_nodes / self.global_nodes
            pyro.factor("consistency", -weight * self._inconsistency(likelihood.logits.exp()))

    def _start(self, step: _Step) -> Float[Tensor, "nodes samples_or_1 heads channels"]:
        start = step.encoded.unflatten(1, (1, self.network.heads, self.network.channels))
        if rate := self.network.settings.node_dropout:
            return (
                start
                * step.noise.dropout("node_dropout", step.graph.nodes.ids, self.settings.samples, rate)[..., None, None]
            )
        return start

    def _inconsistency(self, probabilities: Float[Tensor, "nodes samples classes"]) -> Tensor:
        mean = probabilities.detach().mean(1, keepdim=True)
        sharpened = (mean / mean.amax(-1, keepdim=True)).pow(1 / self.settings.consistency_temperature)
        return (probabilities - sharpened / sharpened.sum(-1, keepdim=True)).square().sum() / self.settings.samples


def _weighted(weight: float) -> Any:
    # Pyro refuses the number 0, and masking the site would cut it from the backward pass that other ranks wait for.
    return poutine.scale(scale=weight or torch.tensor(0.0))


class _Elbo(TraceMeanField_ELBO):
    """Pyro's own also works out the density of every edge's sample under both model and guide, and then takes the
    closed-form KL in their place. This one leaves those out, and keeps the traces for the caller to read."""

    def _get_trace(self, model: Any, guide: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self.guide_trace = poutine.trace(guide).get_trace(*args, **kwargs)
        self.model_trace = poutine.trace(poutine.replay(model, trace=self.guide_trace)).get_trace(*args, **kwargs)
        self.model_trace.compute_log_prob(lambda name, site: site["is_observed"])
        return self.model_trace, self.guide_trace
