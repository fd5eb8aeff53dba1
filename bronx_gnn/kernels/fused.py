"""The series, the edge scores and the sampling of edges on hand-written kernels, with their own backward passes.

Forward is Horner's rule: `H[K] = c[K] x`, `H[k] = c[k] x + P H[k+1]`, and the result is `H[0]`.
Backward walks the other way: `G[0]` is the incoming gradient and `G[k+1] = Pᵀ G[k]`. Then `dx = Σ c[k] G[k]`, and for
the edge u→v, `dP = Σ G[k][v] · H[k+1][u]`. Both need `G[k][v]` for the edges out of u, so one gather serves the two.

Lanes never mix, so they go a block at a time, and only one block's states need exist at once.
"""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.halo import Halo
from bronx_gnn.kernels.reference import EdgeFactors, EdgeNoise, EdgeSample, NormalParameters, Reference
from bronx_gnn.kernels.scratch import Scratch

KEPT_HISTORY_BYTES = 2 << 30
"""Up to this size the states `H` are kept for the backward pass. Past it they are made again, a block at a time."""

MAX_CHANNELS = 128
"""A kernel holds a node's block in registers. Wider lanes are cut into several that share their weights."""


class Draw(NamedTuple):
    """The arguments of `sample_edges` that have no gradient."""

    adjacency: Adjacency
    noise: EdgeNoise
    counted: int
    base_log_scale: float


