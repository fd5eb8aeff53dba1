"""Partitioning, an epoch and a prediction beside those of the latest release, on generated graphs.

Both get the same settings and one thread. It needs a clone with its history.
"""

import argparse
import itertools
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.harness import ROOT, bronx, export_release, hardware, points_of, table
from bronx_gnn.datasets.generated import generate

EPOCHS = 5
SHORT = [f"train.epochs={EPOCHS}", "halo.mode=exact", "eval.samples=4", "eval.validation_samples=1"]
NO_FOLDS = "data.label_input=0"
"""The release fed a training node its own label. Holding that back takes more passes, and is not what is compared."""
STAGES = ("Partitioning", "An epoch", "A prediction")


def plain_tables(folder: Path) -> list[str]:
    graph = generate(100_000, degree=16)
    nodes = pd.DataFrame(graph.features).add_prefix("f").assign(label=graph.labels)
    nodes.rename_axis("id").reset_index().to_parquet(folder / "nodes.parquet")
    edges = pd.DataFrame(dict(zip(("source", "target"), graph.incoming.nonzero(), strict=True)))
    edges.query("source < target").to_parquet(folder / "edges.parquet", index=False)
    return [f"--nodes={folder}/nodes.parquet", f"--edges={folder}/edges.parquet", "--label=label"]


def typed_tables(folder: Path, users: int = 80_000, items: int = 20_000) -> list[str]:
    rng = np.random.default_rng(0)
    words = ["--label=label", "--edge-features=amount"]
    for kind, count in {"user": users, "item": items}.items():
        nodes = pd.DataFrame(rng.normal(size=(count, 8))).add_prefix("f").rename_axis("id").reset_index()
        (nodes.assign(label=nodes["f0"] > 0) if kind == "user" else nodes).to_parquet(folder / f"{kind}.parquet")
        words.append(f"--nodes={kind}={folder}/{kind}.parquet")
    for name, kind, count in (("buys", "item", items), ("views", "item", items), ("pays", "user", users)):
        rows = 3 * users
        edges = {"source": rng.integers(users, size=rows), "target": rng.integers(count, size=rows)}
        pd.DataFrame(edges).assign(amount=rng.lognormal(size=rows)).to_parquet(folder / f"{name}.parquet")
        words.append(f"--edges=user:{name}:{kind}={folder}/{name}.parquet")
    return words


def measure(tree: Path, source: list[str], folder: Path, how: list[str]) -> list[tuple[float, float]]:
    """Give the seconds and the memory of each stage."""
    cutting = bronx(tree, "partition", *source, "--parts=4", "--out", folder / "shards", *how)
    settings = (f"--set={each}" for each in (*SHORT, NO_FOLDS))
    bronx(tree, "train", folder / "shards", "--out", folder / "run", "--no-tracking", *settings, *how)
    points = points_of(folder / "run")
    steps = [value for name, epoch, value, _ in points if name == "speed/step_seconds" and epoch > 1]
    [peak] = [value for name, epoch, value, _ in points if name == "memory/peak_gb" and epoch == EPOCHS]
    predicting = bronx(tree, "predict", folder / "run", "--out", folder / "predictions.parquet", *how)
    return [
        (cutting.seconds, cutting.peak_gb),
        (statistics.median(steps), peak),
        (predicting.seconds, predicting.peak_gb),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="The best of them counts. The first compiles kernels.")
    rounds = parser.parse_args().rounds
    rows = []
    with TemporaryDirectory() as name:
        folder = Path(name)
        trees = {"then": export_release(folder / "tree"), "now": ROOT}
        graphs = {"Plain": plain_tables(folder), "Typed": typed_tables(folder)}
        for graph, (place, how) in itertools.product(graphs, {"in memory": [], "from disk": ["--from-disk"]}.items()):
            # They take turns, since a shared machine's speed drifts.
            found = [
                [measure(tree, graphs[graph], folder / who, how) for who, tree in trees.items()] for _ in range(rounds)
            ]
            for stage, then, now in zip(STAGES, *np.min(found, axis=0), strict=True):
                figures = (f"{now[0]:.2f} s", f"{now[0] / then[0]:.2f}", f"{now[1]:.2f} GB", f"{now[1] / then[1]:.2f}")
                rows.append([f"{graph}, {place}", stage, *figures])
    print(hardware(), table(["Graph", "Stage", "Time", "Over the release's", "Memory", "Over its"], rows), sep="\n")


if __name__ == "__main__":
    main()
