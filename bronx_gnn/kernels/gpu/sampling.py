"""The GPU kernels of `sample_edges`. One program takes one row, as in `kernels.py`, and hashes its edges' noise.

An edge has `repeats` weights for each of the `LANES` normals, which are samples of it.
"""
# mypy: disable-error-code="no-untyped-def"

import math

import triton
import triton.language as tl

from bronx_gnn.kernels.gpu.tiles import edge_tile, gather, node_tile
from bronx_gnn.kernels.reference import LEAST_WEIGHT, LOG_SCALE_RANGE
from bronx_gnn.noise import quantile
from bronx_gnn.noise.gpu_kernel import lane_values, seeded

_CENTRE = tl.constexpr(quantile.CENTRE)
_TAIL = tl.constexpr(quantile.TAIL)
_ROOT_TWO = tl.constexpr(math.sqrt(2))
_LEAST = tl.constexpr(LEAST_WEIGHT)
_LOWEST, _HIGHEST = map(tl.constexpr, LOG_SCALE_RANGE)


@triton.jit
def _standard_normal(seeds, lanes):
    share = lane_values(seeds, lanes)
    depth = -tl.log(4 * share * (1 - share))
    is_central = depth < 5
    x = tl.where(is_central, depth - 2.5, tl.sqrt(tl.abs(depth)) - 3)
    total = tl.zeros_like(x)
    for power in tl.static_range(8, -1, -1):
        total = total * x + tl.where(is_central, _CENTRE[power], _TAIL[power])
    return _ROOT_TWO * (2 * share - 1) * total


@triton.jit
def _of_sources(array, stride, columns, first, stop, LANES: tl.constexpr, L: tl.constexpr, STEP: tl.constexpr):
    """The lanes of the next edges' sources, `[STEP, L]`."""
    edge = first + tl.arange(0, STEP)[:, None]
    lane = tl.arange(0, L)[None, :]
    column = tl.load(columns + edge, mask=edge < stop, other=0).to(tl.int64)
    return tl.load(array + column * stride + lane, mask=(edge < stop) & (lane < LANES), other=0.0)


@triton.jit
def _of_edges(array, stride, exists, first, stop, LANES: tl.constexpr, L: tl.constexpr, STEP: tl.constexpr):
    """The lanes of the next edges, `[STEP, L]`, or zeros where there is no such array."""
    pointers, present = edge_tile(array, stride, first, stop * exists, LANES, L, STEP)
    return tl.load(pointers, mask=present, other=0.0)


@triton.jit
def _held(log_scale):
    """Within its range. A NaN is kept."""
    return tl.where(log_scale < _LOWEST, _LOWEST, tl.where(log_scale > _HIGHEST, _HIGHEST, log_scale))


@triton.jit(do_not_specialize=["repeats", "counted", "has_offsets", "stream", "first_lane"])
def draw(
    offsets,
    columns,
    rows,
    repeats,
    counted,
    has_offsets,
    base,
    keys,
    keys_stride,
    mean_queries,
    mean_queries_stride,
    scale_queries,
    scale_queries_stride,
    prior_means,
    prior_means_stride,
    prior_log_scales,
    prior_log_scales_stride,
    mean_offsets,
    mean_offsets_stride,
    prior_offsets,
    prior_offsets_stride,
    edge_keys,
    edge_keys_stride,
    stream,
    first_lane,
    kl,
    kl_stride,
    weights,
    weights_stride,
    LANES: tl.constexpr,
    L: tl.constexpr,
    STEP: tl.constexpr,
    CHANNELS: tl.constexpr,
    C: tl.constexpr,
):
    """`kl` gets each row's sum."""
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    first = tl.load(offsets + row)
    stop = tl.load(offsets + row + 1)
    place, exists = node_tile(LANES, CHANNELS, L, C)
    mean_query = tl.load(mean_queries + row * mean_queries_stride + place, mask=exists, other=0.0)
    scale_query = tl.load(scale_queries + row * scale_queries_stride + place, mask=exists, other=0.0)
    total = tl.zeros([STEP, L], tl.float32)
    while first < stop:
        edge = first + tl.arange(0, STEP)[:, None]
        key = gather(keys, keys_stride, columns, first, stop, place, exists, STEP)
        mean = tl.sum(key * mean_query[None, :, :], 2)
        mean += _of_edges(mean_offsets, mean_offsets_stride, has_offsets, first, stop, LANES, L, STEP)
        log_scale = _held(tl.sum(key * scale_query[None, :, :], 2) + base)
        scale = tl.exp(log_scale)
        gap = mean - _of_sources(prior_means, prior_means_stride, columns, first, stop, LANES, L, STEP)
        gap -= _of_edges(prior_offsets, prior_offsets_stride, has_offsets, first, stop, LANES, L, STEP)
        prior_log_scale = _of_sources(prior_log_scales, prior_log_scales_stride, columns, first, stop, LANES, L, STEP)
        ratio = (scale * scale + gap * gap) * tl.exp(-2 * prior_log_scale)
        targets, present = edge_tile(weights, weights_stride, first, stop, LANES, L, STEP)
        total += tl.where(present & (edge < counted), 0.5 * (ratio - 1) + (prior_log_scale - log_scale), 0.0)

        edge_key = tl.load(edge_keys + edge * edge_keys_stride, mask=edge < stop, other=0)
        seeds = seeded(edge_key, stream)
        done = 0
        while done < repeats * LANES:
            noise = _standard_normal(seeds, first_lane + done + tl.arange(0, L)[None, :])
            weight = tl.sigmoid(mean + scale * noise)
            tl.store(targets + done, tl.where(weight < _LEAST, _LEAST, weight), mask=present)
            done += LANES
        first += STEP
    tl.store(kl + row * kl_stride, tl.sum(total))


