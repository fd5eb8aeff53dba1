"""The CPU kernels of `sample_edges`: one pass from keys and queries to the weights and the KL, and one pass back.

They go a chunk of edges at a time. A chunk is gathered into buffers that stay in the level 1 cache, so that the
arithmetic of `arithmetic.py` runs as full vectors however few the heads. The backward pass gathers again, and so needs
nothing of an edge but its weight.

Thread `t` takes the edges from `bounds[t]` to `bounds[t + 1]`, which are whole rows. All arrays are flat, so that
their strides are constants. An edge has `repeats` weights for each head, which are samples of the same normal.
Where the means have no offsets, those arrays are empty.
"""

import numpy as np
from numba import prange
from numpy import ndarray, uint64

from bronx_gnn.jit import Kernel
from bronx_gnn.kernels.cpu import arithmetic
from bronx_gnn.kernels.cpu.kernels import ahead
from bronx_gnn.kernels.cpu.simd import add_to, fold, full, load, prefetch, spread, store
from bronx_gnn.noise.kernel import seeded

_VALUES_AT_ONCE = 512
_LOOKAHEAD = 16


def draw(heads: int, channels: int) -> Kernel:
    width = heads * channels
    edges_at_once = _VALUES_AT_ONCE // heads

    def kernel(
        bounds: ndarray,
        rows: ndarray,
        columns: ndarray,
        repeats: int,
        counted: int,
        base: float,
        keys: ndarray,
        mean_queries: ndarray,
        scale_queries: ndarray,
        prior_means: ndarray,
        prior_log_scales: ndarray,
        offsets: ndarray,
        prior_offsets: ndarray,
        edge_keys: ndarray,
        stream: int,
        first_lane: int,
        kl: ndarray,
        weights: ndarray,
    ) -> None:
        for thread in prange(len(bounds) - 1):
            lanes = arithmetic.lane_steps(edges_at_once, heads)
            seeds = np.empty(_VALUES_AT_ONCE, uint64)
            mean, log_scale, scale, prior_mean, prior_log_scale, sample, spare, _ = arithmetic.buffers(_VALUES_AT_ONCE)
            for start in range(bounds[thread], bounds[thread + 1], edges_at_once):
                edges = min(edges_at_once, bounds[thread + 1] - start)
                for position in range(edges):
                    edge = uint64(start + position)
                    row = rows[edge]
                    column = columns[edge]
                    place = position * heads
                    later = ahead(columns, edge, _LOOKAHEAD)
                    prefetch(keys, later * width, width)
                    prefetch(prior_means, later * heads, heads)
                    prefetch(prior_log_scales, later * heads, heads)
                    key = load(keys, column * width, width)
                    store(mean, place, fold(key * load(mean_queries, row * width, width), channels))
                    store(log_scale, place, fold(key * load(scale_queries, row * width, width), channels))
                    store(prior_mean, place, load(prior_means, column * heads, heads))
                    store(prior_log_scale, place, load(prior_log_scales, column * heads, heads))
                    store(seeds, place, full(seeds, seeded(edge_keys[edge], stream), heads))
                values = edges * heads
                if len(offsets):
                    arithmetic.add(values, offsets[start * heads :], mean)
                    arithmetic.add(values, prior_offsets[start * heads :], prior_mean)
                in_kl = min(values, (counted - start) * heads)
                arithmetic.absolute(values, base, log_scale)
                arithmetic.scales(values, log_scale, scale)
                kl[thread] += arithmetic.kl(in_kl, mean, log_scale, scale, prior_mean, prior_log_scale)
                for repeat in range(repeats):
                    arithmetic.standard_normal(values, seeds, lanes, first_lane + repeat * heads, spare, sample)
                    arithmetic.weights(values, mean, scale, sample)
                    for position in range(edges):
                        lane = ((start + position) * repeats + repeat) * heads
                        store(weights, lane, load(sample, position * heads, heads))

    return kernel


