"""The kernels of `sliced.py`. A thread takes whole blocks of lanes through the series, so none waits for another.

Arrays are flat, so that their strides are constants, and hold one block after another.
"""

import numpy as np
from numba import prange
from numpy import ndarray

from bronx_gnn.jit import Kernel
from bronx_gnn.kernels.cpu.kernels import ahead
from bronx_gnn.kernels.cpu.simd import add_to, fold, full, gather, load, prefetch, spread, store

HEIGHT = 4
"""The rows in a slice. Their sums do not wait for one another, and they end together."""
_LOOKAHEAD = 16


def fill_slots() -> Kernel:
    def kernel(
        _: ndarray,
        destinations: ndarray,
        sources: ndarray,
        places: ndarray,
        next_slots: ndarray,
        columns: ndarray,
        edges: ndarray,
    ) -> None:
        for edge in range(len(sources)):
            row = np.uint64(places[np.uint64(destinations[edge])])
            slot = np.uint64(next_slots[row])
            next_slots[row] += HEIGHT
            columns[slot] = places[np.uint64(sources[edge])]
            edges[slot] = edge

    return kernel


def deal(blocks: int, width: int, inverse: bool) -> Kernel:
    """`dealt[block, place] = values[order[place], block]`, or 0 where `order` is −1. The inverse fills `values`."""
    whole = blocks * width

    def kernel(bounds: ndarray, order: ndarray, values: ndarray, dealt: ndarray) -> None:
        for thread in prange(len(bounds) - 1):
            for place in range(bounds[thread], bounds[thread + 1]):
                prefetch(values, ahead(order, place, _LOOKAHEAD) * whole, whole)
                row = order[np.uint64(place)]
                for block in range(blocks):
                    in_values = (row * blocks + block) * width
                    in_dealt = (block * len(order) + place) * width
                    if not inverse:
                        store(dealt, in_dealt, load(values, in_values, width) if row >= 0 else full(dealt, 0.0, width))
                    elif row >= 0:
                        store(values, in_values, load(dealt, in_dealt, width))

    return kernel


def descend(lanes: int, channels: int) -> Kernel:
    """Horner's rule. `x` becomes the result, and `H[k]` lands in state `(k − 1) % kept` of the block's own.

    With `own_states` false, a thread's blocks share theirs.
    """
    width = lanes * channels
    values = HEIGHT * width
    slot_shares = HEIGHT * lanes

    def kernel(
        bounds: ndarray,
        offsets: ndarray,
        columns: ndarray,
        shares: ndarray,
        coefficients: ndarray,
        kept: int,
        own_states: bool,
        states: ndarray,
        x: ndarray,
    ) -> None:
        size = (len(offsets) - 1) * values
        last = len(coefficients) - 1
        for thread in prange(len(bounds) - 1):
            for block in range(bounds[thread], bounds[thread + 1]):
                start = x[block * size :]
                of_block = shares[block * len(columns) * lanes :]
                room = states[(block if own_states else np.int64(thread)) * kept * size :]
                state = room[(last - 1) % kept * size :]
                for at in range(0, size, values):
                    store(state, at, full(x, coefficients[last], values) * load(start, at, values))
                for k in range(last - 1, -1, -1):
                    out = room[(k - 1) % kept * size :] if k else start
                    c = full(x, coefficients[k], values)
                    for row in range(len(offsets) - 1):
                        total = full(x, 0.0, values)
                        for slot in range(offsets[row], offsets[row + 1], HEIGHT):
                            share = spread(load(of_block, slot * lanes, slot_shares), channels)
                            total = total + share * gather(state, columns, slot, HEIGHT, width)
                        store(out, row * values, total + c * load(start, row * values, values))
                    state = out

    return kernel


def ascend(lanes: int, channels: int) -> Kernel:
    """Run the backward pass on the slices by source. `grad` becomes that of `x`, and `G[k]` is written over `H[k]`."""
    width = lanes * channels
    values = HEIGHT * width
    slot_shares = HEIGHT * lanes

    def kernel(
        bounds: ndarray,
        offsets: ndarray,
        columns: ndarray,
        shares: ndarray,
        coefficients: ndarray,
        history: ndarray,
        grad: ndarray,
        grad_shares: ndarray,
    ) -> None:
        size = (len(offsets) - 1) * values
        terms = len(coefficients) - 1
        for thread in prange(len(bounds) - 1):
            for block in range(bounds[thread], bounds[thread + 1]):
                of_block = shares[block * len(columns) * lanes :]
                grad_of_block = grad_shares[block * len(columns) * lanes :]
                states = history[block * terms * size :]
                first = previous = grad[block * size :]
                for k in range(terms):
                    state = states[k * size :]
                    for row in range(len(offsets) - 1):
                        prefetch(state, (row + 4) * values, values)
                        total = full(grad, 0.0, values)
                        own = load(state, row * values, values)
                        for slot in range(offsets[row], offsets[row + 1], HEIGHT):
                            other = gather(previous, columns, slot, HEIGHT, width)
                            total = total + spread(load(of_block, slot * lanes, slot_shares), channels) * other
                            add_to(grad_of_block, slot * lanes, fold(own * other, channels))
                        store(state, row * values, total)
                    previous = state
                for at in range(0, size, values):
                    total = full(grad, coefficients[0], values) * load(first, at, values)
                    for k in range(terms):
                        total = total + full(grad, coefficients[k + 1], values) * load(states, k * size + at, values)
                    store(first, at, total)

    return kernel
