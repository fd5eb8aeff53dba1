"""A step and its memory beside those of the first release, under that release's own settings with exact halos.

`--whole` gives the CPU time of a run on tolokers with each one's defaults instead. It needs a clone with its history.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.harness import ROOT, export_release, hardware, table
from bronx_gnn.datasets.download import data_folder

EPOCHS = 6
SHORT = [f"train.epochs={EPOCHS}", "halo.mode=exact", "eval.samples=1", "eval.validation_samples=1"]


def tolokers_as_tables(folder: Path) -> list[str]:
    """Its first split. The release cannot read the published file."""
    arrays = np.load(data_folder() / "tolokers/tolokers.npz")
    split = np.select([arrays[f"{name}_masks"][0] for name in ("train", "val")], ["train", "val"], "test")
    nodes = pd.DataFrame(arrays["node_features"]).add_prefix("f").assign(label=arrays["node_labels"], split=split)
    nodes.rename_axis("id").reset_index().to_parquet(folder / "nodes.parquet")
    pd.DataFrame(arrays["edges"], columns=["source", "target"]).to_parquet(folder / "edges.parquet")
    files = [f"--{name}={folder / name}.parquet" for name in ("nodes", "edges")]
    return [*files, "--label=label", "--split=split"]


def bronx(tree: Path, *words: object) -> float:
    """Run that tree's command, and give its CPU seconds, those of its children included."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "bronx_gnn", *map(str, words)]
    subprocess.run(command, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree)}, check=True, stdout=sys.stderr)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def step_and_memory(tree: Path, shards: Path, options: list[str], out: Path) -> tuple[float, float]:
    bronx(tree, "train", shards, "--out", out, "--overwrite", "--no-tracking", *options)
    points = json.loads((out / "history.json").read_text())["points"]
    steps = [value for name, epoch, value, _ in points if name == "speed/step_seconds" and epoch > 1]
    [peak] = [value for name, epoch, value, _ in points if name == "memory/peak_gb" and epoch == EPOCHS]
    return statistics.median(steps), peak


def compare(release: Path, source: list[str], folder: Path, threads: int, rounds: int) -> list[float]:
    """The release's step and memory, and ours. They take turns, since a shared machine's speed drifts."""
    folder.mkdir()
    trees = {"release": release, "ours": ROOT}
    for name, tree in trees.items():
        bronx(tree, "partition", *source, "--parts", 1, "--out", folder / f"{name}-shards")
    options = [f"--threads={threads}", *(f"--set={setting}" for setting in SHORT)]
    own = {"release": options, "ours": [*options, f"--config={folder / 'release/config.yaml'}"]}
    found = [
        [step_and_memory(tree, folder / f"{name}-shards", own[name], folder / name) for name, tree in trees.items()]
        for _ in range(rounds)
    ]
    return np.min(found, axis=0).flatten().tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--whole", action="store_true")
    args = parser.parse_args()
    print(f"{hardware()}; {args.threads} threads")
    with TemporaryDirectory() as name:
        folder = Path(name)
        release = export_release(folder / "tree")
        tolokers = tolokers_as_tables(folder)
        if args.whole:
            options = ("--no-tracking", "--overwrite", "--threads", args.threads, "--out", folder / "whole")
            old, new = (bronx(tree, "run", *tolokers, *options) for tree in (release, ROOT))
            print(f"A default run on tolokers: {old:.0f} CPU seconds in the release, {new:.0f} now ({new / old:.0%})")
            return
        rows = []
        for graph, source in {"tolokers": tolokers, "ogbn-arxiv": ["ogbn-arxiv", "--set=data.features=none"]}.items():
            old, old_peak, new, new_peak = compare(release, source, folder / graph, args.threads, args.rounds)
            memory = [f"{old_peak:.2f} GB", f"{new_peak:.2f} GB", f"{new_peak / old_peak:.0%}"]
            rows.append([graph, f"{old:.2f} s", f"{new:.2f} s", f"{old / new:.2f}×", *memory])
        header = ["Graph", "Step, release", "Now", "Speed", "Peak memory, release", "Now", "Share"]
        print(table(header, rows), flush=True)


if __name__ == "__main__":
    main()
