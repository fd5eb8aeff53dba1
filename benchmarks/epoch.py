"""An epoch on the real ogbn-arxiv graph with 128 generated features, beside GraphSAGE and Cluster-GCN."""

import argparse
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import epoch_peers, training
from benchmarks.epoch_peers import PARTS
from benchmarks.harness import apart, hardware, seconds, table
from benchmarks.shards import write_shards
from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import sources
from bronx_gnn.datasets.dataset import Dataset
from bronx_gnn.partition.cut import metis

THREADS = 2
EPOCHS = 4
MODES = ("sampled", "exact")


def arxiv() -> Dataset:
    graph = sources.load(Data(source="ogbn-arxiv", features="none"))
    return replace(graph, features=np.random.default_rng(0).standard_normal((graph.num_nodes, 128), np.float32))


def graphsage() -> float:
    return seconds(epoch_peers.graphsage(arxiv()).epoch, at_least=0, repeats=2)


def cluster_gcn(assignment_file: str) -> float:
    return seconds(epoch_peers.cluster_gcn(arxiv(), np.load(assignment_file)).epoch, at_least=0, repeats=3)


def bronx(shards: Path, mode: str, workers: int, threads: int, *settings: str) -> float:
    return training.measure(shards, mode, workers, threads, EPOCHS, *settings)["seconds"]


def two_jobs_at_once(shards: Path, mode: str) -> float:
    """An epoch of one worker while another job has the other core. It shows what that core is worth."""
    with ThreadPoolExecutor(2) as pool:
        return statistics.mean(pool.map(lambda _: bronx(shards, mode, 1, 1), range(2)))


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
    shards = write_shards(graph, np.load(assignment), folder / "shards", PARTS).folder
    shapes = [("sampled", 1, THREADS), *((mode, workers, 1) for mode in MODES for workers in (1, 2))]
    jobs: dict[object, Callable[[], float]] = {shape: partial(bronx, shards, *shape) for shape in shapes}
    for mode in MODES:
        jobs["two jobs", mode] = partial(two_jobs_at_once, shards, mode)
        jobs["bfloat16", mode] = partial(bronx, shards, mode, 2, 1, "diffusion.states=bfloat16")
    jobs["GraphSAGE"] = partial(apart, graphsage, threads=THREADS)
    jobs["Cluster-GCN"] = partial(apart, cluster_gcn, str(assignment), threads=THREADS)
    return in_turns(jobs, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    with TemporaryDirectory() as name:
        times = measure(Path(name), parser.parse_args().rounds)

    contenders = {
        "BRONX, 2 workers of 1 thread": ("sampled", 2, 1),
        "The same with bfloat16 states": ("bfloat16", "sampled"),
        "BRONX, 1 worker of 2 threads": ("sampled", 1, THREADS),
        "DGL GraphSAGE": "GraphSAGE",
        "PyG Cluster-GCN": "Cluster-GCN",
    }
    rows = [[who, f"{times[job]:.2f} s", f"{times['GraphSAGE'] / times[job]:.1f}×"] for who, job in contenders.items()]
    print(hardware(), table(["Two cores", "Epoch", "Speed against GraphSAGE"], rows), sep="\n")
    rows = []
    for mode in MODES:
        one = times[mode, 1, 1]
        two = times[mode, 2, 1]
        speed_ups = (one / two, 2 * one / times["two jobs", mode])
        rows.append(
            [
                mode,
                *(f"{each:.2f} s" for each in (one, two, times["bfloat16", mode])),
                *(f"{each:.2f}×" for each in speed_ups),
            ]
        )
    header = ["Halos", "1 worker", "2 workers", "2, bfloat16", "Speed-up", "Of two jobs"]
    print(table(header, rows))


if __name__ == "__main__":
    main()
