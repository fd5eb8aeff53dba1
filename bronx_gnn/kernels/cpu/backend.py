"""The `numba` backend: which kernel runs on what size of block."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.halo import Halo, with_halo
from bronx_gnn.jit import Kernel, over_rows, run_kernel, threads_for
from bronx_gnn.kernels.cpu import kernels, sampling
from bronx_gnn.kernels.cpu.launch import copies_of, over_edges, row_bounds, scattering_threads, sum_of
from bronx_gnn.kernels.cpu.sliced import sliced_series
from bronx_gnn.kernels.fused import Draw, FusedBackend
from bronx_gnn.kernels.reference import ONE_HOP

LOOKAHEAD = 8
_VALUES_AHEAD = 2048
"""Narrow rows are quickly used, so more of them have to be on their way to cover the memory's latency."""
CACHED_BYTES = 1 << 20
"""A state this small is in the level 2 cache already, and prefetching only costs."""
_LAST_CACHE_BYTES = 24 << 20
"""Blocks narrow until a state fits a common level 3 cache."""
_LEAST_CACHED_WIDTH = 32
"""Narrower ones lose more than the cache gives, since each pays again for every edge's index and every row's end."""
_NO_OFFSETS = (torch.empty(0, dtype=torch.float32),) * 2


class NumbaBackend(FusedBackend):
    name = "numba"
    block_width = 128  # Eight AVX-512 registers.
    most_state_bytes = 256 << 20

    def widest_block(self, rows: int) -> int:
        return min(super().widest_block(rows), max(_LEAST_CACHED_WIDTH, _LAST_CACHE_BYTES // (4 * rows + 1)))

    def normalise(self, adjacency: Adjacency, weights: Tensor, shares: Tensor) -> None:
        over_edges(kernels.normalise, (weights.shape[1],), adjacency, weights, shares)

    def normalise_backward(self, adjacency: Adjacency, weights: Tensor, grad_shares: Tensor, grad: Tensor) -> None:
        over_edges(kernels.normalise_backward, (weights.shape[1],), adjacency, weights, grad_shares, grad)

    def product(self, adjacency: Adjacency, shares: Tensor, state: Tensor, x: Tensor, c: float, out: Tensor) -> None:
        over_edges(kernels.product, gathering(state), adjacency, adjacency.working_rows, shares, state, x, c, out)

    def adjoint(self, by_source: Adjacency, shares: Tensor, grad: Tensor, state: Tensor, grad_shares: Tensor) -> None:
        over_edges(
            kernels.adjoint, gathering(state), by_source, by_source.working_rows, shares, grad, state, grad_shares
        )

    def dots(self, adjacency: Adjacency, keys: Tensor, queries: Tensor, out: Tensor) -> None:
        over_edges(kernels.dots, gathering(keys), adjacency, keys, queries, out)

    def transposed_product(self, adjacency: Adjacency, shares: Tensor, state: Tensor, out: Tensor) -> None:
        copies = copies_of(out, scattering_threads(adjacency))
        over_edges(kernels.scatter, tuple(state.shape[1:]), adjacency, shares, state, copies, threads=len(copies))
        out.copy_(sum_of(copies))

    def add_terms(self, states: Tensor, coefficients: Sequence[float], out: Tensor) -> None:
        by_node = states.flatten(2).transpose(0, 1)
        over_rows(kernels.add_terms, (by_node.shape[2],), len(out), by_node, np.array(coefficients), out)

    def permute(self, values: Tensor, order: Tensor, out: Tensor, *, inverse: bool = False) -> None:
        over_rows(kernels.permute, (values.shape[1], 4 * LOOKAHEAD, inverse), len(order), order, values, out)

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
        if tuple(coefficients) == ONE_HOP and 0 < x.shape[1:].numel() <= 2 * self.block_width:
            return _OneHop.apply(weights.contiguous(), with_halo(x, halo).contiguous(), adjacency)
        if halo is None and state_type is None:
            result = sliced_series(self, adjacency, weights, x, coefficients, sharing)
            if result is not None:
                return result
        return super().series(adjacency, weights, x, coefficients, halo, sharing, state_type)

    def draw(self, draw: Draw, inputs: Sequence[Tensor], weights: Tensor) -> Tensor:
        threads = threads_for(draw.adjacency.num_edges)
        kl = torch.zeros(threads, dtype=torch.float64)
        noise = draw.noise
        _over_chunks(sampling.draw, draw, inputs, threads, noise.keys, noise.stream, noise.lanes.start, kl, weights)
        return kl.sum().float()

    def draw_backward(
        self, draw: Draw, inputs: Sequence[Tensor], weights: Tensor, grad_weights: Tensor, grad_kl: Tensor
    ) -> tuple[Tensor, ...]:
        keys, mean_queries, scale_queries, prior_means, prior_log_scales, *offsets = inputs
        threads = scattering_threads(draw.adjacency)
        of_keys, *of_prior = (copies_of(each, threads) for each in (keys, prior_means, prior_log_scales))
        of_queries = (torch.zeros_like(mean_queries), torch.zeros_like(scale_queries))
        of_offsets = [torch.zeros_like(each) for each in offsets]
        gradients = (of_keys, *of_queries, *of_prior, *(of_offsets or _NO_OFFSETS))
        arguments = (float(grad_kl), weights, grad_weights, *gradients)
        _over_chunks(sampling.draw_backward, draw, inputs, threads, *arguments)
        return sum_of(of_keys), *of_queries, *map(sum_of, of_prior), *of_offsets


def gathering(source: Tensor) -> tuple[int, int, int]:
    """The shape of a kernel that gathers rows of `source`: lanes, channels, and how far ahead it prefetches."""
    _, lanes, channels = source.shape
    ahead = min(max(LOOKAHEAD, _VALUES_AHEAD // max(1, lanes * channels)), 16 * LOOKAHEAD)
    return lanes, channels, ahead if source.nbytes > CACHED_BYTES else 0


def _over_chunks(
    factory: Callable[..., Kernel], draw: Draw, inputs: Sequence[Tensor], threads: int, *args: Any
) -> None:
    adjacency = draw.adjacency
    _, heads, channels = inputs[0].shape
    bounds = adjacency.offsets.numpy()[row_bounds(adjacency, threads)]
    repeats = len(draw.noise.lanes) // heads
    shared = (adjacency.rows, adjacency.columns, repeats, draw.counted, draw.base_log_scale)
    offsets = inputs[5:] or _NO_OFFSETS
    flat = (each.view(-1) if isinstance(each, Tensor) else each for each in (*inputs[:5], *offsets, *args))
    run_kernel(factory, (heads, channels), bounds, *shared, *flat)


class _OneHop(torch.autograd.Function):
    """`P x`. A single product repays neither an array of shares nor putting the edges in their sources' order."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, x: Tensor, adjacency: Adjacency) -> Tensor:
        out = x.new_empty(adjacency.num_rows, *x.shape[1:])
        inverses = x.new_empty(out.shape[:2])
        over_edges(kernels.one_hop, gathering(x), adjacency, weights, x, inverses, out)
        ctx.adjacency = adjacency
        ctx.save_for_backward(weights, x, inverses, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        weights, x, inverses, out = ctx.saved_tensors
        grad_weights = torch.empty_like(weights)
        copies = copies_of(x, scattering_threads(ctx.adjacency))
        arguments = (weights, x, inverses, out, grad.contiguous(), grad_weights, copies)
        over_edges(kernels.one_hop_backward, gathering(x), ctx.adjacency, *arguments, threads=len(copies))
        return grad_weights, sum_of(copies), None
