"""The two networks over the stochastic diffusion layer: the paper's single diffusion, and residual blocks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.config.schema import Settings
from bronx_gnn.diffusion.series import coefficients, from_others
from bronx_gnn.diffusion.solvers import Diffusion
from bronx_gnn.graph.halo import fetching
from bronx_gnn.graph.indexing import first_rows
from bronx_gnn.graph.local import Nodes
from bronx_gnn.kernels.backends import Backend
from bronx_gnn.kernels.reference import ONE_HOP
from bronx_gnn.model.batch_norm import BatchNorm, batch_norm_for
from bronx_gnn.model.context import ForwardContext
from bronx_gnn.model.evidence import EvidenceTerm
from bronx_gnn.model.heads import Dropout, NodeHead
from bronx_gnn.model.late_encoding import LateEncoding
from bronx_gnn.model.relations import RelationTerms

State = Float[Tensor, "nodes samples_or_1 width"]


class Layer(nn.Module):
    """Holds the modules from which one diffusion's edge weights come."""

    posterior: nn.Module
    prior: nn.Module

    def __init__(self) -> None:
        super().__init__()
        self.relation_terms: RelationTerms | None = None
        self.evidence_term: EvidenceTerm | None = None


class Steps(Protocol):
    """What a network asks of its model."""

    encoder: Any

    @property
    def weighs_edges_by_their_ends(self) -> bool:
        """Whether an edge's weight needs no more of the graph than that edge and the states of its two ends."""

    def propagate(self, hidden: State, values: State, context: ForwardContext) -> State: ...

    def dropout(self, keys: Tensor, context: ForwardContext) -> Dropout: ...


class Network(nn.ModuleList):
    """A list of layers, and the way through them."""

    smooths: bool
    """Whether the result is a smoothed start, so that a head can read the start too."""

    def __init__(self, layers: Sequence[Layer], settings: Settings) -> None:
        super().__init__(layers)
        self.model = settings.model
        self.diffusion = settings.diffusion

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]  # A slice of a `ModuleList` would be made by this class.

    def forward(self, steps: Steps, start: State, context: ForwardContext) -> State:
        raise NotImplementedError

    def terms(self) -> np.ndarray:
        """Give the share of the result that has come each number of hops."""
        raise NotImplementedError

    def normalise(self, hidden: Float[Tensor, "nodes width"]) -> Tensor:
        """Prepare each node's state to decide its edges' weights."""
        return hidden

    def series(self, backend: Backend, weights: Tensor, lanes: Tensor, context: ForwardContext) -> Tensor:
        """Diffuse `[nodes, lanes, channels]` over one sample of the weights for each lane."""
        raise NotImplementedError

    def head(self, outputs: int) -> NodeHead:
        raise NotImplementedError

    def state_type(self, context: ForwardContext) -> torch.dtype | None:
        return torch.bfloat16 if self.diffusion.states == "bfloat16" and context.training else None


class OneDiffusion(Network):
    smooths = True

    def __init__(self, settings: Settings) -> None:
        super().__init__([Layer()], settings)

    def forward(self, steps: Steps, start: State, context: ForwardContext) -> State:
        return self._diffused(steps, start, start, context)

    def _diffused(self, steps: Steps, hidden: State, values: State, context: ForwardContext) -> State:
        state = steps.propagate(hidden, values, context)
        inflow = self.diffusion.source * self.diffusion.time
        return context.executor.divided(state, 1 + inflow) if inflow else state

    def terms(self) -> np.ndarray:
        return np.array(coefficients(self.diffusion.time, self.diffusion.source, self.diffusion.tolerance))

    def normalise(self, hidden: Tensor) -> Tensor:
        return nn.functional.layer_norm(hidden, hidden.shape[1:])

    def series(self, backend: Backend, weights: Tensor, lanes: Tensor, context: ForwardContext) -> Tensor:
        chosen = self.diffusion
        adjacency = context.graph.edges.adjacency
        diffuse = Diffusion(
            backend, chosen.time, chosen.source, chosen.tolerance, chosen.solver, self.state_type(context)
        )
        if not chosen.symmetric:
            return diffuse(adjacency, weights, lanes, context.halo)
        # Any series in `D^½ P D^−½` is that series in `P`, with `D^±½` on the outside alone.
        root = adjacency.offsets.diff().to(lanes.dtype).sqrt().view(-1, 1, 1)
        return root * diffuse(adjacency, weights, lanes / root, context.halo)

    def head(self, outputs: int) -> NodeHead:
        width = self.model.width
        hidden: nn.Module = nn.ReLU()
        if self.model.readout == "mlp":
            hidden = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())
        return NodeHead(hidden, width, outputs, drops=True)


