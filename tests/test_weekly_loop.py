"""A model's life after training: the registry, a real model server, and what MLflow shows."""

import getpass
import json
import os
import shutil
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bronx_gnn
from bronx_gnn.tracking import store
from bronx_gnn.tracking.tracker import Tracker
from tests import shop
from tests.commands import QUICK, execute
from tests.graphs import small_graph
from tests.manual import ROOT
from tests.ports import reserve_port
from tests.released import stored
from tests.runs import metrics_of, runs_in, steps_of
from tests.services import await_answer, running
from tests.tables import FLAGS, frames, probabilities_by_id, save


@pytest.fixture
def uri(tmp_path, monkeypatch):
    """A store of the test's own, for MLflow's own functions too."""
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    return uri


def test_the_example_goes_through_two_weeks(uri):
    outcome = execute(sys.executable, ROOT / "examples/weekly_loop.py").ok()
    client, runs = runs_in(uri, "shop")
    first, check, second = sorted(runs, key=lambda run: run.info.start_time)
    assert client.get_model_version_by_alias("fraud", "champion").run_id == second.info.run_id

    scores, truth = pd.read_csv("scores.csv"), pd.read_csv("late-labels.csv")
    assert scores["node_id"].tolist() == truth["account"].tolist()
    assert set(scores["run_id"]) == {first.data.tags["bronx.key"]}
    assert scores["flagged"][truth["fraud"]].mean() > 0.6 > 0.3 > scores["flagged"].mean()
    # Only the merchants have changed: they have had more purchases.
    assert pd.read_csv("scores.drift.csv").query("has_drifted")["column"].str.startswith("merchant").all()
    assert "account: balance" in set(pd.read_csv("in-cents/scores.drift.csv").query("has_drifted")["column"])
    assert "account: balance has drifted" in outcome.err

    assert check.data.tags["mlflow.parentRunId"] == first.info.run_id
    assert check.data.metrics["test/recall"] == pytest.approx(scores["flagged"][truth["fraud"]].mean(), abs=0.06)
    assert "report/precision_recall.png" in {file.path for file in client.list_artifacts(check.info.run_id, "report")}
    assert second.data.tags["started_from"] == "models:/fraud@champion"
    assert second.data.metrics["test/average_precision"] > 0.6


def post(port, content):
    body = content if isinstance(content, bytes) else json.dumps({"inputs": content}).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request) as answer:
            return answer.status, json.load(answer)["predictions"]
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["message"]


def modified(path):
    return Path(path).stat().st_mtime_ns // 10**6


def records(frame):
    return json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15))


