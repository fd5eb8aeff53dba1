"""Whether the uncertainty means anything, beside a temperature-scaled GCN: proper scores, conformal sets, and AUROC
for wrong predictions and for classes that were held out."""

import argparse
from collections import defaultdict

import numpy as np
import scipy.special
from sklearn.metrics import roc_auc_score

import bronx_gnn
from benchmarks.contest import Contest, mean_of
from benchmarks.figures import record
from benchmarks.gcn import choosing_nodes
from benchmarks.harness import hardware, table
from benchmarks.shards import ByNode
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import sources
from bronx_gnn.graph.split import TEST, VAL, names_of
from bronx_gnn.tasks.calibration import Calibration

GRAPHS = ("cora", "citeseer", "pubmed", "coauthor-cs", "amazon-photo")
KNOWN_AND_UNSEEN = {
    "cora": (range(4, 7), range(3)),
    "amazon-photo": (range(5, 8), range(4)),
    "coauthor-cs": (range(5, 15), range(4)),
}
"""GNNSafe's divisions. The class between, which it keeps for training with exposure, has no label and is not scored."""


def proper_scores(name: str, seeds: int) -> list[list[str]]:
    found: dict[tuple[str, str], list[float]] = defaultdict(list)
    for seed in range(seeds):
        contest = Contest(name, seed, lambda: name, {})
        graph, test = contest.graph, contest.test
        chose_nothing = test | ((graph.split == VAL) & ~choosing_nodes(graph))
        for who, probabilities in contest.probabilities().items():
            of_label, right = (
                probabilities[np.arange(graph.num_nodes), graph.labels],
                probabilities.argmax(1) == graph.labels,
            )
            figures = {
                "Accuracy": right[test].mean(),
                "NLL": -np.log(of_label[test]).mean(),
                "Brier": (np.square(probabilities).sum(1) - 2 * of_label + 1)[test].mean(),
                "AUROC, wrong": roc_auc_score(~right[test], -probabilities.max(1)[test]),
                "Coverage, 100 divisions": redivided(1 - of_label[chose_nothing]),
            }
            threshold = Calibration(scores=(1 - of_label[chose_nothing & ~test]).tolist()).threshold(0.9)
            figures["Coverage"] = np.mean(1 - of_label[test] <= threshold)
            figures["Set size"] = (1 - probabilities[test] <= threshold).sum(1).mean()
            if who == "BRONX":
                assert abs(figures["Coverage"] - contest.run.metrics["test/coverage"]) < 2e-3
            for measure, value in figures.items():
                found[who, measure].append(value)
    return [
        ["Graph", "Model", *figures],
        *([name, who, *(f"{np.mean(found[who, each]):.3f}" for each in figures)] for who in ("BRONX", "GCN")),
    ]


def redivided(scores: np.ndarray) -> float:
    """Mean coverage at 0.9, with half of the nodes calibrating and half tested."""
    rng = np.random.default_rng(0)
    halves = (np.array_split(rng.permutation(scores), 2) for _ in range(100))
    return np.mean([np.mean(fresh <= Calibration(scores=kept.tolist()).threshold(0.9)) for kept, fresh in halves])


def changed(name: str, seed: int, graph: ByNode, edges: np.ndarray, labels: np.ndarray, settings: Flat) -> Contest:
    arrays = bronx_gnn.Arrays(edges, graph.features, labels, names_of(graph.split))
    return Contest(name, seed, lambda: arrays, settings)


def unseen_classes(name: str, seed: int) -> dict[str, float]:
    """Under the defaults. The network has no part in `ood_score`, so only on Cora is it trained to the end, for the
    other scores to stand beside it."""
    graph = sources.load(Data(source=name, split_seed=seed))
    known, unseen = (np.isin(graph.labels, classes) for classes in KNOWN_AND_UNSEEN[name])
    edges = np.stack(graph.incoming.nonzero())
    settings = {} if name == "cora" else {"train.epochs": 1, "eval.samples": 1}
    contest = changed(f"{name}-unseen", seed, graph, edges, np.where(known, graph.labels, -1), settings)
    scores = {"`ood_score`": contest.predictions["ood_score"].to_numpy()}
    if name == "cora":
        scores |= {f"`{column}`": contest.predictions[column].to_numpy() for column in ("entropy", "epistemic")}
        scores["GCN softmax"] = -scipy.special.softmax(contest.gcn_logits, axis=1).max(1)
    scored = unseen | (known & (graph.split == TEST))
    return {who: roc_auc_score(unseen[scored], each[scored]) for who, each in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*GRAPHS, "unseen"])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    print(hardware())
    if tables := [proper_scores(name, args.seeds) for name in args.parts if name in GRAPHS]:
        print(table(tables[0][0], [row for each in tables for row in each[1:]]))
    for name in KNOWN_AND_UNSEEN if "unseen" in args.parts else ():
        found = [unseen_classes(name, seed) for seed in range(args.seeds)]
        by_seed = {who: [each[who] for each in found] for who in found[0]}
        for who, each in by_seed.items():
            record(f"{name}-unseen", who.strip("`"), "auroc", each)
        print(table([name, "AUROC"], [[who, mean_of(each)] for who, each in by_seed.items()]), flush=True)


if __name__ == "__main__":
    main()
