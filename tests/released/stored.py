"""Tiny runs on generated graphs, with their shards. `python -m tests.released.stored FOLDER CASE...` adds some.

What is kept is never made again: it stands for the files that users have.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

import bronx_gnn
from tests import events, shop

HERE = Path(__file__).parent
EPOCHS = 4
OTHER_KINDS = (
    *("bronx-mle", "bronx-prior", "bronx-plain-prior", "bronx-weights"),
    *("gcn", "gat", "dropedge", "gdc", "grand-diffusion", "grand-random", "sgc", "fastgcn"),
)
REGRESSION = {"data.task": "regression"}
BLOCKS = {"model.blocks": 2, "data.label_input": 0.5}
CASES = {
    "classification": ("words", {"halo.mode": "sampled"}),
    "regression": ("numbers", REGRESSION),
    **{kind: ("columns", {"model.kind": kind}) for kind in OTHER_KINDS},
    "labels-alone": ("columns", {"data.features": "none"}),
    "numbers-as-input": ("numbers", REGRESSION | {"data.label_input": 0.5}),
    "mlp-readout": ("columns", {"model.readout": "mlp", "train.class_weights": "spam:3"}),
    "symmetric": ("columns", {"diffusion.symmetric": True, "halo.mode": "sampled"}),
    "dopri5": ("columns", {"diffusion.solver": "dopri5", "diffusion.time": 1}),
    "edge-weights": ("columns and words", {"tables.directed": True}),
    "own-prior": ("columns", {"model.kind": "examples.custom_prior:PrototypeBronx"}),
    "blocks": (
        "columns and words",
        BLOCKS | {"model.norm": "batch", "train.averaging": 0.9, "eval.threshold": "recall:0.8"},
    ),
    "ensemble": ("numbers", REGRESSION | BLOCKS | {"model.members": 2, "model.block_time": 1}),
    "typed": ("kinds", {"data.task": "multilabel", "halo.mode": "sampled"}),
    "likeness": ("words", {"model.likeness": True, "train.edge_learning_rate": 0.02}),
    "components": ("words", {"model.components": 6}),
    "reconstruction": ("words", {}),  # With a term of the loss that is gone.
    "timed": ("columns and times", {}),
    "timed-blocks": ("columns and times", BLOCKS),
    "typed-untimed": ("kinds without times", {}),
    "multilabel": ("columns and tags", {"data.task": "multilabel"}),
    "examples-in-time": ("examples", {"model.bins": 2, "partition.parts": 1}),
    "edges-in-time": ("edges", {"model.bins": 2, "halo.mode": "sampled"}),
    "pairs": ("pairs", {}),
    "ensemble-of-classes": ("columns and text", {"model.members": 3, "eval.conformal": "per_class"}),
    "trees": ("numbers", REGRESSION | {"model.trees": True}),
    "evidence": ("words", {"model.evidence": True}),
    "feature-diffusion": ("columns", {"model.feature_norm": True}),
    "links": ("links", {}),
    "links-in-time": ("links in time", {}),
    "database": ("database", {"model.bins": 2, "partition.parts": 1}),
}
"""What each run's graph has, and its settings."""
LOGGED_MODEL = "logged-model"
"""The case that is an MLflow model, which is kept without its run and its shards."""


