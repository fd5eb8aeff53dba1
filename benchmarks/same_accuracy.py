"""How soon default settings reach the best peer's final validation metric, and how soon that peer does. It resumes.

Everyone starts as a new process with one thread, from the same shards, and is scored on the same validation nodes.
Each peer gets the best of a few settings, and stops once its metric has not risen for a while.
"""

import argparse
import math
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.harness import apart, bronx, hardware, importing, kept, points_of, table
from benchmarks.large_graphs import FOLDER, metric_of, words_for
from benchmarks.peers import Options, Problem
from benchmarks.sampling_peers import PEERS
from benchmarks.shards import read_whole
from bronx_gnn.partition.read.shards import Shards

PATIENCE = 10
MOST_SECONDS = 120
_ON_WORDS = [
    {"rate": 0.01, "decay": 2e-5, "dropout": 0.5, "labels": False},
    {"rate": 0.01, "decay": 1e-4, "dropout": 0.3, "labels": False},
    {"rate": 0.003, "decay": 2e-5, "dropout": 0.5, "labels": False},
]
_ON_NUMBERS = [{"rate": rate, "decay": 0.0, "dropout": 0.2, "labels": True} for rate in (0.003, 0.01)]
TRIALS = {"wordnet": _ON_WORDS, "six-tolokers": _ON_NUMBERS, "pubmed": _ON_WORDS}
Curve = list[tuple[float, float]]
"""The seconds since the process started, and the validation metric then."""


def curve_of_peer(who: str, folder: str, options: Options, metric: str) -> Curve:
    torch.manual_seed(0)
    # What this process has imported of ours is not the peer's to pay for.
    start_up = importing("torch, scipy.sparse, pyarrow.parquet")
    started = time.time() - start_up
    shards = Shards.open(Path(folder))
    problem = Problem.of_shards(shards.folder)
    parts = [shards.read("nodes", part, ["index"])["index"].to_numpy() for part in shards.parts]
    labels = problem.labels[problem.choosing]
    curve: Curve = []
    for logits in PEERS[who](problem, parts, options):
        reached = roc_auc_score(labels, np.diff(logits)) if metric == "auroc" else np.mean(logits.argmax(1) == labels)
        curve.append((time.time() - started, float(reached)))
        if len(curve) - np.argmax(curve, axis=0)[1] > PATIENCE or curve[-1][0] > MOST_SECONDS:
            break
    return curve


def curve_of_ours(shards: Path, metric: str) -> Curve:
    """The last point is of the whole command, whose evaluation is exact."""
    out = shards.with_name("raced")
    started = time.time()
    cost = bronx("train", shards, "--out", out, "--no-tracking")
    *during, _ = [(at / 1000 - started, value) for name, _, value, at in points_of(out) if name == f"val/{metric}"]
    problem = Problem.of_shards(shards)
    found = pd.read_parquet(out / "predictions.parquet", columns=["node_id", "probabilities"]).set_index("node_id")
    ids = read_whole(Shards.open(shards), with_features=False).ids.to_pylist()
    logits = np.log(np.stack(found["probabilities"][ids]).clip(1e-30))
    return [*during, (cost.seconds, problem.score(logits, problem.choosing)[metric])]


def seconds_to(target: float, curve: Curve) -> float:
    return next((spent for spent, reached in curve if reached >= target), math.inf)


def best_of(curve: Curve) -> float:
    return max(reached for _, reached in curve)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=list(TRIALS))
    rows = []
    for name in parser.parse_args().graphs:
        metric = metric_of(name)
        folder = FOLDER / name
        shards, of_peers = folder / "shards", folder / "shards-of-64"
        for out, words in ((shards, []), (of_peers, ["--parts=64"])):
            kept(out.with_suffix(".json"), partial(bronx, "partition", *words_for(name), "--out", out, *words))
        curves = {"BRONX": kept(folder / "raced.json", partial(curve_of_ours, shards, metric))}
        for who in PEERS:
            trials = [
                partial(apart, curve_of_peer, who, str(of_peers), each, metric, threads=1) for each in TRIALS[name]
            ]
            curves[who] = max((kept(folder / f"{who}-{at}.json", each) for at, each in enumerate(trials)), key=best_of)
        target = max(best_of(curves[who]) for who in PEERS)
        for who, curve in curves.items():
            times = (seconds_to(each, curve) for each in (best_of(curve), target))
            rows.append([name, who, f"{100 * best_of(curve):.1f}", *(f"{each:.1f} s" for each in times)])
    print(hardware(), table(["Graph", "Model", "Best", "Time to that", "To the best peer's"], rows), sep="\n")


if __name__ == "__main__":
    main()
