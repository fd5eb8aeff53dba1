"""The `triton` backend: which kernel runs on what size of tile."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.halo import Halo
from bronx_gnn.kernels.fused import Draw, FusedBackend
from bronx_gnn.kernels.gpu import kernels, sampling
from bronx_gnn.kernels.reference import SMALLEST_TOTAL, Reference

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
        self.launch(kernels.normalise, adjacency, weights.shape[1:], weights, shares, SMALLEST_TOTAL)

    def normalise_backward(self, adjacency: Adjacency, weights: Tensor, grad_shares: Tensor, grad: Tensor) -> None:
        self.launch(
            kernels.normalise_backward, adjacency, weights.shape[1:], weights, grad_shares, grad, SMALLEST_TOTAL
        )

    def product(self, adjacency: Adjacency, shares: Tensor, state: Tensor, x: Tensor, c: float, out: Tensor) -> None:
        self.launch(
            kernels.product, adjacency, state.shape[1:], adjacency.working_rows, shares, state, x, float(c), out
        )

    def adjoint(self, by_source: Adjacency, shares: Tensor, grad: Tensor, state: Tensor, grad_shares: Tensor) -> None:
        self.launch(
            kernels.adjoint, by_source, state.shape[1:], by_source.working_rows, shares, grad, state, grad_shares
        )

    def dots(self, adjacency: Adjacency, keys: Tensor, queries: Tensor, out: Tensor) -> None:
        self.launch(kernels.dots, adjacency, keys.shape[1:], keys, queries, out)

    def draw(self, draw: Draw, inputs: Sequence[Tensor], weights: Tensor) -> Tensor:
        noise = draw.noise
        kl = weights.new_empty(draw.adjacency.num_rows)
        self._over_edges(sampling.draw, draw, inputs, noise.keys, noise.stream, noise.lanes.start, kl, weights)
        return kl.sum()

    def draw_backward(
        self, draw: Draw, inputs: Sequence[Tensor], weights: Tensor, grad_weights: Tensor, grad_kl: Tensor
    ) -> tuple[Tensor, ...]:
        keys, mean_queries, scale_queries, *_ = inputs
        of_queries = (torch.empty_like(mean_queries), torch.empty_like(scale_queries))
        of_edges = weights.new_empty(len(weights), 4, keys.shape[1])
        self._over_edges(
            sampling.draw_backward, draw, inputs, grad_kl.view(1), weights, grad_weights, *of_queries, of_edges
        )
        by_source, order = draw.adjacency.transpose
        ones = mean_queries.new_ones(*mean_queries.shape[:2], 1)

        def over_sources(which: int, of_rows: Tensor) -> Tensor:
            out = of_rows.new_empty(len(keys), *of_rows.shape[1:])
            self.product(by_source, of_edges[:, which].index_select(0, order), of_rows, out, 0.0, out)
            return out

        of_keys = over_sources(0, mean_queries).add_(over_sources(1, scale_queries))
        return of_keys, *of_queries, over_sources(2, ones).squeeze(2), over_sources(3, ones).squeeze(2)

    def _over_edges(self, kernel: Any, draw: Draw, inputs: Sequence[Tensor], *args: Tensor | float) -> None:
        shape = inputs[0].shape[1:]
        repeats = len(draw.noise.lanes) // shape[0]
        self.launch(kernel, draw.adjacency, shape, repeats, draw.counted, float(draw.base_log_scale), *inputs, *args)

    def launch(self, kernel: Any, adjacency: Adjacency, shape: Sequence[int], *args: Tensor | float) -> None:
        programs = len(adjacency.working_rows)
        if not programs:
            return
        device = adjacency.offsets.device
        # Triton launches on the current device, whichever one the tensors are on.
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            kernel[(programs,)](*arguments(adjacency, args), **tile(*shape), num_warps=WARPS)


def arguments(adjacency: Adjacency, args: Sequence[Tensor | float]) -> list[Tensor | float]:
    with_strides = ((arg, arg.stride(0)) if isinstance(arg, Tensor) else (arg,) for arg in args)
    return [adjacency.offsets, adjacency.columns, *(value for values in with_strides for value in values)]


def tile(lanes: int, channels: int | None = None) -> dict[str, int]:
    sides = {"LANES": lanes, "L": triton.next_power_of_2(lanes)}
    if channels is not None:
        sides |= {"CHANNELS": channels, "C": triton.next_power_of_2(channels)}
    return sides | {"STEP": min(32, max(2, TILE // (sides["L"] * sides.get("C", 1))))}
