"""Run by `test_accelerator.py`: jobs on the pretend accelerator, beside the same on the CPU."""

import gc
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import bronx_gnn
from bronx_gnn.eval.report import make_report
from bronx_gnn.kernels.reference import Reference
from bronx_gnn.model.kinds import KINDS
from bronx_gnn.partition.cut import metis
from bronx_gnn.pipeline import train
from bronx_gnn.train.trainer import Trainer
from tests import pretend, shop
from tests.graphs import make_shards, small_graph
from tests.tables import frames

SHORT = {
    "eval.samples": 2,
    "eval.validation_samples": 1,
    "eval.every": 1,
    "diffusion.time": 1,
    "diffusion.tolerance": 0.05,
}
REPORTED = ("blocks, exact", "regression, sampled", "typed, exact")
BLOCKS = {"model.blocks": 2, "data.label_input": 0.5}


def cases():
    """By name: the shards, the settings and the backend."""
    fused = pretend.PretendBackend()
    dense = make_shards(small_graph(60, features=4, weighted=True), "dense", parts=2).folder
    sparse = make_shards(small_graph(60, sparse=True), "sparse", parts=2).folder
    edges, nodes = frames(small_graph(60, features=2))
    table = bronx_gnn.Tables(edges, nodes.drop(columns="part").assign(label=nodes["f0"] + nodes["f1"]), label="label")
    numbers = {"data.task": "regression", "partition.parts": 2}
    yield from ((kind, (sparse, {"model.kind": kind}, fused)) for kind in KINDS)
    yield "blocks", (dense, BLOCKS, fused)
    yield "an ensemble", (dense, {"model.members": 2, "model.likeness": True}, fused)
    yield "regression", (table, BLOCKS | numbers, fused)
    links, kinds = shop.shop(60)
    kinds["user"]["label"] = [["a"], ["a", "b"], []] * 20
    yield "typed", (shop.tables(links, kinds, **shop.IN_TIME), BLOCKS | numbers | {"data.task": "multilabel"}, fused)
    yield "the torch backend", (dense, {"diffusion.symmetric": True, "model.components": 3}, Reference())


def train_resume_and_predict(source, settings, out, stops):
    for epochs in stops:
        given = SHORT | settings | {"train.epochs": epochs}
        run = bronx_gnn.fit(source, out=out, settings=given, resume=True, experiment=None)
    predictions = run.predict()
    if "model.blocks" in settings:
        assert run.edges()["kl"].notna().all()
        assert len(run.predict(only=predictions["node_id"][:2], embeddings=True)) == 2
    return run.metrics["train/loss"], np.stack(predictions.get("probabilities", predictions["prediction"]))


def main(mode):
    torch.set_num_threads(1)
    in_a_step = {}
    step = Trainer.step

    def counting(trainer, number):
        before = pretend.syncs.copy()
        terms = step(trainer, number)
        in_a_step[name] = pretend.syncs - before  # The last counts. A job's first also makes what later ones keep.
        return terms

    Trainer.step = counting
    metis.choose_method = lambda *_, **__: "pymetis"  # DGL would take seconds to import for each cut.
    # A report takes longer than the rest of a job, and depends on the task alone.
    train.make_report = lambda evaluation: make_report(evaluation) if name in REPORTED else {}
    for kind, (source, settings, backend) in cases():
        gc.freeze()
        name = f"{kind}, {mode}"
        given = settings | {"halo.mode": mode} | ({"model.norm": "batch"} if name == "regression, exact" else {})
        expected = train_resume_and_predict(source, given, f"cpu/{name}", stops=[3])
        with pretend.pretending(backend):
            loss, predictions = train_resume_and_predict(source, given, f"device/{name}", stops=[1, 3])
        assert loss == pytest.approx(expected[0], rel=1e-4), name
        np.testing.assert_allclose(predictions, expected[1], atol=1e-3, err_msg=name)
    gc.unfreeze()
    Path("found.json").write_text(json.dumps({"syncs": in_a_step, "races": pretend.races}))


if __name__ == "__main__":
    main(sys.argv[1])
