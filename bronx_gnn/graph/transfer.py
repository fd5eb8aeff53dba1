"""Bringing tensors to a GPU without making the host wait."""

from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor


def moved(values: Tensor, device: torch.device) -> Tensor:
    """Copy to the device. From pinned memory that only joins its queue, and torch keeps the source until it is done."""
    return values.to(device, non_blocking=torch.device(device).type == "cuda")


def pin(record: Any, device: torch.device) -> None:
    """Put the tensors of a dataclass, and of those inside it, in pinned memory, if they are bound for a GPU."""
    if device.type != "cuda":
        return
    for value in (getattr(record, each.name) for each in fields(record)):
        if isinstance(value, Tensor):
            with torch.cuda.device(device):  # Or a new thread would open a context on the first GPU.
                value.data = value.contiguous().pin_memory()
        elif is_dataclass(value):
            pin(value, device)
