"""Stopping and continuing."""

import json
import os
import signal
from pathlib import Path

import pandas as pd
import pytest

from bronx_gnn.distributed import lease
from bronx_gnn.errors import BadInput, JobFailed
from bronx_gnn.runs import checkpoint
from bronx_gnn.storage.files import LEASE_FILE
from bronx_gnn.train.loop import Loop
from tests import kills
from tests.commands import UNTRACKED, contents
from tests.graphs import make_shards, make_trainer, save_npz, small_graph
from tests.runs import ENDLESS, Job, assert_same_state, checkpoints_of, latest_step, metrics_of


def epochs(number):
    return (*UNTRACKED, "--device", "cpu", "--set", f"train.epochs={number}", "--set", "eval.every=2")


def test_workers_that_are_killed_end_with_the_undisturbed_weights(cli):
    """With blocks. `test_k8s.py` kills a single diffusion."""
    moments = [(kills.MOMENTS[0], signal.SIGKILL), (kills.MOMENTS[1], signal.SIGTERM)]
    kills.survive(2, "sampled", moments, seed=1, blocks=2, calmly=cli)


@pytest.mark.parametrize("stop_after", [1, 2, 3, 7, 11])
def test_the_loop_continues_from_any_step(stop_after):
    shards = make_shards(small_graph(), "shards", parts=5)
    overrides = ["halo.mode=sampled", "train.parts_per_step=2", "train.epochs=4", "eval.every=2"]
    overrides.append(f"model.members={1 + stop_after % 2}")
    whole, first, second = (Loop(*make_trainer(shards, overrides)) for _ in range(3))
    expected = list(whole.steps())
    found = [epoch for _, epoch in zip(range(stop_after), first.steps(), strict=False)]
    checkpoint.save(Path("state"), first.state_dict())
    second.load_state_dict(checkpoint.load(Path("state")))
    found += second.steps()

    def timeless(history):
        return [epoch and epoch._replace(metrics=epoch.metrics | {"speed/step_seconds": 0}) for epoch in history]

    assert timeless(found) == timeless(expected)


def test_a_run_goes_from_two_workers_to_three(cli):
    make_shards(small_graph(), "shards", parts=5)
    cli("train", "shards", "--out", "one", *epochs(26)).ok()
    cli("train", "shards", "--out", "run", "--workers", 2, *epochs(6)).ok()
    outcome = cli("train", "shards", "--out", "run", "--resume", "--workers", 3, *epochs(26)).ok()
    assert "Resuming after step 6" in outcome.err
    assert metrics_of("run")["train/best_epoch"] == 26
    found, expected = (pd.read_parquet(f"{run}/predictions.parquet") for run in ("run", "one"))
    pd.testing.assert_series_equal(found["probabilities"], expected["probabilities"], atol=1e-3, rtol=0)


def test_resume_starts_a_run_keeps_its_settings_and_refuses_another_job(cli):
    save_npz("g.npz")
    save_npz("other.npz", small_graph(seed=1))
    cli("run", "g.npz", "--out", "whole", "--seed", 5, *epochs(8)).ok()
    cli("run", "g.npz", "--out", "run", "--seed", 5, "--resume", *epochs(4)).ok()
    before = contents("run")

    resume = ("--out", "run", "--resume")
    cli("run", "other.npz", *resume).refused("is a run on", "g.npz")
    cli("train", make_shards(small_graph(seed=1), "other").folder, *resume).refused("other shards")
    cli("run", "g.npz", *resume, "--set", "model.width=64").refused("model.width=32, not 64")
    cli("run", "g.npz", *resume, "--seed", 6).refused("seed=5, not 6")
    cli("run", "g.npz", *resume, "--parts", 2).refused("partition.parts=1, not 2")
    cli("run", "g.npz", *resume, "--set", "train.epochs=2").refused("4 epochs already")
    cli("run", "g.npz", *resume, "--overwrite").refused("one of them")
    cli("run", "g.npz", "--resume").refused("needs --out")
    assert contents("run") == before

    cli("run", *resume, "--no-tracking", "--threads", 1, "--set", "train.epochs=8").ok()
    assert_same_state("run", "whole")
    assert metrics_of("run") == metrics_of("whole")
    os.truncate("run/checkpoints/best.safetensors", 10)
    cli("run", "g.npz", *resume, "--no-tracking", "--threads", 1).ok()
    assert metrics_of("run") == metrics_of("whole")
    cli("eval", "run").ok()


def test_old_checkpoints_are_pruned_and_a_truncated_one_is_passed_over(cli):
    make_shards(small_graph(), "shards")
    cli("train", "shards", "--out", "whole", *epochs(8)).ok()
    cli("train", "shards", "--out", "run", "--set", "train.checkpoint_seconds=0", *epochs(6)).ok()
    assert sorted(path.stem for path in Path("run/checkpoints").iterdir()) == [
        "best",
        "step-000000005",
        "step-000000006",
    ]

    os.truncate(checkpoints_of("run")[-1], 3000)
    outcome = cli("train", "shards", "--out", "run", "--resume", *epochs(8)).ok()
    assert "step-000000006.safetensors is damaged" in outcome.err
    assert "Resuming after step 5" in outcome.err
    assert_same_state("run", "whole")
    points = json.loads(Path("run/history.json").read_text())["points"]
    assert [step for name, step, *_ in points if name == "train/loss"] == list(range(1, 9))

    for path in checkpoints_of("run"):
        os.truncate(path, 10)
    cli("train", "shards", "--out", "run", "--resume", *epochs(9)).refused("Every checkpoint")


def test_a_second_job_is_refused_and_sigterm_stops_the_first_with_a_checkpoint(cli):
    make_shards(small_graph(), "shards", parts=2)
    command = ("train", "shards", "--out", "run", "--no-tracking", *ENDLESS, "--set", "eval.every=1000000")
    with Job(*command, "--workers", 2) as job:
        job.until(lambda: checkpoints_of("run"), "the first checkpoint")
        for flag in ("--resume", "--overwrite"):
            cli(*command, flag).refused("is in use by process")
        cli("run", "--out", "run", "--overwrite").refused("is in use by process")
        job.process.terminate()
        outcome = job.outcome()
    assert outcome.code == 143
    assert latest_step("run") > 1
    assert f"Stopped after step {latest_step('run')}, with a checkpoint" in outcome.err
    assert "Traceback" not in outcome.err
    assert not Path("run", LEASE_FILE).exists()


def test_a_lease_from_another_machine_is_taken_over_only_once_it_has_stopped_changing(monkeypatch):
    monkeypatch.setattr(lease, "_RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(lease, "_EXPIRY_SECONDS", 1.5)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "far")
        theirs = lease.Lease(Path("run"))
    with theirs.held():
        with pytest.raises(BadInput, match="on far"):
            lease.Lease(Path("run")).check_unused()
        monkeypatch.setattr(theirs, "_write", lambda: None)
        with lease.Lease(Path("run")).held(), pytest.raises(JobFailed, match="taken over"):
            theirs.confirm()
