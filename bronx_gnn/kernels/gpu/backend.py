"""The `triton` backend: which kernel runs on what size of tile."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.halo import Halo
from bronx_gnn.kernels.fused import Draw, FusedBackend
from bronx_gnn.kernels.gpu import kernels, sampling
from bronx_gnn.kernels.gpu.hubs import Hubs, hubs_of
from bronx_gnn.kernels.reference import SMALLEST_TOTAL, Reference
from bronx_gnn.noise.gpu_kernel import launching_on

TILE = 1024
"""Edges × lanes × channels in a program's registers: 16 numbers for each thread of `WARPS` warps."""
WARPS = 2


class TritonBackend(FusedBackend):
    """The kernels are for float32. Other types take the reference's path."""

    name = "triton"
    block_width = 256
    most_state_bytes = 1 << 30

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
        backend = FusedBackend if x.dtype == torch.float32 else Reference
        return backend.series(self, adjacency, weights, x, coefficients, halo, sharing, state_type)

    def edge_scores(self, adjacency: Adjacency, keys: Tensor, queries: Tensor) -> Tensor:
        backend = FusedBackend if keys.dtype == torch.float32 else Reference
        return backend.edge_scores(self, adjacency, keys, queries)

    def normalise(self, adjacency: Adjacency, weights: Tensor, shares: Tensor) -> None:
        hubs = hubs_of(adjacency)
        self.launch(kernels.normalise, _short(adjacency), weights.shape[1:], weights, shares, SMALLEST_TOTAL)
        if hubs:
            edges, _ = hubs.edges
            shares[edges] = weights[edges] / self._totals(hubs, weights).clamp_min(SMALLEST_TOTAL)

    def normalise_backward(self, adjacency: Adjacency, weights: Tensor, grad_shares: Tensor, grad: Tensor) -> None:
        hubs = hubs_of(adjacency)
        arrays = (weights, grad_shares, grad)
        self.launch(kernels.normalise_backward, _short(adjacency), weights.shape[1:], *arrays, SMALLEST_TOTAL)
        if hubs:
            edges, _ = hubs.edges
            totals = self._totals(hubs, weights).clamp_min(SMALLEST_TOTAL)
            of_shares = grad_shares[edges]
            grad[edges] = weights[edges] * of_shares
            grad[edges] = (of_shares - self._totals(hubs, grad) / totals) / totals

    def product(self, adjacency: Adjacency, shares: Tensor, state: Tensor, x: Tensor, c: float, out: Tensor) -> None:
        self.launch(kernels.product, _short(adjacency), state.shape[1:], shares, state, x, float(c), out)
        if hubs := hubs_of(adjacency):
            sums = shares.new_empty(len(hubs.owners), *state.shape[1:])
            self.product(hubs.segments, shares, state, sums, 0.0, sums)
            self._join(hubs, sums, out, x, c)

    def adjoint(self, by_source: Adjacency, shares: Tensor, grad: Tensor, state: Tensor, grad_shares: Tensor) -> None:
        self.launch(kernels.adjoint, _short(by_source), state.shape[1:], shares, grad, state, grad_shares)
        if hubs := hubs_of(by_source):
            own = state[hubs.owners].float()
            self.adjoint(hubs.segments, shares, grad, own, grad_shares)
            self._join(hubs, own, state)

    def dots(self, adjacency: Adjacency, keys: Tensor, queries: Tensor, out: Tensor) -> None:
        self.launch(kernels.dots, _short(adjacency), keys.shape[1:], keys, queries, out)
        if hubs := hubs_of(adjacency):
            self.dots(hubs.segments, keys, queries[hubs.owners], out)

    def draw(self, draw: Draw, inputs: Sequence[Tensor], weights: Tensor) -> Tensor:
        noise = draw.noise
        kl = weights.new_zeros(draw.adjacency.num_rows)
        self._over_edges(sampling.draw, draw, inputs, noise.keys, noise.stream, noise.lanes.start, kl, weights)
        hubs = hubs_of(draw.adjacency)
        return kl.sum() + self.draw(*_of_segments(hubs, draw, inputs), weights) if hubs else kl.sum()

    def draw_backward(
        self, draw: Draw, inputs: Sequence[Tensor], weights: Tensor, grad_weights: Tensor, grad_kl: Tensor
    ) -> tuple[Tensor, ...]:
        keys, mean_queries, scale_queries, _, _, *offsets = inputs
        of_edges = weights.new_empty(len(weights), 4, keys.shape[1])

        def by_rows(draw: Draw, inputs: Sequence[Tensor]) -> list[Tensor]:
            grads = [torch.empty_like(queries) for queries in inputs[1:3]]
            self._over_edges(
                sampling.draw_backward, draw, inputs, grad_kl.view(1), weights, grad_weights, *grads, of_edges
            )
            return grads

        of_queries = by_rows(draw, inputs)
        if hubs := hubs_of(draw.adjacency):
            for sums, out in zip(by_rows(*_of_segments(hubs, draw, inputs)), of_queries, strict=True):
                self._join(hubs, sums, out)
        by_source, order = draw.adjacency.transpose
        ones = mean_queries.new_ones(*mean_queries.shape[:2], 1)

        def over_sources(which: int, of_rows: Tensor) -> Tensor:
            out = of_rows.new_empty(len(keys), *of_rows.shape[1:])
            self.product(by_source, of_edges[:, which].index_select(0, order), of_rows, out, 0.0, out)
            return out

        of_keys = over_sources(0, mean_queries).add_(over_sources(1, scale_queries))
        of_prior = (over_sources(2, ones).squeeze(2), over_sources(3, ones).squeeze(2))
        return of_keys, *of_queries, *of_prior, *((of_edges[:, 0], of_edges[:, 2]) if offsets else ())

    def _join(self, hubs: Hubs, sums: Tensor, out: Tensor, x: Tensor | None = None, c: float = 0.0) -> None:
        """`out = c x + the sums of its segments`, in each hub's row."""
        ones = sums.new_ones(hubs.joining.num_edges, sums.shape[1])
        self.product(hubs.joining, ones, sums, out if x is None else x, c, out)

    def _totals(self, hubs: Hubs, values: Tensor) -> Tensor:
        """Give for each edge of a hub the sum of the values in its row."""
        lanes = values.shape[1]
        ones = values.new_ones(1, lanes, 1).expand(hubs.segments.num_columns, -1, -1)
        sums = values.new_empty(len(hubs.owners), lanes, 1)
        self.product(hubs.segments, values, ones, sums, 0.0, sums)
        totals = values.new_empty(hubs.joining.num_rows, lanes, 1)
        self._join(hubs, sums, totals)
        return totals[hubs.edges[1], :, 0]

    def _over_edges(self, kernel: Any, draw: Draw, inputs: Sequence[Tensor], *args: Tensor | float) -> None:
        shape = inputs[0].shape[1:]
        offsets = inputs[5:]
        scalars = (len(draw.noise.lanes) // shape[0], draw.counted, int(bool(offsets)), float(draw.base_log_scale))
        # Where there are no offsets, the prior's arrays stand in their place and are not read.
        self.launch(kernel, _short(draw.adjacency), shape, *scalars, *inputs[:5], *(offsets or inputs[3:5]), *args)

    def launch(self, kernel: Any, adjacency: Adjacency, shape: Sequence[int], *args: Tensor | float) -> None:
        programs = len(adjacency.working_rows)
        if not programs:
            return
        with launching_on(adjacency.offsets.device):
            kernel[(programs,)](*arguments(adjacency, args), **tile(*shape), num_warps=WARPS)


def _short(adjacency: Adjacency) -> Adjacency:
    hubs = hubs_of(adjacency)
    return hubs.others if hubs else adjacency


def _of_segments(hubs: Hubs, draw: Draw, inputs: Sequence[Tensor]) -> tuple[Draw, list[Tensor]]:
    keys, mean_queries, scale_queries, *others = inputs
    queries = (mean_queries[hubs.owners], scale_queries[hubs.owners])
    return draw._replace(adjacency=hubs.segments), [keys, *queries, *others]


def arguments(adjacency: Adjacency, args: Sequence[Tensor | float]) -> list[Tensor | float]:
    with_strides = ((arg, arg.stride(0)) if isinstance(arg, Tensor) else (arg,) for arg in args)
    pattern = (adjacency.offsets, adjacency.columns, adjacency.working_rows)
    return [*pattern, *(value for values in with_strides for value in values)]


def tile(lanes: int, channels: int | None = None) -> dict[str, int]:
    sides = {"LANES": lanes, "L": triton.next_power_of_2(lanes)}
    if channels is not None:
        sides |= {"CHANNELS": channels, "C": triton.next_power_of_2(channels)}
    return sides | {"STEP": min(32, max(2, TILE // (sides["L"] * sides.get("C", 1))))}
