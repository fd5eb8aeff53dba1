"""The `numba` backend for a graph on disk, without gradients. It goes through the edges once for each product.

What has a row for each edge stays on disk. Only the two states of one block of lanes are in memory.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from bronx_gnn.graph import on_disk
from bronx_gnn.graph.adjacency import Adjacency, Chunk
from bronx_gnn.graph.halo import Halo
from bronx_gnn.kernels.cpu import kernels
from bronx_gnn.kernels.cpu.backend import NumbaBackend, gathering
from bronx_gnn.kernels.cpu.launch import over_edges
from bronx_gnn.kernels.fused import MAX_CHANNELS, largest_divisor
from bronx_gnn.kernels.reference import EdgeFactors, EdgeNoise, EdgeOffsets, EdgeSample, NormalParameters
from bronx_gnn.kernels.scratch import Scratch

MOST_STATE_BYTES = 2 << 30
"""A lane whose state would be larger goes some of its channels at a time."""

_IN_MEMORY = NumbaBackend()


class StreamedBackend:
    name: ClassVar[str] = "numba"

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
        _, lanes, channels = x.shape
        rows = len(x) if halo is None else halo.max_rows
        result = torch.empty(x.shape, dtype=x.dtype)
        step = channels_at_once(rows, channels)
        for block in _IN_MEMORY.blocks(rows, lanes, step):
            for start in range(0, channels, step):
                piece = (slice(None), block, slice(start, start + step))
                _horner(adjacency, weights[:, block], x[piece], coefficients, halo, result[piece])
        return result

    def edge_scores(self, adjacency: Adjacency, keys: Tensor, queries: Tensor) -> Tensor:
        keys = keys.contiguous()
        return _by_chunks(adjacency, lambda own: _IN_MEMORY.edge_scores(own.adjacency, keys, queries[own.rows]))

    def edge_normals(self, adjacency: Adjacency, factors: EdgeFactors) -> NormalParameters:
        factors = factors._replace(keys=factors.keys.contiguous())

        def normals(own: Chunk) -> Tensor:
            return torch.stack(_IN_MEMORY.edge_normals(own.adjacency, _factors_of(own, factors)), dim=1)

        return NormalParameters(*_by_chunks(adjacency, normals).unbind(1))

    def sample_edges(
        self, adjacency: Adjacency, posterior: EdgeFactors, prior: NormalParameters, counted: int, noise: EdgeNoise
    ) -> EdgeSample:
        assert not counted, "only training needs the KL"
        posterior = posterior._replace(keys=posterior.keys.contiguous())
        prior = NormalParameters(*(each.contiguous() for each in prior))

        def sample(own: Chunk) -> Tensor:
            own_noise = noise._replace(keys=noise.keys[own.edges])
            return _IN_MEMORY.sample_edges(own.adjacency, _factors_of(own, posterior), prior, 0, own_noise).weights

        return EdgeSample(_by_chunks(adjacency, sample), torch.zeros(()))


def channels_at_once(rows: int, channels: int) -> int:
    return largest_divisor(channels, max(1, min(MAX_CHANNELS, MOST_STATE_BYTES // (4 * rows + 1))))


def _horner(
    adjacency: Adjacency,
    weights: Tensor,
    x: Tensor,
    coefficients: Sequence[float],
    halo: Halo | None,
    out: Tensor,
) -> None:
    rooms = [Scratch((adjacency.num_columns, *x.shape[1:]), x) for _ in range(2)]
    state, following = (room.tensor for room in rooms)
    torch.mul(x, coefficients[-1], out=state[: len(x)])
    for coefficient in reversed(coefficients[:-1]):
        if halo is not None:
            with halo.filling(state):
                pass
        for rows, edges, own in adjacency.chunks():
            inverses = x.new_empty(own.num_rows, x.shape[1])
            over_edges(
                kernels.one_hop, gathering(state), own, weights[edges].contiguous(), state, inverses, following[rows]
            )
            following[rows].add_(x[rows], alpha=coefficient)
        state, following = following, state
    out.copy_(state[: len(x)])


def _by_chunks(adjacency: Adjacency, function: Callable[[Chunk], Tensor]) -> Tensor:
    return on_disk.joined(map(function, adjacency.chunks()))


def _factors_of(chunk: Chunk, factors: EdgeFactors) -> EdgeFactors:
    rows, edges, _ = chunk
    offsets = factors.offsets and EdgeOffsets(*(each[edges] for each in factors.offsets))
    return factors._replace(
        mean_queries=factors.mean_queries[rows], scale_queries=factors.scale_queries[rows], offsets=offsets
    )
