"""Looking at runs: their files, their processes and what MLflow holds of them."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pandas as pd
import psutil
import torch

import bronx_gnn
from bronx_gnn.runs import checkpoint
from bronx_gnn.tracking import store
from tests.commands import BRONX, Outcome
from tests.services import wait_for

ENDLESS = ("--set", "train.epochs=1000000", "--set", "train.patience=0", "--threads", "1", "--device", "cpu")


def metrics_of(run):
    return json.loads(Path(run, "metrics.json").read_text())


def predictions_of(run):
    """Without the column in which any two runs differ."""
    return pd.read_parquet(Path(run, "predictions.parquet")).drop(columns="run_id")


def checkpoints_of(run):
    return sorted(Path(run).glob("checkpoints/step-*"))


def latest_step(run):
    return max((int(path.stem.removeprefix("step-")) for path in checkpoints_of(run)), default=0)


def assert_same_state(run, reference):
    """Weights, best weights and Adam's moments, bit for bit."""
    found, expected = (checkpoint.load(checkpoints_of(each)[-1]).tensors for each in (run, reference))
    assert found.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


def runs_in(uri, experiment="bronx"):
    client = store.mlflow().MlflowClient(uri)
    found = client.get_experiment_by_name(experiment)
    return client, client.search_runs([found.experiment_id]) if found else []


def steps_of(client, run, name):
    return sorted(point.step for point in client.get_metric_history(run.info.run_id, name))


class Job:
    """A command in the background."""

    def __init__(self, *args, launcher=(BRONX,), env=None, **options):
        self._log = Path(f"job-{os.urandom(4).hex()}.log").absolute()
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                list(map(str, (*launcher, *args))),
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | (env or {}),
                start_new_session=True,
                **options,
            )
        self._started = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (*self.descendants(), self.process):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._started.update(self.process.children(recursive=True))
        return self._started

    def workers(self):
        """By rank. What a worker starts inherits its RANK, so only the launcher's own children count."""
        found = {}
        for process in self.descendants():
            with contextlib.suppress(psutil.Error):
                if process.ppid() == self.process.pid and "RANK" in process.environ():
                    found[int(process.environ()["RANK"])] = process
        return found

    def log(self):
        return self._log.read_text()

    def until(self, condition, what, **options):
        def met():
            found = condition()
            assert found or self.process.poll() is None, f"the job ended before {what}:\n{self.log()}"
            return found

        wait_for(met, what, **options)
        self.descendants()

    def outcome(self):
        """Once it has ended, and everything that it started."""
        code = self.process.wait(timeout=300)
        wait_for(lambda: not any(map(_lives, self._started)), "the job's processes to end")
        return Outcome(code, "", self.log())


def _lives(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def network_alone(run, **options):
    """Open a run without its trees and its doubt about the weights, as a release stored it."""
    file = Path(run, "calibration.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"has_doubt": False, "has_trees": False}))
    return bronx_gnn.Run(run, **options)
