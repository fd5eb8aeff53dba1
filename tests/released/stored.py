"""Tiny runs on generated graphs, with their shards. `python -m tests.released.stored FOLDER` adds those that it lacks.

What is kept is never made again: it stands for the files that users have.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

import bronx_gnn
from tests import shop

HERE = Path(__file__).parent
TASKS = ("classification", "regression")
EPOCHS = 4
MORE_EPOCHS = 6
OTHER_KINDS = (
    *("bronx-mle", "bronx-prior", "bronx-plain-prior", "bronx-weights"),
    *("gcn", "gat", "dropedge", "gdc", "grand-diffusion", "grand-random"),
)
REGRESSION = {"data.task": "regression"}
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
}
"""What each run's graph has, and its settings."""
BLOCKS = {"model.blocks": 2, "data.label_input": 0.5}
SINCE_VERSION_2 = {
    **{task: CASES[task] for task in TASKS},
    **{kind: ("columns", {"model.kind": kind}) for kind in ("sgc", "fastgcn")},
    "blocks": (
        "columns and words",
        BLOCKS | {"model.norm": "batch", "train.averaging": 0.9, "eval.threshold": "recall:0.8"},
    ),
    "ensemble": ("numbers", REGRESSION | BLOCKS | {"model.members": 2, "model.block_time": 1}),
    "typed": ("kinds", {"data.task": "multilabel", "halo.mode": "sampled"}),
}
SINCE_VERSION_3 = {"likeness": ("words", {"model.likeness": True, "train.edge_learning_rate": 0.02})}
SINCE_VERSION_4 = {"components": ("words", {"model.components": 6})}
SINCE_VERSION_5 = {"reconstruction": ("words", {"train.reconstruction": 2})}
"""These three are versions of the settings file."""


def graph(content):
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
    return bronx_gnn.Tables(edges, nodes, label="label", **options)


def train(case, out):
    content, own = (SINCE_VERSION_2 | SINCE_VERSION_3 | SINCE_VERSION_4 | SINCE_VERSION_5)[case]
    settings = {"partition.parts": 2, "model.width": 8, "train.epochs": EPOCHS, "eval.every": 2, "eval.coverage": 0.6}
    return bronx_gnn.fit(graph(content), out=out, settings=settings | own, experiment=None, device="cpu")


def go_on(run):
    """The loss after some more epochs, which comes out the same only if all of the run is read as it was meant."""
    kind = bronx_gnn.Run(run).settings["model.kind"]  # Naming it allows its import.
    settings = {"train.epochs": MORE_EPOCHS, "model.kind": kind}
    resumed = bronx_gnn.fit(run / "shards", out=run, settings=settings, resume=True, experiment=None, device="cpu")
    return resumed.metrics["train/loss"]


def keep(case, release):
    run = train(case, release / case)
    shutil.rmtree(release / case / "report")
    if isinstance(run.model(), bronx_gnn.Bronx):
        run.edges().to_parquet(release / f"{case}-edges.parquet")
    copy = shutil.copytree(release / case, release / "copy")
    (release / f"{case}-resumed-loss.txt").write_text(f"{go_on(copy)}\n")
    shutil.rmtree(copy)


if __name__ == "__main__":
    for case in SINCE_VERSION_5:
        if not (HERE / sys.argv[1] / case).exists():
            keep(case, HERE / sys.argv[1])
