"""The forward pass of BRONX and of its ablations, which differ only in where the edges' weights come from."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any, ClassVar, cast

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.config import dotted
from bronx_gnn.graph.schema import Schema
from bronx_gnn.kernels.reference import EdgeOffsets
from bronx_gnn.model.base import Activations, Model
from bronx_gnn.model.context import ForwardContext, of_heads
from bronx_gnn.model.evidence import EvidenceTerm
from bronx_gnn.model.likeness import Likeness
from bronx_gnn.model.networks import Blocks, FeatureDiffusion, Layer, Network, OneDiffusion
from bronx_gnn.model.relations import RelationTerms

_EDGE_MODULES = ("posterior", "prior")


class Diffuser(Model):
    """Encodes the nodes, takes them through a network of stochastic diffusions, and gives them to a head.

    A subclass may override any of these steps. `posterior` and `prior` are the first layer's. A module that is assigned
    to either goes to the first layer, and a copy of it to each of the others.
    """

    learns_edges: ClassVar[bool] = False
    """Whether `edge_weights` takes `edge_offsets` into account."""
    may_encode_late: ClassVar[bool] = True
    """Whether it takes `model.feature_norm`."""

    def __init__(self, features: int, classes: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(features, classes, settings)
        everything = dotted.build(settings or {})
        self.blocks: Network
        if self.settings.blocks:
            self.blocks = Blocks(everything)
        elif self.settings.feature_norm and self.may_encode_late and self.encoder.weight is not None:
            self.blocks = FeatureDiffusion(everything, len(self.encoder.weight))
            self.channels = math.ceil(len(self.encoder.weight) / self.heads)
        else:
            self.blocks = OneDiffusion(everything)
        for layer in self.layers:
            self.add_edge_modules(layer)
            if self.settings.evidence is True and self.learns_edges:
                layer.evidence_term = EvidenceTerm(self.heads)
        self.likeness: Likeness | None = None
        if self.settings.likeness and self.learns_edges and features:
            self.likeness = Likeness(features, len(self.blocks), self.heads)
        self.head = self.blocks.head(classes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layers[0], name) if name in _EDGE_MODULES else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _EDGE_MODULES:
            super().__setattr__(name, value)
            return
        first, *others = self.layers
        setattr(first, name, value)
        for layer in others if self.settings.own_modules == "every_block" else ():
            setattr(layer, name, copy.deepcopy(value))

    @property
    def layers(self) -> list[Layer]:
        return cast(list[Layer], list(self.blocks))

    @property
    def weighs_edges_by_their_ends(self) -> bool:
        return self.likeness is None

    def layer_of(self, context: ForwardContext) -> Layer:
        return self.layers[context.block or 0]

    def add_edge_modules(self, layer: Layer) -> None:
        """Give a layer whatever `edge_weights` needs."""

    def adapt_to(self, schema: Schema) -> None:
        super().adapt_to(schema)
        for layer in self.layers if schema.edge_width and self.learns_edges else ():
            layer.relation_terms = RelationTerms(schema, self.heads)
        if self.likeness is not None and schema.features is not None:
            self.likeness.components.adapt_to(schema.features)

    def edge_parameters(self) -> Iterator[nn.Parameter]:
        for layer in self.layers:
            for name, module in layer.named_children():
                if name in (*_EDGE_MODULES, "relation_terms", "evidence_term"):
                    yield from module.parameters()
        if self.likeness is not None:
            yield self.likeness.gain

    def edge_offsets(self, heads: range, samples: int, context: ForwardContext) -> EdgeOffsets | None:
        """Add up what the edges' relations, attributes, evidence and likeness give their logits."""
        layer = self.layer_of(context)
        found = [
            context.executor.by_edges(partial(term, heads=heads, samples=samples), context.graph.edges)
            for term in (layer.relation_terms, layer.evidence_term)
            if term is not None
        ]
        if self.likeness is not None:
            found.append(self.likeness(context, self.backend_for(context), heads, samples))
        return EdgeOffsets(*(reduce(torch.add, terms) for terms in zip(*found, strict=True))) if found else None

    def edge_weights(
        self, hidden: Float[Tensor, "nodes samples_or_1 width"], heads: range, context: ForwardContext
    ) -> Float[Tensor, "edges samples_or_1 heads"]:
        """Give a positive weight for each edge and each of `heads`."""
        raise NotImplementedError

    def run(self, context: ForwardContext) -> Activations:
        encoded = self.encode(context)
        state = self.blocks(self, self.start(encoded, context), context)
        activations = Activations(self.read_out(state, context), state=state)
        if context.graph.examples.are_pairs:
            return activations
        own = context.graph.owned_rows(encoded).unsqueeze(1)
        return activations._replace(
            without_edges=partial(self.head, [own], nn.Identity()) if self.blocks.smooths else None,
            without_dropout=partial(self.head, [state], nn.Identity()),
        )

    def reach(self) -> Sequence[float]:
        terms = self.blocks.terms()
        shares = (np.cumsum(terms[:0:-1])[::-1] / np.sum(terms)).tolist()
        return shares if self.likeness is None else [shares[0], *shares]  # Likeness looks one hop further.

    def start(self, encoded: Tensor, context: ForwardContext) -> Float[Tensor, "nodes samples_or_1 width"]:
        """Give the state before any edge is used."""
        return encoded.unsqueeze(1)

    def propagate(
        self, hidden: Float[Tensor, "nodes samples_or_1 width"], values: Tensor, context: ForwardContext
    ) -> Float[Tensor, "nodes samples width"]:
        """Sample the edges from `hidden` and diffuse `values` over them, as many heads at once as the context lets."""
        values = self.drop_nodes(values, context).unflatten(2, (self.heads, -1))
        hidden = context.executor.prepare(self._normalised, hidden)

        def for_heads(heads: range) -> Tensor:
            weights = self.edge_weights(hidden, heads, context)
            return self.diffuse(weights, context.executor.on_device(of_heads(values, heads)), context)

        return context.executor.by_heads(for_heads, self.heads).flatten(2)

    def normalise(self, hidden: Float[Tensor, "nodes width"]) -> Float[Tensor, "nodes width"]:
        """Normalise each node by itself, before it decides its edges' weights."""
        return self.blocks.normalise(hidden)

    def _normalised(self, hidden: Float[Tensor, "nodes samples_or_1 width"]) -> Tensor:
        return self.normalise(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])

    def for_edges(
        self,
        module: nn.Module,
        hidden: Float[Tensor, "nodes samples_or_1 width"],
        heads: range,
        context: ForwardContext,
    ) -> tuple[Float[Tensor, "nodes samples_or_1 heads ..."], ...]:
        """Apply a module that gives tensors by node and head to the normalised state. They come on the device."""

        def for_rows(rows: Tensor) -> list[Tensor]:
            return [each.unflatten(0, rows.shape[:2]) for each in module(rows.flatten(0, 1))]

        projected = context.executor.project(module, for_rows, self._normalised, hidden)
        return tuple(context.executor.on_device(of_heads(each, heads)) for each in projected)

    def edge_scores(self, keys: Tensor, queries: Tensor, context: ForwardContext) -> Float[Tensor, "edges ... heads"]:
        """Dot each source's key with the destination's query. `keys` has the halo's rows too."""
        scores = self.backend_for(context).edge_scores(
            context.graph.edges.adjacency, keys.flatten(1, 2), queries.flatten(1, 2)
        )
        return scores.unflatten(1, keys.shape[1:3])

    def diffuse(
        self,
        weights: Float[Tensor, "edges samples_or_1 heads"],
        values: Float[Tensor, "nodes samples_or_1 heads channels"],
        context: ForwardContext,
    ) -> Float[Tensor, "nodes samples heads channels"]:
        """One sample of the weights serves the whole diffusion, as the paper's Theorem 1 needs."""
        weights = context.graph.edges.weigh(weights.expand(-1, context.num_samples, -1).flatten(1))
        lanes = values.expand(-1, context.num_samples, -1, -1).flatten(1, 2)
        result = self.blocks.series(self.backend_for(context), weights, lanes, context)
        return result.unflatten(1, (context.num_samples, values.shape[2]))
