"""Generated graphs that do not fit in memory: each stage's time and peak memory on two workers. It resumes.

`products` has the size and the layout of ogbn-products, and is also cut by METIS as a whole.
`large` is a pair of Parquet tables, and `tenth` a tenth of that. The kernel holds each process to the cap.
"""

import argparse
import contextlib
import os
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import training
from benchmarks.harness import ROOT, apart, hardware, kept, table
from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import sources
from bronx_gnn.datasets.generated import generate
from bronx_gnn.partition import report
from bronx_gnn.partition.cut import metis
from bronx_gnn.partition.read.shards import Shards

WORKERS = 2
DEGREE = 68
"""Repeated edges merge, which leaves about the 50.5 neighbours that a node of ogbn-products has."""
SPLITS = {"train": 0.08, "valid": 0.02, "test": 0.9}
"""As in ogbn-products."""
ONE_EPOCH = (*training.SETTINGS, "train.epochs=1", "eval.samples=1", "eval.validation_samples=1", "model.blocks=0")
TRAINING_STAGES = {"Epoch, with validation": "", "Evaluation, report and predictions": "Evaluating the weights"}
"""Each with how the line that announces it starts."""


class Case(NamedTuple):
    nodes: int
    parts: int
    cap_gb: float
    """For each worker."""


CASES = {"products": Case(2_449_029, 128, 4), "tenth": Case(1_000_000, 51, 6), "large": Case(10_000_000, 512, 6)}


def write_graph(name: str, folder: str) -> int:
    """With the edges in random order. Gives their count."""
    graph = generate(CASES[name].nodes, degree=DEGREE, features=100, classes=47)
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(graph.num_nodes, dtype=np.int32), np.diff(graph.incoming.indptr))
    is_upper = rows < graph.incoming.indices
    pairs = np.stack([rows[is_upper], graph.incoming.indices[is_upper]], axis=1)
    rng.shuffle(pairs.view(np.int64).ravel())
    split = rng.choice(list(SPLITS), graph.num_nodes, p=list(SPLITS.values()))
    write = _write_ogb if name == "products" else _write_tables
    Path(folder).mkdir(exist_ok=True)
    write(Path(folder), pairs, graph.features, graph.labels, split)
    return len(pairs)


def _write_ogb(folder: Path, pairs: np.ndarray, features: np.ndarray, labels: np.ndarray, split: np.ndarray) -> None:
    for place in ("raw", "split/random"):
        (folder / place).mkdir(parents=True, exist_ok=True)
    counts = {"num_nodes_list": [len(labels)], "num_edges_list": [len(pairs)]}
    np.savez(folder / "raw/data.npz", edge_index=pairs.T.astype(np.int64, order="C"), node_feat=features, **counts)
    np.savez(folder / "raw/node-label.npz", node_label=labels[:, None])
    for name in SPLITS:
        np.savetxt(folder / f"split/random/{name}.csv.gz", np.flatnonzero(split == name), "%d")


def _write_tables(folder: Path, pairs: np.ndarray, features: np.ndarray, labels: np.ndarray, split: np.ndarray) -> None:
    ids = np.random.default_rng(1).permutation(len(labels)) * 7
    lists = pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])
    nodes = pa.table({"id": ids, "label": labels, "split": split, "embedding": lists})
    pq.write_table(nodes, folder / "nodes.parquet", use_dictionary=False)
    (folder / "edges").mkdir(exist_ok=True)
    for number, some in enumerate(np.array_split(pairs, 32)):
        edges = pa.table({"source": ids[some[:, 0]], "target": ids[some[:, 1]]})
        pq.write_table(edges, folder / f"edges/{number:02}.parquet", use_dictionary=False)


