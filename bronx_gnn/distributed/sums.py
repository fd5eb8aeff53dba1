"""Summing a tensor over workers, in the order of their ranks.

`all_reduce` would do, but for two things. Its ring adds each number in an order that depends on the number's place, and
DDP moves the places after the first step, so a resumed run would round otherwise. And gloo's takes several round trips
even for one number, which is nearly five times as long as one exchange.
"""

import functools

import torch
import torch.distributed as dist
from torch import Tensor

_MOST_BYTES_IN_ONE_ROUND = 1 << 20
"""Up to this much traffic, every worker is sent everything. Past it, each adds up one piece and sends that round."""


def sum_over(group: dist.ProcessGroup | None, local: Tensor) -> Tensor:
    """Give the sum, which is the same on every worker, bit for bit. A collective call."""
    workers = dist.get_world_size(group)
    flat = local.flatten()
    if flat.nbytes * workers <= _MOST_BYTES_IN_ONE_ROUND:
        return _added(_exchanged(group, flat.expand(workers, -1))).view(local.shape)
    pieces = torch.nn.functional.pad(flat, (0, -len(flat) % workers)).view(workers, -1)
    piece = _added(_exchanged(group, pieces))
    return _exchanged(group, piece.expand(workers, -1)).flatten()[: len(flat)].view(local.shape)


def _exchanged(group: dist.ProcessGroup | None, rows: Tensor) -> Tensor:
    """Send row `i` to worker `i`, and give the rows that the workers have sent here."""
    outgoing = rows.contiguous()
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    return incoming


def _added(rows: Tensor) -> Tensor:
    return functools.reduce(torch.add, rows.unbind())
