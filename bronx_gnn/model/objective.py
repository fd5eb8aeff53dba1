"""BRONX as a Pyro model and guide, and the loss that one graph adds to a step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro
import torch
from jaxtyping import Float
from pyro import poutine
from pyro.infer import TraceMeanField_ELBO
from torch import Tensor, nn

from bronx_gnn.config.schema import Train
from bronx_gnn.diffusion.halo import HaloExchange, with_halo
from bronx_gnn.diffusion.noise import Noise
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.graph.vocabulary import Vocabulary
from bronx_gnn.model.base import Model, Pass
from bronx_gnn.model.edges import EdgePosterior, EdgePrior, weights_of
from bronx_gnn.model.likelihoods import likelihood_for
from bronx_gnn.model.network import Bronx, Diffuser


class Terms(NamedTuple):
    """One graph's share of each whole-graph term: sums over what it owns, divided by global counts.

    So shares add up, and unequal parts weigh what they should. A local mean would overweight parts with few labels.
    """

    loss: Tensor
    log_likelihood: Tensor
    kl: Tensor


@dataclass(frozen=True)
class _Encoded:
    """What BRONX's model and guide both need."""

    step: Pass
    state: Tensor
    normalised: Tensor
    posterior: tuple[Tensor, Tensor]
    """The mean and log scale of each edge's logit."""


class Totals(NamedTuple):
    """Of the whole graph."""

    nodes: int
    edges: int
    """Directed, with the self-loops."""
    train_nodes: int


class Objective(nn.Module):
    """The likelihood and the regularisers, for any kind of model. One without a guide gives its own KL."""

    def __init__(self, network: Model, vocabulary: Vocabulary, settings: Train, totals: Totals) -> None:
        super().__init__()
        self.network, self.vocabulary, self.settings, self.totals = network, vocabulary, settings, totals
        self.likelihood = likelihood_for(vocabulary)
        # The labels that are not fed in stand for all of them.
        self._label_weight = 1 / (settings.samples * (1 - network.encoder.label_share))
        weights = vocabulary.class_weights
        self._class_weights = None if weights is None else torch.tensor(weights, device=network.device)

    def forward(self, graph: LocalGraph, halo: HaloExchange | None, noise: Noise) -> Terms:
        step, elbo = Pass(graph, halo, noise, self.settings.samples, True, graph.num_owned / self.totals.nodes), _Elbo()
        with pyro.validation_enabled(False):  # Its checks read the densities that `_Elbo` leaves out.
            if isinstance(self.network, Bronx):
                loss = elbo.differentiable_loss(self.model, self.guide, self.network, _encode(self.network, step))
                kl = elbo.guide_trace.nodes["edge_logits"]["fn"].kl
            else:
                logits, kl = self.network.run(step)
                loss = elbo.differentiable_loss(self.observe, lambda *_: None, logits[: graph.num_owned], step, None)
                loss, kl = loss + self.settings.kl_weight * kl, kl.detach()
        log_likelihood = self._label_weight * elbo.model_trace.nodes["labels"]["unscaled_log_prob"].detach()
        elbo.forget()
        return Terms(*(term / self.totals.train_nodes for term in (loss, log_likelihood, kl)))

    def guide(self, network: Bronx, encoded: _Encoded) -> None:
        """It stops at the logits, so the diffusion runs once a step."""
        step = encoded.step
        with _weighted(self.settings.kl_weight):
            pyro.sample(
                "edge_logits", EdgePosterior(step.graph, step.samples, *encoded.posterior, step.noise, network.backend)
            )

    def model(self, network: Bronx, encoded: _Encoded) -> None:
        step, graph, owned = encoded.step, encoded.step.graph, slice(encoded.step.graph.num_owned)
        prior = EdgePrior(graph, step.samples, *network.edge_prior(encoded.normalised, step.halo))
        with _weighted(self.settings.kl_weight):
            edge_logits = pyro.sample("edge_logits", prior)

        start = network.start(encoded.state, graph.nodes, step.samples, step.noise)
        state = network.diffuse(weights_of(edge_logits), start, graph.edges, step.halo)
        self.observe(network.read_out(state[owned], graph.nodes.ids[owned], step.noise), step, encoded.state)
        if self.settings.agreement and self.vocabulary.target is None:
            weight = self.settings.agreement * graph.kl_scale / (self.totals.edges * network.heads)
            self._penalise("agreement", weight * self._disagreement(network, encoded, state), step)

    def observe(self, outputs: Float[Tensor, "owned samples outputs"], step: Pass, encoded: Tensor | None) -> None:
        nodes, owned, likelihood = step.graph.nodes, slice(len(outputs)), self.likelihood.distribution(outputs)
        labels = nodes.train_labels[owned, None]
        # A mask and `to_event`, because a plate may not be empty and a worker may have no labels.
        scored = likelihood.mask((nodes.trains & ~self.network.encoder.shows_label(nodes, step.noise))[owned, None])
        with _weighted(self._label_weight):
            pyro.sample("labels", scored.to_event(2), obs=labels)
            if self._class_weights is not None:  # Apart from the likelihood, so that the ELBO stays a bound.
                pyro.factor("class_weights", ((self._class_weights[labels] - 1) * scored.log_prob(labels)).sum())
        if self.settings.consistency:
            distance = self._inconsistency(outputs, step, encoded) / self.totals.nodes
            self._penalise("consistency", self.settings.consistency * distance, step)

    def _inconsistency(self, outputs: Tensor, step: Pass, encoded: Tensor | None) -> Tensor:
        """How far each node's predictions lie from their own consensus. It needs no label."""
        network, summaries = self.network, self.likelihood.summary(outputs)
        consensus = self.likelihood.consensus(summaries, self.settings.consistency_temperature)
        distance = (summaries - consensus).square().sum() / step.samples
        if not (self.settings.distillation and isinstance(network, Diffuser)):
            return distance
        encoded = network.encoder(step.graph.nodes, step.noise) if encoded is None else encoded
        alone = self.likelihood.summary(network.read_out_undiffused(encoded[: len(outputs)]))
        return distance + self.settings.distillation * (alone - consensus).square().sum()

    def _penalise(self, name: str, mean: Tensor, step: Pass) -> None:
        """`mean` is this graph's share of a mean over the whole one. It is made to weigh as much as the labels' own."""
        risen = min(1.0, (step.noise.step + 1) / (self.settings.warmup + 1))
        pyro.factor(name, -risen * self.totals.train_nodes * mean)

    def _disagreement(self, network: Bronx, encoded: _Encoded, state: Tensor) -> Tensor:
        """The cross-entropy of each edge's typical weight against the chance that its two ends have the same class.

        A few labels say next to nothing of a single edge. The network's own predictions speak of them all.
        """
        graph, halo, owned = encoded.step.graph, encoded.step.halo, slice(encoded.step.graph.num_owned_edges)
        with torch.no_grad():
            summaries = self.likelihood.summary(network.read_out(state, graph.nodes.ids))
            beliefs = self.likelihood.consensus(summaries, self.settings.consistency_temperature)
            same = network.backend.edge_scores(graph.edges.adjacency, with_halo(beliefs, halo), beliefs)
        mean = encoded.posterior[0][owned]
        return nn.functional.binary_cross_entropy_with_logits(mean, same[owned].expand_as(mean), reduction="sum")


def _encode(network: Bronx, step: Pass) -> _Encoded:
    state = network.encoder(step.graph.nodes, step.noise)
    normalised = network.normalise(state)
    return _Encoded(
        step, state, normalised, network.edge_posterior(network.posterior(normalised), step.graph.edges, step.halo)
    )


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
