"""From 2 labels a class to 10, by rounds of `suggest` or at random, under the defaults. It resumes."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

import bronx_gnn
from benchmarks.contest import mean_of
from benchmarks.figures import record
from benchmarks.harness import hardware, kept, table
from bronx_gnn import machine
from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import sources
from bronx_gnn.graph.split import TEST, VAL

FOLDER = Path("runs/labelling")
FIRST = 2
ROUNDS = (3, 5)
"""The labels that each adds, for a class on average."""
TEST_NODES = 1000


def accuracies(name: str, seed: int) -> dict[str, float]:
    """The validation nodes are the graph's usual ones. Neither they nor the test nodes can be asked for."""
    graph = sources.load(Data(source=name, split_seed=seed))
    rng = np.random.default_rng(seed)
    classes = len(graph.classes)
    held = np.where(graph.split == VAL, "val", "").astype(object)
    held[rng.permutation(np.flatnonzero(graph.split == TEST))[:TEST_NODES]] = "test"
    pool = rng.permutation(np.flatnonzero(held == ""))
    first = np.concatenate([pool[graph.labels[pool] == each][:FIRST] for each in range(classes)])

    def fit(labelled: np.ndarray) -> bronx_gnn.Run:
        split = held.copy()
        split[labelled] = "train"
        labels = np.where(split == "", -1, graph.labels)
        arrays = bronx_gnn.Arrays(np.stack(graph.incoming.nonzero()), graph.features, labels, split.astype(str))
        settings = {"seed": seed, "partition.parts": 1}
        return bronx_gnn.fit(arrays, out=FOLDER / name, settings=settings, overwrite=True, experiment=None)

    labelled = first
    for more in ROUNDS:
        labelled = np.append(labelled, fit(labelled).suggest(more * classes)["node_id"])
    at_random = np.append(first, pool[~np.isin(pool, first)][: len(labelled) - len(first)])
    runs = {"Suggested": labelled, "At random": at_random}
    return {who: fit(nodes).metrics["test/accuracy"] for who, nodes in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=["cora", "amazon-photo"])
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    machine.keep_freed_memory(large_blocks=True)
    rows = []
    for name in args.graphs:
        found = [kept(FOLDER / f"{name}-{seed}.json", partial(accuracies, name, seed)) for seed in range(args.seeds)]
        for who in found[0]:
            by_seed = [each[who] for each in found]
            record(f"{name}-labelling", who, "accuracy", by_seed)
            rows.append([name, who, mean_of(by_seed)])
    print(hardware(), table(["Graph", "Labels", "Test accuracy"], rows), sep="\n")


if __name__ == "__main__":
    main()
