"""Peers that die or freeze, disks that fill, and losses that overflow."""

import contextlib
import json
import os
from pathlib import Path

import pytest

from bronx_gnn.errors import JobFailed
from bronx_gnn.partition.cut import metis
from bronx_gnn.pipeline.plan import cutting
from bronx_gnn.runs import checkpoint
from tests.commands import BRONX, UNTRACKED, contents, execute, local_torchrun
from tests.graphs import make_shards, small_graph
from tests.runs import ENDLESS, Job, assert_same_state, checkpoints_of, latest_step
from tests.services import need, wait_for
from tests.tables import FLAGS, frames, save


@pytest.mark.parametrize(
    ("fault", "cause"), [("suspend", "Worker 1 has been silent for 8 s"), ("kill", "Worker 1 was ended by SIGKILL")]
)
def test_a_frozen_or_dead_worker_ends_the_job_with_the_cause(fault, cause):
    make_shards(small_graph(), "shards", parts=2)
    with Job("train", "shards", "--out", "run", "--workers", 2, "--peer-timeout", 8, "--no-tracking", *ENDLESS) as job:
        job.until(lambda: checkpoints_of("run"), "the first checkpoint")
        getattr(job.workers()[1], fault)()
        outcome = job.outcome()
    assert outcome.code == 1
    assert cause in outcome.err
    assert "Traceback" not in outcome.err
    assert json.loads(Path("run/history.json").read_text())["status"] == "FAILED"


@pytest.mark.parametrize("is_users_torchrun", [False, True])
def test_workers_end_if_their_launcher_is_killed_while_they_start(is_users_torchrun):
    make_shards(small_graph(), "shards", parts=2)
    launcher, flags = (BRONX,), ("--workers", 2)
    if is_users_torchrun:
        launcher, flags = (*local_torchrun(2), "-m", "bronx_gnn"), ()
    with Job("train", "shards", "--out", "run", "--no-tracking", *flags, *ENDLESS, launcher=launcher) as job:
        job.until(lambda: len(job.workers()) == 2, "both workers")
        job.process.kill()
        outcome = job.outcome()
    assert not Path("run").exists()
    assert "Traceback" not in outcome.err
    if is_users_torchrun:  # Our own workers speak only through their launcher.
        assert "The first machine's launcher does not answer at 127.0.0.1:" in outcome.err


def test_a_loss_that_is_not_finite_stops_all_workers_and_keeps_the_last_good_checkpoint(cli):
    make_shards(small_graph(), "shards", parts=2)
    cli("train", "shards", "--out", "run", *UNTRACKED).ok()
    before = contents("run")
    resume = ("train", "shards", "--out", "run", "--resume", *UNTRACKED, "--set", "train.epochs=50")
    outcome = cli(*resume, "--workers", 2, "--device", "cpu", "--set", "train.learning_rate=1e30")
    assert outcome.code == 1
    assert outcome.err.count("diverged") == 1
    assert 4 in [checkpoint.load(path).facts["steps"] for path in checkpoints_of("run")]
    for path in Path("run/checkpoints").iterdir():
        assert all(tensor.isfinite().all() for tensor in checkpoint.load(path).tensors.values())
    assert {path: content for path, content in contents("run").items() if ".next" not in path.parts} == before
    cli(*resume, "--set", "train.learning_rate=0.01").ok()


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    need(execute("mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk).code == 0, "mounting a tmpfs needs root")
    yield disk
    execute("umount", "--lazy", disk).ok()


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))


def test_a_full_disk_damages_nothing(cli, small_disk, monkeypatch):
    make_shards(small_graph(), "shards", parts=2)
    run = small_disk / "run"
    command = ("train", "shards", "--no-tracking", *ENDLESS, "--set", "train.checkpoint_seconds=0.2")
    with Job(*command, "--out", run) as job:
        job.until(lambda: latest_step(run) > 1, "a second checkpoint")
        wait_for(lambda: fill(small_disk) or job.process.poll() is not None, "the job to fail")
        outcome = job.outcome()
    assert outcome.code == 1
    assert "No space left on device" in outcome.err
    assert "Traceback" not in outcome.err
    assert not list(run.rglob(".partial-*"))

    fill(small_disk)
    before = contents(small_disk)
    assert "No space left" in cli(*command, "--out", run, "--resume").err
    assert "No space left" in cli("partition", "generated", "--out", small_disk / "shards").err
    assert contents(small_disk) == before

    (small_disk / "filler").unlink()
    more = ("--set", f"train.epochs={latest_step(run) + 5}")
    cli(*command, *more, "--out", run, "--resume").ok()
    cli(*command, *more, "--out", "whole").ok()
    assert_same_state(run, "whole")


def test_a_disk_that_fills_while_metis_gets_its_input_is_a_plain_error(small_disk):
    fill(small_disk)
    os.truncate(small_disk / "filler", (small_disk / "filler").stat().st_size - 30_000)
    with pytest.raises(JobFailed, match="No space left"):
        metis.cut_whole(small_graph(3000).incoming, 2, "pymetis", small_disk)


@pytest.mark.parametrize("free", [20_000, 400_000, 700_000])
def test_a_scratch_disk_that_fills_is_a_plain_error_and_leaves_no_shards(cli, small_disk, monkeypatch, free):
    save(*frames(small_graph(3000)))
    fill(small_disk)
    os.truncate(small_disk / "filler", (small_disk / "filler").stat().st_size - free)
    command = ("partition", *FLAGS, "--parts", 2, "--out", "shards", "--from-disk", "--scratch", small_disk / "work")
    cli(*command).refused("of scratch space", "--scratch")
    monkeypatch.setattr(cutting, "check", lambda *_: None)  # As if something else had filled it since.
    cli(*command).failed_for_now("No space left", "--scratch")
    assert not Path("shards").exists()
    assert [path.name for path in small_disk.rglob("*") if path.is_file()] == ["filler"]


def test_evaluation_reports_a_full_scratch_disk(cli, small_disk):
    make_shards(small_graph(3000), "shards", parts=2)
    cli("train", "shards", "--out", "run", *UNTRACKED).ok()
    (small_disk / "work").mkdir()
    fill(small_disk)
    os.truncate(small_disk / "filler", (small_disk / "filler").stat().st_size - 700_000)
    outcome = cli("predict", "run", "--out", "p.parquet", "--from-disk", "--scratch", small_disk / "work")
    outcome.failed_for_now("No space left", "--scratch")
    assert not Path("p.parquet").exists()
