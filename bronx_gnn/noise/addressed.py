"""Random numbers that are addressed, not drawn.

Each number is a hash of the seed, the step, a purpose, a lane, and a key that names a node or an edge.
So every worker that holds an edge gives it the same sample without a word exchanged, no result depends on how
the graph was cut, and resuming needs no generator state.
"""

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float32, Int64
from torch import Tensor

from bronx_gnn.noise.splitmix import uniform_in_torch


@dataclass(frozen=True)
class Noise:
    seed: int
    step: int

    def of_member(self, member: int) -> "Noise":
        """The first member of an ensemble has a single network's noise, and no other has that of any run's seed."""
        return Noise(self.seed + (member << 63), self.step)

    def stream(self, purpose: str) -> int:
        digest = hashlib.blake2b(f"{self.seed}/{self.step}/{purpose}".encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)

    def uniform(self, purpose: str, keys: Int64[Tensor, " n"], lanes: range = range(1)) -> Float32[Tensor, "n lanes"]:
        """Strictly between 0 and 1, and the same bits on every device."""
        return uniform(self.stream(purpose), keys, lanes)

    def normal(self, purpose: str, keys: Int64[Tensor, " n"], lanes: range = range(1)) -> Float32[Tensor, "n lanes"]:
        return self.uniform(purpose, keys, lanes).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))

    def dropout(self, purpose: str, keys: Int64[Tensor, " n"], lanes: int, rate: float) -> Float32[Tensor, "n lanes"]:
        """A mask with mean 1 that is 0 with probability `rate`."""
        return self.uniform(purpose, keys, range(lanes)).ge_(rate).div_(1 - rate)


def uniform(stream: int, keys: Int64[Tensor, " n"], lanes: range) -> Float32[Tensor, "n lanes"]:
    return _hash_on(keys.device)(stream, keys, lanes)


@functools.cache
def _hash_on(device: torch.device) -> Callable[[int, Tensor, range], Tensor]:
    """Choose the quickest that gives the right bits. The imports are late, so that a job waits only for its own."""
    if device.type == "cpu":
        from bronx_gnn.noise import kernel

        return kernel.uniform
    trial = (-(3**39), torch.arange(-9, 9, device=device) << 31, range(2, 7))
    # A missing compiler or an old driver each raise something else, and the backend's own check reports them.
    with contextlib.suppress(Exception):
        from bronx_gnn.noise import gpu_kernel

        if device.type == "cuda" and torch.equal(gpu_kernel.uniform(*trial), uniform_in_torch(*trial)):
            return gpu_kernel.uniform
    return uniform_in_torch


def node_hash(purpose: str, keys: Tensor) -> Tensor:
    """A number between 0 and 1 for each node, the same for every seed, so that runs are compared on the same nodes."""
    return Noise(0, 0).uniform(purpose, keys).squeeze(1)
