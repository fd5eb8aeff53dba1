"""What a served model takes and refuses, and what installs it."""

import json
import os
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import bronx_gnn
from bronx_gnn.api import request_limits
from bronx_gnn.api.serving import ServedRun
from bronx_gnn.tracking import artifacts, store
from bronx_gnn.tracking.example import example_request
from tests import shop
from tests.commands import execute
from tests.graphs import communities
from tests.runs import runs_in
from tests.tables import probabilities_by_id

SHORT = {"train.epochs": 3, "eval.samples": 2}


def records(frame):
    return json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15))


def example_of(served):
    return example_request(served._schema, served._settings)


def refusal(served, request):
    with pytest.raises(store.mlflow().MlflowException) as caught:
        served.predict(request)
    assert caught.value.get_http_status_code() == 400
    return caught.value.message.encode().decode()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A run that takes labels as input, with a split by column."""
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    nodes = pd.DataFrame({"id": range(120), "balance": rng.normal(size=120), "fraud": rng.integers(2, size=120)})
    nodes["part"] = ["train", "train", "val", "test"] * 30
    edges = communities(nodes["fraud"], 6, 0.8, rng)
    tables = bronx_gnn.Tables(edges, nodes, label="fraud", split="part")
    out = tmp_path_factory.mktemp("served") / "run"
    return bronx_gnn.fit(tables, out=out, settings=SHORT | {"data.label_input": 0.5}, experiment=None), edges, nodes


def test_the_examples_columns_are_all_that_it_takes_to_get_the_runs_own_predictions(plain):
    run, edges, nodes = plain
    served = ServedRun(run.path)
    columns = list(example_of(served)["nodes"][0])
    found = served.predict({"nodes": records(nodes[columns]), "edges": records(edges)})
    pd.testing.assert_frame_equal(probabilities_by_id(found), probabilities_by_id(run.predict()), atol=1e-5)


@pytest.mark.parametrize("label", ["tags", "a,b"])
def test_the_example_of_several_labels_is_taken(label):
    nodes = pd.DataFrame({"id": range(40), "x": np.arange(40) % 7, "tags": ["a|b", "b"] * 20, "a": [1, 0] * 20, "b": 1})
    tables = bronx_gnn.Tables({"u": [0], "v": [1]}, nodes, label=label, feature_columns="x")
    settings = SHORT | {"data.task": "multilabel", "data.label_input": 0.5}
    served = ServedRun(bronx_gnn.fit(tables, settings=settings, experiment=None).path)
    assert set(example_of(served)["nodes"][0]) == {"id", "x", *label.split(",")}
    assert len(served.predict(example_of(served))) == 2


def nested(depth):
    return [nested(depth - 1)] if depth else 1


@pytest.mark.parametrize(
    ("row", "others", "phrase"),
    [
        ({"id": 10**30, "balance": 1}, {}, "over 64 bits"),
        ({"id": "\ud800", "balance": 1}, {}, "surrogate"),
        ({"id": 1, "balance": 1, "\udfff": 1}, {}, "surrogate"),
        ({"id": 1, "balance": 1}, {"only": [10**30]}, "over 64 bits"),
        ({"id": 1, "balance": {"a": 1}}, {}, "should be a number, text"),
        ({"id": 1, "balance": 1, "note": nested(20)}, {}, "nested over 16"),
        ({"id": 1, "balanse": 1}, {}, 'has "balanse" and no "balance"'),
        ({"id": 1, "balance": 1, "frauds": 1}, {}, 'has "frauds" and no "fraud"'),
        ({"id": 1, "balance": 1, "fraud": 1}, {}, 'labels and no "part"'),
        ({"id": 1, "balance": 1}, {"features": [[1.0], [2.0]]}, 'takes no "features"'),
    ],
)
def test_what_the_model_cannot_use_is_a_400(plain, row, others, phrase):
    request = {"nodes": [{"id": 0, "balance": 2}, row], "edges": [], **others}
    assert phrase in refusal(ServedRun(plain[0].path), request)


@pytest.mark.parametrize(("limit", "phrase"), [("MOST_ROWS", "rows"), ("MOST_BYTES", "bytes"), ("MOST_CELLS", "cells")])
def test_a_request_past_a_limit_is_refused(plain, monkeypatch, limit, phrase):
    run, edges, nodes = plain
    monkeypatch.setattr(request_limits, limit, 400)
    message = refusal(ServedRun(run.path), {"nodes": records(nodes), "edges": records(edges)})
    assert (phrase in message, "400" in message) == (True, True)


def test_rows_with_keys_of_their_own_take_no_more_memory_than_their_size(plain):
    served = ServedRun(plain[0].path)
    served.predict(example_of(served))
    nodes = [{"id": at, "Balance" if at % 2 else "balance": 1.0, f"tag_{at}": 1} for at in range(3000)]
    tracemalloc.start()
    found = served.predict({"nodes": nodes, "edges": []})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # A column for each key would take 72 MB.
    assert found["positive_probability"].std() < 1e-5, "each spelling of the column is read"


def test_a_misspelt_relation_or_kind_is_refused_and_a_known_one_may_be_spelt_shorter(cli):
    edges, nodes = shop.shop()
    run = shop.fit(edges, nodes)
    served = ServedRun(run.path)
    request = {
        "nodes": {kind: records(frame) for kind, frame in nodes.items()},
        "edges": {triple[1].upper(): records(frame) for triple, frame in edges.items()},
    }
    pd.testing.assert_frame_equal(*map(probabilities_by_id, (served.predict(request), run.predict())), atol=1e-5)
    for role, name in (("edges", "user:buy:item"), ("edges", "user:buys:device"), ("nodes", "items")):
        assert f'"{name}", which' in refusal(served, request | {role: request[role] | {name: []}})
    shop.save(edges, nodes)
    flags = [flag.replace("user:buys:", "user:buy:") for flag in shop.FLAGS]
    cli("predict", "run", *flags, "--out", "p.csv").refused("never saw buy", "no edge of its buys")


def test_kinds_and_relations_with_colons_are_served():
    rng = np.random.default_rng(0)
    nodes = pd.DataFrame({"id": range(80), "x": rng.normal(size=80), "y": [0, 1] * 40, "kind": "foaf:Person"})
    edges = communities(nodes["y"], 6, 0.5, rng)
    edges["relation"] = rng.choice(["foaf:knows", "http://purl.org/dc/cites"], len(edges))
    tables = bronx_gnn.Tables(edges, nodes, label="y", node_type="kind", edge_type="relation")
    run = bronx_gnn.fit(tables, settings=SHORT, experiment=None)
    served = ServedRun(run.path)
    assert len(served.predict(example_of(served))) == 2
    by_relation = {name: records(frame) for name, frame in edges.groupby("relation")}
    found = served.predict({"nodes": {"foaf:Person": records(nodes)}, "edges": by_relation})
    pd.testing.assert_frame_equal(probabilities_by_id(found), probabilities_by_id(run.predict()), atol=1e-5)


@pytest.fixture
def uri(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    return os.environ["MLFLOW_TRACKING_URI"]


def test_a_models_requirements_install_this_very_package(cli, uri, plain):
    """`tests/installs.sh` also installs the others, which takes minutes and an index."""
    run_id = cli("sync", plain[0].path).ok().out.strip()
    model = Path(store.mlflow().artifacts.download_artifacts(f"runs:/{run_id}/model", dst_path="model"))
    [ours] = [line for line in (model / "requirements.txt").read_text().splitlines() if "bronx" in line]
    target = Path("installed").absolute()
    execute(sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target", target, ours, cwd=model).ok()
    program = (
        "import sys, mlflow; model = mlflow.pyfunc.load_model(sys.argv[1]); import bronx_gnn;"
        "print(len(model.predict(model.input_example)), bronx_gnn.__file__)"
    )
    outcome = execute(sys.executable, "-c", program, model, env=os.environ | {"PYTHONPATH": str(target)}).ok()
    assert outcome.out.split() == ["2", str(target / "bronx_gnn/__init__.py")]
    assert (target / "bin/bronx").exists()


@pytest.mark.parametrize("step", ["log_model_artifacts", "log_outputs"])
def test_a_run_can_be_registered_after_an_upload_that_was_cut_short(cli, uri, plain, monkeypatch, step):
    def cut_short(*_):
        raise ConnectionError("cut short")

    with monkeypatch.context() as patch:
        patch.setattr(store.mlflow().MlflowClient, step, cut_short)
        cli("sync", plain[0].path).refused("cut short")
    run_id = cli("sync", plain[0].path).ok().out.strip()
    store.mlflow().register_model(f"runs:/{run_id}/model", "mine")
    assert bronx_gnn.Run("models:/mine/1").metrics == plain[0].metrics
    client, [run] = runs_in(uri)
    assert len(client.search_logged_models([run.info.experiment_id])) == 1


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"MLFLOW_TRACKING_URI": "databricks"}, "databricks-uc"),
        ({"MLFLOW_TRACKING_URI": "databricks", "MLFLOW_REGISTRY_URI": "databricks"}, "databricks"),
        ({"MLFLOW_TRACKING_URI": "http://127.0.0.1:1"}, "http://127.0.0.1:1"),
    ],
)
def test_models_come_from_the_registry_that_mlflow_itself_would_ask(cli, monkeypatch, variables, expected):
    def download(*_, registry_uri, **__):
        raise LookupError(f"asked {registry_uri}.")

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(artifacts, "client", lambda: None)
    monkeypatch.setattr(store.mlflow().artifacts, "download_artifacts", download)
    cli("eval", "models:/fraud@champion").refused(f"asked {expected}.")