def graph(content):
    if content in ("examples", "edges"):
        return events.events(25).tables(content, neighbours=2)
    if content == "pairs":
        data = events.events(25)
        return bronx_gnn.Tables(data.pays, data.users[["id", "score"]], label="refunded", edge_features="amount")
    if content == "kinds without times":
        return shop.tables(*shop.shop(60), feature_columns=["score", "price", "colour"])
    if content == "kinds":
        links, kinds = shop.shop(60)
        kinds["user"]["label"] = [["a"], ["a", "b"], []] * 20
        kinds["user"]["note"] = ["pays late", "pays on time", None, "new here"] * 15
        return shop.tables(links, kinds, text="note", **shop.IN_TIME)
    rng = np.random.default_rng(0)
    side = np.arange(90) % 2
    ids = np.array([f"n{number:02}" for number in range(90)], object)
    ends = rng.integers(90, size=150)
    others = (ends + 2 * rng.integers(1, 9, size=150)) % 90
    nodes = pd.DataFrame({"id": ids})
    edges = pd.DataFrame({"source": ids[ends], "target": ids[others]})
    options = {}
    if content == "links":
        return bronx_gnn.Tables(edges, nodes.assign(size=rng.normal(side).round(2)), links="all")
    if content == "links in time":
        return bronx_gnn.Tables(edges.assign(at=days(rng, 150)), links="all", edge_time="at")
    if content == "database":
        users = nodes.assign(size=rng.normal(side).round(2), label=np.array(["ham", "spam"])[side])
        orders = pd.DataFrame({"user_id": ids[ends], "amount": rng.normal(side[ends]).round(2)})
        return bronx_gnn.Tables(database={"users": users, "orders": orders}, label="label")
    if content == "numbers":
        nodes["size"] = rng.normal(side).round(2)
        nodes["colour"] = rng.choice(["red", "blue"], 90)
        nodes["label"] = rng.normal(3.0 * side).round(2)
    else:
        nodes["label"] = np.array(["ham", "spam"])[side]
    if "words" in content:
        edges["weight"] = rng.integers(1, 4, size=150)
        words = rng.random((90, 120)) < 0.02 + 0.1 * (np.arange(120) % 2 == side[:, None])
        options = {"features": scipy.sparse.csr_array(words).astype(np.float32), "edge_weight": "weight"}
    if "columns" in content:
        nodes["size"] = np.where(rng.random(90) < 0.2, np.nan, rng.normal(side).round(2))
        nodes["colour"] = rng.choice(["Red", "blue", None], 90)
        nodes["member"] = rng.choice([True, False, None], 90)
        nodes["place"] = list(rng.normal(size=(90, 2)).round(2))
        options["feature_columns"] = ["size", "colour", "member", "place"]
    if "text" in content:
        nodes["note"] = rng.choice(["pays late", "pays on time", "new here", None], 90)
        nodes["opened"] = days(rng, 90)
        options |= {"text": "note", "feature_columns": [*options["feature_columns"], "opened"]}
    if "tags" in content:
        nodes["label"] = [["a"], ["a", "b"], ["c"]] * 30
    if "times" in content:
        nodes["joined"] = days(rng, 90)
        edges["at"] = days(rng, 150)
        options |= shop.IN_TIME
    return bronx_gnn.Tables(edges, nodes, label="label", **options)


def days(rng, count):
    return pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(120, size=count), "D")


def request():
    """What the logged model is asked."""
    edges, nodes = (graph("columns")._inputs[name] for name in ("edges", "nodes"))
    nodes = nodes.drop(columns="label")
    return {"edges": edges.to_dict("records"), "nodes": json.loads(nodes.to_json(orient="records"))}


def train(case, out, experiment=None):
    content, own = CASES[case]
    settings = {"partition.parts": 2, "model.width": 8, "train.epochs": EPOCHS, "eval.every": 2, "eval.coverage": 0.6}
    return bronx_gnn.fit(graph(content), out=out, settings=settings | own, experiment=experiment, device="cpu")


def keep_run(case, release):
    run = train(case, release / case)
    shutil.rmtree(release / case / "report")
    if isinstance(run.model(), bronx_gnn.Bronx):
        run.edges().to_parquet(release / f"{case}-edges.parquet")


def keep_logged_model(release):
    import mlflow

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        train("mlp-readout", "run", experiment="released")
        [description] = Path().glob("mlruns/**/MLmodel")
        model = shutil.copytree(description.parent, release / LOGGED_MODEL)
    answer = mlflow.pyfunc.load_model(model).predict(request())
    answer.to_parquet(release / f"{LOGGED_MODEL}-answer.parquet")


if __name__ == "__main__":
    folder = (HERE / sys.argv[1]).absolute()
    for case in sys.argv[2:]:
        if case == LOGGED_MODEL:
            keep_logged_model(folder)
        else:
            keep_run(case, folder)
