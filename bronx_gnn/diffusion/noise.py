"""Random numbers that are addressed, not drawn.

Each number is a hash of the seed, the step, a purpose, a lane, and a key that names a node or an edge in the source
graph. So every worker that holds an edge gives it the same sample without a word exchanged, no result depends on how
the graph was cut, and resuming needs no generator state.

The hash is SplitMix64: a key's lanes are the successive outputs of a generator seeded from the key.
"""

import hashlib
import math
from dataclasses import dataclass

import torch
from jaxtyping import Float32, Int, Int64
from torch import Tensor

GAMMA = 0x9E3779B97F4A7C15
MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
BITS = 23
"""Bits of each number. With the half that keeps it off 0 and 1, that is all that float32 holds."""


@dataclass(frozen=True)
class Noise:
    seed: int
    step: int

    def stream(self, purpose: str) -> int:
        digest = hashlib.blake2b(f"{self.seed}/{self.step}/{purpose}".encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)

    def uniform(self, purpose: str, keys: Int64[Tensor, " n"], lanes: range = range(1)) -> Float32[Tensor, "n lanes"]:
        """Strictly between 0 and 1, and the same bits on every device."""
        if keys.device.type != "cpu":
            return uniform_in_torch(self.stream(purpose), keys, lanes)
        from bronx_gnn.diffusion.cpu.noise import uniform

        return uniform(self.stream(purpose), keys, lanes)

    def normal(self, purpose: str, keys: Int64[Tensor, " n"], lanes: range = range(1)) -> Float32[Tensor, "n lanes"]:
        return self.uniform(purpose, keys, lanes).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))

    def dropout(self, purpose: str, keys: Int64[Tensor, " n"], lanes: int, rate: float) -> Float32[Tensor, "n lanes"]:
        """A mask with mean 1 that is 0 with probability `rate`."""
        return self.uniform(purpose, keys, range(lanes)).ge_(rate).div_(1 - rate)


def pair_keys(first: Int[Tensor, " n"], second: Int[Tensor, " n"]) -> Int64[Tensor, " n"]:
    """A key for each ordered pair. Both numbers are below 2³¹, so no two pairs share one."""
    return (first.long() << 32).add_(second)


def uniform_in_torch(stream: int, keys: Tensor, lanes: range) -> Tensor:
    steps = torch.arange(lanes.start + 1, lanes.stop + 1, device=keys.device) * _signed(GAMMA)
    bits = _shift(_mix(_mix(keys ^ stream).unsqueeze(1) + steps), 64 - BITS)
    return (bits.float() + 0.5) / (1 << BITS)


def _mix(value: Tensor) -> Tensor:
    value = (value ^ _shift(value, 30)) * _signed(MULTIPLIERS[0])
    value = (value ^ _shift(value, 27)) * _signed(MULTIPLIERS[1])
    return value ^ _shift(value, 31)


def _shift(value: Tensor, bits: int) -> Tensor:
    # torch has no arithmetic on uint64, and its shift of an int64 drags the sign along.
    return (value >> bits) & ((1 << (64 - bits)) - 1)


def _signed(value: int) -> int:
    return value - (1 << 64)