class FusedBackend(Reference, abc.ABC):
    """Subclasses give the kernels. Each works on one block: edges are `[edges, lanes]`, nodes `[nodes, lanes,
    channels]`, and only the first axis may have a stride of its own. States may be bfloat16; sums never are."""

    block_width: int
    """The most numbers that a node has in one block."""
    most_state_bytes: int
    """Blocks narrow on graphs so large that one state would pass this size."""

    @abc.abstractmethod
    def normalise(self, adjacency: Adjacency, weights: Tensor, shares: Tensor) -> None:
        """`shares = weights / their sum over the row`."""

    @abc.abstractmethod
    def normalise_backward(self, adjacency: Adjacency, weights: Tensor, grad_shares: Tensor, grad: Tensor) -> None:
        """`grad = the gradient of the weights`, given that of the shares."""

    @abc.abstractmethod
    def product(self, adjacency: Adjacency, shares: Tensor, state: Tensor, x: Tensor, c: float, out: Tensor) -> None:
        """`out = c x + P state`, in the adjacency's working rows. With `c = 0`, `x` is not read."""

    @abc.abstractmethod
    def adjoint(self, by_source: Adjacency, shares: Tensor, grad: Tensor, state: Tensor, grad_shares: Tensor) -> None:
        """`grad_shares[u→v] += grad[v] · state[u]`, and then `state = Pᵀ grad`, in the working rows."""

    @abc.abstractmethod
    def dots(self, adjacency: Adjacency, keys: Tensor, queries: Tensor, out: Tensor) -> None:
        """`out[u→v] = keys[u] · queries[v]`."""

    @abc.abstractmethod
    def draw(self, draw: Draw, inputs: Sequence[Tensor], weights: Tensor) -> Tensor:
        """Fill `weights` and give the KL.

        `inputs` are the keys, both queries, the prior's two, and then both offsets if there are any, in float32.
        """

    @abc.abstractmethod
    def draw_backward(
        self, draw: Draw, inputs: Sequence[Tensor], weights: Tensor, grad_weights: Tensor, grad_kl: Tensor
    ) -> tuple[Tensor, ...]:
        """The gradients of `inputs`."""

    def transposed_product(self, adjacency: Adjacency, shares: Tensor, state: Tensor, out: Tensor) -> None:
        """`out = Pᵀ state`."""
        by_source, order = adjacency.transpose
        self.product(by_source, shares.index_select(0, order), state, out, 0.0, out)

    def add_terms(self, states: Tensor, coefficients: Sequence[float], out: Tensor) -> None:
        """`out += Σ coefficients[k] states[k]`."""
        for coefficient, state in zip(coefficients, states, strict=True):
            out.add_(state, alpha=coefficient)

    def permute(self, values: Tensor, order: Tensor, out: Tensor, *, inverse: bool = False) -> None:
        """`out = values[order]`, or for the inverse `out[order] = values`."""
        if inverse:
            out.index_copy_(0, order, values)
        else:
            torch.index_select(values, 0, order, out=out)

    def series(
        self,
        adjacency: Adjacency,
        weights: Tensor,
        x: Tensor,
        coefficients: Sequence[float],
        halo: Halo | None = None,
        sharing: int = 1,
        state_type: torch.dtype | None = None,
    ) -> Tensor:
        rows, lanes, channels = x.shape
        if not lanes * channels:
            return super().series(adjacency, weights, x, coefficients, halo)
        if channels > MAX_CHANNELS:
            narrow, pieces = _cut_channels(x)
            shared = weights.repeat_interleave(pieces, dim=1)
            result = self.series(adjacency, shared, narrow, coefficients, halo, sharing, state_type)
            return result.view(rows, lanes, pieces * MAX_CHANNELS)[..., :channels]

        max_rows = rows if halo is None else halo.max_rows
        state_type = state_type or x.dtype
        history_bytes = len(coefficients) * max_rows * lanes * channels * state_type.itemsize
        will_differentiate = torch.is_grad_enabled() and (weights.requires_grad or x.requires_grad)
        keep_history = will_differentiate and history_bytes * sharing <= KEPT_HISTORY_BYTES
        blocks = self.blocks(max_rows, lanes, channels)
        horner = _Horner(self, adjacency, coefficients, halo, blocks, keep_history, state_type)
        return _Series.apply(weights.contiguous(), x.contiguous(), horner)

    def edge_scores(self, adjacency: Adjacency, keys: Tensor, queries: Tensor) -> Tensor:
        _, lanes, channels = keys.shape
        if channels > MAX_CHANNELS:
            (keys, pieces) = _cut_channels(keys)
            (queries, _) = _cut_channels(queries)
            return self.edge_scores(adjacency, keys, queries).unflatten(1, (lanes, pieces)).sum(-1)
        return _EdgeScores.apply(keys.contiguous(), queries.contiguous(), adjacency, self)

    def sample_edges(
        self, adjacency: Adjacency, posterior: EdgeFactors, prior: NormalParameters, counted: int, noise: EdgeNoise
    ) -> EdgeSample:
        keys, mean_queries, scale_queries, base_log_scale, offsets = posterior
        fits = keys.dtype == torch.float32 and keys.shape[1:].numel() <= 2 * MAX_CHANNELS
        if not fits:
            return super().sample_edges(adjacency, posterior, prior, counted, noise)
        inputs = (each.contiguous() for each in (keys, mean_queries, scale_queries, *prior, *(offsets or ())))
        return EdgeSample(*_SampleEdges.apply(self, Draw(adjacency, noise, counted, base_log_scale), *inputs))

    def blocks(self, rows: int, lanes: int, channels: int) -> list[slice]:
        """Cut the lanes into equal blocks, so that one compiled kernel serves them all."""
        size = largest_divisor(lanes, max(1, self.widest_block(rows) // channels))
        return [slice(start, start + size) for start in range(0, lanes, size)]

    def widest_block(self, rows: int) -> int:
        return min(self.block_width, self.most_state_bytes // (4 * rows + 1))


def largest_divisor(number: int, most: int) -> int:
    return next(size for size in range(min(number, most), 0, -1) if number % size == 0)


def _cut_channels(x: Tensor) -> tuple[Tensor, int]:
    rows, lanes, channels = x.shape
    pieces = -(-channels // MAX_CHANNELS)
    padded = torch.nn.functional.pad(x, (0, pieces * MAX_CHANNELS - channels))
    return padded.reshape(rows, lanes * pieces, MAX_CHANNELS), pieces


@dataclass(frozen=True)
class _Horner:
    kernels: FusedBackend
    adjacency: Adjacency
    coefficients: Sequence[float]
    halo: Halo | None
    blocks: list[slice]
    keep_history: bool
    state_type: torch.dtype

    def states(self, count: int, x: Tensor) -> Scratch:
        """Give room for `count` states of one block, halo rows included."""
        shape = (count, self.adjacency.num_columns, *x[:, self.blocks[0]].shape[1:])
        return Scratch(shape, x.new_empty(0, dtype=self.state_type))

    def history(self, x: Tensor) -> Scratch:
        return self.states(len(self.coefficients) - 1, x)

    def shares(self, weights: Tensor) -> Tensor:
        shares = weights.new_empty(weights.shape)
        self.kernels.normalise(self.adjacency, weights, shares)
        return shares

    def descend(self, shares: Tensor, x: Tensor, states: Tensor, out: Tensor | None) -> None:
        """Work out `H[K]` down to `H[0]`, which goes to `out` if that is wanted.

        `H[k]` lands in `states[(k − 1) % len(states)]`, so two of them will do.
        """
        last = len(self.coefficients) - 1
        state = states[(last - 1) % len(states)]
        torch.mul(x, self.coefficients[last], out=state[: len(x)])
        for k in range(last - 1, 0, -1):
            previous = state
            state = states[(k - 1) % len(states)]
            self._product(shares, previous, x, self.coefficients[k], state)
        if out is not None:
            self._product(shares, state, x, self.coefficients[0], out)
        elif self.halo is not None:
            with self.halo.filling(state):
                pass

    def _product(self, shares: Tensor, state: Tensor, x: Tensor, c: float, out: Tensor) -> None:
        """The interior rows are worked out while the halo of `state` is on its way."""
        if self.halo is None:
            self.kernels.product(self.adjacency, shares, state, x, c, out)
            return
        interior, boundary = self.adjacency.interior_and_boundary
        with self.halo.filling(state):
            self.kernels.product(interior, shares, state, x, c, out)
        self.kernels.product(boundary, shares, state, x, c, out)

    def ascend(self, shares: Tensor, grad: Tensor, history: Tensor, grad_x: Tensor) -> Tensor:
        """Fill `grad_x`, and give the gradient of the shares.

        Each `G[k]` is written over `H[k]`, while that is in the cache.
        """
        by_source, order = self.adjacency.transpose
        shares_by_source = torch.empty_like(shares)
        self.kernels.permute(shares, order, shares_by_source)
        grad_by_source = shares.zero_()
        previous = grad.to(history.dtype)
        for state in history:
            self._adjoint(by_source, shares_by_source, previous, state, grad_by_source)
            previous = state
        grad_shares = shares_by_source
        self.kernels.permute(grad_by_source, order, grad_shares, inverse=True)
        first, *others = self.coefficients
        torch.mul(grad, first, out=grad_x)
        self.kernels.add_terms(history[:, : len(grad)], others, grad_x)
        return grad_shares

    def _adjoint(self, by_source: Adjacency, shares: Tensor, grad: Tensor, state: Tensor, grad_shares: Tensor) -> None:
        """The halo's rows go first, and are on their way home while the others are worked out."""
        if self.halo is None:
            self.kernels.adjoint(by_source, shares, grad, state, grad_shares)
            return
        owned, of_halo = by_source.owned_and_halo
        self.kernels.adjoint(of_halo, shares, grad, state, grad_shares)
        with self.halo.accumulating_to_owners(state):
            self.kernels.adjoint(owned, shares, grad, state, grad_shares)


class _Series(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, x: Tensor, horner: _Horner) -> Tensor:
        ctx.horner = horner
        ctx.histories = []
        ctx.save_for_backward(weights, x)
        result = torch.empty_like(x)
        for block in horner.blocks:
            states = horner.history(x) if horner.keep_history else horner.states(2, x)
            shares = horner.shares(weights[:, block])
            start = x[:, block].contiguous()
            horner.descend(shares, start, states.tensor, result[:, block])
            if horner.keep_history:
                ctx.histories.append(states)
            del states
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        horner: _Horner = ctx.horner
        weights, x = ctx.saved_tensors
        grad = grad.contiguous()
        grad_weights = torch.empty_like(weights)
        grad_x = torch.empty_like(x)
        # Last block first: its history is the one that the cache still holds.
        for block in reversed(horner.blocks):
            shares = horner.shares(weights[:, block])
            if ctx.histories:
                history = ctx.histories.pop()
            else:
                history = horner.history(x)
                horner.descend(shares, x[:, block].contiguous(), history.tensor, None)
            grad_shares = horner.ascend(shares, grad[:, block], history.tensor, grad_x[:, block])
            horner.kernels.normalise_backward(horner.adjacency, weights[:, block], grad_shares, grad_weights[:, block])
            del history
        return grad_weights, grad_x, None


class _EdgeScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keys: Tensor, queries: Tensor, adjacency: Adjacency, kernels: FusedBackend) -> Tensor:
        ctx.adjacency = adjacency
        ctx.kernels = kernels
        ctx.save_for_backward(keys, queries)
        scores = keys.new_empty(adjacency.num_edges, keys.shape[1])
        for block in kernels.blocks(*keys.shape):
            kernels.dots(adjacency, keys[:, block], queries[:, block], scores[:, block])
        return scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        keys, queries = ctx.saved_tensors
        grad = grad.contiguous()
        grad_keys = torch.empty_like(keys)
        grad_queries = torch.empty_like(queries)
        for block in ctx.kernels.blocks(*keys.shape):
            query = queries[:, block]
            ctx.kernels.product(ctx.adjacency, grad[:, block], keys[:, block], query, 0.0, grad_queries[:, block])
            ctx.kernels.transposed_product(ctx.adjacency, grad[:, block], query, grad_keys[:, block])
        return grad_keys, grad_queries, None, None


class _SampleEdges(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: FusedBackend, draw: Draw, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        weights = inputs[0].new_empty(draw.adjacency.num_edges, len(draw.noise.lanes))
        kl = kernels.draw(draw, inputs, weights)
        ctx.kernels = kernels
        ctx.draw = draw
        ctx.save_for_backward(weights, *inputs)
        return weights, kl

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_weights: Tensor, grad_kl: Tensor) -> tuple[Tensor | None, ...]:
        weights, *inputs = ctx.saved_tensors
        return None, None, *ctx.kernels.draw_backward(ctx.draw, inputs, weights, grad_weights.contiguous(), grad_kl)
