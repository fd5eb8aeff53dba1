"""A generated graph with 1% positives beside a GCN, and Cora as tables beside Cora by name. It resumes."""

import argparse
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

import bronx_gnn
from benchmarks.contest import Contest, mean_of, preset_of
from benchmarks.figures import record
from benchmarks.harness import hardware, table
from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import sources
from bronx_gnn.datasets.generated import generate
from bronx_gnn.graph.split import names_of

RARE = {
    "rare": {"model.blocks": 0, "eval.conformal": "per_class"},
    "rare-weighted": {
        "model.blocks": 0,
        "eval.conformal": "per_class",
        "train.class_weights": "balanced",
        "train.monitor": "val/average_precision",
    },
}


def rare(seed: int) -> bronx_gnn.Arrays:
    """One class of a hundred against the rest. Two in five edges ignore the communities."""
    graph = generate(30_000, classes=100, mixing=0.4, seed=seed)
    graph, pairs = replace(graph, labels=(graph.labels == 0).astype(np.int64)), graph.incoming.tocoo()
    return bronx_gnn.Arrays(np.stack([pairs.col, pairs.row]), graph.features, graph.labels)


def cora_as_tables(seed: int) -> Contest:
    """Shuffled rows, text ids and a column for each word, in CSV files, under the settings that `cora` gets."""

    def write() -> bronx_gnn.Tables:
        cora, folder = sources.load(Data(source="cora")), contest.folder
        ids, pairs = np.array([f"paper-{number}" for number in range(cora.num_nodes)]), cora.incoming.tocoo()
        nodes = pd.DataFrame(cora.features.toarray().astype(int)).add_prefix("word").copy()
        nodes = nodes.assign(id=ids, topic=cora.labels, part=names_of(cora.split))
        folder.mkdir(parents=True, exist_ok=True)
        for name, frame in (("nodes", nodes), ("edges", pd.DataFrame({"from": ids[pairs.row], "to": ids[pairs.col]}))):
            frame.sample(frac=1, random_state=seed).to_csv(folder / f"{name}.csv", index=False)
        return bronx_gnn.Tables(folder / "edges.csv", folder / "nodes.csv", label="topic", split="part")

    return (contest := Contest("cora-tables", seed, write, preset_of("cora")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    by_name = [Contest("cora", seed, lambda: "cora", {}) for seed in seeds]
    for title, contests in (("as tables", map(cora_as_tables, seeds)), ("by name", by_name)):
        print(f"Cora {title}:", mean_of([each.run.metrics["test/accuracy"] for each in contests]))
    rows = []
    for name, settings in RARE.items():
        scores = defaultdict(list)
        covered = []
        for seed in seeds:
            contest = Contest(name, seed, partial(rare, seed), settings)
            labels = contest.graph.labels[contest.test]
            for who, probabilities in contest.probabilities().items():
                scores[who].append(average_precision_score(labels, probabilities[contest.test, 1]))
            sets = contest.predictions["prediction_set"][contest.test]
            covered.append([np.mean([1 in each for each in sets[labels == side]]) for side in (1, 0)])
        for who, by_seed in scores.items():
            record(name, who, "average_precision", by_seed)
        record(name, "BRONX", "coverage_of_positives", [positives for positives, _ in covered])
        rows.append([name, *map(mean_of, scores.values()), np.mean(covered, axis=0).round(2).tolist()])
    print(
        hardware(),
        table(["Average precision", "BRONX", "PyG's GCN", "Positives and negatives whose set holds 1"], rows),
        sep="\n",
    )


if __name__ == "__main__":
    main()
