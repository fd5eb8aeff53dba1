"""The arithmetic of the edges' distribution, on the first `count` values of flat buffers.

Each loop is short and touches few buffers, or the compiler would not vectorise it. None depends on a model's shape.
"""

import numpy as np
from numba.extending import register_jitable
from numpy import float32, ndarray, uint64

from bronx_gnn.kernels.cpu.elementary import depth_of, exp, log, normal_quantile
from bronx_gnn.kernels.cpu.simd import prefer_wide_vectors
from bronx_gnn.kernels.reference import LEAST_WEIGHT, LOG_SCALE_RANGE
from bronx_gnn.noise.kernel import lane_state, uniform_of

_LEAST = float32(LEAST_WEIGHT)
_LOWEST, _HIGHEST = map(float32, LOG_SCALE_RANGE)
_ONE = float32(1)

_jitable = register_jitable(error_model="numpy", fastmath={"contract"})


@_jitable
def buffers(size: int) -> tuple[ndarray, ...]:
    """Make buffers that each start a cache line, if `size` is a multiple of 16."""
    room = np.empty(8 * size + 16, float32)
    first = np.int64((uint64(0) - room.ctypes.data) % uint64(64)) // 4
    rows = room[first : first + 8 * size].reshape(8, size)
    return rows[0], rows[1], rows[2], rows[3], rows[4], rows[5], rows[6], rows[7]


@_jitable
def lane_steps(edges: int, heads: int) -> ndarray:
    """What each value's head adds to the state of its edge's generator."""
    steps = np.empty(edges * heads, uint64)
    for place in range(len(steps)):
        steps[place] = lane_state(uint64(0), place % heads - 1)
    return steps


@_jitable
def standard_normal(count: int, seeds: ndarray, steps: ndarray, first_lane: int, spare: ndarray, out: ndarray) -> None:
    prefer_wide_vectors()
    for place in range(count):
        out[place] = uniform_of(lane_state(seeds[place] + steps[place], first_lane))
    for place in range(count):
        spare[place] = depth_of(out[place])
    for place in range(count):
        out[place] = normal_quantile(out[place], spare[place])


@_jitable
def add(count: int, values: ndarray, out: ndarray) -> None:
    prefer_wide_vectors()
    for place in range(count):
        out[place] += values[place]


@_jitable
def absolute(count: int, base: float, log_scale: ndarray) -> None:
    """Add `base` to the log scales and hold them to their range, in place."""
    prefer_wide_vectors()
    for place in range(count):
        value = log_scale[place] + float32(base)
        value = _LOWEST if value < _LOWEST else value
        log_scale[place] = _HIGHEST if value > _HIGHEST else value


@_jitable
def scales(count: int, log_scale: ndarray, out: ndarray) -> None:
    prefer_wide_vectors()
    for place in range(count):
        out[place] = exp(log_scale[place])


@_jitable
def absolute_backward(count: int, log_scale: ndarray, grad: ndarray) -> None:
    prefer_wide_vectors()
    for place in range(count):
        is_held = (log_scale[place] <= _LOWEST) | (log_scale[place] >= _HIGHEST)
        grad[place] = float32(0) if is_held else grad[place]


@_jitable
def weights(count: int, mean: ndarray, scale: ndarray, sample: ndarray) -> None:
    """Turn standard normal numbers into weights, in place."""
    prefer_wide_vectors()
    for place in range(count):
        weight = _ONE / (_ONE + exp(-(mean[place] + scale[place] * sample[place])))
        sample[place] = _LEAST if weight < _LEAST else weight


@_jitable
def weights_backward(
    count: int, weight: ndarray, grad: ndarray, mean: ndarray, grad_mean: ndarray, grad_log_scale: ndarray
) -> None:
    """Add to both gradients. It overwrites `weight` and `grad`.

    The noise comes back as the weight's logit less the mean, for a third of the work of hashing it again. Where the
    weight is too near 1 to tell its logit, the sigmoid's slope makes the error as small as the weight's own.
    """
    prefer_wide_vectors()
    for place in range(count):
        rest = _ONE - weight[place]
        grad[place] *= weight[place] * rest
        weight[place] = weight[place] / (_LEAST if rest < _LEAST else rest)
    for place in range(count):
        grad_log_scale[place] += grad[place] * (log(weight[place]) - mean[place])
    for place in range(count):
        grad_mean[place] += grad[place]


@_jitable
def kl(
    count: int, mean: ndarray, log_scale: ndarray, scale: ndarray, prior_mean: ndarray, prior_log_scale: ndarray
) -> float:
    """The sum of the KLs. It overwrites `prior_mean`."""
    prefer_wide_vectors()
    for place in range(count):
        gap = mean[place] - prior_mean[place]
        ratio = (scale[place] * scale[place] + gap * gap) * exp(float32(-2) * prior_log_scale[place])
        prior_mean[place] = float32(0.5) * (ratio - _ONE) + (prior_log_scale[place] - log_scale[place])
    return _total(count, prior_mean)


@register_jitable(fastmath={"reassoc"})
def _total(count: int, values: ndarray) -> float:
    prefer_wide_vectors()
    total = 0.0
    for place in range(count):
        total += values[place]
    return total


@_jitable
def kl_backward(
    count: int,
    counted: int,
    grad: float,
    mean: ndarray,
    log_scale: ndarray,
    prior_mean: ndarray,
    prior_log_scale: ndarray,
    grad_mean: ndarray,
    grad_log_scale: ndarray,
) -> None:
    """Replace the prior's parameters by their gradients. Only the first `counted` values have a KL."""
    prefer_wide_vectors()
    factor = float32(grad)
    for place in range(counted):
        grad_log_scale[place] = factor * (exp(float32(2) * (log_scale[place] - prior_log_scale[place])) - _ONE)
    for place in range(counted):
        gap = mean[place] - prior_mean[place]
        prior_mean[place] = gap
        grad_mean[place] = factor * gap * exp(float32(-2) * prior_log_scale[place])
    for place in range(counted):
        prior_log_scale[place] = -grad_log_scale[place] - prior_mean[place] * grad_mean[place]
        prior_mean[place] = -grad_mean[place]
    for place in range(max(0, counted), count):
        grad_mean[uint64(place)] = grad_log_scale[uint64(place)] = 0
        prior_mean[uint64(place)] = prior_log_scale[uint64(place)] = 0
