"""Inputs and outputs in a real S3 server."""

import io
import json
from pathlib import Path

import pandas as pd

from bronx_gnn.distributed.world import World
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline.assembly import verify_own_shards
from bronx_gnn.storage import files
from bronx_gnn.storage.s3 import S3Path
from tests.commands import QUICK, UNTRACKED
from tests.graphs import make_shards, save_npz, save_ogb, small_graph
from tests.ports import reserve_port
from tests.runs import metrics_of, predictions_of, runs_in


def test_a_run_from_s3_to_s3_is_the_local_one_and_resumes(cli, bucket, tmp_path):
    (bucket / "g.npz").upload(save_npz("g.npz"))
    files.write(bucket / "my.yaml", "halo: {mode: sampled}")
    files.write(bucket / "parts.txt", "0\n1\n" * 100)
    inputs = ("--config", bucket / "my.yaml", "--assignment", bucket / "parts.txt", "--set", "eval.every=2")
    cli("run", "g.npz", "--out", "local", *inputs, *UNTRACKED, "--set", "train.epochs=6").ok()

    run = bucket / "run"
    cli("run", bucket / "g.npz", "--out", run, *inputs, *QUICK).ok()
    cli("run", bucket / "g.npz", "--out", run, *inputs, *QUICK).refused("already holds a run")
    cli("run", bucket / "g.npz", "--out", run, *inputs, *QUICK, "--resume", "--set", "train.epochs=6").ok()
    assert json.loads((run / "metrics.json").read_bytes()) == metrics_of("local")
    found = pd.read_parquet(io.BytesIO((run / "predictions.parquet").read_bytes()))
    pd.testing.assert_frame_equal(found.drop(columns="run_id"), predictions_of("local"))
    assert {entry.name for entry in run.iterdir()} == {entry.name for entry in Path("local").iterdir()}
    assert len((run / "checkpoints").iterdir()) == 3
    assert json.loads(cli("eval", run, "--json", "--threads", 1).ok().out)["val/nll"] == metrics_of("local")["val/nll"]
    cli("inspect", run / "shards", "--verify").ok()
    client, [tracked] = runs_in(f"sqlite:///{tmp_path}/mlflow.db")
    assert "config.yaml" in {file.path for file in client.list_artifacts(tracked.info.run_id)}


def test_an_ogb_folder_is_read_and_shards_are_replaced_only_when_asked(cli, bucket):
    (bucket / "graph").upload(save_ogb(Path("graph"), small_graph()))
    files.write(bucket / "notes/a.txt", "precious")
    cli("partition", bucket / "graph", "--out", bucket / "notes").refused("holds other work (a.txt)")
    cli("partition", bucket / "graph", "--out", bucket / "shards", "--parts", 2).ok()
    cli("partition", bucket / "graph", "--out", bucket / "shards").refused("already holds shards")
    cli("partition", bucket / "shards", "--out", bucket / "shards", "--overwrite").refused("is an input")
    cli("partition", bucket / "graph", "--out", bucket / "shards", "--parts", 1, "--overwrite").ok()
    assert [entry.name for entry in (bucket / "shards/nodes").iterdir()] == ["part-00000.parquet"]


def test_a_worker_fetches_only_its_own_files_and_each_once(bucket, monkeypatch):
    bucket.upload(make_shards(small_graph(), "shards", parts=4).folder)
    fetched, download = [], S3Path.download
    monkeypatch.setattr(S3Path, "download", lambda self, to: fetched.append(str(self)) or download(self, to))
    shards = Shards.open(bucket)
    verify_own_shards(shards, None, World(rank=1, size=2))
    assert len(shards.read("nodes", 3)) == shards.manifest.parts[3].nodes.rows
    assert sorted(fetched) == [
        f"{bucket}/{table}/part-0000{part}.parquet" for table in ("edges", "examples", "nodes") for part in (2, 3)
    ]


def test_a_refusal_is_bad_input_and_an_outage_is_not(cli, bucket, monkeypatch):
    cli("inspect", bucket).refused("does not exist")
    cli("run", bucket / "absent.npz").refused("absent.npz does not exist")
    cli("inspect", "gs://bucket/shards").refused("gs:// is not supported")
    cli("inspect", "s3://me:secret@bucket/shards").refused("Credentials go in")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "stranger")
    cli("inspect", bucket).refused("AWS credentials")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{reserve_port()}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    outcome = cli("inspect", bucket)
    assert (outcome.code, "cannot be reached" in outcome.err) == (1, True)


def test_the_region_comes_from_the_config_file(bucket, monkeypatch):
    Path("config").write_text("[default]\nregion = eu-north-1\n")
    monkeypatch.delenv("AWS_REGION")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(Path("config").absolute()))
    with bucket._client() as client:
        assert client.meta.region_name == "eu-north-1"
