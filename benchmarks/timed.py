"""Default settings on tasks in time, beside LightGBM on the same summaries of each example's past. It resumes."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from scipy.sparse import csr_array

import bronx_gnn
from benchmarks import own_graphs, peers
from benchmarks.own_graphs import Case
from benchmarks.peers import Peer, Problem
from bronx_gnn.columns.codecs import codec_of
from bronx_gnn.config.schema import Eval
from bronx_gnn.graph.local import Examples
from bronx_gnn.graph.split import TEST, TRAIN
from bronx_gnn.graph.whole import Graph
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.partition.read.whole import read_sections
from bronx_gnn.tasks.calibration import validation_roles

TREES = "Trees on the summaries"


def f1(label: str, data: Path, frozen_at: str | None = None) -> bronx_gnn.Tables:
    database = data / "f1"
    if frozen_at is not None:
        tables = {file.stem: pd.read_csv(file, na_values="\\N") for file in database.glob("*.csv")}
        races = tables["races"].query("date < @frozen_at")["raceId"]
        database = {
            name: table[table["raceId"].isin(races)] if "raceId" in table else table for name, table in tables.items()
        }
    return bronx_gnn.Tables(database=database, examples=data / f"f1/tasks/{label}.csv", label=label, split="split")


def stack_travel(data: Path) -> bronx_gnn.Tables:
    folder = data / "stack-travel"
    return bronx_gnn.Tables(database=folder, examples=folder / "tasks/active.parquet", label="active", split="split")


def bitcoin(data: Path) -> bronx_gnn.Tables:
    ratings = pd.read_csv(data / "bitcoin-otc/otc_network.csv", names=["source", "target", "rating", "time"])
    options = {"outcomes": "rating,negative", "edge_time": "time", "val_from": 1374233060, "test_from": 1388289752}
    return bronx_gnn.Tables(ratings.assign(negative=ratings["rating"] < 0), label="negative", **options)


def payments(data: Path, observe: str = "14d") -> bronx_gnn.Tables:
    folder = data / "payments"
    return bronx_gnn.Tables(
        folder / "transactions.csv.gz",
        {kind: folder / f"{kind}s.csv.gz" for kind in ("account", "device", "merchant")},
        label="fraud",
        text="note",
        edge_type="type",
        edge_features="amount",
        time="opened_at",
        val_from="2026-04-21",
        test_from="2026-05-21",
        observe=observe,
    )


def two_hops(_: Path, accounts: int = 6000, devices: int = 300, days: int = 360) -> bronx_gnn.Tables:
    """Generate accounts that are taken over if their device has lately been used by an account that was just reported.

    Reports are of other accounts, so neither an account's own rows nor its device's say anything.
    """
    rng = np.random.default_rng(0)
    count = 4 * accounts
    reporters = np.arange(count) + accounts
    used = pd.DataFrame(
        {"source": reporters, "target": rng.integers(devices, size=count), "day": rng.uniform(0, days, count)}
    )
    reports = pd.DataFrame(
        {"source": reporters, "target": 0, "day": used["day"] - 0.5, "is_serious": rng.random(count) < 0.12}
    )
    own = pd.DataFrame(
        {
            "source": range(accounts),
            "target": rng.integers(devices, size=accounts),
            "day": rng.uniform(30, days, accounts),
        }
    )
    pairs = own.merge(used[reports["is_serious"]], on="target", suffixes=("", "_other"))
    hit = pairs["source"][(pairs["day"] - pairs["day_other"]).between(0, 12)]
    examples = pd.DataFrame({"account": own["source"], "day": own["day"] + 0.01, "taken_over": own["source"].isin(hit)})
    edges = {("account", "uses", "device"): pd.concat([own, used]), ("account", "reported_to", "desk"): reports}
    return bronx_gnn.Tables(edges, examples=examples, label="taken_over", time="day", edge_features="is_serious")


def _case(metric: str, source: object, task: str = "classification") -> Case:
    return Case(metric, source, {"data.task": task}, ("BRONX", TREES))


CASES = {
    "f1-dnf": _case("auroc", partial(f1, "dnf")),
    "f1-top3": _case("auroc", partial(f1, "top3")),
    "f1-position": _case("mae", partial(f1, "position"), "regression"),
    "f1-dnf-frozen": _case("auroc", partial(f1, "dnf", frozen_at="2010")),
    "f1-top3-frozen": _case("auroc", partial(f1, "top3", frozen_at="2010")),
    "f1-position-frozen": _case("mae", partial(f1, "position", frozen_at="2010"), "regression"),
    "stack-travel": _case("auroc", stack_travel),
    "bitcoin-otc-ratings": _case("average_precision", bitcoin),
    "payments-in-time": _case("average_precision", payments),
    "payments-by-period": _case("average_precision", partial(payments, observe="all")),
    "two-hops": _case("auroc", two_hops),
}


def on_the_summaries(folder: Path) -> Problem:
    """Give each example's own inputs: its columns, those of its nodes, and the summaries of their past."""
    shards = Shards.open(folder)
    sections = read_sections(shards)
    keys, labels, split = (
        np.concatenate([getattr(each.examples, name) for each in sections]) for name in ("keys", "labels", "split")
    )
    examples = Examples(*map(torch.from_numpy, (keys[:, None], keys, keys, labels, split, keys, keys)))
    is_choosing = validation_roles(examples, Eval().conformal_share)[0].numpy()
    features = scipy.sparse.vstack([_inputs(each) for each in sections], format="csr")
    classes = len(shards.manifest.graph_schema.labels.classes)
    return Problem(csr_array((0, 0)), features, labels, classes, split == TRAIN, is_choosing, split == TEST)


def _inputs(graph: Graph) -> csr_array:
    """The tasks here have one kind of example, so its features are in the examples' order."""
    blocks = []
    for group, features in graph.schema.groups.items():
        if graph.schema.kinds[group.kind].is_example:
            for column, (_, values) in zip(features.columns, graph.nodes.groups[group].columns, strict=True):
                blocks.append(codec_of(column).encode(values, column, "none") if column.holds_text else values)
    return scipy.sparse.hstack(list(map(csr_array, blocks)), format="csr")


if __name__ == "__main__":
    trees = Peer(peers.trees, peers.tree_trials(with_graph=False), on_the_summaries)
    own_graphs.main(CASES, {TREES: trees}, __doc__)
