"""Tiny runs on generated graphs, with their shards. `python -m tests.released.stored` keeps them for this release.

What is kept is never made again: it stands for the files that users have.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

import bronx_gnn
from bronx_gnn.runs.folder import RunFolder

HERE = Path(__file__).parent
TASKS = ("classification", "regression")
EPOCHS, MORE_EPOCHS = 4, 6


def graph(task):
    rng, side = np.random.default_rng(0), np.arange(90) % 2
    nodes = pd.DataFrame({"id": [f"n{number:02}" for number in range(90)]})
    ends = rng.integers(90, size=150)
    others = (ends + 2 * rng.integers(1, 9, size=150)) % 90
    edges = pd.DataFrame({"source": nodes["id"].to_numpy()[ends], "target": nodes["id"].to_numpy()[others]})
    if task == "regression":
        nodes["size"], nodes["colour"] = rng.normal(side).round(2), rng.choice(["red", "blue"], 90)
        nodes["label"] = rng.normal(3.0 * side).round(2)
        return bronx_gnn.Tables(edges, nodes, label="label")
    nodes["label"], edges["weight"] = np.array(["ham", "spam"])[side], rng.integers(1, 4, size=150)
    words = scipy.sparse.csr_array(rng.random((90, 120)) < 0.02 + 0.1 * (np.arange(120) % 2 == side[:, None]))
    return bronx_gnn.Tables(edges, nodes, features=words.astype(np.float32), label="label", edge_weight="weight")


def train(task, out):
    settings = {"data.task": task, "partition.parts": 2, "model.width": 8, "train.epochs": EPOCHS, "eval.every": 2}
    settings |= {"eval.coverage": 0.6, "halo.mode": "sampled" if task == "classification" else "exact"}
    return bronx_gnn.fit(graph(task), out=out, settings=settings, experiment=None, device="cpu")


def go_on(run):
    """The loss after some more epochs, which comes out the same only if all of the run is read as it was meant."""
    options = {"settings": {"train.epochs": MORE_EPOCHS}, "resume": True, "experiment": None, "device": "cpu"}
    return bronx_gnn.fit(RunFolder(run).own_shards, out=run, **options).metrics["train/loss"]


if __name__ == "__main__":
    release = HERE / bronx_gnn.__version__
    release.mkdir()
    for task in TASKS:
        train(task, release / task)
        shutil.rmtree(release / task / "report")
        copy = shutil.copytree(release / task, release / "copy")
        (release / f"{task}-resumed-loss.txt").write_text(f"{go_on(copy)}\n")
        shutil.rmtree(copy)
