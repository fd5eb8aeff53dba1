"""Links under default settings: missing ones, next ones, and each node's likeliest partners. It resumes.

Everyone has one thread, and is scored on the same pairs.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

import bronx_gnn
from benchmarks import link_peers
from benchmarks.figures import record
from benchmarks.harness import bronx, kept, print_parts, table
from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import sources
from bronx_gnn.datasets.download import data_folder
from bronx_gnn.distributed.world import World
from bronx_gnn.eval.links import log_odds, predict_pairs
from bronx_gnn.pipeline.jobs import ScoringJob
from bronx_gnn.pipeline.links import LinkScorer
from bronx_gnn.tracking.artifacts import open_run

FOLDER = Path("runs/links").absolute()
IN_TIME = {
    "wiki-edits": ("edits.csv.gz", 1862653, 2218289),
    "uci-messages": ("messages.csv.gz", 1085875762, 1088755520),
}
SAMPLED_SOURCES = 150


def cell(graph: str, model: str, metric: str, values: list[float]) -> str:
    """Record each seed's figure, and give their mean."""
    record(f"{graph}-links", model, metric, values)
    return f"{np.mean(values):.3f}"


def fit(name: str, graph: bronx_gnn.Tables, **settings: object) -> dict[str, float]:
    def work() -> dict[str, float]:
        return bronx_gnn.fit(graph, out=FOLDER / name, overwrite=True, experiment=None, settings=settings).metrics

    return kept(FOLDER / f"{name}.json", work)


def held_out(name: str, seed: int) -> bronx_gnn.Tables:
    """Divide a graph's edges 70/10/20."""
    graph = sources.load(Data(source=name))
    edges = pd.DataFrame(
        np.column_stack(scipy.sparse.triu(graph.incoming).nonzero()), columns=["source", "destination"]
    )
    places = np.random.default_rng([30, seed]).permutation(len(edges)) / len(edges)
    edges["split"] = np.array(["train", "val", "test"])[np.searchsorted([0.7, 0.8], places)]
    nodes = pd.DataFrame({"id": np.arange(graph.num_nodes)})
    return bronx_gnn.Tables(edges, nodes, features=graph.features, links="all", split="split")


def problem_of(name: str, seed: int) -> link_peers.Problem:
    """Take the pairs that BRONX was scored on. All training links are among them on graphs this small."""
    rows = pd.read_parquet(FOLDER / f"{name}-{seed}/predictions.parquet")
    links, negatives = (
        {
            split: own[["source", "destination"]].to_numpy().T.copy()
            for split, own in rows[rows["label"] == label].groupby("split")
        }
        for label in (True, False)
    )
    return link_peers.Problem(scipy.sparse.csr_array(sources.load(Data(source=name)).features), links, negatives)


def missing(seeds: int) -> str:
    rows = []
    for name in ("cora", "citeseer", "pubmed"):
        ours = [fit(f"{name}-{seed}", held_out(name, seed), seed=seed) for seed in range(seeds)]
        sampled = fit(f"{name}-sampled", held_out(name, 0), **{"halo.mode": "sampled", "partition.parts": 8})
        problems = [problem_of(name, seed) for seed in range(seeds)]

        def autoencoder(trial: int, seed: int, name: str = name, problems: list = problems) -> dict[str, float]:
            work = partial(link_peers.autoencoder, problems[seed], link_peers.AUTOENCODERS[trial], seed)
            return kept(FOLDER / f"{name}-autoencoder-{trial}-{seed}.json", work)

        best = max(range(len(link_peers.AUTOENCODERS)), key=lambda trial: autoencoder(trial, 0)["val"])
        rows.append(
            [
                name,
                cell(name, "BRONX", "hits_at_100", [each["test/hits_at_100"] for each in ours]),
                f"{sampled['test/hits_at_100']:.3f}",
                cell(name, "Autoencoder", "hits_at_100", [autoencoder(best, seed)["test"] for seed in range(seeds)]),
                f"{np.mean(list(map(link_peers.common_neighbours, problems))):.3f}",
            ]
        )
    return table(["Hits@100", "BRONX", "Its first seed with sampled halos", "Autoencoder", "Common neighbours"], rows)


def in_time(seeds: int) -> str:
    rows = []
    for name, (file, val_from, test_from) in IN_TIME.items():
        path = data_folder() / name / file
        graph = bronx_gnn.Tables(path, links="all", edge_time="time", val_from=val_from, test_from=test_from)
        ours = [fit(f"{name}-{seed}", graph, seed=seed)["test/mrr"] for seed in range(seeds)]
        rows.append(
            [name, cell(name, "BRONX", "mrr", ours), f"{link_peers.last_partner(pd.read_csv(path), test_from):.3f}"]
        )
    return table(["MRR", "BRONX", "The last partner"], rows)


def top(_: int) -> str:
    run = FOLDER / "arxiv"
    out = FOLDER / "arxiv-top.parquet"
    words = ("run", "ogbn-arxiv", "--links=all", "--set=data.features=none", "--out", run, "--no-tracking")
    training = kept(FOLDER / "arxiv.json", lambda: bronx(*words)._asdict())
    cost = kept(FOLDER / "arxiv-top.json", lambda: bronx("predict", run, "--top=10", "--out", out)._asdict())
    found = pd.read_parquet(out).groupby("source")["destination"].agg(set)
    scorer = LinkScorer.of(open_run(str(run)), ScoringJob(run=str(run)), {}, World())
    graph = scorer.asked.graph
    nodes = np.arange(len(graph.nodes.keys))
    described = graph.neighbourly.describe_all()
    shares = []
    for source in np.random.default_rng(0).choice(nodes, SAMPLED_SOURCES):
        others = nodes[(nodes != source) & ~graph.pairs.has(np.full_like(nodes, source), nodes)]
        columns = graph.neighbourly.compare(described, np.full_like(others, source), described, others)
        scores = log_odds(predict_pairs(scorer.predictor, columns))
        tenth = np.sort(scores)[-10]
        shares.append(np.sum(scores[np.isin(others, list(found[source]))] >= tenth) / 10)
    return f"Training: {training}\n--top 10: {cost}\nIt finds {np.mean(shares):.1%} of the best ten of all pairs."


if __name__ == "__main__":
    print_parts(__doc__, missing, in_time, top, seeds=5)
