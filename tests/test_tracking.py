"""Real MLflow stores and servers."""

import contextlib
import json
import signal
import subprocess
import urllib.request
from pathlib import Path

import psutil
import pytest

import bronx_gnn
from bronx_gnn.storage.location import locate
from tests.commands import BRONX, QUICK, bronx
from tests.graphs import make_shards, small_graph
from tests.ports import reserve_port
from tests.runs import ENDLESS, Job, latest_step, metrics_of, runs_in, steps_of
from tests.services import mlflow_server


def test_two_cuts_of_one_graph_are_one_data_set_and_default_names_say_which_model_ran(tmp_path):
    short = {"train.epochs": 1, "eval.samples": 1}
    for settings in ({"partition.parts": 1, "model.kind": "gcn"}, {"partition.parts": 2, "model.blocks": 2, "seed": 3}):
        bronx_gnn.fit("generated", settings=short | settings, experiment="compared")
    _, runs = runs_in(f"sqlite:///{tmp_path}/mlflow.db", "compared")
    assert {run.info.run_name for run in runs} == {"generated: gcn, seed 0", "generated: bronx with 2 blocks, seed 3"}
    assert len({run.data.params["shards.fingerprint"] for run in runs}) == 2
    assert len({run.inputs.dataset_inputs[0].dataset.digest for run in runs}) == 1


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
    assert all(
        line.startswith(("Training", "Epoch", "Stopped", "Evaluating", "In test", "The audit", "About"))
        for line in outcome.err.splitlines()
    )

    client, [run] = runs_in(f"sqlite:///{tmp_path}/mlflow.db", "it's <b>")
    metrics = metrics_of("run")
    assert (run.info.status, run.info.run_name, run.data.tags["colour"]) == ("FINISHED", "first", "a=b")
    assert run.data.params["shards.fingerprint"] == shards.manifest.fingerprint
    assert (run.data.params["halo.mode"], run.data.params["workers"]) == ("exact", "2")
    assert "version.torch" in run.data.tags
    assert {name: run.data.metrics[name] for name in metrics} == pytest.approx(metrics)
    assert run.data.metrics["memory/peak_gb"] > 0.1
    assert {file.path for file in client.list_artifacts(run.info.run_id)} == {
        "calibration.json",
        "checkpoints",
        "config.yaml",
        "doubt.safetensors",
        "metrics.json",
        "novelty.safetensors",
        "profile.json",
        "report",
        "run.json",
    }

    def curve(name):
        return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, name))

    last = int(metrics["train/best_epoch"]) + 8
    assert [step for step, _ in curve("speed/step_seconds")] == list(range(1, last + 1))
    assert [step for step, _ in curve("train/elbo")] == list(range(1, last + 1))
    assert [step for step, _ in curve("curve/val/ece")] == list(range(2, last + 1, 2))
    assert curve("val/nll") == [(last + 1, metrics["val/nll"])]
    assert min(curve("curve/val/nll"), key=lambda point: point[1])[0] == metrics["train/best_epoch"]
    # The weights that were scored are the best ones and not the last.
    assert json.loads(cli("eval", "run", "--json").out)["val/nll"] == pytest.approx(metrics["val/nll"], rel=1e-5)

    port = reserve_port()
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


