"""The series on a graph so small that a cache line for each node fits the level 2 cache, as a sampled part is.

It goes a cache line of lanes at a time, so its gathers stay in that cache. With so little to do for an edge, each row's
end and its running sum would set the pace. So rows of like length go together, in the sliced ELLPACK format. The
mathematics and the order of each sum are those of `fused.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.jit import Kernel, over_rows, run_kernel, threads_for
from bronx_gnn.kernels import fused
from bronx_gnn.kernels.cpu import sliced_kernels
from bronx_gnn.kernels.cpu.sliced_kernels import HEIGHT
from bronx_gnn.kernels.fused import FusedBackend, largest_divisor
from bronx_gnn.kernels.scratch import Scratch

BLOCK_WIDTH = 16
MOST_BLOCK_BYTES = 2 << 20
LEAST_STATE_BYTES = 256 << 10
"""Up to this, all lanes fit the cache together."""
MOST_SLOTS_FOR_AN_EDGE = 1.5
_MOST_NODES = (1 << 16) - HEIGHT
"""Columns have 16 bits."""
_FEWEST_TERMS = 4
"""Fewer do not repay dealing the shares and the states into blocks."""


class Slices(NamedTuple):
    """Slice `i` has the slots from `offsets[i]` to `offsets[i + 1]`: its rows' first edges, then their second ones, and
    so on. Rows with the edges [a, b], [c], [d] and [e] give [a, c, d, e, b, −1, −1, −1].
    """

    offsets: np.ndarray
    columns: np.ndarray
    edges: np.ndarray


class SlicedGraph:
    """A square adjacency whose nodes are sorted by degree, in slices by destination and by source."""

    def __init__(self, adjacency: Adjacency) -> None:
        self._destinations = adjacency.rows.numpy()
        self._sources = adjacency.columns.numpy()
        incoming = adjacency.offsets.diff().numpy()
        outgoing = np.bincount(self._sources, minlength=len(incoming))
        order = np.lexsort([outgoing, incoming]).astype(np.int32)
        # Empty slots point to a last row of zeros. A share of 0 would not stop a real node's NaN.
        padding = (0, HEIGHT - len(order) % HEIGHT)
        self.nodes = np.pad(order, padding, constant_values=-1)
        self._places = order.argsort().astype(np.int32)
        self._offsets = [_slice_offsets(np.pad(degrees[order], padding)) for degrees in (incoming, outgoing)]
        self.is_compact = sum(each[-1] for each in self._offsets) <= 2 * MOST_SLOTS_FOR_AN_EDGE * len(self._sources)

    @cached_property
    def by_destination(self) -> Slices:
        return self._fill(self._offsets[0], self._destinations, self._sources)

    @cached_property
    def by_source(self) -> Slices:
        return self._fill(self._offsets[1], self._sources, self._destinations)

    def _fill(self, offsets: np.ndarray, rows: np.ndarray, others: np.ndarray) -> Slices:
        first_slots = (offsets[:-1, None] + np.arange(HEIGHT)).ravel()
        columns = np.full(offsets[-1], len(self.nodes) - 1, np.uint16)
        edges = np.full(offsets[-1], -1, np.int32)
        over_rows(sliced_kernels.fill_slots, (), 1, rows, others, self._places, first_slots, columns, edges)
        return Slices(offsets, columns, edges)


def _slice_offsets(degrees: np.ndarray) -> np.ndarray:
    return np.pad(HEIGHT * degrees.reshape(-1, HEIGHT).max(axis=1).cumsum(), (1, 0))


_graphs: WeakKeyDictionary[Adjacency, SlicedGraph] = WeakKeyDictionary()


def sliced_series(
    kernels: FusedBackend, adjacency: Adjacency, weights: Tensor, x: Tensor, coefficients: Sequence[float], sharing: int
) -> Tensor | None:
    """Give the series in slices, or None where whole rows are quicker."""
    rows, lanes, channels = x.shape
    if x.nbytes <= LEAST_STATE_BYTES or rows > _MOST_NODES:
        return None
    if channels > 2 * BLOCK_WIDTH or len(coefficients) < _FEWEST_TERMS:
        return None
    blocks = lanes // largest_divisor(lanes, max(1, BLOCK_WIDTH // channels))
    threads = threads_for(adjacency.num_edges)
    keep_history = torch.is_grad_enabled() and (weights.requires_grad or x.requires_grad)
    history_bytes = keep_history * len(coefficients) * x.nbytes * sharing
    if x.nbytes > blocks * MOST_BLOCK_BYTES or blocks < threads or history_bytes > fused.KEPT_HISTORY_BYTES:
        return None
    if adjacency not in _graphs:
        _graphs[adjacency] = SlicedGraph(adjacency)
    if not _graphs[adjacency].is_compact:
        return None
    plan = _Plan(kernels, adjacency, _graphs[adjacency], np.array(coefficients), blocks, threads, keep_history)
    return _SlicedSeries.apply(weights.contiguous(), x.contiguous(), plan)


@dataclass(frozen=True)
class _Plan:
    kernels: FusedBackend
    adjacency: Adjacency
    graph: SlicedGraph
    coefficients: np.ndarray
    blocks: int
    threads: int
    keep_history: bool

    def deal(self, values: Tensor, order: np.ndarray) -> Scratch:
        """`values[order]`, one block of lanes after another."""
        width = values.shape[1:].numel() // self.blocks
        dealt = Scratch((self.blocks * len(order) * width,), values)
        over_rows(sliced_kernels.deal, (self.blocks, width, False), len(order), order, values.view(-1), dealt.tensor)
        return dealt

    def collect(self, dealt: Tensor, order: np.ndarray, out: Tensor) -> Tensor:
        width = out.shape[1:].numel() // self.blocks
        over_rows(sliced_kernels.deal, (self.blocks, width, True), len(order), order, out.view(-1), dealt)
        return out

    def run(self, factory: Callable[..., Kernel], x: Tensor, slices: Slices, shares: Tensor, *args: Any) -> None:
        dealt = self.deal(shares, slices.edges)
        bounds = np.arange(self.threads + 1) * self.blocks // self.threads
        shape = (x.shape[1] // self.blocks, x.shape[2])
        run_kernel(factory, shape, bounds, slices.offsets, slices.columns, dealt.tensor, self.coefficients, *args)

    def shares(self, weights: Tensor) -> Tensor:
        shares = torch.empty_like(weights)
        self.kernels.normalise(self.adjacency, weights, shares)
        return shares

    def descend(self, shares: Tensor, x: Tensor) -> tuple[Scratch, Scratch]:
        """The result, still dealt, and the states on the way to it."""
        result = self.deal(x, self.graph.nodes)
        kept, copies = (len(self.coefficients) - 1, self.blocks) if self.keep_history else (2, self.threads)
        states = Scratch((copies * kept * len(result.tensor) // self.blocks,), x)
        arguments = (kept, self.keep_history, states.tensor, result.tensor)
        self.run(sliced_kernels.descend, x, self.graph.by_destination, shares, *arguments)
        return result, states


class _SlicedSeries(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, x: Tensor, plan: _Plan) -> Tensor:
        result, ctx.history = plan.descend(plan.shares(weights), x)
        ctx.plan = plan
        ctx.save_for_backward(weights, x)
        return plan.collect(result.tensor, plan.graph.nodes, torch.empty_like(x))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        plan: _Plan = ctx.plan
        weights, x = ctx.saved_tensors
        shares = plan.shares(weights)
        # A backward pass writes over the history, so a second one has to make it again.
        history = ctx.history or plan.descend(shares, x)[1]
        ctx.history = None
        by_source = plan.graph.by_source
        grad_x = plan.deal(grad.contiguous(), plan.graph.nodes)
        grad_shares = weights.new_zeros(len(by_source.edges) * weights.shape[1])
        plan.run(sliced_kernels.ascend, x, by_source, shares, history.tensor, grad_x.tensor, grad_shares)
        grad_weights = plan.collect(grad_shares, by_source.edges, out=shares)
        plan.kernels.normalise_backward(plan.adjacency, weights, grad_weights, grad_weights)
        return grad_weights, plan.collect(grad_x.tensor, plan.graph.nodes, torch.empty_like(x)), None
