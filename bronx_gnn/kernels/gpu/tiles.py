"""What a GPU program holds in its registers: a tile of the next `STEP` edges of its row × lanes × channels.

A tile's sides must be powers of two, so `L` and `C` are `LANES` and `CHANNELS` rounded up, and the excess is masked.
Each array comes with the stride of its first axis.
"""
# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as instructions, so pointers and strides carry none.

import triton
import triton.language as tl


@triton.jit
def node_tile(LANES: tl.constexpr, CHANNELS: tl.constexpr, L: tl.constexpr, C: tl.constexpr):
    """Give each number's place in a node's row, `[L, C]`, and whether it exists."""
    lane = tl.arange(0, L)[:, None]
    channel = tl.arange(0, C)[None, :]
    return lane * CHANNELS + channel, (lane < LANES) & (channel < CHANNELS)


@triton.jit
def edge_tile(array, stride, first, stop, LANES: tl.constexpr, L: tl.constexpr, STEP: tl.constexpr):
    """Pointers to the next edges' lanes, `[STEP, L]`, and whether each exists."""
    edge = first + tl.arange(0, STEP)[:, None]
    lane = tl.arange(0, L)[None, :]
    return array + edge * stride + lane, (edge < stop) & (lane < LANES)


@triton.jit
def gather(array, stride, columns, first, stop, place, exists, STEP: tl.constexpr):
    """The rows at the other ends of the next edges, `[STEP, L, C]`."""
    edge = first + tl.arange(0, STEP)
    column = tl.load(columns + edge, mask=edge < stop, other=0).to(tl.int64)
    wanted = (edge < stop)[:, None, None] & exists[None, :, :]
    return tl.load(array + column[:, None, None] * stride + place[None, :, :], mask=wanted, other=0.0).to(tl.float32)
