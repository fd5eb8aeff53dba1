"""This process and the machine under it: cores, memory and the versions that are installed."""

import atexit
import contextlib
import ctypes
import gc
import os
import platform
import re
import resource
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NoReturn

import psutil

from bronx_gnn.errors import BadInput
from bronx_gnn.version import __version__

_PACKAGES = ("torch", "pyro-ppl", "numba", "triton", "torchdiffeq", "dgl", "pymetis", "numpy", "pyarrow", "mlflow")

_MEMORY_WORTH_A_COLLECTION = 1e9
"""Going through the libraries' objects takes a third of a second, which a small job would notice."""

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_KEEPS_ALL = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0}
_KEEPS_SMALL_BLOCKS = {_M_TRIM_THRESHOLD: 512 << 20, _M_MMAP_MAX: 65536}
_heap = {_M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20, _M_MMAP_MAX: 65536}
"""The options of glibc's `mallopt`, which cannot be read back. They start at the most that it reaches by itself."""


def versions() -> dict[str, str]:
    found = {"bronx-gnn": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def cores() -> int:
    """The physical cores that this process may use, within a container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(max(1, int(quota) // int(period)))
    return min(limits)


def available_memory() -> float:
    """What this job could hold at once, within a container's limit. `BRONX_MEMORY_GB` overrides it."""
    given = os.environ.get("BRONX_MEMORY_GB")
    if given:
        try:
            return float(given) * 1e9
        except ValueError:
            raise BadInput(f'BRONX_MEMORY_GB should be a number, not "{given}".') from None
    limits = [psutil.virtual_memory().available + psutil.Process().memory_info().rss]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def threads_for_each(local_workers: int) -> int:
    """What `OMP_NUM_THREADS` asks for, or else the cores shared out."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    # Where it is unset, torchrun sets it to 1 for several workers. That is not the user's wish.
    is_torchruns = asked == "1" and local_workers > 1 and "TORCHELASTIC_RUN_ID" in os.environ
    if asked.isdecimal() and int(asked) and not is_torchruns:
        return int(asked)
    return max(1, cores() // local_workers)


def use_threads(threads: int | None, local_workers: int) -> None:
    """Set torch's number of threads, from which Numba takes its own at each call."""
    import torch

    torch.set_num_threads(threads or threads_for_each(local_workers))


def keep_freed_memory(*, large_blocks: bool = False) -> None:
    """Have glibc reuse the blocks that a step frees. It would hand them back and fault them in again, page by page.

    Blocks past 32 MB are worth keeping only where every step asks for the same ones. Otherwise they leave holes.
    """
    _tune_heap(_KEEPS_ALL if large_blocks else _KEEPS_SMALL_BLOCKS)


@contextlib.contextmanager
def keeping_freed_memory(*, large_blocks: bool) -> Iterator[None]:
    """Keep freed memory only for a while, so that a caller's interpreter does not go on holding a job's."""
    before = dict(_heap)
    keep_freed_memory(large_blocks=large_blocks)
    try:
        yield
    finally:
        _tune_heap(before)
        release_freed_memory()


def _tune_heap(options: dict[int, int]) -> None:
    _heap.update(options)
    if platform.libc_ver()[0] == "glibc":
        for option, value in _heap.items():
            ctypes.CDLL(None).mallopt(option, value)


def release_freed_memory() -> None:
    """Give freed memory back to the system. It is for between stages, whose blocks differ in size."""
    if peak_memory() > _MEMORY_WORTH_A_COLLECTION:
        gc.collect()
    if "pyarrow" in sys.modules:  # It has an allocator of its own.
        sys.modules["pyarrow"].default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector, which takes a fifth of the time of large imports and finds nothing in them."""
    if "torch" in sys.modules:  # A caller's interpreter is left as it is.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def own_environment() -> Iterator[None]:
    """Restore the environment afterwards, lest what we, torchrun and MLflow set reach our caller's later programs."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def peak_memory() -> int:
    """The most resident memory that this process has had, in bytes."""
    # Linux's `ru_maxrss` starts from that of the parent, which may have just held the whole graph.
    with contextlib.suppress(OSError):
        found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        if found:
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def exit_at_once(code: int) -> NoReturn:
    """End the process without taking its modules apart, which with torch's takes over a second."""
    atexit._run_exitfuncs()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)
