"""The forward pass of BRONX and of its ablations, which differ only in where the edges' weights come from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, ClassVar, cast

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.diffusion.series import coefficients, from_others
from bronx_gnn.diffusion.solvers import Diffusion
from bronx_gnn.graph.features import FeatureSchema
from bronx_gnn.graph.indexing import add_at, take
from bronx_gnn.graph.schema import Schema
from bronx_gnn.kernels.reference import EdgeOffsets
from bronx_gnn.model.base import Activations, Model
from bronx_gnn.model.batch_norm import BatchNorm
from bronx_gnn.model.block import Block
from bronx_gnn.model.context import ForwardContext, of_heads
from bronx_gnn.model.encoder import TableEncoder
from bronx_gnn.model.likeness import Likeness
from bronx_gnn.model.relations import RelationTerms
from bronx_gnn.noise.addressed import Noise


class Diffuser(Model):
    """Encode, diffuse once or in each of `model.blocks`, and read out.

    Each of these steps is a method that a subclass may override.
    """

    learns_edges: ClassVar[bool] = False
    """Whether `edge_weights` takes `edge_offsets` into account."""

    def __init__(self, features: int, classes: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__(features, classes, settings)
        self.blocks = nn.ModuleList(Block(self.width, self.settings.norm) for _ in range(self.settings.blocks))
        for owner in self.edge_owners():
            self.add_edge_modules(owner)
        self.relation_terms = nn.ModuleList()
        self.likeness: Likeness | None = None
        if self.settings.likeness and self.learns_edges and features:
            self.likeness = Likeness(features, len(self.edge_owners()), self.heads)
        self.hidden: nn.Module = nn.ReLU()
        if self.blocks:
            self.hidden = nn.LayerNorm(self.width)
        elif self.settings.readout == "mlp":
            self.hidden = nn.Sequential(nn.LayerNorm(self.width), nn.Linear(self.width, self.width), nn.ReLU())
        self.output = nn.Linear(self.width, classes)

    def edge_owners(self) -> list[Any]:
        """The module that holds each block's edge modules. The first block's are the network's own attributes."""
        return [self, *self.blocks[1:]]

    def edge_owner(self, context: ForwardContext) -> Any:
        return self.blocks[context.block] if context.block else self

    def add_edge_modules(self, owner: nn.Module) -> None:
        """Give `owner` whatever `edge_weights` needs."""

    def adapt_to(self, schema: Schema) -> None:
        super().adapt_to(schema)
        if schema.is_typed and self.learns_edges:
            self.relation_terms.extend(RelationTerms(schema, self.heads) for _ in self.edge_owners())
        if self.likeness is not None and isinstance(schema.features, FeatureSchema):
            self.likeness.components.adapt_to(schema.features)

    def edge_parameters(self) -> Iterator[nn.Parameter]:
        yield from self.relation_terms.parameters()
        if self.likeness is not None:
            yield self.likeness.gain

    def edge_offsets(self, heads: range, samples: int, context: ForwardContext) -> EdgeOffsets | None:
        if self.likeness is not None:
            return self.likeness(context, self.backend_for(context), heads, samples)
        if not self.relation_terms:
            return None
        terms = partial(self.relation_terms[context.block or 0], heads=heads, samples=samples)
        return EdgeOffsets(*context.executor.by_edges(terms, context.graph.edges))

    def edge_weights(
        self, hidden: Float[Tensor, "nodes samples_or_1 width"], heads: range, context: ForwardContext
    ) -> Float[Tensor, "edges samples_or_1 heads"]:
        """A positive weight for each edge and each of `heads`."""
        raise NotImplementedError

    def run(self, context: ForwardContext) -> Activations:
        keys = context.graph.nodes.keys
        owned = context.graph.owned_rows
        encoded = self.encode(context)
        start = self.start(encoded, context)
        state = self.through_blocks(start, context) if self.blocks else self.smooth(start, context)
        return Activations(
            logits=self._logits(state, context),
            without_edges=None if self.blocks else lambda: self.read_out(owned(encoded).unsqueeze(1), owned(keys)),
            without_dropout=lambda: self.read_out(state, keys),
            state=state,
        )

    def _logits(self, state: Tensor, context: ForwardContext) -> Float[Tensor, "owned samples outputs"]:
        graph = context.graph
        wanted = context.wanted
        read_out = partial(self.read_out, noise=context.dropout)
        if wanted is None:
            return context.executor.by_rows(read_out, graph.owned_rows(state), graph.owned_rows(graph.nodes.keys))
        logits = read_out(take(state, wanted), graph.nodes.keys[wanted])
        return add_at(logits.new_zeros(graph.num_owned, *logits.shape[1:]), wanted, logits)

    def reach(self) -> Sequence[float]:
        chosen = self.diffusion
        terms = np.array(coefficients(chosen.time, chosen.source, chosen.tolerance))
        if self.blocks:
            terms = reduce(
                np.convolve, [np.array(from_others(self.settings.block_time, chosen.tolerance))] * len(self.blocks)
            )
        shares = (np.cumsum(terms[:0:-1])[::-1] / np.sum(terms)).tolist()
        return shares if self.likeness is None else [shares[0], *shares]  # Likeness looks one hop further.

    def start(self, encoded: Tensor, context: ForwardContext) -> Float[Tensor, "nodes samples_or_1 width"]:
        """The state before any edge is used."""
        return encoded.unsqueeze(1)

    def smooth(self, start: Tensor, context: ForwardContext) -> Float[Tensor, "nodes samples width"]:
        """The paper's model: one diffusion of the encoded features."""
        state = self.propagate(start, start, context)
        if not self.diffusion.source:
            return state
        return context.executor.divided(state, 1 + self.diffusion.source * self.diffusion.time)

    def through_blocks(self, start: Tensor, context: ForwardContext) -> Float[Tensor, "nodes samples width"]:
        # A node's own state stays apart from its neighbours', so it sends no message to itself.
        between = context.graph.without_loops()
        state = context.executor.by_rows(nn.functional.gelu, start)
        for number, block in enumerate(self.blocks):
            state = self.through_block(block, state, replace(context, graph=between, block=number))
        return state

    def through_block(self, block: Any, state: Tensor, context: ForwardContext) -> Tensor:
        nodes = context.graph.nodes
        if context.training and isinstance(block.norm, BatchNorm):
            normalised = block.norm.fit_and_apply(state, context.halo)
        else:
            normalised = context.executor.by_rows(block.norm, state)
        message = self.propagate(normalised, context.executor.by_rows(block.value, normalised), context)

        def update(state: Tensor, normalised: Tensor, message: Tensor, keys: Tensor, degrees: Tensor) -> Tensor:
            mask = partial(self.drop_units, keys=keys, noise=context.dropout, purpose=context.named("output_dropout"))
            return state + block(normalised, message, cast(TableEncoder, self.encoder).relative_degree(degrees), mask)

        return context.executor.by_rows(update, state, normalised, message, nodes.keys, nodes.degrees)

    def propagate(
        self, hidden: Float[Tensor, "nodes samples_or_1 width"], values: Tensor, context: ForwardContext
    ) -> Float[Tensor, "nodes samples width"]:
        """Sample the edges from `hidden` and diffuse `values` over them, as many heads at once as the context lets."""
        values = self.drop_nodes(values, context).unflatten(2, (self.heads, self.channels))
        hidden = context.executor.prepare(self._normalised, hidden)

        def for_heads(heads: range) -> Tensor:
            weights = self.edge_weights(hidden, heads, context)
            return self.diffuse(weights, context.executor.on_device(of_heads(values, heads)), context)

        return context.executor.by_heads(for_heads, self.heads).flatten(2)

    def normalise(self, hidden: Float[Tensor, "nodes width"]) -> Float[Tensor, "nodes width"]:
        """Layer norm, of each node by itself, before it decides its edges' weights. A block has its own."""
        return hidden if self.blocks else nn.functional.layer_norm(hidden, hidden.shape[1:])

    def _normalised(self, hidden: Float[Tensor, "nodes samples_or_1 width"]) -> Tensor:
        return self.normalise(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])

    def for_edges(
        self,
        module: nn.Module,
        hidden: Float[Tensor, "nodes samples_or_1 width"],
        heads: range,
        context: ForwardContext,
    ) -> tuple[Float[Tensor, "nodes samples_or_1 heads ..."], ...]:
        """What a module that gives tensors by node and head makes of the normalised state, on the device."""

        def for_rows(rows: Tensor) -> list[Tensor]:
            results = module(rows.flatten(0, 1))
            return [of_heads(each.unflatten(0, rows.shape[:2]), heads) for each in results]

        return tuple(context.executor.project(for_rows, self._normalised, hidden))

    def edge_scores(self, keys: Tensor, queries: Tensor, context: ForwardContext) -> Float[Tensor, "edges ... heads"]:
        """Each source's key dotted with the destination's query. `keys` has the halo's rows too."""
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
        edges = context.graph.edges
        chosen = self.diffusion
        state_type = torch.bfloat16 if chosen.states == "bfloat16" and context.training else None
        diffusion = Diffusion(
            self.backend_for(context), chosen.time, chosen.source, chosen.tolerance, chosen.solver, state_type
        )
        weights = edges.weigh(weights.expand(-1, context.num_samples, -1).flatten(1))
        lanes = values.expand(-1, context.num_samples, -1, -1).flatten(1, 2)
        if self.blocks:
            terms = from_others(self.settings.block_time, chosen.tolerance)
            sharing = len(self.blocks)
            result = self.backend_for(context).series(
                edges.adjacency, weights, lanes, terms, context.halo, sharing, state_type
            )
        elif chosen.symmetric:  # Any series in `D^½ P D^−½` is that series in `P`, with `D^±½` on the outside alone.
            root = edges.adjacency.offsets.diff().to(lanes.dtype).sqrt().view(-1, 1, 1)
            result = root * diffusion(edges.adjacency, weights, lanes / root, context.halo)
        else:
            result = diffusion(edges.adjacency, weights, lanes, context.halo)
        return result.unflatten(1, (context.num_samples, values.shape[2]))

    def read_out(
        self, state: Float[Tensor, "nodes samples width"], keys: Tensor, noise: Noise | None = None
    ) -> Float[Tensor, "nodes samples outputs"]:
        hidden = self.hidden(state)
        return self.output(hidden if self.blocks else self.drop_units(hidden, keys, noise))
