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
from benchmarks.figures import record
from benchmarks.harness import hardware, kept, table
from benchmarks.peers import PEERS, Peer
from bronx_gnn import machine
from bronx_gnn.analysis.scoreboard import NETWORK
from bronx_gnn.datasets.download import data_folder

OURS = {"BRONX": {}, "Frozen noise": {"model.kind": "bronx-prior", "model.trees": False}}


class Case(NamedTuple):
    metric: str
    source: Callable[[Path], Any]
    settings: Mapping[str, Any] = {}
    contenders: Sequence[str] = (*OURS, *PEERS)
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
    ),
    "tolokers": Case("auroc", lambda data: data / "tolokers/tolokers.npz"),
    "amazon-fraud": Case(
        "average_precision",
        _tables("amazon-fraud", "edges.parquet", "nodes.parquet", label="fraud", split="split"),
    ),
    "us-county": Case(
        "r2",
        _tables("us-county", "edges.csv", "nodes.csv", label="election"),
        {"data.task": "regression"},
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


def _row(graph: str, model: str, metric: str, results: list[dict[str, float]], prefix: str = "") -> list[str]:
    scores, nlls = ([result[prefix + name] for result in results] for name in (metric, "nll"))
    record(graph, model, metric, scores)
    record(graph, model, "nll", nlls)
    shown = mean_of(scores, 2) if metric == "mae" else mean_of([100 * score for score in scores], 1)
    seconds = statistics.mean(result["seconds"] for result in results)
    return [graph, metric, model, shown, f"{statistics.mean(nlls):.3f}", f"{seconds:.0f}"]


def main(cases: Mapping[str, Case], peers: Mapping[str, Peer], description: str) -> None:
    everyone = [*KINDS, *peers]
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
        for who in [who for who in case.contenders if who in args.only]:
            run = (
                partial(run_peer, peer=peers[who], metric=metric)
                if who in peers
                else partial(run_ours, given=KINDS[who])
            )
            results = [kept(contest.folder / f"{who}.json", partial(run, contest, who)) for contest in contests]
            rows.append(_row(name, who, metric, results))
            if who == "BRONX":
                rows.append(_row(name, "Its network alone", metric, results, "alone/"))
    print(hardware(), table(["Graph", "Metric", "Model", "Test", "NLL", "CPU, s"], rows), sep="\n")


if __name__ == "__main__":
    main(CASES, PEERS, __doc__)
