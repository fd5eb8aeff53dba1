"""The GPU kernels. `FusedBackend` says what they compute.

One program takes one row, or one segment of a hub's, and walks its edges `STEP` at a time. No two programs write to the
same place, so there are no atomics and results repeat bit for bit.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

from bronx_gnn.kernels.gpu.tiles import edge_tile, gather, node_tile


@triton.jit
def _inverse_total(weights, stride, first, stop, floor, LANES: tl.constexpr, L: tl.constexpr, STEP: tl.constexpr):
    total = tl.zeros([STEP, L], tl.float32)
    while first < stop:
        pointers, exists = edge_tile(weights, stride, first, stop, LANES, L, STEP)
        total += tl.load(pointers, mask=exists, other=0.0)
        first += STEP
    return 1 / tl.maximum(tl.sum(total, 0), floor)[None, :]


@triton.jit
def normalise(
    offsets,
    columns,
    rows,
    weights,
    weights_stride,
    shares,
    shares_stride,
    floor,
    LANES: tl.constexpr,
    L: tl.constexpr,
    STEP: tl.constexpr,
):
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    first = tl.load(offsets + row)
    stop = tl.load(offsets + row + 1)
    inverse = _inverse_total(weights, weights_stride, first, stop, floor, LANES, L, STEP)
    while first < stop:
        source, exists = edge_tile(weights, weights_stride, first, stop, LANES, L, STEP)
        target, exists = edge_tile(shares, shares_stride, first, stop, LANES, L, STEP)
        tl.store(target, tl.load(source, mask=exists, other=0.0) * inverse, mask=exists)
        first += STEP


@triton.jit
def normalise_backward(
    offsets,
    columns,
    rows,
    weights,
    weights_stride,
    grad_shares,
    grad_shares_stride,
    grad,
    grad_stride,
    floor,
    LANES: tl.constexpr,
    L: tl.constexpr,
    STEP: tl.constexpr,
):
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    start = tl.load(offsets + row)
    stop = tl.load(offsets + row + 1)
    inverse = _inverse_total(weights, weights_stride, start, stop, floor, LANES, L, STEP)
    weighted = tl.zeros([STEP, L], tl.float32)
    first = start
    while first < stop:
        weight, exists = edge_tile(weights, weights_stride, first, stop, LANES, L, STEP)
        source, exists = edge_tile(grad_shares, grad_shares_stride, first, stop, LANES, L, STEP)
        weighted += tl.load(weight, mask=exists, other=0.0) * tl.load(source, mask=exists, other=0.0)
        first += STEP
    mean = tl.sum(weighted, 0)[None, :] * inverse
    first = start
    while first < stop:
        source, exists = edge_tile(grad_shares, grad_shares_stride, first, stop, LANES, L, STEP)
        target, exists = edge_tile(grad, grad_stride, first, stop, LANES, L, STEP)
        tl.store(target, (tl.load(source, mask=exists, other=0.0) - mean) * inverse, mask=exists)
        first += STEP


@triton.jit
def product(
    offsets,
    columns,
    rows,
    shares,
    shares_stride,
    state,
    state_stride,
    x,
    x_stride,
    c,
    out,
    out_stride,
    LANES: tl.constexpr,
    L: tl.constexpr,
    STEP: tl.constexpr,
    CHANNELS: tl.constexpr,
    C: tl.constexpr,
):
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    first = tl.load(offsets + row)
    stop = tl.load(offsets + row + 1)
    place, exists = node_tile(LANES, CHANNELS, L, C)
    total = tl.zeros([STEP, L, C], tl.float32)
    while first < stop:
        pointers, present = edge_tile(shares, shares_stride, first, stop, LANES, L, STEP)
        others = gather(state, state_stride, columns, first, stop, place, exists, STEP)
        total += tl.load(pointers, mask=present, other=0.0)[:, :, None] * others
        first += STEP
    own = tl.load(x + row * x_stride + place, mask=exists & (c != 0), other=0.0)
    tl.store(out + row * out_stride + place, tl.sum(total, 0) + c * own, mask=exists)


@triton.jit
def adjoint(
    offsets,
    columns,
    rows,
    shares,
    shares_stride,
    grad,
    grad_stride,
    state,
    state_stride,
    grad_shares,
    grad_shares_stride,
    LANES: tl.constexpr,
    L: tl.constexpr,
    STEP: tl.constexpr,
    CHANNELS: tl.constexpr,
    C: tl.constexpr,
):
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    first = tl.load(offsets + row)
    stop = tl.load(offsets + row + 1)
    place, exists = node_tile(LANES, CHANNELS, L, C)
    own = tl.load(state + row * state_stride + place, mask=exists, other=0.0).to(tl.float32)
    total = tl.zeros([STEP, L, C], tl.float32)
    while first < stop:
        pointers, present = edge_tile(shares, shares_stride, first, stop, LANES, L, STEP)
        others = gather(grad, grad_stride, columns, first, stop, place, exists, STEP)
        total += tl.load(pointers, mask=present, other=0.0)[:, :, None] * others
        pointers, present = edge_tile(grad_shares, grad_shares_stride, first, stop, LANES, L, STEP)
        updated = tl.load(pointers, mask=present, other=0.0) + tl.sum(own[None, :, :] * others, 2)
        tl.debug_barrier()  # Several threads may hold one number, and all must have read it before one overwrites it.
        tl.store(pointers, updated, mask=present)
        first += STEP
    tl.debug_barrier()
    tl.store(state + row * state_stride + place, tl.sum(total, 0), mask=exists)


@triton.jit
def dots(
    offsets,
    columns,
    rows,
    keys,
    keys_stride,
    queries,
    queries_stride,
    out,
    out_stride,
    LANES: tl.constexpr,
    L: tl.constexpr,
    STEP: tl.constexpr,
    CHANNELS: tl.constexpr,
    C: tl.constexpr,
):
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    first = tl.load(offsets + row)
    stop = tl.load(offsets + row + 1)
    place, exists = node_tile(LANES, CHANNELS, L, C)
    query = tl.load(queries + row * queries_stride + place, mask=exists, other=0.0)
    while first < stop:
        others = gather(keys, keys_stride, columns, first, stop, place, exists, STEP)
        pointers, present = edge_tile(out, out_stride, first, stop, LANES, L, STEP)
        tl.store(pointers, tl.sum(query[None, :, :] * others, 2), mask=present)
        first += STEP
