"""`make gpu-check`: does this machine's GPU give the right answers, and how fast? It needs no network.

It ends within 10 minutes and writes one report. Without a GPU it runs what stands in for each check, and says so.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness import ROOT, hardware, table
from bronx_gnn import machine
from bronx_gnn.distributed import devices

SECONDS_IN_ALL = 570
_LINES_KEPT = 60


class Check(NamedTuple):
    title: str
    command: list[str]
    stand_in: str
    """What runs where there is no GPU."""
    stand_in_command: list[str]


def _tests(expression: str) -> list[str]:
    files = ["tests/test_triton.py", "tests/test_accelerator.py"]
    return ["pytest", "-q", "--tb=short", "-n", "auto", "--maxprocesses=6", *files, "-k", expression]


CHECKS = [
    Check(
        "The kernels against the reference",
        _tests("takes_triton or on_the_gpu_agree or same_noise"),
        "Triton's interpreter, and compiling for sm_90",
        _tests("interpreted or (compiles and 90)"),
    ),
    Check("Whole runs against the CPU's", _tests("cpu_result"), "a pretend accelerator", _tests("pretend")),
    Check(
        "NCCL",
        _tests("nccl_carries"),
        "the same exchanges over gloo",
        [
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            "-m",
            "tests.nccl_probe",
        ],
    ),
    Check("A resume, bit for bit", _tests("gpu_resumes"), "", []),
    Check("The diffusion against cuSPARSE", ["benchmarks.diffusion", "generated"], "", []),
    Check(
        "An epoch against GraphSAGE, with a hub, and on a typed graph",
        ["benchmarks.device_epoch"],
        "a small graph on the CPU",
        ["benchmarks.device_epoch", "--nodes=8000"],
    ),
]


def run(module_and_arguments: list[str], seconds: float) -> tuple[str, str]:
    """The outcome, and the end of what was printed."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = psutil.Popen(
            [sys.executable, "-m", *module_and_arguments], cwd=ROOT, stdout=log, stderr=subprocess.STDOUT
        )
        try:
            outcome = "FAILED" if process.wait(max(seconds, 0)) else "passed"
        except psutil.TimeoutExpired:
            outcome = "FAILED: out of time"
            for each in (*process.children(recursive=True), process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        log.seek(0)
        return outcome, "".join(log.readlines()[-_LINES_KEPT:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.md"))
    out = parser.parse_args().out
    deadline = time.monotonic() + SECONDS_IN_ALL
    device = devices.choose_device("auto", 0, 1)
    rows = []
    logs = []
    for check in CHECKS:
        started = time.monotonic()
        if device.type == "cuda":
            outcome, log = run(check.command, deadline - started)
        elif check.stand_in:
            outcome, log = run(check.stand_in_command, deadline - started)
            outcome = f"skipped: no GPU. In its place, {check.stand_in}: {outcome}"
        else:
            outcome, log = "skipped: no GPU", ""
        print(f"{check.title}: {outcome}", flush=True)
        rows.append([check.title, outcome, f"{time.monotonic() - started:.0f} s"])
        logs += [f"## {check.title}\n\n```text\n{log}```\n"] if log else []
    facts = ", ".join(f"{name} {value}" for name, value in (devices.describe(device) | machine.versions()).items())
    out.parent.mkdir(parents=True, exist_ok=True)
    parts = ["# GPU check\n", f"{hardware()}; {facts}\n", table(["Check", "Outcome", "Time"], rows), *logs]
    out.write_text("\n".join(parts), encoding="utf-8")
    print(f"The report is in {out}")
    return int(any("FAILED" in outcome for _, outcome, _ in rows))


if __name__ == "__main__":
    sys.exit(main())
