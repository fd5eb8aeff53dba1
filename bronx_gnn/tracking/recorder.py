"""A run's curves. The run folder holds the record, and MLflow mirrors it."""

import contextlib
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from bronx_gnn import console
from bronx_gnn.config import dotted
from bronx_gnn.config.schema import Settings
from bronx_gnn.distributed.lease import Lease
from bronx_gnn.errors import BadInput, Interrupted, JobFailed
from bronx_gnn.runs.folder import History, RunFolder, RunInfo
from bronx_gnn.tracking.mirror import Dataset, Identity, RunUpdate, as_shown, send_at_once
from bronx_gnn.tracking.options import current_user, now
from bronx_gnn.tracking.tracker import Tracker


class Recorder:
    """Writes a run's curves, on the leader. It also guards the folder, which the job may have lost to another."""

    def __init__(
        self,
        out: RunFolder,
        folder: RunFolder,
        origin: Mapping[str, Any],
        lease: Lease,
        history: History,
        tracker: Tracker | None,
    ) -> None:
        """`folder` is where the run is made: `out`, or its `next`. `origin` goes into each checkpoint."""
        self.origin = origin
        self._out = out
        self._folder = folder
        self._lease = lease
        self._history = history
        self._tracker = tracker
        self._is_finished = False
        self._tell(RunUpdate(points=as_shown(history.points), artifacts=[folder.config.name] if folder == out else []))

    @property
    def folder(self) -> RunFolder:
        """The folder, once it is known to be still this job's."""
        self.confirm_folder()
        return self._folder

    def confirm_folder(self) -> None:
        self._lease.confirm()

    def metrics(self, values: Mapping[str, float], step: int) -> None:
        at = now()
        points = [(name, step, float(value), at) for name, value in values.items()]
        self._history.points += points
        self._tell(RunUpdate(points=as_shown(points)))

    def save(self) -> None:
        self.folder.write_history(self._history)

    def finish(self, metrics: Mapping[str, float]) -> None:
        """Mark the run as finished, and put it in the place of any that it replaces."""
        self._history.status = "FINISHED"
        self.save()
        self.folder.write_metrics(metrics)
        self._is_finished = True
        if self._folder != self._out:
            self._out.replace_with_next()
            self._folder = self._out

    def end(self, status: str) -> None:
        """Record how the run ended. It raises nothing, lest it hide the failure that it follows."""
        self._history.status = status
        artifacts = []
        with contextlib.suppress(OSError, BadInput, JobFailed):
            if not self._is_finished:
                self.save()
            artifacts = self._out.artifacts() if self._folder == self._out else []
        self._tell(RunUpdate(artifacts=artifacts, status=status, has_model=self._is_finished and bool(artifacts)))

    @contextlib.contextmanager
    def until_the_end(self) -> Iterator[None]:
        try:
            yield
            self.end("FINISHED")
        except BaseException as error:
            self.end("KILLED" if isinstance(error, Interrupted | KeyboardInterrupt) else "FAILED")
            raise
        finally:
            if self._tracker is not None and not self._tracker.close():
                where = shlex.quote(str(self._out.path))
                console.warn(f"MLflow does not have all of this run. To send the rest later: bronx sync {where}")

    def _tell(self, update: RunUpdate) -> None:
        if self._tracker is not None:
            self._tracker.send(update)


def default_name(dataset: str, settings: Settings) -> str:
    """Name a run by its graph and its model, as in `cora: 5 x bronx with 3 blocks, seed 0`."""
    model = settings.model
    members = f"{model.members} x " if model.members > 1 else ""
    blocks = f" with {console.count(model.blocks, 'block')}" if model.blocks else ""
    return f"{dataset}: {members}{model.kind}{blocks}, seed {settings.seed}"


def identity(folder: RunFolder, info: RunInfo, settings: Settings) -> Identity:
    where = folder.path.resolve()
    parameters = dotted.flatten(settings) | {"dataset": info.dataset, "shards.fingerprint": info.fingerprint}
    tags = {f"version.{package}": version for package, version in info.versions.items()}
    optional = {"mlflow.user": info.user, "started_from": info.started_from}
    tags |= {name: value for name, value in optional.items() if value}
    return Identity(
        key=info.key,
        experiment=info.experiment,
        name=info.name,
        parameters={key: str(value)[:6000] for key, value in parameters.items()} | info.started_with,
        tags=tags | {"run_folder": str(where), "mlflow.source.name": "bronx"} | info.tags,
        folder=where,
        started_at=info.started_at,
        dataset=Dataset(name=info.dataset, digest=info.dataset_digest, place=str(folder.shards_of(info).resolve())),
    )


def sync(folder: RunFolder, experiment: str | None) -> str:
    """Send MLflow whatever it lacks of a run that no job is using, and give the MLflow run's id."""
    Lease(folder.path).check_unused()
    folder = RunFolder.for_reading(folder.path)
    info = folder.info()
    history = folder.history()
    times = [time for *_, time in history.points]
    known = {
        "experiment": experiment or info.experiment,
        "started_at": info.started_at or min(times, default=None),
        "user": info.user or current_user(),
    }
    status = "FAILED" if history.status == "FAILED" else "KILLED"
    is_finished = folder.metrics_file.exists()
    update = RunUpdate(
        points=as_shown(history.points),
        artifacts=folder.artifacts(),
        status="FINISHED" if is_finished else status,
        has_model=is_finished,
        at=max(times, default=now()),
    )
    return send_at_once(identity(folder, info.model_copy(update=known), folder.settings()), update)