class FeatureDiffusion(OneDiffusion):
    """One diffusion of the features themselves, which are encoded afterwards. The start only decides the edges."""

    smooths = False

    def __init__(self, settings: Settings, inputs: int) -> None:
        super().__init__(settings)
        self[0].encoding = LateEncoding(inputs, settings)

    def forward(self, steps: Steps, start: State, context: ForwardContext) -> State:
        encoder = steps.encoder
        count = len(encoder.weight)

        def values_of(nodes: Nodes) -> Tensor:
            """Give the features, and after them what any labels that are fed in add to the hidden layer."""
            values = encoder.inputs(nodes)
            if encoder.label_share:
                labels = encoder(replace(nodes, features=None), context.dropout, context.task, context.fold)
                values = torch.cat([values, labels - encoder.bias], dim=1)
            return nn.functional.pad(values, (0, -values.shape[1] % self.model.heads)).unsqueeze(1)

        def encode(rows: Tensor) -> Tensor:
            of_labels = rows[..., count : count + self.model.width] if encoder.label_share else 0
            return self[0].encoding(encoder, rows[..., :count], encoder.bias + of_labels, context)

        values = context.executor.by_rows(values_of, context.graph.nodes)
        return context.executor.by_rows(encode, self._diffused(steps, start, values, context))

    def head(self, outputs: int) -> NodeHead:
        return NodeHead(nn.Identity(), self.model.width, outputs, drops=True)


class Block(Layer):
    """Weighs a node's own state against what its neighbours send."""

    def __init__(self, width: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.norm = norm(width)
        self.value = nn.Linear(width, width)
        self.mix = nn.Linear(3 * width, width)
        self.back = nn.Linear(width, width)

    def forward(self, steps: Steps, state: State, context: ForwardContext, hops_after: int | None = None) -> State:
        """`hops_after` counts the later blocks, where each takes one hop and the sources' states can all be held."""
        by_rows = context.executor.by_rows
        if context.training and isinstance(self.norm, BatchNorm):
            normalised = self.norm.fit_and_apply(state, context)
        else:
            normalised = by_rows(self.norm, state)
        if hops_after is None:
            message = steps.propagate(normalised, by_rows(self.value, normalised), context)
            own = by_rows(self._of_own_state, normalised)
        else:
            own, message = self._one_hop(steps, normalised, context, hops_after)
        del normalised

        def update(state: State, own: State, message: State, keys: Tensor, degrees: Tensor) -> State:
            # A mean cannot count, so the message also comes scaled by the degree.
            counted = message * steps.encoder.relative_degree(degrees).view(-1, 1, 1)
            heard = nn.functional.linear(torch.cat([message, counted], dim=2), self.mix.weight[:, state.shape[2] :])
            return state + self.back(steps.dropout(keys, context)(nn.functional.gelu(own + heard)))

        nodes = context.graph.nodes
        return by_rows(
            update, *(first_rows(each, len(own)) for each in (state, own, message, nodes.keys, nodes.degrees))
        )

    def _one_hop(
        self, steps: Steps, normalised: State, context: ForwardContext, hops_after: int
    ) -> tuple[State, State]:
        """Give the own term and the message of the rows that later blocks read.

        The halo's normalised state is all that crosses the network. Its values, keys and priors follow from that.
        """
        by_rows = context.executor.by_rows
        with fetching(normalised, context.halo) as sources:
            own = by_rows(self._of_own_state, first_rows(normalised, context.graph.rows_within(hops_after)))
        alone = replace(context, graph=context.graph.for_one_hop(hops_after), halo=None)
        return own, steps.propagate(sources, by_rows(self.value, sources), alone)

    def _of_own_state(self, normalised: State) -> State:
        return nn.functional.linear(normalised, self.mix.weight[:, : normalised.shape[2]], self.mix.bias)


class Blocks(Network):
    smooths = False

    def __init__(self, settings: Settings) -> None:
        model = settings.model
        norm = batch_norm_for(settings) if model.norm == "batch" else nn.LayerNorm
        super().__init__([Block(model.width, norm) for _ in range(model.blocks)], settings)

    def forward(self, steps: Steps, start: State, context: ForwardContext) -> State:
        # A node's own state stays apart from its neighbours', so it sends no message to itself.
        between = context.graph.without_loops()
        state = context.executor.by_rows(nn.functional.gelu, start)
        # A prediction of the whole graph fetches a few heads' rows at a time instead, to bound its memory.
        holds_sources = context.training or bool(between.within)
        by_hops = holds_sources and self._of_one_block == ONE_HOP and steps.weighs_edges_by_their_ends
        for number, block in enumerate(self):
            hops_after = len(self) - 1 - number if by_hops else None
            state = block(steps, state, replace(context, graph=between, block=number), hops_after)
        return state

    def terms(self) -> np.ndarray:
        return reduce(np.convolve, [np.array(self._of_one_block)] * len(self))

    def series(self, backend: Backend, weights: Tensor, lanes: Tensor, context: ForwardContext) -> Tensor:
        adjacency = context.graph.edges.adjacency
        return backend.series(
            adjacency, weights, lanes, self._of_one_block, context.halo, len(self), self.state_type(context)
        )

    def head(self, outputs: int) -> NodeHead:
        return NodeHead(nn.LayerNorm(self.model.width), self.model.width, outputs, drops=False)

    @property
    def _of_one_block(self) -> Sequence[float]:
        return from_others(self.model.block_time, self.diffusion.tolerance)
