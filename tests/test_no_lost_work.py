"""Whatever fails, and whenever, either the old result or the new one opens whole."""

import errno
import io
import itertools
import json
import math
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

from bronx_gnn.distributed import lease, replacement
from bronx_gnn.errors import JobFailed
from bronx_gnn.eval import outputs
from bronx_gnn.pipeline.launch.torchrun import launch
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.storage import files
from bronx_gnn.storage.files import LEASE_FILE
from bronx_gnn.storage.s3 import S3Path
from bronx_gnn.tasks.regression import Regression
from bronx_gnn.tracking.artifacts import open_run
from tests.commands import UNTRACKED, Outcome, bronx, contents
from tests.graphs import make_shards, small_graph
from tests.runs import checkpoints_of, latest_step
from tests.services import refusing_proxy
from tests.tables import FLAGS, frames, save

TINY = (
    *UNTRACKED,
    "--set",
    "train.epochs=1",
    "--set",
    "eval.samples=1",
    "--set",
    "model.width=8",
    "--set",
    "data.task=regression",
)


def save_tables(nodes):
    edges, table = frames(small_graph(nodes, features=2))
    save(edges, table.drop(columns="part").assign(label=table["f0"] + table["f1"]))


class Saboteur:
    """It makes the write with a given number fail, and every one after it. The lease's own writes are spared."""

    def __init__(self):
        self.failing_from = math.inf
        self.writes = 0

    def strikes(self, path):
        if LEASE_FILE in str(path):
            return False
        self.writes += 1
        return self.writes > self.failing_from

    def each_in_turn(self, folder, command, stride=1):
        """A copy of the folder after `command(copy)`, with every `stride`th write failing, and last with none."""
        kept = Path("kept")
        folder.download(kept) if isinstance(folder, S3Path) else shutil.copytree(folder, kept)
        for failing_from in itertools.count(step=stride):
            copy = folder.parent / f"copy-{failing_from}"
            copy.upload(kept) if isinstance(copy, S3Path) else shutil.copytree(kept, copy)
            self.writes = 0
            self.failing_from = failing_from
            outcome = command(copy)
            struck = self.writes > failing_from
            self.failing_from = math.inf
            assert (outcome.code != 0) == struck, outcome.err
            yield copy
            if not struck:
                assert not (copy / ".next").exists()
                return


