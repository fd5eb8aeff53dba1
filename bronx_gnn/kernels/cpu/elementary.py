"""float32 functions as plain arithmetic, so that a loop over them vectorises. The C library's are calls, which do not.

Each is within a few units in the last place. Numba's disk cache does not notice a change to this file.
"""

import math

import numpy as np
from numba.extending import register_jitable
from numpy import float32, int32

from bronx_gnn.noise import quantile

_inlined = register_jitable(forceinline=True, error_model="numpy", fastmath={"contract"})

_LOG2_E = float32(1 / math.log(2))
# The first has few enough bits for its product with an exponent to be exact.
_LN2_HIGH = float32(0.693359375)
_LN2_LOW = float32(math.log(2) - 0.693359375)
_ROOT_HALF_BITS = int32(float32(math.sqrt(0.5)).view(int32))
# Coefficients, the lowest power first.
_EXP_TERMS = tuple(float32(1 / math.factorial(power)) for power in range(9))
_ATANH_TERMS = tuple(float32(2 / (2 * power + 1)) for power in range(5))
_CENTRE_TERMS = tuple(map(float32, quantile.CENTRE))
_TAIL_TERMS = tuple(map(float32, quantile.TAIL))


@register_jitable(forceinline=True, fastmath={"contract"})
def _polynomial(terms: tuple[float32, ...], x: float32) -> float32:
    """Evaluate nine terms. It goes in halves, since in Horner's rule each product would wait for the one before."""
    square = x * x
    low = terms[0] + x * terms[1] + square * (terms[2] + x * terms[3])
    high = terms[4] + x * terms[5] + square * (terms[6] + x * terms[7] + square * terms[8])
    return low + square * square * high


@_inlined
def exp(x: float32) -> float32:
    """Give the exponential, which saturates at ±87 and keeps a NaN."""
    x = float32(-87) if x < float32(-87) else x
    x = float32(87) if x > float32(87) else x
    exponent = np.rint(x * _LOG2_E)
    rest = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    return _polynomial(_EXP_TERMS, rest) * int32((int32(exponent) + 127) << 23).view(float32)


@_inlined
def log(x: float32) -> float32:
    """Give the logarithm of a positive, normal number."""
    bits = float32(x).view(int32)
    exponent = int32(int32(bits - _ROOT_HALF_BITS) >> 23)
    mantissa = int32(bits - (exponent << 23)).view(float32)
    ratio = (mantissa - float32(1)) / (mantissa + float32(1))
    square = ratio * ratio
    high = _ATANH_TERMS[2] + square * (_ATANH_TERMS[3] + square * _ATANH_TERMS[4])
    series = _ATANH_TERMS[0] + square * _ATANH_TERMS[1] + square * square * high
    return float32(exponent) * (_LN2_HIGH + _LN2_LOW) + ratio * series


@_inlined
def depth_of(share: float32) -> float32:
    """How far into a tail a share lies that is strictly between 0 and 1."""
    return -log(float32(4) * share * (float32(1) - share))


@_inlined
def normal_quantile(share: float32, depth: float32) -> float32:
    centre = _polynomial(_CENTRE_TERMS, depth - float32(2.5))
    tail = _polynomial(_TAIL_TERMS, np.sqrt(np.abs(depth)) - float32(3))
    return float32(math.sqrt(2)) * (float32(2) * share - float32(1)) * (centre if depth < float32(5) else tail)
