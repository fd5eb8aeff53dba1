"""Which device a worker computes on, and what is known of it."""

import contextlib
import ctypes
import warnings

import torch

from bronx_gnn import console
from bronx_gnn.distributed.ranks import on_many_machines, under_torchrun
from bronx_gnn.errors import BadInput

_warned: set[str] = set()


def choose_device(name: str, local_rank: int, local_workers: int) -> torch.device:
    """Choose this worker's device. `auto` is a GPU for each worker, or the CPU where that cannot be had."""
    if name == "cpu":
        return torch.device("cpu")
    # It counts the GPUs that are there, even if the driver is too old for this build of torch.
    gpus = torch.cuda.device_count()
    problem = _why_no_cuda()
    if problem is None and local_workers > gpus:
        problem = f"{local_workers} workers need a GPU each, and it has {gpus}"
        # The other machines may have enough, and would wait for this one over NCCL.
        if name == "cuda" or on_many_machines():
            raise BadInput(f"This machine has too few GPUs: {problem}. Use fewer workers, or --device cpu.")
    if problem is None:
        return torch.device("cuda", local_rank)
    if name == "cuda":
        raise BadInput(f"--device cuda was asked for, but {problem}. Mend that, or use --device cpu.")
    if gpus and problem not in _warned and not (under_torchrun() and local_rank):
        _warned.add(problem)
        console.warn(f"this machine has a GPU, but {problem}. The job runs on the CPU.")
    return torch.device("cpu")


def _why_no_cuda() -> str | None:
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            return None
        try:
            torch.cuda.init()
        except (AssertionError, RuntimeError) as error:
            return f"torch cannot use any GPU ({str(error).partition('. Please')[0].strip().rstrip('.')})"
    return "torch finds no GPU"


def memory_of(device: torch.device) -> int:
    """Give a GPU's memory in bytes. Asking makes no context on it."""
    return torch.cuda.get_device_properties(device).total_memory


def describe(device: torch.device) -> dict[str, str]:
    """Describe a device for the record of a run."""
    if device.type != "cuda":
        return {"device": device.type}
    name = torch.cuda.get_device_name(device)
    return {"device": device.type, "gpu": name, "cuda": str(torch.version.cuda), "driver": _driver_version()}


def _driver_version() -> str:
    version = ctypes.create_string_buffer(b"unknown", 80)
    with contextlib.suppress(OSError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(version, len(version))
            nvml.nvmlShutdown()
    return version.value.decode()
