"""Timing, measuring memory, and running a contender in a process of its own."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from bronx_gnn import machine
from bronx_gnn.storage import files

ROOT = Path(__file__).parents[1]
RELEASE = "7cdc046"
FAST_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_MMAP_MAX_": "0"}
"""glibc never gives memory back, so nobody's time includes page faults. It helps most those who allocate most."""
FRUGAL_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "65536"}
"""glibc gives every freed block back at once, so resident memory is live memory."""


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    memory = psutil.virtual_memory().total / 2**30
    return f"{model[1] if model else platform.processor()}, {machine.cores()} cores, {memory:.0f} GiB"


def export_release(folder: Path) -> Path:
    """Write out the tree of the latest release. Python takes its code from there when it is started in that folder."""
    folder.mkdir()
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def kept(file: Path, work: Callable[[], Any]) -> Any:
    """What `work` gives, which is done only if the file does not have that yet."""
    if not file.exists():
        files.write(file, json.dumps(work()))
    return json.loads(file.read_text())


def seconds(
    call: Callable[[], object], *, at_least: float = 3.0, repeats: int = 3, warm_up: Callable[[], object] | None = None
) -> float:
    """The median over at least `repeats` calls and `at_least` seconds, after one call to warm up."""
    (warm_up or call)()
    times: list[float] = []
    while len(times) < repeats or sum(times) < at_least:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def extra_memory(call: Callable[[], object]) -> int:
    """How far resident memory rises during the call. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")
    before = machine.peak_memory()
    call()
    return machine.peak_memory() - before


def apart(function: Callable[..., Any], *args: Any, threads: int, env: Mapping[str, str] = FAST_ALLOCATOR) -> Any:
    """`function(*args)` in a fresh process with that many threads in every library. None if it ran out of memory."""
    counts = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), str(threads))
    child = subprocess.run(
        [sys.executable, "-m", "benchmarks.harness", module_of(function), function.__name__, json.dumps(args)],
        env=os.environ | counts | {"DGLBACKEND": "pytorch", **env},
        stdout=subprocess.PIPE,
        text=True,
    )
    if child.returncode == -9:
        return None
    child.check_returncode()
    return json.loads(child.stdout.splitlines()[-1])


def module_of(function: Callable[..., Any]) -> str:
    spec = sys.modules[function.__module__].__spec__
    assert spec is not None, "Run benchmarks with `python -m`."
    return spec.name


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)) + "\n"


def _serve(module: str, name: str, args: str) -> None:
    import importlib

    result = getattr(importlib.import_module(module), name)(*json.loads(args))
    threads = int(os.environ["OMP_NUM_THREADS"])
    # Starting Numba's pool can reset torch's count, and a contender with more threads would win for nothing.
    if "torch" in sys.modules:
        assert sys.modules["torch"].get_num_threads() == threads
    if "numba" in sys.modules:
        assert sys.modules["numba"].config.NUMBA_NUM_THREADS == threads  # noqa: SIM300
    print(json.dumps(result))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
