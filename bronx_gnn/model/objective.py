"""BRONX as a Pyro model and guide, and the loss that one graph adds to a step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.infer import TraceMeanField_ELBO
from torch import Tensor, nn

from bronx_gnn.config.schema import Train
from bronx_gnn.diffusion.halo import HaloExchange, with_halo
from bronx_gnn.diffusion.noise import Noise
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.graph.vocabulary import Vocabulary
from bronx_gnn.model.edges import EdgePosterior, EdgePrior
from bronx_gnn.model.likelihoods import likelihood_for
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
    posterior: tuple[Tensor, Tensor]
    """The mean and log scale of each edge's logit."""


class Objective(nn.Module):
    def __init__(
        self,
        network: Bronx,
        vocabulary: Vocabulary,
        settings: Train,
        global_nodes: int,
        global_edges: int,
        global_train_nodes: int,
    ) -> None:
        super().__init__()
        self.network, self.vocabulary, self.settings = network, vocabulary, settings
        self.likelihood = likelihood_for(vocabulary)
        self.global_nodes, self.global_edges, self.global_train_nodes = global_nodes, global_edges, global_train_nodes
        # The labels that are not fed in stand for all of them.
        self._label_weight = 1 / (settings.samples * (1 - network.encoder.label_share))
        weights = vocabulary.class_weights
        self._class_weights = None if weights is None else torch.tensor(weights, device=network.device)

    def forward(self, graph: LocalGraph, halo: HaloExchange | None, noise: Noise) -> Terms:
        encoded = self.network.encoder(graph.nodes, noise)
        elbo, normalised = _Elbo(), self.network.normalise(encoded)
        posterior = self.network.edge_posterior(self.network.posterior(normalised), graph.edges, halo)
        step = _Step(graph, halo, noise, encoded, normalised, posterior)
        with pyro.validation_enabled(False):  # Its checks read the densities that `_Elbo` leaves out.
            loss = elbo.differentiable_loss(self.model, self.guide, step)
        log_likelihood = self._label_weight * elbo.model_trace.nodes["labels"]["unscaled_log_prob"].detach()
        kl = elbo.guide_trace.nodes["edge_logits"]["fn"].kl
        elbo.forget()
        return Terms(*(term / self.global_train_nodes for term in (loss, log_likelihood, kl)))

    def guide(self, step: _Step) -> None:
        """It stops at the logits, so the diffusion runs once a step."""
        posterior = EdgePosterior(step.graph, self.settings.samples, *step.posterior, step.noise, self.network.backend)
        with _weighted(self.settings.kl_weight):
            pyro.sample("edge_logits", posterior)

    def model(self, step: _Step) -> None:
        network, settings, nodes, owned = self.network, self.settings, step.graph.nodes, slice(step.graph.num_owned)
        prior = EdgePrior(step.graph, settings.samples, *network.edge_prior(step.normalised, step.halo))
        with _weighted(settings.kl_weight):
            edge_logits = pyro.sample("edge_logits", prior)

        start = network.start(step.encoded, nodes, settings.samples, step.noise)
        state = network.diffuse(edge_logits, start, step.graph.edges, step.halo)
        likelihood = self.likelihood.distribution(network.read_out(state[owned], nodes.ids[owned], step.noise))

        labels = nodes.train_labels[owned, None]
        # A mask and `to_event`, because a plate may not be empty and a worker may have no labels.
        scored = likelihood.mask((nodes.trains & ~network.encoder.shows_label(nodes, step.noise))[owned, None])
        with _weighted(self._label_weight):
            pyro.sample("labels", scored.to_event(2), obs=labels)
            if self._class_weights is not None:  # Apart from the likelihood, so that the ELBO stays a bound.
                pyro.factor("class_weights", ((self._class_weights[labels] - 1) * scored.log_prob(labels)).sum())
        if settings.consistency:
            weight = settings.consistency * self.global_train_nodes / (self.global_nodes * settings.samples)
            distance = self.likelihood.inconsistency(likelihood, settings.consistency_temperature)
            pyro.factor("consistency", -weight * distance)
        if settings.agreement and self.vocabulary.target is None:
            weight = settings.agreement * self.global_train_nodes / (self.global_edges * network.heads)
            pyro.factor("agreement", -weight * step.graph.kl_scale * self._disagreement(step, state))

    def _disagreement(self, step: _Step, state: Tensor) -> Tensor:
        """The cross-entropy of each edge's typical weight against the chance that its two ends have the same class.

        A few labels say next to nothing of a single edge. The network's own predictions speak of them all.
        """
        network, graph, owned = self.network, step.graph, slice(step.graph.num_owned_edges)
        with torch.no_grad():
            beliefs = network.read_out(state, graph.nodes.ids).softmax(-1).mean(1, keepdim=True)
            beliefs = (beliefs / beliefs.amax(-1, keepdim=True)).pow(1 / self.settings.consistency_temperature)
            beliefs /= beliefs.sum(-1, keepdim=True)
            same = network.backend.edge_scores(graph.edges.adjacency, with_halo(beliefs, step.halo), beliefs)
        mean = step.posterior[0][owned]
        return nn.functional.binary_cross_entropy_with_logits(mean, same[owned].expand_as(mean), reduction="sum")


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

    def forget(self) -> None:
        """Let go of the edges' tensors now. Any cycle among Pyro's objects would hold them until a collection."""
        for trace in (self.guide_trace, self.model_trace):
            for site in trace.nodes.values():
                site.clear()
