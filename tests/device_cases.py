"""Every kind of model and task as a short job, to compare between a device and the CPU."""

import numpy as np
import pytest

import bronx_gnn
from bronx_gnn.model.kinds import KINDS
from tests import shop
from tests.graphs import make_shards, small_graph
from tests.tables import frames

SHORT = {
    "eval.samples": 2,
    "eval.validation_samples": 1,
    "eval.every": 1,
    "model.trees": False,
    "diffusion.time": 1,
    "diffusion.tolerance": 0.05,
}
BLOCKS = {"model.blocks": 2, "data.label_input": 0.5}


def dense(folder):
    return make_shards(small_graph(60, features=4, weighted=True), folder, parts=2).folder


def sparse(folder):
    return make_shards(small_graph(60, sparse=True), folder, parts=2).folder


def numbers(_):
    edges, nodes = frames(small_graph(60, features=2))
    return bronx_gnn.Tables(edges, nodes.drop(columns="part").assign(label=nodes["f0"] + nodes["f1"]), label="label")


def typed(_):
    links, kinds = shop.shop(60)
    kinds["user"]["label"] = [["a"], ["a", "b"], []] * 20
    return shop.tables(links, kinds, **shop.IN_TIME)


CASES = {kind: (sparse, {"model.kind": kind}) for kind in KINDS} | {
    "blocks": (dense, BLOCKS),
    "an ensemble": (dense, {"model.members": 2, "model.likeness": True, "model.evidence": True}),
    "regression": (numbers, BLOCKS | {"data.task": "regression", "partition.parts": 2}),
    "typed": (typed, BLOCKS | {"data.task": "multilabel", "partition.parts": 2}),
    "trees": (dense, BLOCKS | {"model.trees": True}),
    "the torch backend": (dense, {"diffusion.symmetric": True, "model.components": 3}),
}


def source_and_settings(case, mode):
    make_source, settings = CASES[case]
    settings = SHORT | settings | {"halo.mode": mode}
    if (case, mode) == ("regression", "exact"):
        settings["model.norm"] = "batch"
    return make_source(f"shards/{case}"), settings


def train_resume_and_predict(source, settings, out, stops, device="auto"):
    for epochs in stops:
        given = settings | {"train.epochs": epochs}
        run = bronx_gnn.fit(source, out=out, settings=given, resume=True, experiment=None, device=device)
    predictions = run.predict(device=device)
    if "model.blocks" in settings:
        assert run.edges(device=device)["kl"].notna().all()
        assert len(run.predict(only=predictions["node_id"][:2], embeddings=True, device=device)) == 2
    return run.metrics["train/loss"], np.stack(predictions.get("probabilities", predictions["prediction"]))


def assert_same_answer(found, expected, name):
    assert found[0] == pytest.approx(expected[0], rel=1e-4), name
    np.testing.assert_allclose(found[1], expected[1], atol=1e-3, err_msg=name)
