"""Default settings on graphs with false edges, beside frozen noise, and how well the audit finds them. It resumes."""

from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import bronx_gnn
from benchmarks.figures import record
from benchmarks.harness import kept, print_parts, table
from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import sources
from bronx_gnn.datasets.dataset import Dataset
from bronx_gnn.datasets.download import data_folder
from bronx_gnn.graph.split import names_of

FOLDER = Path("runs/false-edges")
MODELS = {"BRONX": {}, "Frozen noise": {"model.kind": "bronx-prior"}}
SHARE = "graph/false_edge_share"
ATTACKED = ("cora-00", "cora-10", "cora-25", "citeseer-00", "citeseer-10", "citeseer-25")


def with_random_edges(graph: Dataset, share: float, seed: int) -> bronx_gnn.Arrays:
    """Add edges between random nodes, until they are this share of all."""
    count = round(graph.num_edges // 2 * share / (1 - share))
    added = np.random.default_rng(seed).integers(graph.num_nodes, size=(2, count))
    edges = np.hstack([np.stack(graph.incoming.nonzero()), added])
    return bronx_gnn.Arrays(edges, graph.features, graph.labels, names_of(graph.split))


def measure(name: str, share: float, model: str, seed: int, trains: bool) -> dict[str, float]:
    """Give a run's metrics, with the AUROC of `false_probability` where some edges are false."""

    def work() -> dict[str, float]:
        attacked = data_folder() / f"attacked/{name}.npz"
        clean = sources.load(Data(source=str(attacked.with_stem(name[:-2] + "00")) if name in ATTACKED else name))
        source = attacked if name in ATTACKED else with_random_edges(clean, share, seed)
        brief = {} if trains else {"train.epochs": 1, "eval.samples": 1, "partition.parts": 1, "model.evidence": False}
        run = bronx_gnn.fit(
            source, out=out, overwrite=True, experiment=None, settings=MODELS[model] | brief | {"seed": seed}
        )
        if model != "BRONX" or name == "amazon-photo":
            return run.metrics
        edges = run.edges()
        is_false = ~clean.incoming[edges["source"], edges["destination"]]
        return run.metrics | ({"auroc": roc_auc_score(is_false, edges["false_probability"])} if is_false.any() else {})

    out = FOLDER / f"{name}-{share:.2f}-{model}-{seed}-{trains}"
    return kept(out.with_name(f"{out.name}.json"), work)


def in_percent(graph: str, model: str, results: list[dict[str, float]], metric: str) -> str:
    """Record each seed's figure, and give their mean."""
    if metric not in results[0]:
        return ""
    values = [each[metric] for each in results]
    record(graph, model, metric.rpartition("/")[2], values)
    return f"{100 * np.mean(values):.1f}"


def accuracy(seeds: int) -> str:
    rows = []
    for name, share in (*((name, 0.0) for name in ATTACKED), ("cora", 1 / 6), ("cora", 0.5)):
        graph = f"{name}-{share:.0%}-random" if share else name
        found = {model: [measure(name, share, model, seed, True) for seed in range(seeds)] for model in MODELS}
        accuracies = [in_percent(graph, model, results, "test/accuracy") for model, results in found.items()]
        audit = [in_percent(graph, "BRONX", found["BRONX"], metric) for metric in (SHARE, "auroc")]
        rows.append([graph, *accuracies, *audit])
    return table(["Graph", *MODELS, "False share", "AUROC for false edges"], rows)


def shares(seeds: int) -> str:
    def estimate(name: str, share: float) -> str:
        results = [measure(name, share, "BRONX", seed, False) for seed in range(seeds)]
        return in_percent(f"{name}-{share:.0%}-random", "The audit", results, SHARE)

    wanted = (0.0, 0.1, 0.3, 0.5)
    rows = [[name, *(estimate(name, share) for share in wanted)] for name in ("cora", "amazon-photo")]
    return table(["Graph", *(f"{share:.0%} false" for share in wanted)], rows)


if __name__ == "__main__":
    print_parts(__doc__, accuracy, shares, seeds=5)