def test_a_served_model_gives_what_predict_gives_and_outlives_bad_requests(cli, uri, monkeypatch):
    edges, nodes = frames(small_graph(120))
    nodes = nodes.drop(columns="part").assign(colour=["red", "blue", None] * 40)
    save(edges, nodes)
    times = [time.time_ns() // 10**6]
    close = Tracker.close
    monkeypatch.setattr(Tracker, "close", lambda tracker: times.append(time.time_ns() // 10**6) or close(tracker))
    cli("run", *FLAGS, "--out", "run", *QUICK).ok()
    client, [run] = runs_in(uri)
    # The run's times are the job's own, however long MLflow takes to hear of them.
    in_order = [times[0], run.info.start_time, modified("run/metrics.json"), run.info.end_time, times[1]]
    assert in_order == sorted(in_order)
    assert run.info.user_id == run.data.tags["mlflow.user"] == getpass.getuser()
    assert [each.dataset.name for each in run.inputs.dataset_inputs] == ["nodes.csv"]
    [model] = client.search_logged_models([run.info.experiment_id])
    assert {each.key: each.value for each in model.metrics}["test/nll"] == metrics_of("run")["test/nll"]
    assert steps_of(client, run, "test/nll") == [5]
    folder = Path(store.mlflow().artifacts.download_artifacts(f"runs:/{run.info.run_id}/model"))
    assert not list(folder.rglob("*.pkl"))
    assert not any(b"n0007" in file.read_bytes() for file in folder.rglob("*") if file.is_file())

    shutil.rmtree("run")
    store.mlflow().register_model(f"runs:/{run.info.run_id}/model", "mine")
    nodes = nodes.drop(columns="label")
    save(edges, nodes)
    cli("predict", "models:/mine/1", *FLAGS[:4], "--out", "p.parquet").ok()
    cli("predict", "models:/mine@absent", *FLAGS[:4], "--out", "q.parquet").refused("absent")
    expected = probabilities_by_id(pd.read_parquet("p.parquet"))
    request = {"nodes": records(nodes), "edges": records(edges)}

    port = reserve_port()
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", "models:/mine/1", "--env-manager", "local"]
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with running([*command, "--host", "127.0.0.1", "--port", port], "log", env=os.environ | path) as server:
        await_answer(server, f"http://127.0.0.1:{port}/ping")
        malformed = [
            (request | {"edges": [{"from": "n0001", "to": "nobody"}]}, '"nobody"'),
            (request | {"nodes": records(nodes.drop(columns="f3"))}, '"f3"'),
            (request | {"nodes": records(nodes.astype({"f3": object}).assign(f3="many"))}, "not a number"),
            (request | {"nodes": str(Path("nodes.csv").absolute())}, "should be a list of rows"),
            (request | {"only": str(Path("nodes.csv").absolute())}, "list"),
            ({"nodes": request["nodes"]}, "edges"),
            (b"{nodes", "JSON"),
        ]
        for content, cause in malformed:
            status, message = post(port, content)
            assert (status, cause in message) == (400, True), message
        assert post(port, (folder / "serving_input_example.json").read_bytes())[0] == 200
        assert [row["node_id"] for row in post(port, request | {"only": ["n0009", "n0002"]})[1]] == ["n0009", "n0002"]
        status, rows = post(port, request)
    assert status == 200
    assert [row["node_id"] for row in rows] == nodes["id"].tolist()
    pd.testing.assert_frame_equal(probabilities_by_id(pd.DataFrame(rows)), expected, atol=1e-5, check_dtype=False)


def test_a_released_run_gets_a_model_by_sync_that_needs_none_of_its_files(cli, uri):
    shutil.copytree(stored.HERE / "0.1.0/edge-weights", "run")
    expected = probabilities_by_id(pd.read_parquet("run/predictions.parquet"))
    [run_id] = {cli("sync", "run").ok().out.strip() for _ in range(2)}
    client, [run] = runs_in(uri)
    times = [point[3] for point in json.loads(Path("run/history.json").read_text())["points"]]
    assert (run.info.start_time, run.info.end_time) == (min(times), max(times))
    assert len(client.search_logged_models([run.info.experiment_id])) == 1
    shutil.rmtree("run")
    model = store.mlflow().pyfunc.load_model(f"runs:/{run_id}/model")
    edges, nodes, words = stored.graph("columns and words")._inputs.values()
    found = model.predict({"nodes": records(nodes), "edges": records(edges), "features": words.toarray().tolist()})
    pd.testing.assert_frame_equal(probabilities_by_id(found), expected, atol=1e-5)
    assert len(model.predict(model.input_example)) == 2


@pytest.mark.parametrize("kind", ["typed", "regression", "multilabel", "featureless"])
def test_a_models_example_gives_the_columns_of_its_signature(cli, uri, kind):
    graph = small_graph(90)
    labels = {"regression": graph.features[:, 0], "multilabel": np.eye(3)[graph.labels]}.get(kind, graph.labels)
    given = bronx_gnn.Arrays(
        np.stack(graph.incoming.nonzero()), None if kind == "featureless" else graph.features, labels
    )
    if kind == "typed":
        shop.fit(*shop.shop(), settings={"eval.threshold": "budget:0.2"}, **shop.IN_TIME)
    else:
        task = {} if kind == "featureless" else {"data.task": kind}
        bronx_gnn.fit(given, out="run", settings=shop.SHORT | task, experiment=None)
    model = store.mlflow().pyfunc.load_model(f"runs:/{cli('sync', 'run').ok().out.strip()}/model")
    served = model.predict(model.input_example)
    assert list(served) == model.metadata.get_output_schema().input_names()
    assert list(served) == list(pd.read_parquet("run/predictions.parquet").drop(columns=["split", "label"]))


def test_fit_records_in_the_active_experiment_and_run(uri):
    Path("mine.yaml").write_text("train: {epochs: 3}\neval: {samples: 2}\nmodel: {trees: false}")
    program = """
import bronx_gnn, mlflow
mlflow.set_experiment("mine")
with mlflow.start_run(run_name="outer"):
    bronx_gnn.fit("generated", out="a", config="mine.yaml", tags={"week": 1})
    assert mlflow.get_run(mlflow.active_run().info.run_id).info.status == "RUNNING"
    bronx_gnn.fit("generated", out="b", config="mine.yaml", run_name="inner", settings={"train.epochs": 2})
"""
    execute(sys.executable, "-c", program).ok()
    inner, outer = runs_in(uri, "mine")[1]
    assert (outer.info.run_name, outer.data.tags["week"], outer.data.params["train.epochs"]) == ("outer", "1", "3")
    assert outer.data.metrics["test/nll"] == metrics_of("a")["test/nll"]
    assert (inner.info.run_name, inner.data.params["train.epochs"]) == ("inner", "2")
    assert inner.data.tags["mlflow.parentRunId"] == outer.info.run_id