def watch(words: Sequence[object], stages: Mapping[str, str], cap_gb: float | None = None) -> dict[str, list[float]]:
    """Run `bronx`, and give each stage's seconds and the most that was resident in one worker with its METIS child."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    limit = None
    if cap_gb is not None:
        environment["BRONX_MEMORY_GB"] = str(WORKERS * cap_gb)
        # The limit counts address space, of which Arrow's own allocator reserves gigabytes that it never touches.
        environment["ARROW_DEFAULT_MEMORY_POOL"] = "system"
        limit = partial(resource.setrlimit, resource.RLIMIT_DATA, (int(cap_gb * 1e9),) * 2)
    command = [sys.executable, "-m", "bronx_gnn", *map(str, words)]
    options = {"cwd": ROOT, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    found = {next(iter(stages)): [0.0, 0.0]}
    started = last = time.perf_counter()
    with psutil.Popen(command, preexec_fn=limit, **options) as job:

        def follow() -> None:
            for line in job.stdout:
                print(f"{time.perf_counter() - started:5.0f} s  {line}", end="", file=sys.stderr, flush=True)
                for stage in (stage for stage, start in stages.items() if start and line.startswith(start)):
                    found[stage] = [0.0, 0.0]

        threading.Thread(target=follow, daemon=True).start()
        while job.poll() is None:
            time.sleep(0.1)
            *_, current = list(found.values())
            current[0] += time.perf_counter() - last
            last = time.perf_counter()
            with contextlib.suppress(psutil.NoSuchProcess):
                workers = job.children() if cap_gb else [job]
                current[1] = max(current[1], 0, *map(_resident, workers))
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, command)
    return found


def _resident(process: psutil.Process) -> int:
    return sum(each.memory_info().rss for each in (process, *process.children()))


def cut_of_metis(source: str, parts: int) -> float:
    incoming = sources.load(Data(source=source, features="none")).incoming
    with TemporaryDirectory() as scratch:
        assignment = metis.cut_whole(incoming, parts, metis.choose_method(incoming.nnz, parts, 0), Path(scratch))
    return float(np.mean(np.repeat(assignment, np.diff(incoming.indptr)) != assignment[incoming.indices]))


def cut_of(shards: Path) -> str:
    return f"{report.summarise(Shards.open(shards).manifest)['edge_cut']:.1%}"


def measure(name: str, folder: Path) -> dict[str, list[float]]:
    folder.mkdir(parents=True, exist_ok=True)
    case = CASES[name]
    graph = folder / "graph"
    pairs = kept(folder / "graph.json", lambda: apart(write_graph, name, str(graph), threads=1, env={}))
    source: list[object] = [graph]
    if name != "products":
        source = ["--nodes", graph / "nodes.parquet", "--edges", graph / "edges", "--label=label", "--split=split"]
    resources = ["--workers", WORKERS, "--overwrite", "--scratch", folder / "scratch"]
    if name == "tenth":  # It would fit, and is to be compared with one that does not.
        resources.append("--from-disk")
    partition = ["partition", *source, "--parts", case.parts, "--out", folder / "shards", *resources]
    found = kept(folder / "partition.json", lambda: watch(partition, {"Partitioning": ""}, case.cap_gb))
    print(f"{name}: {case.nodes:,} nodes, {pairs:,} undirected edges, {cut_of(folder / 'shards')} cut", flush=True)
    train = ["train", folder / "shards", "--out", folder / "run", "--no-tracking", *resources]
    train += [f"--set={setting}" for setting in ONE_EPOCH]
    return found | kept(folder / "train.json", lambda: watch(train, TRAINING_STAGES, case.cap_gb))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=list(CASES))
    parser.add_argument("--folder", type=Path, default=Path("runs/scale"), help="It needs 50 GB.")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    rows = []
    for name in args.graphs:
        folder = args.folder.absolute() / name
        found = measure(name, folder)
        if name == "products" and not args.no_peers:
            of_metis = partial(apart, cut_of_metis, str(folder / "graph"), CASES[name].parts, threads=1, env={})
            print(f"products: METIS on the whole graph, with no cap, cuts {kept(folder / 'metis.json', of_metis):.1%}")
        rows += [[name, stage, f"{seconds:.0f} s", f"{peak / 1e9:.1f} GB"] for stage, (seconds, peak) in found.items()]
    print(hardware(), table(["Graph", "Stage", "Time", "Peak of a worker"], rows), sep="\n")


if __name__ == "__main__":
    main()
