"""Killing a job again and again at random moments, and checking that it ends as if nothing had happened.

`python -m tests.kills` does so 108 times. The test suite does it a few times.
"""

import contextlib
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import psutil

from tests.commands import bronx
from tests.graphs import make_shards, small_graph
from tests.runs import Job, assert_same_state, latest_step, metrics_of, runs_in, steps_of

MOMENTS = ("in a checkpoint's write", "in training", "in starting")


def survive(workers, mode, kills, seed, blocks=0, calmly=bronx):
    """In the current folder. Each kill is a moment and a signal, and `calmly` runs the commands that get none."""
    chance, epochs = random.Random(seed), 20 * len(kills)
    make_shards(small_graph(), "shards", parts=5)
    settings = {"halo.mode": mode, "train.parts_per_step": 3, "train.epochs": epochs, "train.patience": 0}
    settings |= {"model.blocks": blocks, "eval.every": 10}
    command = ["train", "shards", "--workers", workers, "--threads", 1, "--device", "cpu"]
    command += [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    calmly(*command, "--out", "undisturbed", "--no-tracking").ok()

    command += ["--out", "run", "--resume", "--set", "train.checkpoint_seconds=0"]
    for moment, number in kills:
        with Job(*command) as job:
            _await(job, moment, chance)
            victims = {"the command": job.process, **{f"worker {rank}": each for rank, each in job.workers().items()}}
            writer = "worker 0" if workers > 1 else "the command"
            victim = writer if moment == MOMENTS[0] else chance.choice(sorted(victims))
            with contextlib.suppress(psutil.NoSuchProcess):
                victims[victim].send_signal(number)
                victims[victim].resume()
            outcome = job.outcome()
        torn = ", leaving a partial file" if _partial_files() else ""
        print(f"{workers} workers, {mode}: {number.name} to {victim} {moment}, at step {latest_step('run')}{torn}")
        assert outcome.code not in (0, 2), outcome.err
    calmly(*command, "--set", "train.checkpoint_seconds=60").ok()

    assert_same_state("run", "undisturbed")
    assert metrics_of("run") == metrics_of("undisturbed")
    assert not _partial_files()
    client, [run] = runs_in(f"sqlite:///{Path.cwd()}/mlflow.db")
    assert run.info.status == "FINISHED"
    assert steps_of(client, run, "train/elbo") == list(range(1, epochs + 1))
    assert steps_of(client, run, "curve/val/nll") == list(range(10, epochs + 1, 10))
    assert steps_of(client, run, "val/nll") == [epochs + 1]


def _await(job, moment, chance):
    if moment == "in starting":
        time.sleep(chance.uniform(0, 3))
        return
    before = latest_step("run")
    job.until(lambda: latest_step("run") > before, "a new checkpoint", pause=0.005)
    time.sleep(chance.uniform(0, 0.1))
    if moment == MOMENTS[0]:
        writer = job.workers().get(0, job.process)

        def caught_writing():
            if _partial_files():
                writer.suspend()
                time.sleep(0.02)
                return _partial_files() or writer.resume()
            return False

        job.until(caught_writing, "a write", pause=0)


def _partial_files():
    return list(Path("run/checkpoints").glob(".partial-*"))


def main():
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    each_way = [(moment, number) for moment in MOMENTS for number in (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM)]
    for seed, (workers, mode, blocks) in enumerate(
        [(1, "sampled", 0), (1, "exact", 2), (2, "sampled", 2), (3, "exact", 0)]
    ):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            survive(workers, mode, random.Random(seed).sample(3 * each_way, 3 * len(each_way)), seed, blocks)
        print("It ended with the undisturbed weights, and MLflow has each step once.", flush=True)


if __name__ == "__main__":
    main()
