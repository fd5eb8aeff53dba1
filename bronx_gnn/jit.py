"""Compiling a Numba kernel for one shape, and running it on torch's tensors with torch's number of threads."""

import functools
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
import torch
from torch import Tensor

Kernel = Callable[..., None]

_WORK_FOR_A_THREAD = 2048
"""Below this many rows or edges, waking a thread takes longer than the work."""

_SOURCES = ("jit.py", "kernels/**/*.py", "noise/*.py", "partition/cut/*.py")
"""Every module that has a kernel, or a helper or a constant of one."""

_compiled: dict[tuple[Any, ...], Kernel] = {}
_this_thread = threading.local()


def over_rows(factory: Callable[..., Kernel], shape: tuple[int, ...], rows: int, *args: Any, work: int = 0) -> None:
    """Run `factory(*shape)` as `kernel(bounds, *args)`, each thread on equally many rows.

    `work` is the number of edges that the rows stand for, if they do.
    """
    threads = threads_for(work or rows)
    run_kernel(factory, shape, np.arange(threads + 1) * rows // threads, *args)


def threads_for(work: int) -> int:
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    return threads if work >= threads * _WORK_FOR_A_THREAD else 1


def run_kernel(factory: Callable[..., Kernel], shape: tuple[int, ...], bounds: np.ndarray, *args: Any) -> None:
    """Thread `i` takes the rows from `bounds[i]` to `bounds[i + 1]`."""
    values = [_as_array(arg) if isinstance(arg, Tensor) else arg for arg in args]
    threads = len(bounds) - 1
    types = "".join(value.dtype.char for value in values if isinstance(value, np.ndarray))
    key = (factory, shape, types, threads > 1)
    if threads > 1 and threads != getattr(_this_thread, "numba_threads", 0):
        _use_threads(threads)
    if key not in _compiled:
        _compiled[key] = _compile(*key, [bounds, *values])
    _compiled[key](bounds, *values)


def _as_array(tensor: Tensor) -> np.ndarray:
    """NumPy has no bfloat16, so it goes as its bits."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _use_threads(threads: int) -> None:
    # Starting Numba's pool resets the OpenMP thread count that it shares with torch.
    torch_threads = torch.get_num_threads()
    numba.set_num_threads(threads)
    torch.set_num_threads(torch_threads)
    _this_thread.numba_threads = threads


def _compile(factory: Callable[..., Kernel], shape: tuple[int, ...], types: str, threaded: bool, values: Any) -> Kernel:
    function = factory(*shape)
    # Numba names its cache files after the function. With a name and one signature for each variant, workers that
    # compile at the same moment can only ever write the same thing to the same file.
    variant = [factory.__name__, *map(str, shape), types, "threaded" if threaded else "serial", _build_stamp()]
    function.__name__ = function.__qualname__ = "_".join(variant)
    signature = tuple(_any_stride(numba.typeof(value)) for value in values)
    options = {"parallel": threaded, "nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(signature, cache=True, **options)(function)
    except (RuntimeError, OSError):  # There is nowhere to write the cache.
        return numba.njit(signature, **options)(function)


@functools.cache
def _build_stamp() -> str:
    """A digest of all that compiled code depends on. Numba's own stamp misses the helpers that a kernel imports."""
    package = Path(__file__).parent
    digest = hashlib.sha256(f"{llvm.get_host_cpu_name()} {llvm.get_host_cpu_features().flatten()}".encode())
    for file in sorted(file for pattern in _SOURCES for file in package.glob(pattern)):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def _any_stride(kind: Any) -> Any:
    return kind.copy(layout="A") if isinstance(kind, numba.types.Array) and kind.ndim > 1 else kind
