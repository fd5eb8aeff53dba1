"""Real MLflow stores and servers."""

import contextlib
import json
import signal
import sqlite3
import subprocess
import urllib.request
from pathlib import Path

import psutil
import pytest

from bronx_gnn.tracking import store
from bronx_gnn.tracking.options import TrackingOptions
from bronx_gnn.tracking.tracker import MlflowTracker
from tests.commands import BRONX, QUICK, bronx, free_port
from tests.graphs import make_shards, small_graph


def runs_in(uri, experiment):
    client = store.mlflow().MlflowClient(uri)
    return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def test_two_workers_make_one_run_and_the_ui_serves_it(tmp_path, cli):
    cli("ui").refused("no mlflow.db here")
    shards = make_shards(small_graph(), "shards", parts=2)
    names = ("--experiment", "it's <b>", "--run-name", "first", "--tag", "colour=a=b")
    settings = (
        "--set",
        "eval.every=2",
        "--set",
        "train.patience=8",
        "--set",
        "train.learning_rate=0.2",
        "--set",
        "train.epochs=500",
    )
    outcome = bronx(
        "train", "shards", "--out", "run", "--workers", 2, "--device", "cpu", *QUICK, *settings, *names
    ).ok()
    assert "bronx ui" in outcome.out
    assert all(line.startswith(("Training", "Epoch", "Stopped", "Evaluating")) for line in outcome.err.splitlines())

    client, [run] = runs_in(f"sqlite:///{tmp_path}/mlflow.db", "it's <b>")
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert (run.info.status, run.info.run_name, run.data.tags["colour"]) == ("FINISHED", "first", "a=b")
    assert run.data.params["shards.fingerprint"] == shards.manifest.fingerprint
    assert (run.data.params["halo.mode"], run.data.params["workers"]) == ("exact", "2")
    assert "version.torch" in run.data.tags
    assert {name: run.data.metrics[name] for name in metrics} == pytest.approx(metrics)
    assert run.data.metrics["memory/peak_gb"] > 0.1
    assert {file.path for file in client.list_artifacts(run.info.run_id)} == {"config.yaml", "reliability.png"}

    def curve(name):
        return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, name))

    last = int(metrics["train/best_epoch"]) + 8
    assert [step for step, _ in curve("speed/step_seconds")] == list(range(1, last + 1))
    assert [step for step, _ in curve("train/elbo")] == list(range(1, last + 2))
    assert [step for step, _ in curve("val/ece")] == [*range(2, last + 1, 2), last + 1]
    assert min(curve("val/nll")[:-1], key=lambda point: point[1])[0] == metrics["train/best_epoch"]
    # The weights that were scored are the best ones and not the last.
    assert json.loads(cli("eval", "run", "--json").out)["val/nll"] == pytest.approx(metrics["val/nll"], rel=1e-5)

    port = free_port()
    with subprocess.Popen([BRONX, "ui", "--port", str(port), "--no-browser"], stdout=subprocess.PIPE, text=True) as ui:
        try:
            url, server = ui.stdout.readline().strip(), f"http://127.0.0.1:{port}"
            assert url == f"{server}/#/experiments/{run.info.experiment_id}/runs?workflowType=machine_learning"
            with urllib.request.urlopen(url) as page:
                assert b"MLflow" in page.read()
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("MLFLOW_TRACKING_URI", server)
                cli("train", "shards", "--out", "second", *QUICK, *names[:2]).ok()
            assert [found.info.run_name for found in runs_in(server, "it's <b>")[1]] == ["second", "first"]
            children = psutil.Process(ui.pid).children(recursive=True)
        finally:
            ui.send_signal(signal.SIGINT)
    assert ui.returncode == 0
    _, left = psutil.wait_procs(children, timeout=30)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in left)


def test_failed_and_stopped_jobs_are_marked_so(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/runs.db")
    make_shards(small_graph(), "shards", parts=2)
    assert cli("train", "shards", "--out", "failed", "--set", "train.learning_rate=1e30", *QUICK).code == 1

    endless = ("--set", "train.epochs=100000", "--set", "train.patience=0", "--workers", "2", "--device", "cpu")
    with subprocess.Popen(
        [BRONX, "train", "shards", "--out", "stopped", *endless], stderr=subprocess.PIPE, text=True
    ) as job:
        next(line for line in job.stderr if line.startswith("Epoch"))
        job.terminate()
        assert "Traceback" not in job.stderr.read()
    assert job.returncode == 130
    assert {run.info.run_name: run.info.status for run in runs_in(uri, "bronx")[1]} == {
        "failed": "FAILED",
        "stopped": "KILLED",
    }


def test_a_store_that_is_down_at_the_start_is_refused_without_its_password(cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{free_port()}")
    outcome = cli("train", make_shards(small_graph(), "shards").folder, "--out", "run", *QUICK)
    outcome.refused("cannot be used", "--no-tracking")
    assert "secret" not in outcome.err
    assert not Path("run").exists()


def test_metrics_that_the_store_turned_away_are_sent_later(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/runs.db")
    monkeypatch.setattr("bronx_gnn.tracking.tracker._SECONDS_BETWEEN_BATCHES", 0)
    tracker = MlflowTracker(TrackingOptions(), {}, {})
    with contextlib.closing(sqlite3.connect("runs.db")) as database:
        database.executescript("ALTER TABLE metrics RENAME TO away")
        tracker.metrics({"a": 1.0}, 1)
        tracker._sender.submit(lambda: None).result()
        assert database.execute("SELECT count(*) FROM away").fetchall() == [(0,)]
        database.executescript("ALTER TABLE away RENAME TO metrics")
    tracker.metrics({"a": 2.0}, 2)
    tracker.finish("FINISHED")
    client, [run] = runs_in(uri, "bronx")
    assert sorted(point.value for point in client.get_metric_history(run.info.run_id, "a")) == [1, 2]
