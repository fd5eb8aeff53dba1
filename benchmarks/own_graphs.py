"""Default settings beside tuned peers and beside frozen noise, on graphs like those that users bring. It resumes.

The graphs are under `BRONX_DATA`, in the folders that `docs/benchmarks.md` lists. Each peer's settings are searched on
the validation nodes of the first split. Everyone has one thread, so that two of these can run side by side.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import bronx_gnn
from benchmarks.contest import Contest, mean_of
from benchmarks.harness import hardware, kept, table
from benchmarks.peers import PEERS, Peer
from bronx_gnn import machine
from bronx_gnn.analysis.scoreboard import NETWORK
from bronx_gnn.datasets.download import data_folder

OURS = {"BRONX": {}, "Frozen noise": {"model.kind": "bronx-prior"}}


class Case(NamedTuple):
    metric: str
    source: Callable[[Path], Any]
    settings: Mapping[str, Any] = {}
    contenders: Sequence[str] = (*OURS, *PEERS)
    tuned: Mapping[str, Any] = {}
    """What a search on validation nodes found better than the defaults."""
    is_cut: bool = False


def _tables(folder: str, edges: str, nodes: str, features: str = "", **options: str) -> Callable[[Path], Any]:
    def source(data: Path) -> bronx_gnn.Tables:
        files = data / folder
        return bronx_gnn.Tables(
            files / edges, files / nodes, features=files / features if features else None, **options
        )

    return source


CASES = {
    "minesweeper": Case(
        "auroc",
        lambda data: data / "minesweeper/minesweeper.npz",
        tuned={
            "data.label_input": 0.7,
            "model.blocks": 15,
            "model.edge_channels": 1,
            "model.edge_scale": 0.2,
            "model.node_dropout": 0.05,
            "model.output_dropout": 0.1,
            "train.epochs": 600,
            "train.patience": 100,
            "train.learning_rate": 0.005,
            "train.edge_learning_rate": 0.002,
            "train.kl_weight": 1e-4,
            "train.averaging": 0.97,
        },
    ),
    "tolokers": Case("auroc", lambda data: data / "tolokers/tolokers.npz", tuned={"model.edge_channels": 2}),
    "amazon-fraud": Case(
        "average_precision",
        _tables("amazon-fraud", "edges.parquet", "nodes.parquet", label="fraud", split="split"),
        tuned={
            "model.blocks": 4,
            "model.bins": 32,
            "model.width": 64,
            "model.heads": 2,
            "model.edge_channels": 1,
            "model.edge_scale": 0.2,
            "model.node_dropout": 0.1,
            "model.output_dropout": 0.55,
            "train.learning_rate": 0.0045,
            "train.edge_learning_rate": 0.005,
            "train.weight_decay": 3e-3,
            "train.averaging": 0.97,
        },
    ),
    "us-county": Case(
        "r2",
        _tables("us-county", "edges.csv", "nodes.csv", label="election"),
        {"data.task": "regression"},
        tuned={
            "data.label_input": 0.71,
            "model.blocks": 4,
            "model.block_time": 1,
            "model.norm": "batch",
            "model.bins": 8,
            "model.width": 64,
            "model.edge_channels": 1,
            "model.edge_scale": 0.1,
            "model.node_dropout": 0.12,
            "model.output_dropout": 0.24,
            "train.learning_rate": 0.0025,
            "train.edge_learning_rate": 0.023,
            "train.weight_decay": 7e-4,
            "train.kl_weight": 1e-4,
            "train.patience": 60,
        },
    ),
    "facebook": Case(
        "accuracy",
        _tables("facebook", "facebook_edges.csv", "facebook_target.csv", "facebook.json", label="page_type"),
        contenders=(*OURS, *PEERS, "Our GCN"),
    ),
    "twitch-de": Case(
        "accuracy",
        _tables("twitch-de", "DE_edges.csv", "DE_target.csv", "DE.json", label="mature", id="new_id"),
        contenders=(*OURS, *PEERS, "Our GCN"),
    ),
    "reddit-bans": Case("auroc", _tables("reddit-bans", "edges.parquet", "nodes.parquet", label="banned")),
    "amazon-computers": Case(
        "accuracy",
        lambda data: data / "amazon-computers/amazon_electronics_computers.npz",
        contenders=("BRONX", "Our GCN"),
    ),
}
KINDS = OURS | {"Our GCN": {"model.kind": "gcn"}}
TUNED = "BRONX, tuned"
_UNTUNED = {TUNED: "BRONX", "Frozen noise, tuned": "Frozen noise"}


def contest_of(name: str, case: Case, seed: int) -> Contest:
    return Contest(name, seed, lambda: case.source(data_folder()), case.settings, case.is_cut)


def run_ours(contest: Contest, who: str, given: Mapping[str, Any]) -> dict[str, float]:
    shards = contest.shards
    settings = {"seed": contest.seed, **given}
    started = time.process_time()
    run = bronx_gnn.fit(shards, out=contest.folder / who, settings=settings, overwrite=True, experiment=None)
    scores = {
        metric.removeprefix("test/"): value for metric, value in run.metrics.items() if metric.startswith("test/")
    }
    seconds = time.process_time() - started
    board = pd.read_csv(Path(run.path, "report/baselines.csv"), index_col="model")
    alone = board.loc[NETWORK].dropna().to_dict() if NETWORK in board.index else scores
    return scores | {f"alone/{metric}": value for metric, value in alone.items()} | {"seconds": seconds}


def run_peer(contest: Contest, who: str, peer: Peer, metric: str) -> dict[str, float]:
    def best_trial() -> dict[str, Any]:
        first = peer.read(replace(contest, seed=0).shards)
        best = min if metric == "mae" else max
        return best(peer.trials, key=lambda trial: first.score(peer.fit(first, trial, 0), first.choosing)[metric])

    options = kept(contest.folder.parent / f"{who}.json", best_trial)
    problem = peer.read(contest.shards)
    started = time.process_time()
    outputs = peer.fit(problem, options, contest.seed)
    return problem.score(outputs, problem.test) | {"seconds": time.process_time() - started}


def _cells(results: list[dict[str, float]], metric: str, prefix: str) -> list[str]:
    scale, digits = (1, 2) if metric == "mae" else (100, 1)
    scores = [scale * result[prefix + metric] for result in results]
    nll, seconds = (statistics.mean(result[key] for result in results) for key in (f"{prefix}nll", "seconds"))
    return [
        mean_of(scores, digits),
        f"{nll:.3f}",
        f"{seconds:.0f}",
        " ".join(f"{score:.{digits}f}" for score in scores),
    ]


def main(cases: Mapping[str, Case], peers: Mapping[str, Peer], description: str) -> None:
    everyone = [*KINDS, *_UNTUNED, *peers]
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("graphs", nargs="*", default=list(cases))
    parser.add_argument("--only", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    machine.use_threads(1, 1)
    machine.keep_freed_memory(large_blocks=True)
    rows = []
    for name in args.graphs:
        case = cases[name]
        metric = case.metric
        contests = [contest_of(name, case, seed) for seed in range(args.seeds)]
        tuned = {who: {**case.tuned, **OURS[plain]} for who, plain in _UNTUNED.items() if plain in case.contenders}
        ours = KINDS | tuned
        contenders = [*case.contenders, *tuned] if case.tuned else case.contenders
        for who in [who for who in contenders if who in args.only]:
            run = (
                partial(run_peer, peer=peers[who], metric=metric)
                if who in peers
                else partial(run_ours, given=ours[who])
            )
            results = [kept(contest.folder / f"{who}.json", partial(run, contest, who)) for contest in contests]
            rows.append([name, metric, who, *_cells(results, metric, "")])
            if who == "BRONX":
                rows.append([name, metric, "Its network alone", *_cells(results, metric, "alone/")])
    print(hardware(), table(["Graph", "Metric", "Model", "Test", "NLL", "CPU, s", "By split"], rows), sep="\n")


if __name__ == "__main__":
    main(CASES, PEERS, __doc__)
