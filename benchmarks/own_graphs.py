"""Default settings beside a GCN, on graphs that come as tables, and on a generated graph with 1% positives.

`facebook/` and `twitch-de/` under `BRONX_DATA` hold MUSAE's files (Rozemberczki et al.).
"""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

import bronx_gnn
from benchmarks.contest import Contest, mean_of, preset_of
from benchmarks.harness import hardware, table
from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import sources
from bronx_gnn.datasets.download import data_folder
from bronx_gnn.datasets.generated import generate
from bronx_gnn.graph.split import SPLITS

TABLES = {
    "facebook": ("facebook_edges.csv", "facebook_target.csv", "facebook.json", {"label": "page_type"}),
    "twitch-de": ("DE_edges.csv", "DE_target.csv", "DE.json", {"label": "mature", "id": "new_id"}),
}
RARE = {
    "rare": {"eval.conformal": "per_class"},
    "rare-weighted": {
        "eval.conformal": "per_class",
        "train.class_weights": "balanced",
        "train.monitor": "val/average_precision",
    },
}


def tables(name: str) -> bronx_gnn.Tables:
    *files, options = TABLES[name]
    edges, nodes, features = (data_folder() / name / file for file in files)
    return bronx_gnn.Tables(edges, nodes, features=features, **options)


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
        nodes = nodes.assign(id=ids, topic=cora.labels, part=np.array([*SPLITS, ""])[cora.split])
        folder.mkdir(parents=True, exist_ok=True)
        for name, frame in (("nodes", nodes), ("edges", pd.DataFrame({"from": ids[pairs.row], "to": ids[pairs.col]}))):
            frame.sample(frac=1, random_state=seed).to_csv(folder / f"{name}.csv", index=False)
        return bronx_gnn.Tables(folder / "edges.csv", folder / "nodes.csv", label="topic", split="part")

    return (contest := Contest("cora-tables", seed, write, preset_of("cora")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=[*TABLES, *RARE, "cora"])
    parser.add_argument("--seeds", type=int, default=5)
    args, rows = parser.parse_args(), []
    if "cora" in args.graphs:
        as_tables = [cora_as_tables(seed) for seed in range(args.seeds)]
        assert all(each.predictions.index.is_unique and len(each.predictions) == 2708 for each in as_tables)
        by_name = [Contest("cora", seed, lambda: "cora", {}) for seed in range(args.seeds)]
        for title, contests in (("as tables", as_tables), ("by name", by_name)):
            print(f"Cora {title}:", mean_of([each.run.metrics["test/accuracy"] for each in contests]))
    for name in (name for name in args.graphs if name != "cora"):
        scores: dict[str, list[float]] = {"BRONX": [], "GCN": [], "ours": []}
        covered = []
        for seed in range(args.seeds):
            source, settings = (partial(rare, seed), RARE[name]) if name in RARE else (partial(tables, name), {})
            contest = Contest(name, seed, source, settings)
            labels = contest.graph.labels[contest.test]
            for who, probabilities in contest.probabilities().items():
                found = probabilities[contest.test]
                accuracy = np.mean(found.argmax(1) == labels)
                scores[who].append(average_precision_score(labels, found[:, 1]) if name in RARE else accuracy)
            if name in TABLES:
                ours = Contest(f"{name}-gcn", seed, source, {"model.kind": "gcn"})
                scores["ours"].append(ours.run.metrics["test/accuracy"])
            else:
                sets = contest.predictions["prediction_set"][contest.test]
                covered.append([np.mean([1 in each for each in sets[labels == side]]) for side in (1, 0)])
        measure = "average precision" if name in RARE else "accuracy"
        by_seed = ", ".join(f"{score:.3f}" for score in scores["BRONX"])
        rows.append([name, measure, *(mean_of(each, 4) if each else "" for each in scores.values()), by_seed])
        if covered:
            print(
                "Share of positives, and of negatives, whose set holds the positive class:",
                np.round(covered, 3).tolist(),
            )
    print(hardware(), table(["Graph", "Test", "BRONX", "PyG's GCN", "model.kind=gcn", "BRONX by seed"], rows), sep="\n")


if __name__ == "__main__":
    main()
