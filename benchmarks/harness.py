"""Timing, measuring memory, and running a contender in a process of its own."""

import argparse
import itertools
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
from typing import Any, NamedTuple

import psutil

from bronx_gnn import machine
from bronx_gnn.storage import files

ROOT = Path(__file__).parents[1]
FAST_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_MMAP_MAX_": "0"}
"""glibc never gives memory back, so nobody's time includes page faults. It helps most those who allocate most."""
FRUGAL_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "65536"}
"""glibc gives every freed block back at once, so resident memory is live memory."""


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    memory = psutil.virtual_memory().total / 2**30
    return f"{model[1] if model else platform.processor()}, {machine.cores()} cores, {memory:.0f} GiB"


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    """Of all its processes."""
    peak_gb: float
    """Of the largest of them."""


def bronx(*words: object) -> Cost:
    """Run the command, with one thread for each worker, after removing what it is to write."""
    for flag, path in itertools.pairwise(words):
        if flag in ("--out", "--edges-out"):
            files.remove(Path(str(path)))
    workers = [word for word in words if str(word).startswith("--workers")]
    command = [sys.executable, "-m", "bronx_gnn", *map(str, words), *(["--threads=1"] if workers else [])]
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=sys.stderr) as job:
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)


def importing(modules: str) -> float:
    """Give the seconds that a new Python takes to import these."""
    command = [sys.executable, "-c", f"import {modules}, os; os._exit(0)"]
    return seconds(lambda: subprocess.run(command, check=True), at_least=0)


def points_of(run: Path) -> list[tuple[str, int, float, int]]:
    """Give a run's curves: each point's name, epoch, value and time in milliseconds."""
    return json.loads((run / "history.json").read_text())["points"]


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


def print_parts(description: str | None, *parts: Callable[[int], str], seeds: int) -> None:
    """Run the parts that the command line names, or else all, with one thread. Each takes a number of seeds."""
    by_name = {each.__name__: each for each in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", default=list(by_name))
    parser.add_argument("--seeds", type=int, default=seeds)
    args = parser.parse_args()
    machine.use_threads(1, 1)
    machine.keep_freed_memory()
    print(hardware())
    for name in args.parts:
        print(by_name[name](args.seeds), flush=True)