@triton.jit(do_not_specialize=["repeats", "counted", "has_offsets"])
def draw_backward(
    offsets,
    columns,
    rows,
    repeats,
    counted,
    has_offsets,
    base,
    keys,
    keys_stride,
    mean_queries,
    mean_queries_stride,
    scale_queries,
    scale_queries_stride,
    prior_means,
    prior_means_stride,
    prior_log_scales,
    prior_log_scales_stride,
    mean_offsets,
    mean_offsets_stride,
    prior_offsets,
    prior_offsets_stride,
    grad_kl,
    grad_kl_stride,
    weights,
    weights_stride,
    grad_weights,
    grad_weights_stride,
    grad_mean_queries,
    grad_mean_queries_stride,
    grad_scale_queries,
    grad_scale_queries_stride,
    of_edges,
    of_edges_stride,
    LANES: tl.constexpr,
    L: tl.constexpr,
    STEP: tl.constexpr,
    CHANNELS: tl.constexpr,
    C: tl.constexpr,
):
    """`of_edges` gets each edge's gradients in its mean, its log scale and the prior's two, `[edges, 4, LANES]`.

    Adding those up by source here would take atomics. The noise is the weight's logit less the mean, as on a CPU.
    """
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    first = tl.load(offsets + row)
    stop = tl.load(offsets + row + 1)
    place, exists = node_tile(LANES, CHANNELS, L, C)
    mean_query = tl.load(mean_queries + row * mean_queries_stride + place, mask=exists, other=0.0)
    scale_query = tl.load(scale_queries + row * scale_queries_stride + place, mask=exists, other=0.0)
    factor = tl.load(grad_kl)
    to_mean_query = tl.zeros([STEP, L, C], tl.float32)
    to_scale_query = tl.zeros([STEP, L, C], tl.float32)
    while first < stop:
        is_counted = first + tl.arange(0, STEP)[:, None] < counted
        key = gather(keys, keys_stride, columns, first, stop, place, exists, STEP)
        mean = tl.sum(key * mean_query[None, :, :], 2)
        mean += _of_edges(mean_offsets, mean_offsets_stride, has_offsets, first, stop, LANES, L, STEP)
        log_scale = _held(tl.sum(key * scale_query[None, :, :], 2) + base)
        gap = mean - _of_sources(prior_means, prior_means_stride, columns, first, stop, LANES, L, STEP)
        gap -= _of_edges(prior_offsets, prior_offsets_stride, has_offsets, first, stop, LANES, L, STEP)
        prior_log_scale = _of_sources(prior_log_scales, prior_log_scales_stride, columns, first, stop, LANES, L, STEP)
        pull = tl.where(is_counted, factor * gap * tl.exp(-2 * prior_log_scale), 0.0)
        widening = tl.where(is_counted, factor * (tl.exp(2 * (log_scale - prior_log_scale)) - 1), 0.0)

        grad_mean = pull
        grad_log_scale = widening
        drawn, present = edge_tile(weights, weights_stride, first, stop, LANES, L, STEP)
        grads, present = edge_tile(grad_weights, grad_weights_stride, first, stop, LANES, L, STEP)
        done = 0
        while done < repeats * LANES:
            weight = tl.load(drawn + done, mask=present, other=0.5)
            grad_logit = tl.load(grads + done, mask=present, other=0.0) * weight * (1 - weight)
            grad_mean += grad_logit
            grad_log_scale += grad_logit * (tl.log(weight / tl.maximum(1 - weight, _LEAST)) - mean)
            done += LANES
        grad_log_scale = tl.where((log_scale <= _LOWEST) | (log_scale >= _HIGHEST), 0.0, grad_log_scale)

        to_mean_query += grad_mean[:, :, None] * key
        to_scale_query += grad_log_scale[:, :, None] * key
        targets, present = edge_tile(of_edges, of_edges_stride, first, stop, LANES, L, STEP)
        tl.store(targets, grad_mean, mask=present)
        tl.store(targets + LANES, grad_log_scale, mask=present)
        tl.store(targets + 2 * LANES, -pull, mask=present)
        tl.store(targets + 3 * LANES, -widening - gap * pull, mask=present)
        first += STEP
    tl.store(grad_mean_queries + row * grad_mean_queries_stride + place, tl.sum(to_mean_query, 0), mask=exists)
    tl.store(grad_scale_queries + row * grad_scale_queries_stride + place, tl.sum(to_scale_query, 0), mask=exists)
