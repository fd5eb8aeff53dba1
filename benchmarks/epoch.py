"""An epoch on the real ogbn-arxiv graph with 128 generated features, beside GraphSAGE, Cluster-GCN and the first
release, and on 1 and 2 workers. It needs a clone with its history."""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import epoch_peers, training
from benchmarks.epoch_peers import PARTS
from benchmarks.harness import ROOT, apart, export_release, hardware, seconds, table
from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import sources
from bronx_gnn.datasets.dataset import Dataset
from bronx_gnn.partition.cut import metis

THREADS = 2
EPOCHS = 4
MODES = ("sampled", "exact")
_WRITE_SHARDS = """
import pathlib, sys, numpy
from benchmarks.epoch import PARTS, arxiv
from benchmarks.shards import write_shards
settings = {"partition.parts": PARTS, "halo.candidates": 1.0}
write_shards(arxiv(), numpy.load(sys.argv[1]), pathlib.Path(sys.argv[2]), settings, {})
"""
"""It runs in either tree, so that each has shards of its own format with the same cut."""


def arxiv() -> Dataset:
    graph = sources.load(Data(source="ogbn-arxiv", features="none"))
    return replace(graph, features=np.random.default_rng(0).standard_normal((graph.num_nodes, 128), np.float32))


def graphsage() -> float:
    return seconds(epoch_peers.graphsage(arxiv()).epoch, at_least=0, repeats=2)


def cluster_gcn(assignment_file: str) -> float:
    return seconds(epoch_peers.cluster_gcn(arxiv(), np.load(assignment_file)).epoch, at_least=0, repeats=3)


def bronx(tree: Path, shards: Path, mode: str, workers: int, threads: int, *settings: str) -> float:
    return training.measure(shards, mode, workers, threads, EPOCHS, *settings, tree=tree)["seconds"]


def two_jobs_at_once(shards: Path, mode: str) -> float:
    """An epoch of one worker while another job has the other core. It shows what that core is worth."""
    with ThreadPoolExecutor(2) as pool:
        return statistics.mean(pool.map(lambda _: bronx(ROOT, shards, mode, 1, 1), range(2)))


def in_turns(jobs: Mapping[object, Callable[[], float]], rounds: int) -> dict[object, float]:
    """The least time of each. They take turns, since a shared machine's speed drifts."""
    times = [[job() for job in jobs.values()] for _ in range(rounds)]
    return dict(zip(jobs, np.min(times, axis=0).tolist(), strict=True))


def measure(folder: Path, rounds: int) -> dict[object, float]:
    graph = arxiv()
    assignment = folder / "assignment.npy"
    np.save(
        assignment, metis.cut_whole(graph.incoming, PARTS, metis.choose_method(graph.num_edges, PARTS, 8e9), folder)
    )
    trees = {"release": export_release(folder / "tree"), "now": ROOT}
    for name, tree in trees.items():
        (folder / name).mkdir()
        subprocess.run([sys.executable, "-c", _WRITE_SHARDS, assignment, folder / name], cwd=tree, check=True)
    jobs: dict[object, Callable[[], float]] = {
        (name, *shape): partial(bronx, tree, folder / name, *shape)
        for shape in [("sampled", 1, THREADS), *((mode, workers, 1) for mode in MODES for workers in (1, 2))]
        for name, tree in trees.items()
    }
    for mode in MODES:
        jobs["two jobs", mode] = partial(two_jobs_at_once, folder / "now", mode)
        jobs["bfloat16", mode] = partial(bronx, ROOT, folder / "now", mode, 2, 1, "diffusion.states=bfloat16")
    jobs["GraphSAGE"] = partial(apart, graphsage, threads=THREADS)
    jobs["Cluster-GCN"] = partial(apart, cluster_gcn, str(assignment), threads=THREADS)
    return in_turns(jobs, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    with TemporaryDirectory() as name:
        times = measure(Path(name), parser.parse_args().rounds)

    contenders = {
        "BRONX, 2 workers of 1 thread": ("now", "sampled", 2, 1),
        "The same with bfloat16 states": ("bfloat16", "sampled"),
        "BRONX, 1 worker of 2 threads": ("now", "sampled", 1, THREADS),
        "The first release, 2 workers of 1 thread": ("release", "sampled", 2, 1),
        "The first release, 1 worker of 2 threads": ("release", "sampled", 1, THREADS),
        "DGL GraphSAGE": "GraphSAGE",
        "PyG Cluster-GCN": "Cluster-GCN",
    }
    rows = [[who, f"{times[job]:.2f} s", f"{times['GraphSAGE'] / times[job]:.1f}×"] for who, job in contenders.items()]
    print(hardware(), table(["Two cores", "Epoch", "Speed against GraphSAGE"], rows), sep="\n")
    rows = []
    for mode in MODES:
        one = times["now", mode, 1, 1]
        two = times["now", mode, 2, 1]
        others = (times["bfloat16", mode], times["release", mode, 1, 1], times["release", mode, 2, 1])
        speed_ups = (one / two, 2 * one / times["two jobs", mode])
        rows.append([mode, *(f"{each:.2f} s" for each in (one, two, *others)), *(f"{each:.2f}×" for each in speed_ups)])
    header = ["Halos", "1 worker", "2 workers", "2, bfloat16", "Release, 1", "Release, 2", "Speed-up", "Of two jobs"]
    print(table(header, rows))


if __name__ == "__main__":
    main()
