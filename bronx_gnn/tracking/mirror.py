"""Bringing MLflow up to date with a run. Doing so twice, or after a failure halfway, doubles nothing."""

import json
import posixpath
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from bronx_gnn.errors import BadInput
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.storage.location import Downloads, Location
from bronx_gnn.tracking.model import log_model
from bronx_gnn.tracking.options import KEY_TAG, now
from bronx_gnn.tracking.store import client, mlflow, reporting_failure, run_with_key

_METRICS_IN_A_BATCH = 1000
_OTHERS_IN_A_BATCH = 100
"""Both are the most that MLflow takes."""
_OF_THE_MACHINE = ("speed/", "memory/")

Held = dict[tuple[str, int], float]
Point = tuple[str, int, float, int]
"""Name, step, value, and milliseconds since 1970."""


class Dataset(NamedTuple):
    name: str
    digest: str
    place: str


class Identity(BaseModel, frozen=True):
    """What MLflow is to hold of a run from its start."""

    key: str
    experiment: str
    name: str
    parameters: dict[str, str]
    tags: dict[str, str]
    folder: Location
    started_at: int | None
    dataset: Dataset
    context: str = "training"
    """What the data set served for."""
    parent_key: str | None = None
    active_run: str | None = None
    """A caller's MLflow run. It becomes this one or, if it is another's already, its parent."""


def as_shown(points: list[Point]) -> list[Point]:
    """Name the points as MLflow shows them, with the validations during training under `curve/`.

    The best weights' final `val/*` are on other nodes, and at the end of those curves they would look like a jump.
    """
    final = {step for name, step, _, _ in points if name.startswith("val/raw_")}
    return [
        (f"curve/{name}" if name.startswith("val/") and step not in final else name, step, value, time)
        for name, step, value, time in points
    ]


class RunUpdate(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    points: list[Point] = []
    artifacts: list[str] = []
    """Paths relative to the run folder."""
    has_model: bool = False
    """Whether the folder now holds a finished model."""
    at: int = Field(default_factory=now)
    """When it happened, which may be long before MLflow hears of it."""
    status: str | None = None
    """MLflow's: FINISHED, FAILED or KILLED. Nothing follows it."""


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
        """Mark the run as killed. No metrics go, since a resumed job may be sending the same ones already."""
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
        experiment = _experiment_id(identity.experiment)
        found = run_with_key(identity.key, [experiment])
        run = found or self._create(experiment)
        self.run_id = run.info.run_id
        self._is_callers = self.run_id == identity.active_run
        if found and self.status is None:
            client().update_run(self.run_id, "RUNNING")
        if not (run.inputs and run.inputs.dataset_inputs):
            name, digest, place = identity.dataset
            source_type = "s3" if place.startswith("s3://") else "local"
            dataset = entities.Dataset(name, digest, source_type, json.dumps({"uri": place}))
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


def send_at_once(identity: Identity, update: RunUpdate) -> str:
    """Send one update from this process, and give the MLflow run's id."""
    mirror = Mirror(identity)
    mirror.add(update)
    mirror.push()
    return str(mirror.run_id)


def _experiment_id(name: str) -> str:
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
