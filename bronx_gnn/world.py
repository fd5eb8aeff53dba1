"""The workers of a job, and what they do together."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from bronx_gnn.errors import BadInput

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """Every method is a collective call unless it says otherwise. A world of one needs no process group."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (a device is immutable)

    @property
    def leads(self) -> bool:
        """Whether this worker is the one that prints, tracks and writes."""
        return self.rank == 0

    def sum(self, local: Tensor) -> Tensor:
        if self.size == 1:
            return local
        # A fresh contiguous copy: gloo silently gives wrong sums for a strided view.
        total = local.to(self.device, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.to(local.device)

    def gather(self, local: T) -> list[T]:
        """Every worker's value, on every worker."""
        values = [local] * self.size
        if self.size > 1:
            dist.all_gather_object(values, local)
        return values

    def send_to_leader(self, value: object) -> None:
        """Pairs with the leader's `receive`."""
        dist.send_object_list([value], dst=0)

    def receive(self, rank: int) -> Any:
        box: list[Any] = [None]
        dist.recv_object_list(box, src=rank)
        return box[0]

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """If any worker meets bad input in this block, all raise it, and none is left waiting for the others.

        The block itself must make no collective call.
        """
        message = None
        try:
            yield
        except BadInput as error:
            message = str(error)
        for first in filter(None, self.gather(message)):
            raise BadInput(first)


def choose_device(name: str, local_rank: int, local_workers: int) -> torch.device:
    gpus = 0 if name == "cpu" else torch.cuda.device_count()
    if not gpus:
        if name == "cuda":
            raise BadInput("--device cuda was asked for, but torch finds no GPU. Use --device cpu.")
        return torch.device("cpu")
    if local_workers > gpus:
        raise BadInput(f"{local_workers} workers need a GPU each, and there are {gpus}. Use fewer, or --device cpu.")
    return torch.device("cuda", local_rank)


@contextlib.contextmanager
def join(device_name: str) -> Iterator[World]:
    """Join the workers that torchrun started, if it did: over NCCL with a GPU each, or else over gloo."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)), local_workers())
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    if size == 1:
        yield World(device=device)
        return
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    yield World(rank, size, device)
    # Not on the way out of a failure: closing a group can wait for peers that are stuck in a call to us.
    dist.destroy_process_group()


def local_workers() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
