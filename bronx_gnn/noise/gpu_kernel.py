"""The hash of `splitmix` in one pass on a GPU. torch's version makes twenty over 64-bit tensors."""
# mypy: disable-error-code="no-untyped-def"

import contextlib

import torch
import triton
import triton.language as tl
from torch import Tensor

from bronx_gnn.noise import splitmix

NUMBERS_IN_A_PROGRAM = 1024
_GAMMA = tl.constexpr(splitmix.GAMMA)
_FIRST, _SECOND = map(tl.constexpr, splitmix.MULTIPLIERS)
_UNUSED_BITS = tl.constexpr(64 - splitmix.BITS)
_LAST_PLACE = tl.constexpr(2.0**-splitmix.BITS)


def uniform(stream: int, keys: Tensor, lanes: range) -> Tensor:
    out = torch.empty(len(keys), len(lanes), dtype=torch.float32, device=keys.device)
    if out.numel():
        programs = triton.cdiv(out.numel(), NUMBERS_IN_A_PROGRAM)
        with launching_on(keys.device):
            fill[(programs,)](
                keys.contiguous(), stream, lanes.start, len(lanes), out.numel(), out, NUMBERS_IN_A_PROGRAM
            )
    return out


def launching_on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, whichever one the tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@triton.jit
def _mix(value):
    value = (value ^ (value >> 30)) * _FIRST
    value = (value ^ (value >> 27)) * _SECOND
    return value ^ (value >> 31)


@triton.jit
def seeded(keys, stream):
    return _mix((keys ^ stream).to(tl.uint64, bitcast=True))


@triton.jit
def lane_values(seeds, lanes):
    bits = _mix(seeds + (lanes + 1).to(tl.uint64) * _GAMMA) >> _UNUSED_BITS
    return (bits.to(tl.float32) + 0.5) * _LAST_PLACE


@triton.jit(do_not_specialize=["stream", "first_lane", "lanes", "count"])
def fill(keys, stream, first_lane, lanes, count, out, NUMBERS: tl.constexpr):
    place = tl.program_id(0).to(tl.int64) * NUMBERS + tl.arange(0, NUMBERS)
    key = tl.load(keys + place // lanes, mask=place < count, other=0)
    tl.store(out + place, lane_values(seeded(key, stream), first_lane + place % lanes), mask=place < count)
