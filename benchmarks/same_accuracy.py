"""The time in which BRONX, GraphSAGE and Cluster-GCN reach the same validation accuracy on PubMed's real features.

Every node outside the public validation and test sets is a training node. The models are those of `epoch`. Each gets
its best of three learning rates, and only training is timed.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from benchmarks import epoch_peers, training
from benchmarks.epoch_peers import PARTS, Peer
from benchmarks.harness import apart, hardware, table
from benchmarks.shards import write_shards
from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import sources
from bronx_gnn.datasets.dataset import Dataset
from bronx_gnn.distributed import world
from bronx_gnn.eval.predictive import predict
from bronx_gnn.graph.split import NONE, TRAIN, VAL
from bronx_gnn.partition.cut import metis
from bronx_gnn.partition.read.merged import exact_graph
from bronx_gnn.pipeline import assembly

RATES = (0.003, 0.01, 0.03)
EPOCHS = 10
CONTENDERS = ("BRONX", "GraphSAGE", "Cluster-GCN")
Curve = list[tuple[float, float]]
"""After each epoch, the seconds of training so far and the validation accuracy."""


def pubmed() -> Dataset:
    graph = sources.load(Data(source="pubmed"))
    return replace(graph, split=np.where(graph.split == NONE, TRAIN, graph.split))


def bronx(shards: Path, rate: float, seed: int, joined: world.World) -> Peer:
    decoder = training.decoder_for(shards, "sampled", f"train.learning_rate={rate}", f"seed={seed}")
    trainer = assembly.build_trainer(decoder, joined)
    whole, _ = exact_graph(decoder, joined)
    done = 0

    def epoch() -> None:
        nonlocal done
        for step in range(done, done + trainer.feed.steps_per_epoch):
            trainer.step(step)
        done += trainer.feed.steps_per_epoch

    def logits() -> Tensor:
        return predict(trainer.network, trainer.task, whole, None, seed, 2).moments[whole.nodes.ids.argsort()].log()

    return Peer(epoch, logits)


def curves(who: str, folder: str, seeds: int) -> list[list[Curve]]:
    """By learning rate and seed."""
    graph = pubmed()
    validates = graph.split == VAL
    # Rows of length 1, as ours have. The peers learn more slowly from PubMed's own, which sum to 1.
    features = graph.features.toarray()
    graph = replace(graph, features=features / np.linalg.norm(features, axis=1, keepdims=True))
    assignment = np.load(Path(folder, "assignment.npy"))

    def curve(make: Callable[[float, int], Peer], rate: float, seed: int, epochs: int = EPOCHS) -> Curve:
        torch.manual_seed(seed)
        model = make(rate, seed)
        points = []
        spent = 0.0
        for _ in range(epochs):
            started = time.perf_counter()
            model.epoch()
            spent += time.perf_counter() - started
            with torch.no_grad():
                points.append((spent, float(np.mean((model.logits().argmax(1).numpy() == graph.labels)[validates]))))
        return points

    with world.join("cpu", 120, print) as joined:
        make = {
            "BRONX": lambda rate, seed: bronx(Path(folder), rate, seed, joined),
            "GraphSAGE": lambda rate, _: epoch_peers.graphsage(graph, rate),
            "Cluster-GCN": lambda rate, _: epoch_peers.cluster_gcn(graph, assignment, rate),
        }[who]
        curve(make, RATES[0], 0, epochs=1)
        return [[curve(make, rate, seed) for seed in range(seeds)] for rate in RATES]


def seconds_to(accuracy: float, curve: Curve) -> float:
    return next((spent for spent, reached in curve if reached >= accuracy), math.inf)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    with TemporaryDirectory() as name:
        folder = Path(name)
        graph = pubmed()
        assignment = metis.cut_whole(graph.incoming, PARTS, metis.choose_method(graph.num_edges, PARTS, 8e9), folder)
        np.save(folder / "assignment.npy", assignment)
        write_shards(graph, assignment, folder, PARTS)
        found = {who: apart(curves, who, name, args.seeds, threads=args.threads) for who in CONTENDERS}
    best = {who: np.median(np.array(by_rate)[..., 1].max(axis=2), axis=1).max() for who, by_rate in found.items()}
    target = min(best.values())
    rows = []
    for who, by_rate in found.items():
        spent = min(statistics.median(seconds_to(target, curve) for curve in by_seed) for by_seed in by_rate)
        rows.append([who, f"{spent:.2f} s", f"{best[who]:.3f}"])
    print(f"{hardware()}; {args.threads} threads; medians over {args.seeds} seeds")
    print(table(["Model", f"Time to {target:.3f}", f"Best in {EPOCHS} epochs"], rows))


if __name__ == "__main__":
    main()
