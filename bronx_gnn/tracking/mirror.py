"""Bringing MLflow up to date with a run. Doing so twice, or after a failure halfway, doubles nothing."""

import json
import posixpath
from typing import Any

from bronx_gnn.errors import BadInput
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.storage.location import Downloads
from bronx_gnn.tracking.model import log_model
from bronx_gnn.tracking.options import KEY_TAG
from bronx_gnn.tracking.record import Identity, Point, RunUpdate
from bronx_gnn.tracking.store import client, mlflow, reporting_failure, run_with_key

_METRICS_IN_A_BATCH = 1000
_OTHERS_IN_A_BATCH = 100
"""Both are the most that MLflow takes."""


Held = dict[tuple[str, int], float]
_OF_THE_MACHINE = ("speed/", "memory/")


class Mirror:
    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._points: list[Point] = []
        self._artifacts: list[str] = []
        self._has_model = False
        self._ended_at: int | None = None
        self._is_callers = False
        self.status: str | None = None
        self.run_id: str | None = None
        self._held: Held | None = None
        """MLflow's latest value for each name and step. Unknown after a failure: a request may arrive unanswered."""

    def add(self, update: RunUpdate) -> None:
        self._points += update.points
        self._artifacts += update.artifacts
        self._has_model |= update.has_model
        if update.status is not None:
            self.status = update.status
            self._ended_at = update.at

    def push(self) -> None:
        """Send what is waiting. Whatever goes wrong is raised as `BadInput`, and what is unsent stays."""
        held = self._held
        self._held = None
        with reporting_failure():
            held = self._open() if held is None else held
            self._send_points(held)
            try:
                self._send_artifacts()
                if self._has_model:
                    log_model(RunFolder(self._identity.folder), str(self.run_id))
                    self._has_model = False
            finally:  # The artifacts may lie in another store, and that one's outage is no reason to stay RUNNING.
                if self.status is not None and not self._is_callers:
                    client().set_terminated(self.run_id, self.status, self._ended_at)
        self._held = held

    def mark_killed(self) -> None:
        """No metrics go with it, since a resumed job may be sending the same ones already."""
        if self.run_id is not None and not self._is_callers:
            with reporting_failure():
                client().set_terminated(self.run_id, "KILLED")

    def _send_artifacts(self) -> None:
        downloads = Downloads()
        while self._artifacts:
            name = self._artifacts[0]
            file = downloads.local(self._identity.folder / name)
            client().log_artifact(self.run_id, str(file), posixpath.dirname(name) or None)
            del self._artifacts[0]

    def _send_points(self, held: Held) -> None:
        # A resumed job repeats the steps since its checkpoint, and MLflow may have had those before.
        # The final metrics alone may have changed since, as after a resume with another coverage.
        final_step = max((point[1] for point in self._points if point[0] == "train/best_epoch"), default=None)
        fresh = [
            (name, step, value, at)
            for name, step, value, at in self._points
            if (name, step) not in held
            or (step == final_step and held[name, step] != value and not name.startswith(_OF_THE_MACHINE))
        ]
        metrics = [mlflow().entities.Metric(name, value, at, step) for name, step, value, at in fresh]
        for batch in _batches(metrics, _METRICS_IN_A_BATCH):
            client().log_batch(self.run_id, metrics=batch)
        held.update({point[:2]: point[2] for point in fresh})
        self._points = []

    def _open(self) -> Held:
        identity = self._identity
        entities = mlflow().entities
        experiment = experiment_id(identity.experiment)
        found = run_with_key(identity.key, [experiment])
        run = found or self._create(experiment)
        self.run_id = run.info.run_id
        self._is_callers = self.run_id == identity.active_run
        if found and self.status is None:
            client().update_run(self.run_id, "RUNNING")
        if identity.dataset is not None and not (run.inputs and run.inputs.dataset_inputs):
            name, digest, place = dict(identity.dataset).values()
            dataset = entities.Dataset(
                name, digest, "s3" if place.startswith("s3://") else "local", json.dumps({"uri": place})
            )
            context = entities.InputTag("mlflow.data.context", identity.context)
            client().log_inputs(self.run_id, [entities.DatasetInput(dataset, [context])])

        # A parameter cannot change, so what a resumed job has changed goes in a tag.
        first = identity.parameters | run.data.params
        changed = {
            f"resumed.{key}": value
            for key, value in identity.parameters.items()
            if value != first[key] or f"resumed.{key}" in run.data.tags
        }
        params = [entities.Param(*pair) for pair in identity.parameters.items() if pair[0] not in run.data.params]
        for batch in _batches(params, _OTHERS_IN_A_BATCH):
            client().log_batch(self.run_id, params=batch)
        for batch in _batches([entities.RunTag(*tag) for tag in (identity.tags | changed).items()], _OTHERS_IN_A_BATCH):
            client().log_batch(self.run_id, tags=batch)
        curves = (client().get_metric_history(self.run_id, name) for name in run.data.metrics)
        points = sorted((point for curve in curves for point in curve), key=lambda point: point.timestamp)
        return {(point.key, point.step): point.value for point in points}

    def _create(self, experiment: str) -> Any:
        identity = self._identity
        tags = {KEY_TAG: identity.key} | {name: value for name, value in identity.tags.items() if name == "mlflow.user"}
        parent = identity.parent_key and run_with_key(identity.parent_key, [experiment])
        if identity.active_run is not None:
            parent = client().get_run(identity.active_run)
            if KEY_TAG not in parent.data.tags and parent.info.experiment_id == experiment:
                client().set_tag(identity.active_run, KEY_TAG, identity.key)
                return parent
        if parent:
            tags["mlflow.parentRunId"] = parent.info.run_id
        return client().create_run(experiment, identity.started_at, tags, identity.name)


def experiment_id(name: str) -> str:
    found = client().get_experiment_by_name(name)
    if found is None:
        try:
            return client().create_experiment(name, tags={"mlflow.experimentKind": "custom_model_development"})
        except mlflow().MlflowException:  # Another job may have got there first.
            found = client().get_experiment_by_name(name)
            if found is None:
                raise
    if found.lifecycle_stage == "deleted":
        raise BadInput(f'The MLflow experiment "{name}" was deleted. Restore it, or choose another --experiment.')
    return found.experiment_id


def _batches(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
