"""Large host buffers that are used again from call to call.

The C allocator hands big blocks back to the system, and touching a fresh page costs more than the kernel that then
fills it. GPUs need none of this: torch caches their memory itself.
"""

import math
import threading
import weakref

import torch
from torch import Tensor

IDLE_BYTES = 320 << 20
"""The most that stays allocated between calls."""

_idle: list[Tensor] = []
_lock = threading.RLock()


class Scratch:
    """An uninitialised `tensor` of `like`'s type and device. It is the holder's for as long as this object lives."""

    def __init__(self, shape: tuple[int, ...], like: Tensor) -> None:
        if like.device.type != "cpu":
            self.tensor = like.new_empty(shape)
            return
        size = math.prod(shape) * like.element_size()
        buffer = _take(size)
        self.tensor = buffer[:size].view(like.dtype).view(shape)
        weakref.finalize(self, _give_back, buffer)


def _take(size: int) -> Tensor:
    with _lock:
        # The one given back last is the likeliest to be in the cache.
        for position in reversed(range(len(_idle))):
            if size <= len(_idle[position]) <= 2 * size:
                return _idle.pop(position)
    # Sampled graphs differ a little in size from step to step, and untouched pages cost nothing. A buffer made under
    # inference mode could not be written to outside it.
    with torch.inference_mode(False):
        return torch.empty(size + size // 8, dtype=torch.uint8, device="cpu")


def _give_back(buffer: Tensor) -> None:
    if len(buffer) > IDLE_BYTES:
        return
    with _lock:
        _idle.append(buffer)
        while sum(map(len, _idle)) > IDLE_BYTES:
            del _idle[0]