@pytest.fixture(params=["disk", "s3"])
def place(request, monkeypatch):
    """A folder, and the saboteur of the writes to it."""
    saboteur = Saboteur()
    monkeypatch.setattr(lease, "_SETTLING_SECONDS", 0)
    monkeypatch.setattr(Regression, "report", lambda *_: {})  # Its pictures would be drawn once for each write.
    if request.param == "disk":
        flush = os.fsync

        def failing(descriptor):
            if saboteur.strikes(Path(f"/proc/self/fd/{descriptor}").resolve()):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            flush(descriptor)

        monkeypatch.setattr(os, "fsync", failing)
        yield Path("out"), saboteur
        return
    bucket = request.getfixturevalue("bucket")
    upstream = os.environ["AWS_ENDPOINT_URL"]
    with refusing_proxy(upstream, lambda method, path: method == "PUT" and saboteur.strikes(path)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        yield bucket / "out", saboteur


def opened_whole(out):
    """The nodes and the epochs of the run, once all of its files are seen to be of that one run."""
    trained = open_run(str(out))
    shards = trained.own_shards()
    shards.verify(shards.parts)
    folder = RunFolder.for_reading(out)
    predictions = pd.read_parquet(io.BytesIO(folder.predictions.read_bytes()))
    test = predictions.query("split == 'test'")
    assert trained.metrics["test/mae"] == pytest.approx((test["label"] - test["prediction"]).abs().mean(), rel=1e-5)
    assert trained.metrics["train/temperature"] == trained.calibration.temperature
    assert trained.metrics["train/best_epoch"] == trained.settings.train.epochs
    assert len(predictions) == shards.manifest.num_nodes
    assert (out / "report/notes.txt").read_bytes() == b"precious"
    return len(predictions), trained.settings.train.epochs


def test_each_write_of_partition_may_fail(cli, place):
    out, saboteur = place
    command = ("partition", *FLAGS, "--set", "data.task=regression", "--overwrite", "--out")
    save_tables(30)
    cli(*command, out).ok()
    files.write(out / "nodes/mine.csv", "precious")
    save_tables(40)
    seen = []
    stride = 3 if isinstance(out, S3Path) else 1  # It gets the same writes as a disk, and takes much longer.
    for copy in saboteur.each_in_turn(out, lambda copy: cli(*command, copy), stride):
        seen.append(json.loads(cli("inspect", copy, "--verify", "--json").ok().out)["nodes"])
        assert (copy / "nodes/mine.csv").read_bytes() == b"precious"
    assert seen == sorted(seen)
    assert min(seen.count(30), seen.count(40)) > 1


@pytest.mark.parametrize(("flag", "nodes"), [("--overwrite", 40), ("--resume", 30)])
def test_a_run_that_replaces_another_may_fail_at_any_stage(cli, place, flag, nodes):
    out, saboteur = place
    save_tables(30)
    cli("run", *FLAGS, "--out", out, *TINY).ok()
    files.write(out / "report/notes.txt", "precious")
    save_tables(nodes)
    command = ("run", *FLAGS, *TINY, "--set", "train.epochs=2", flag, "--out")
    copies = saboteur.each_in_turn(out, lambda copy: cli(*command, copy), stride=7)
    seen = [opened_whole(copy) for copy in copies]
    assert seen == sorted(seen)
    assert set(seen) == {(30, 1), (nodes, 2)}


@pytest.mark.parametrize("place", ["disk"], indirect=True)
def test_each_write_of_the_commit_may_fail(cli, place, monkeypatch):
    out, saboteur = place
    save_tables(30)
    cli("run", *FLAGS, "--out", out, *TINY).ok()
    files.write(out / "report/notes.txt", "precious")
    save_tables(40)
    commit = replacement.commit
    seen = []

    def commit_copies_first(folder, *plan):
        def attempt(copy):
            (copy / LEASE_FILE).unlink()
            try:
                commit(copy, *plan)
            except JobFailed as error:
                return Outcome(1, "", str(error))
            return Outcome(0, "", "")

        if folder == out:  # Its shards have a commit of their own, inside the staged run.
            seen.extend(map(opened_whole, saboteur.each_in_turn(folder, attempt)))
        commit(folder, *plan)

    monkeypatch.setattr(replacement, "commit", commit_copies_first)
    cli("run", *FLAGS, "--out", out, *TINY, "--overwrite").ok()
    assert seen == sorted(seen)
    assert seen.count((30, 1)) >= 1
    assert seen.count((40, 1)) > 10


@pytest.mark.parametrize("last_written", [".next/checkpoints/best.safetensors", ".next/metrics.json", ".next.json"])
def test_a_replacement_that_was_cut_short_is_finished_by_resume(cli, monkeypatch, last_written):
    save_tables(30)
    cli("run", *FLAGS, "--out", "out", *TINY).ok()
    files.write(Path("out/report/notes.txt"), "precious")
    save_tables(40)
    flush = files.flush

    def flush_or_die(path):
        if Path("out", last_written).exists() and LEASE_FILE not in path.name:
            raise ZeroDivisionError
        flush(path)

    with monkeypatch.context() as patch:
        patch.setattr(files, "flush", flush_or_die)
        with pytest.raises(ZeroDivisionError):
            cli("run", *FLAGS, "--out", "out", *TINY, "--overwrite")
    cli("run", *FLAGS, "--out", "out", *TINY, "--resume").ok()
    assert opened_whole(Path("out")) == (40, 1)
    assert not Path("out/.next").exists()


def test_each_write_of_predict_may_fail(cli, place):
    out, saboteur = place
    save_tables(30)
    cli("run", *FLAGS, "--out", "run", *TINY).ok()
    cli("predict", "run", "--out", "p.csv", "--edges-out", "e.csv").ok()
    for name in ("p.csv", "e.csv"):
        files.write(out / name, Path(name).read_text().splitlines(keepends=True)[0])

    def predict(copy):
        return cli("predict", "run", "--out", copy / "p.csv", "--edges-out", copy / "e.csv", "--overwrite")

    lines = [len((copy / "p.csv").read_bytes().splitlines()) for copy in saboteur.each_in_turn(out, predict)]
    assert lines == [1, 1, 31]


def test_weights_with_no_step_to_continue_from_are_not_trained_over(cli):
    make_shards(small_graph(), "shards")
    cli("train", "shards", "--out", "run", *UNTRACKED).ok()
    for path in checkpoints_of("run"):
        path.unlink()
    before = contents("run")
    cli("train", "shards", "--out", "run", "--resume", *UNTRACKED).refused("no step to continue from")
    assert contents("run") == before


def test_a_divergence_keeps_the_checkpoint_that_an_unfinished_run_was_resumed_from(cli, monkeypatch):
    make_shards(small_graph(), "shards")
    cli("train", "shards", "--out", "run", *UNTRACKED).ok()
    Path("run/metrics.json").unlink()
    more = ("--set", "train.epochs=9", "--set", "train.learning_rate=1e39")
    assert "diverged" in cli("train", "shards", "--out", "run", "--resume", *UNTRACKED, *more).err
    assert latest_step("run") == 4


def test_the_folder_is_held_from_the_cut_to_the_end(cli, monkeypatch):
    save_tables(30)
    rivals = []

    def launch_after_a_rival(job):
        rivals.append(bronx("run", "generated", "--out", "run", "--overwrite", *UNTRACKED))
        return launch(job)

    monkeypatch.setattr("bronx_gnn.pipeline.run.launch", launch_after_a_rival)
    cli("run", *FLAGS, "--out", "run", *TINY).ok()
    rivals[0].refused("is in use by process")


def test_two_jobs_cannot_both_write_one_file_of_predictions(cli, monkeypatch):
    save_tables(30)
    cli("run", *FLAGS, "--out", "run", *TINY).ok()
    rivals = []
    write_predictions = outputs.write_predictions

    def write_after_a_rival(*args):
        rivals.append(bronx("predict", "run", "--out", "p.csv"))
        write_predictions(*args)

    monkeypatch.setattr(outputs, "write_predictions", write_after_a_rival)
    cli("predict", "run", "--out", "p.csv").ok()
    rivals[0].refused("p.csv is in use by process")
