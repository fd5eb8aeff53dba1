"""Accuracy and calibration with exact halos and with sampled ones, through the `bronx` command. It resumes."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.figures import record
from benchmarks.harness import hardware, table

METRICS = ("val/accuracy", "test/accuracy", "test/nll", "test/ece")


def run(out: Path, *arguments: object) -> dict[str, float]:
    if not (out / "metrics.json").exists():
        command = [sys.executable, "-m", "bronx_gnn", "run", *arguments, "--out", out, "--overwrite"]
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    return json.loads((out / "metrics.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="cora")
    parser.add_argument("--seeds", type=int, default=3)
    args, rows = parser.parse_args(), []
    for mode in ("exact", "sampled"):
        common = (args.source, "--parts", 4, "--workers", 2, "--set", f"halo.mode={mode}")
        folders = [Path("runs", f"accuracy-{Path(args.source).stem}-{mode}-{seed}") for seed in range(args.seeds)]
        results = [run(folder, *common, "--seed", seed) for seed, folder in enumerate(folders)]
        record(Path(args.source).stem, f"bronx, {mode} halos", "accuracy", [each["test/accuracy"] for each in results])
        rows.append([mode, *(f"{statistics.mean(result[name] for result in results):.3f}" for name in METRICS)])
    print(hardware(), table(["Halos", *METRICS], rows), sep="\n")


if __name__ == "__main__":
    main()