def draw_backward(heads: int, channels: int) -> Kernel:
    """Add the sample's gradients. Those of the sources have a copy for each thread, one after another."""
    width = heads * channels
    edges_at_once = _VALUES_AT_ONCE // heads

    def kernel(
        bounds: ndarray,
        rows: ndarray,
        columns: ndarray,
        repeats: int,
        counted: int,
        base: float,
        keys: ndarray,
        mean_queries: ndarray,
        scale_queries: ndarray,
        prior_means: ndarray,
        prior_log_scales: ndarray,
        offsets: ndarray,
        prior_offsets: ndarray,
        grad_kl: float,
        weights: ndarray,
        grad_weights: ndarray,
        grad_keys: ndarray,
        grad_mean_queries: ndarray,
        grad_scale_queries: ndarray,
        grad_prior_means: ndarray,
        grad_prior_log_scales: ndarray,
        grad_offsets: ndarray,
        grad_prior_offsets: ndarray,
    ) -> None:
        for thread in prange(len(bounds) - 1):
            buffers = arithmetic.buffers(_VALUES_AT_ONCE)
            mean, log_scale, prior_mean, prior_log_scale, weight, grad, grad_mean, grad_log_scale = buffers
            own_copy = np.int64(thread) * (len(keys) // width)
            for start in range(bounds[thread], bounds[thread + 1], edges_at_once):
                edges = min(edges_at_once, bounds[thread + 1] - start)
                for position in range(edges):
                    edge = uint64(start + position)
                    row = rows[edge]
                    column = columns[edge]
                    place = position * heads
                    later = ahead(columns, edge, _LOOKAHEAD)
                    prefetch(keys, later * width, width)
                    prefetch(prior_means, later * heads, heads)
                    prefetch(prior_log_scales, later * heads, heads)
                    prefetch(grad_keys, (own_copy + column) * width, width)
                    prefetch(grad_prior_means, (own_copy + column) * heads, heads)
                    prefetch(grad_prior_log_scales, (own_copy + column) * heads, heads)
                    key = load(keys, column * width, width)
                    store(mean, place, fold(key * load(mean_queries, row * width, width), channels))
                    store(log_scale, place, fold(key * load(scale_queries, row * width, width), channels))
                    store(prior_mean, place, load(prior_means, column * heads, heads))
                    store(prior_log_scale, place, load(prior_log_scales, column * heads, heads))
                values = edges * heads
                if len(offsets):
                    arithmetic.add(values, offsets[start * heads :], mean)
                    arithmetic.add(values, prior_offsets[start * heads :], prior_mean)
                in_kl = min(values, (counted - start) * heads)
                arithmetic.absolute(values, base, log_scale)
                arithmetic.kl_backward(
                    values, in_kl, grad_kl, mean, log_scale, prior_mean, prior_log_scale, grad_mean, grad_log_scale
                )
                for repeat in range(repeats):
                    for position in range(edges):
                        lane = ((start + position) * repeats + repeat) * heads
                        store(weight, position * heads, load(weights, lane, heads))
                        store(grad, position * heads, load(grad_weights, lane, heads))
                    arithmetic.weights_backward(values, weight, grad, mean, grad_mean, grad_log_scale)
                arithmetic.absolute_backward(values, log_scale, grad_log_scale)
                if len(offsets):
                    arithmetic.add(values, grad_mean, grad_offsets[start * heads :])
                    arithmetic.add(values, prior_mean, grad_prior_offsets[start * heads :])
                for position in range(edges):
                    row = rows[uint64(start + position)]
                    column = columns[uint64(start + position)]
                    place = position * heads
                    of_mean = spread(load(grad_mean, place, heads), channels)
                    of_scale = spread(load(grad_log_scale, place, heads), channels)
                    key = load(keys, column * width, width)
                    add_to(grad_mean_queries, row * width, of_mean * key)
                    add_to(grad_scale_queries, row * width, of_scale * key)
                    of_key = of_mean * load(mean_queries, row * width, width)
                    of_key = of_key + of_scale * load(scale_queries, row * width, width)
                    add_to(grad_keys, (own_copy + column) * width, of_key)
                    add_to(grad_prior_means, (own_copy + column) * heads, load(prior_mean, place, heads))
                    add_to(grad_prior_log_scales, (own_copy + column) * heads, load(prior_log_scale, place, heads))

    return kernel