def test_failed_stopped_and_killed_jobs_are_marked_so(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/runs.db")
    make_shards(small_graph(), "shards", parts=2)
    assert cli("train", "shards", "--out", "failed", "--set", "train.learning_rate=1e30", *QUICK).code == 1
    for name in ("terminate", "kill"):
        with Job("train", "shards", "--out", name, *ENDLESS) as job:
            job.until(lambda name=name: any(name == run.info.run_name for run in runs_in(uri)[1]), "MLflow", pause=0.5)
            getattr(job.process, name)()
            assert "Traceback" not in job.outcome().err
    found = {run.info.run_name: run.info.status for run in runs_in(uri)[1]}
    assert found == {"failed": "FAILED", "terminate": "KILLED", "kill": "KILLED"}


def test_a_run_outlasts_an_outage_and_is_extended_with_each_step_once(cli, tmp_path, monkeypatch):
    make_shards(small_graph(), "shards")
    port, store = reserve_port(), f"sqlite:///{tmp_path}/server/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")

    def latest_sent():
        client, runs = runs_in(store)
        return max((step for run in runs for step in steps_of(client, run, "train/kl")), default=0)

    with contextlib.ExitStack() as stack:
        with mlflow_server(tmp_path / "server", port):
            job = stack.enter_context(
                Job("train", "shards", "--out", "run", *ENDLESS, "--set", "train.checkpoint_seconds=1")
            )
            job.until(latest_sent, "the first metrics", pause=1)
        job.until(lambda: "cannot be used" in job.log(), "a warning")
        step = latest_step("run")
        job.until(lambda: latest_step("run") > step, "training to go on")
        with mlflow_server(tmp_path / "server", port):
            step = latest_step("run")
            job.until(lambda: latest_sent() >= step, "the metrics from the outage", pause=1)
            job.process.terminate()
            assert job.outcome().code == 143
            last = latest_step("run") + 3
            cli("train", "shards", "--out", "run", "--resume", "--set", f"train.epochs={last}").ok()

    client, [run] = runs_in(store)
    assert steps_of(client, run, "train/kl") == list(range(1, last + 1))
    assert (run.data.params["train.epochs"], run.data.tags["resumed.train.epochs"]) == ("1000000", str(last))
    assert run.info.status == "FINISHED"


def test_a_store_that_is_down_to_the_end_gets_the_run_later(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{reserve_port()}")
    outcome = bronx("train", make_shards(small_graph(), "shards").folder, "--out", "run", *QUICK).ok()
    assert "bronx sync run" in outcome.err
    assert "secret" not in outcome.err + outcome.out
    cli("sync", "run").failed_for_now("cannot be used")

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/runs.db")
    assert cli("sync", "run").ok().out == cli("sync", "run").ok().out
    client, [run] = runs_in(uri)
    assert (run.info.status, steps_of(client, run, "train/loss")) == ("FINISHED", [1, 2, 3, 4])
    assert {name: run.data.metrics[name] for name in metrics_of("run")} == pytest.approx(metrics_of("run"))
    assert (
        Path(client.download_artifacts(run.info.run_id, "config.yaml")).read_text()
        == Path("run/config.yaml").read_text()
    )


def test_the_default_store_is_the_one_in_the_current_folder(cli, tmp_path, monkeypatch):
    cli("train", make_shards(small_graph(), "shards").folder, "--out", "run", "--no-tracking", *QUICK).ok()
    for folder in (tmp_path / "first", tmp_path / "second"):
        folder.mkdir()
        monkeypatch.chdir(folder)
        cli("sync", tmp_path / "run").ok()
        assert len(runs_in(f"sqlite:///{folder}/mlflow.db")[1]) == 1


@pytest.mark.parametrize("key", ["a//b", "a/", "a/../b", "a/./b", "bronx.key"])
def test_a_tag_that_would_cost_the_run_its_record_is_refused(cli, key):
    cli("run", "--tag", f"{key}=1").refused(key)


def test_mlflow_has_the_final_metrics_of_the_latest_resume_and_artifacts_in_s3(cli, tmp_path, bucket):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    runs_in(uri)[0].create_experiment("bronx", "s3://bucket/artifacts")
    command = ("train", make_shards(small_graph(600), "shards").folder, "--out", "run", "--resume", *QUICK)
    for coverage in (0.9, 0.5):
        cli(*command, "--set", f"eval.coverage={coverage}").ok()
    client, [run] = runs_in(uri)
    assert run.data.metrics["test/coverage"] == metrics_of("run")["test/coverage"] < 0.7
    assert (run.info.status, steps_of(client, run, "train/loss")) == ("FINISHED", [1, 2, 3, 4])
    assert json.loads((locate(run.info.artifact_uri) / "metrics.json").read_bytes()) == metrics_of("run")
