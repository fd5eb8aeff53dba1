"""The Pyro model and guide, and the loss that one graph adds to a step."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.infer import TraceMeanField_ELBO
from torch import Tensor, nn

from bronx_gnn.config.schema import Train
from bronx_gnn.graph.halo import Halo
from bronx_gnn.graph.indexing import take
from bronx_gnn.graph.local import Examples, LocalGraph
from bronx_gnn.model.base import Activations, Model
from bronx_gnn.model.context import ForwardContext
from bronx_gnn.model.edge_posterior import EdgeSite
from bronx_gnn.model.regularisers import Regularisers, Totals
from bronx_gnn.noise.addressed import Noise
from bronx_gnn.tasks.base import Task

_OWN_LABEL_WEIGHT = 0.02


class Terms(NamedTuple):
    """One graph's share of each whole-graph term: sums over what it owns, divided by global counts.

    So shares add up, and unequal parts weigh what they should. A local mean would overweight parts with few labels.
    """

    loss: Tensor
    log_likelihood: Tensor
    kl: Tensor


@dataclass
class _Handoff:
    """What the guide's forward pass leaves for the model."""

    observed: Examples
    """Those whose labels are in the loss."""
    sites: list[EdgeSite] = field(default_factory=list)
    activations: Activations | None = None


class Objective(nn.Module):
    """The ELBO and the regularisers, for any kind of model and any task."""

    def __init__(self, network: Model, task: Task, settings: Train, totals: Totals) -> None:
        super().__init__()
        self.network = network
        self.task = task
        self.settings = settings
        self.totals = totals
        self._regularisers = Regularisers(task, settings, totals, network.backend)

    def forward(self, graph: LocalGraph, halo: Halo | None, noise: Noise) -> Terms:
        if self.settings.agreement:  # It reads the halo's last states too.
            graph = replace(graph, within=())
        share = graph.num_owned / self.totals.nodes
        samples = range(self.settings.samples)
        handoff = _Handoff(self._observed(graph, noise))
        wanted = None if self.settings.consistency and not graph.examples.are_pairs else handoff.observed.nodes
        context = ForwardContext(graph, halo, noise, samples, training=True, task=self.task, share=share, wanted=wanted)
        elbo = _Elbo()
        with pyro.validation_enabled(False):  # Its checks read the densities that `_Elbo` leaves out.
            loss = elbo.differentiable_loss(self.model, self.guide, context, handoff)
        assert handoff.activations is not None
        kls = [handoff.activations.kl, *(site.posterior.kl for site in handoff.sites)]
        kl = sum((each.detach() for each in kls if each is not None), loss.new_zeros(()))
        log_likelihood = self._label_weight(noise) * elbo.model_trace.nodes["labels"]["unscaled_log_prob"].detach()
        elbo.forget()
        return Terms(*(term / self.totals.train_nodes for term in (loss, log_likelihood, kl)))

    def guide(self, context: ForwardContext, handoff: _Handoff) -> None:
        """Run the forward pass, with a Pyro site wherever it samples edges.

        A posterior may depend on an earlier diffusion, so the guide has to run all of the pass. It hands the results
        to the model, which would only repeat them if it replayed the samples.
        """

        def sample_edges(site: EdgeSite) -> Tensor:
            handoff.sites.append(site)
            with _weighted(self.settings.kl_weight):
                return pyro.sample(site.name, site.posterior)

        handoff.activations = self.network.run(replace(context, sample_edges=sample_edges))

    def model(self, context: ForwardContext, handoff: _Handoff) -> None:
        activations = handoff.activations
        assert activations is not None
        with _weighted(self.settings.kl_weight):
            for site in handoff.sites:
                pyro.sample(site.name, site.prior)
            if activations.kl is not None:
                pyro.factor("kl", -activations.kl)
        self._observe(activations.logits, handoff.observed, context)
        if self.settings.sparsity:
            weight = self.settings.sparsity * self.totals.train_nodes * context.share
            pyro.factor("sparsity", -weight * self.network.encoder.strength())
        for name, penalty in self._regularisers(activations, handoff.sites, context).items():
            pyro.factor(name, -penalty)

    def _label_weight(self, noise: Noise) -> float:
        """The labels that are not fed in stand for all of them."""
        return 1 / (self.settings.samples * (1 - self.network.encoder.share_shown(noise)))

    def _observed(self, graph: LocalGraph, noise: Noise) -> Examples:
        """Counting them waits for the device, so it comes first in a step, when there is nothing to wait for."""
        encoder = self.network.encoder
        training = graph.examples.training
        if self.network.settings.blocks or not encoder.label_share:
            return training
        return training[~encoder.shows_label(graph.nodes, noise)[training.rows]]

    def _observe(self, logits: Tensor, examples: Examples, context: ForwardContext) -> None:
        labels = examples.labels.unsqueeze(1)
        shown = self.network.encoder.shows_label(context.graph.nodes, context.noise)[examples.rows].unsqueeze(1)
        logits = take(logits, examples.rows) if context.wanted is None else logits
        of_all = self.task.likelihood(logits + examples.offsets.unsqueeze(1) if examples.offsets.shape[1] else logits)
        likelihood = of_all.mask(~shown)
        weights = self.task.loss_weights(labels)
        with _weighted(self._label_weight(context.noise)):
            # `to_event`, because a plate may not be empty and a worker may have no labels.
            pyro.sample("labels", likelihood.to_event(2), obs=labels)
            if weights is not None:  # Apart from the likelihood, so that the ELBO stays a bound.
                pyro.factor("loss_weights", ((weights - 1) * likelihood.log_prob(labels)).sum())
            if self.network.settings.blocks and self.network.encoder.label_share:
                # Prediction feeds in every training label, and nothing else says what blocks should make of their own.
                pyro.factor("own_labels", _OWN_LABEL_WEIGHT * of_all.mask(shown).log_prob(labels).sum())


def _weighted(weight: float) -> Any:
    # Pyro refuses the number 0, and masking the site would cut it from the backward pass that other ranks wait for.
    return poutine.scale(scale=weight or torch.tensor(0.0))


class _Elbo(TraceMeanField_ELBO):
    """The mean-field ELBO, without the densities that it has no use for.

    Pyro's own also works out the density of every edge's sample under both model and guide, and then takes the
    closed-form KL in their place. This one also keeps the traces for the caller to read.
    """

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
