"""Recording one run."""

import functools
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bronx_gnn import console
from bronx_gnn.errors import BadInput
from bronx_gnn.tracking.options import TrackingOptions, without_password
from bronx_gnn.tracking.store import connecting, mlflow

_SECONDS_BETWEEN_BATCHES = 5.0
_METRICS_IN_A_BATCH = 1000
"""The most that MLflow takes."""


class Tracker:
    """Records nothing. It serves `--no-tracking`, and every worker but the leader."""

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        pass

    def artifact(self, path: Path) -> None:
        pass

    def finish(self, status: str) -> None:
        """`status` is MLflow's: FINISHED, FAILED or KILLED."""


class MlflowTracker(Tracker):
    """Sends in batches from a thread of its own, so that a slow or absent store does not hold up training."""

    def __init__(self, options: TrackingOptions, parameters: Mapping[str, Any], tags: Mapping[str, str]) -> None:
        self._entities = mlflow().entities
        with connecting() as self._client:
            experiment = self._experiment(options.experiment)
            run = self._client.create_run(experiment, run_name=options.run_name, tags={**tags, **options.tags})
            self._run_id = run.info.run_id
            params = [self._entities.Param(key, str(value)) for key, value in parameters.items()]
            self._client.log_batch(self._run_id, params=params)
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="mlflow")
        self._waiting: list[Any] = []
        self._last_batch = time.monotonic()
        self._unsent: list[Callable[[], None]] = []
        """Only the sender's thread touches it. What fails stays here, and goes first the next time."""
        self._failure: Exception | None = None
        self._failed_at = 0.0

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        self._waiting += [self._entities.Metric(key, value, now, step) for key, value in values.items()]
        if time.monotonic() - self._last_batch >= _SECONDS_BETWEEN_BATCHES:
            self._send_waiting()

    def artifact(self, path: Path) -> None:
        self._send(lambda: self._client.log_artifact(self._run_id, str(path)))

    def finish(self, status: str) -> None:
        self._send_waiting()
        self._send(lambda: self._client.set_terminated(self._run_id, status))
        self._sender.shutdown()
        if self._unsent:
            console.warn(without_password(f"MLflow did not take all of this run: {str(self._failure)[:300]}"))

    def _experiment(self, name: str) -> str:
        if (found := self._client.get_experiment_by_name(name)) is None:
            try:
                return self._client.create_experiment(name, tags={"mlflow.experimentKind": "custom_model_development"})
            except mlflow().MlflowException:  # Another job may have got there first.
                if (found := self._client.get_experiment_by_name(name)) is None:
                    raise
        if found.lifecycle_stage == "deleted":
            raise BadInput(f'The MLflow experiment "{name}" was deleted. Restore it, or choose another --experiment.')
        return found.experiment_id

    def _send_waiting(self) -> None:
        waiting, self._waiting, self._last_batch = self._waiting, [], time.monotonic()
        for start in range(0, len(waiting), _METRICS_IN_A_BATCH):
            self._send(
                functools.partial(self._client.log_batch, self._run_id, waiting[start : start + _METRICS_IN_A_BATCH])
            )

    def _send(self, call: Callable[[], None]) -> None:
        self._sender.submit(self._attempt, call, time.monotonic())

    def _attempt(self, call: Callable[[], None], asked_at: float) -> None:
        self._unsent.append(call)
        if asked_at < self._failed_at:  # It queued up behind a failure. One wait for a dead store is enough.
            return
        try:
            while self._unsent:
                self._unsent[0]()
                del self._unsent[0]
        except Exception as error:
            self._failure, self._failed_at = error, time.monotonic()
