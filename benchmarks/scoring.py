"""Scoring a few nodes beside scoring all in a warm process, a warm start beside a cold one, and `bronx predict` on a
small graph beside importing torch. It resumes."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import bronx_gnn
from benchmarks.harness import hardware, seconds, table
from bronx_gnn.datasets.download import data_folder
from bronx_gnn.datasets.generated import generate

FOLDER = Path("runs/scoring")
FEW = 50


def trained(name: str, graph: Callable[[], Any], settings: dict[str, Any], **options: Any) -> bronx_gnn.Run:
    if (FOLDER / name / "metrics.json").exists():
        return bronx_gnn.Run(FOLDER / name)
    return bronx_gnn.fit(graph(), out=FOLDER / name, settings=settings, overwrite=True, experiment=None, **options)


def million_nodes() -> bronx_gnn.Arrays:
    graph = generate(1_000_000, degree=6)
    split = np.random.default_rng(0).choice(["train", "val", "test"], graph.num_nodes, p=[0.05, 0.01, 0.94])
    return bronx_gnn.Arrays(np.stack(graph.incoming.nonzero()), graph.features, graph.labels, split)


def few_beside_all(name: str, run: bronx_gnn.Run) -> list[str]:
    started = time.perf_counter()
    whole = run.predict().set_index("node_id")["probabilities"]
    of_all = time.perf_counter() - started
    draws = np.random.default_rng(0).choice(whole.index, (4, FEW), replace=False)
    run.predict(only=draws[0])
    times = []
    errors = []
    for ids in draws[1:]:
        started = time.perf_counter()
        found = run.predict(only=ids)["probabilities"]
        times.append(time.perf_counter() - started)
        errors.append(np.abs(np.stack(found) - np.stack(whole[ids])).max())
    of_few = np.median(times)
    return [name, f"{of_all:.1f} s", f"{of_few:.2f} s", f"{of_all / of_few:.1f}×", f"{max(errors):.4f}"]


def payments(until: str | None) -> bronx_gnn.Tables:
    folder = data_folder() / "payments"
    nodes = {kind: pd.read_csv(folder / f"{kind}s.csv.gz") for kind in ("account", "device", "merchant")}
    edges = pd.read_csv(folder / "transactions.csv.gz")
    if until:
        nodes["account"] = nodes["account"][nodes["account"]["opened_at"] < until]
        edges = edges[edges["timestamp"] < until]
    return bronx_gnn.Tables(edges, nodes, label="fraud", text="note", edge_type="type", edge_features="amount")


def warm_beside_cold() -> str:
    """On the same shards of the later graph. The earlier one lacks the last month."""
    dropping = {"data.unknown_nodes": "drop"}
    earlier = trained("earlier", partial(payments, "2026-05-21"), dropping)
    warm = trained("warm", partial(payments, None), {"train.epochs": 100}, init_from=earlier)
    cold = trained("cold", lambda: FOLDER / "warm/shards", {})
    monitor = cold.settings["train.monitor"]
    sign = -1 if monitor == "val/nll" else 1
    of_warm, of_cold = (
        [
            (sign * value, epoch)
            for name, epoch, value, _ in json.loads(Path(run.path, "history.json").read_text())["points"]
            if name == monitor
        ][:-1]
        for run in (warm, cold)
    )
    rows = []
    for name, run, own, other in (("Warm", warm, of_warm, of_cold), ("Cold", cold, of_cold, of_warm)):
        best, at = max(own)
        reached = min((epoch for value, epoch in other if value >= best), default="never")
        rows.append([name, f"{sign * best:.4f}", at, reached, f"{run.metrics[monitor]:.4f}"])
    return table(["Start", f"The network's best {monitor}", "In epoch", "The other gets there", "As blended"], rows)


def start_up() -> str:
    run = trained("small", lambda: "generated", {})
    commands = (
        ["-m", "bronx_gnn", "predict", run.path, "--out", FOLDER / "small.csv", "--overwrite"],
        ["-c", "import torch"],
    )
    calls = [partial(subprocess.run, [sys.executable, *words], check=True, capture_output=True) for words in commands]
    ours, torch = np.median([[seconds(call, at_least=0, repeats=2) for call in calls] for _ in range(3)], axis=0)
    return f"`bronx predict` takes {ours:.2f} s, and `import torch` {torch:.2f} s: {ours / torch:.2f}×"


def few() -> str:
    million = trained("million", million_nodes, {"train.epochs": 6, "eval.validation_samples": 1, "diffusion.time": 2})
    arxiv = trained("arxiv", lambda: "ogbn-arxiv", {"data.features": "none", "train.epochs": 15})
    rows = [few_beside_all("A million nodes, generated", million), few_beside_all("ogbn-arxiv", arxiv)]
    return table(["Graph", "All nodes", f"{FEW} nodes", "Speed", "Largest error"], rows)


if __name__ == "__main__":
    parts = {"few": few, "warm": warm_beside_cold, "start": start_up}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    print(hardware())
    for part in parser.parse_args().parts:
        print(parts[part](), flush=True)
