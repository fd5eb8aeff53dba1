"""What every kind of model has: an encoder, a backend, and one forward pass from a graph to outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.distributions import kl_divergence

from bronx_gnn.config import dotted
from bronx_gnn.graph.evidence import EdgeEvidence
from bronx_gnn.graph.halo import with_halo
from bronx_gnn.graph.indexing import take
from bronx_gnn.graph.schema import Schema
from bronx_gnn.kernels.backends import Backend, choose_backend
from bronx_gnn.model.context import ForwardContext
from bronx_gnn.model.edge_posterior import EdgeSite
from bronx_gnn.model.encoder import ComponentEncoder, Encoder, TableEncoder
from bronx_gnn.model.heads import Dropout, Head
from bronx_gnn.model.inputs import graph_from_tensors, with_evidence
from bronx_gnn.noise.addressed import Noise


class Output(NamedTuple):
    logits: Float[Tensor, "nodes samples classes"]
    kl: Float[Tensor, ""]
    """Of the posterior from its prior, summed."""


class Activations(NamedTuple):
    """What a forward pass gives. The edges' distributions go to the context's sampler instead."""

    logits: Float[Tensor, "wanted samples outputs"]
    kl: Tensor | None = None
    """The KL of whatever is uncertain besides the sampled edges."""
    without_edges: Callable[[], Float[Tensor, "owned 1 outputs"]] | None = None
    """Gives what each node would be taken for from its own features."""
    without_dropout: Callable[[], Float[Tensor, "nodes samples outputs"]] | None = None
    """Gives the logits of halo nodes too, with no dropout in the readout."""
    state: Float[Tensor, "nodes samples width"] | None = None
    """What the head takes."""


class Model(nn.Module):
    head: Head
    edge_evidence: EdgeEvidence | None = None
    """The run's, for `forward`. Graphs from shards come with their edges' scores."""

    stochastic: ClassVar[bool] = False
    """Whether samples differ once training is over."""
    samples_in_lanes: ClassVar[bool] = False
    """Whether a prediction's samples are lanes of one step's noise, or have a step each. Stored runs depend on it."""

    def __init__(self, features: int, classes: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        everything = dotted.build(settings or {})
        self.settings = everything.model
        self.diffusion = everything.diffusion
        self.width = self.settings.width
        self.heads = self.settings.heads
        self.channels = self.width // self.heads
        label_share = 0.0 if everything.data.label_input == "auto" else everything.data.label_input
        sizes = (features, classes, self.width, self.settings.input_dropout, label_share)
        self.encoder: Encoder
        if self.settings.blocks:
            self.encoder = TableEncoder(*sizes, self.settings.bins, self.settings.amount_dropout)
        elif self.settings.components and features:
            self.encoder = ComponentEncoder(*sizes, self.settings.components)
        else:
            self.encoder = Encoder(*sizes)

    def run(self, context: ForwardContext) -> Activations:
        """The forward pass, which training, prediction, the edge output and `forward` all go through."""
        raise NotImplementedError

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None, samples: int = 4) -> Output:
        """Predict from fresh samples, which torch's generator seeds. Dropout is on in training mode.

        Args:
            x: `[nodes, features]`, dense or sparse.
            edge_index: `[2, edges]`, sources and then destinations. Every node is given one self-loop.
            edge_weight: `[edges]`, positive.
            samples: How many samples of the edge weights to diffuse over.
        """
        sites = []

        def draw_and_keep(site: EdgeSite) -> Tensor:
            sites.append(site)
            return site.posterior.rsample()

        graph = graph_from_tensors(x, edge_index, edge_weight)
        if self.settings.evidence is True:
            graph = with_evidence(graph, self.members()[0].edge_evidence)
        noise = Noise(int(torch.randint(2**62, ())), 0)
        result = self.run(ForwardContext(graph, None, noise, range(samples), self.training, sample_edges=draw_and_keep))
        kl = result.logits.new_zeros(()) if result.kl is None else result.kl
        return Output(result.logits, sum((kl_divergence(site.posterior, site.prior) for site in sites), kl))

    def adapt_to(self, schema: Schema) -> None:
        """Make what depends on more than the count of features. It comes before any optimiser."""
        self.edge_evidence = schema.evidence
        if isinstance(self.encoder, TableEncoder):
            self.encoder.adapt_to(schema.features)

    def members(self) -> Sequence["Model"]:
        """The networks that are trained each by itself, and whose predictions are averaged."""
        return (self,)

    def reach(self) -> Sequence[float]:
        """Give for each hop the share of what reaches a node that has come at least that far."""
        return (1.0, 1.0)

    def encode(self, context: ForwardContext) -> Float[Tensor, "nodes width"]:
        encoder = partial(self.encoder, noise=context.dropout, task=context.task, fold=context.fold)
        kept = {} if context.encodings is None else context.encodings
        if self not in kept:
            kept.clear()  # An ensemble's members take their turns one after another.
            kept[self] = context.executor.by_rows(encoder, context.graph.nodes)
        return kept[self]

    def read_out(self, state: Float[Tensor, "nodes samples width"], context: ForwardContext) -> Tensor:
        """Give the head the states of the examples that are wanted, or else of each owned node."""
        graph = context.graph
        wanted = context.wanted
        if wanted is None:
            keys = graph.owned_rows(graph.nodes.keys)
            states = [graph.owned_rows(state)]
        else:
            keys = graph.nodes.keys[wanted[:, 0]]
            state = with_halo(context.executor.on_device(state), context.halo) if wanted.shape[1] > 1 else state
            states = [take(state, end.to(state.device)) for end in wanted.unbind(1)]
        return context.executor.by_rows(lambda keys, *ends: self.head(ends, self.dropout(keys, context)), keys, *states)

    @property
    def device(self) -> torch.device:
        return self.encoder.bias.device

    @property
    def backend(self) -> Backend:
        """The kernels that it trains with."""
        return choose_backend(self.diffusion.backend, self.device)

    def backend_for(self, context: ForwardContext) -> Backend:
        return context.executor.backend(self.diffusion.backend, self.device)

    def edge_parameters(self) -> Iterator[nn.Parameter]:
        """The parameters of the edges' weights. They have a learning rate of their own, and no weight decay."""
        return iter(())

    def drop_nodes(self, state: Float[Tensor, "nodes samples_or_1 ..."], context: ForwardContext) -> Tensor:
        """Dropout of whole nodes, drawn for each sample."""
        rate = self.settings.node_dropout
        if not (context.training and rate):
            return state
        keys = context.graph.column_keys[: len(state)]
        mask = context.noise.dropout(context.named("node_dropout"), keys, context.num_samples, rate)
        return state * mask.view(*mask.shape, *[1] * (state.ndim - 2))

    def dropout(self, keys: Tensor, context: ForwardContext) -> Dropout:
        """Give the dropout of the units of these nodes."""
        rate = self.settings.output_dropout

        def drop(hidden: Float[Tensor, "nodes samples width"]) -> Tensor:
            if not (context.training and rate):
                return hidden
            lanes = hidden.shape[1] * hidden.shape[2]
            return hidden * context.noise.dropout(context.named("output_dropout"), keys, lanes, rate).view(hidden.shape)

        return drop
