"""The run folder. `docs/formats.md` describes it."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, model_validator

from bronx_gnn import console
from bronx_gnn.config import dotted, resolve
from bronx_gnn.config.schema import Settings
from bronx_gnn.distributed import replacement
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.schema import Schema
from bronx_gnn.migrations.runs import schema_for_logging, upgrade_run_info
from bronx_gnn.migrations.settings import ADDED_LATER
from bronx_gnn.partition.manifest import SHARDS, Manifest, shard_files
from bronx_gnn.storage import files
from bronx_gnn.storage.layout import Layout
from bronx_gnn.storage.location import Location, locate

FITTED = ("novelty", "doubt", "trees")
"""What is fitted once the weights are settled. The calibration says which of these a run has."""
_FITTED_FILES = tuple(f"{name}.safetensors" for name in FITTED)

RUN = Layout(
    "a run",
    format="bronx-run",
    version=3,
    marker="run.json",
    entries=(
        "config.yaml",
        "checkpoints/best.safetensors",
        "checkpoints/step-[0-9]*.safetensors",
        "history.json",
        "calibration.json",
        *_FITTED_FILES,
        "profile.json",
        "seen.safetensors",
        "predictions.parquet",
        "metrics.json",
    ),
)
MODEL_FILES = (
    RUN.marker,
    "config.yaml",
    "checkpoints/best.safetensors",
    "calibration.json",
    *_FITTED_FILES,
    "profile.json",
    "metrics.json",
)
"""All that it takes to predict."""
DOUBTFUL_EDGES = "doubtful_edges.csv"
"""The one file of a report that names nodes."""

_HISTORY = Layout("a history", format="bronx-history", version=1, marker="history.json")


class RunInfo(BaseModel, frozen=True):
    format: str = RUN.format
    version: int = RUN.version
    key: str = Field(pattern="^[0-9a-f]{32}$")
    """Names the run for good. MLflow's run is found by it."""
    dataset: str
    shards: str
    """Relative to the run folder if they lie inside it, so that it can be moved."""
    fingerprint: str
    source_digest: str | None = None
    """The digest of the graph itself, whatever its cut."""
    graph_schema: Schema
    experiment: str
    name: str
    tags: dict[str, str]
    started_with: dict[str, str]
    """The workers, threads and device."""
    versions: dict[str, str]
    started_at: int | None = None
    """In milliseconds since 1970."""
    user: str | None = None
    started_from: str | None = None
    """The run whose weights it began with, as it was named."""
    labelled_until: float | None = None
    """The time of its latest label."""
    folder: str | None = None
    """In a logged model, the run's own folder. That has `seen.safetensors`, which is never uploaded."""
    report_files: list[Annotated[str, Field(pattern=r"^\w[\w.-]*$")]] = []
    """The files that we wrote in `report/`. Any other file there is the user's."""

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, stored: Any) -> Any:
        return upgrade_run_info(stored)

    @property
    def dataset_digest(self) -> str:
        return self.source_digest or self.fingerprint


class History(BaseModel, ser_json_inf_nan="constants"):
    format: str = _HISTORY.format
    version: int = _HISTORY.version
    status: str = "RUNNING"
    points: list[tuple[str, int, float, int]] = []
    """Name, epoch, value, and milliseconds since 1970."""


@dataclass
class RunFolder:
    path: Location

    def __post_init__(self) -> None:
        self.own_shards = self.path / "shards"  # Those that `bronx run` makes.
        self.config = self.path / "config.yaml"
        self.checkpoints = self.path / "checkpoints"
        self.best_checkpoint = self.checkpoints / "best.safetensors"
        self.predictions = self.path / "predictions.parquet"
        self.calibration = self.path / "calibration.json"
        self.profile = self.path / "profile.json"
        self.seen = self.path / "seen.safetensors"
        self.report = self.path / "report"
        self.metrics_file = self.path / "metrics.json"  # Written last: a run that has it is finished.

    def fitted(self, name: str) -> Location:
        return self.path / _FITTED_FILES[FITTED.index(name)]

    def has_run(self) -> bool:
        """Whether there is a run, even a damaged one, which must be reported and not started again."""
        return RUN.holds(self.path) or ((self.path / RUN.marker).exists() and self.checkpoints.exists())

    def check_free(self, *, overwrite: bool) -> None:
        RUN.check_free(self.path, overwrite=overwrite, inputs=(self.own_shards.name,))

    @classmethod
    def for_reading(cls, path: Location) -> "RunFolder":
        return cls(replacement.current(path))

    @property
    def next(self) -> "RunFolder":
        """The folder of a run that is to replace this one, which stays whole until then."""
        return RunFolder(self.path / files.NEXT)

    def own_files(self) -> list[str]:
        """The run's files, relative to the folder, with the one that marks it as finished last."""
        names = RUN.files_in(self.path)
        with contextlib.suppress(BadInput):  # What is in a damaged run's report cannot be told from the user's.
            names += [name for name in self._report_names() if (self.path / name).exists()]
        return sorted(names, key=lambda name: name == self.metrics_file.name)

    def abandon_next(self, keeping: Location | None = None) -> None:
        """Remove a replacement that was never finished. Its shards stay if they are `keeping`."""
        for name in (RUN.marker, *self.next.own_files()):
            files.remove(self.next.path / name)
        if keeping is None or keeping.resolve() != self.next.own_shards.resolve():
            files.remove(self.next.path)

    def replace_with_next(self) -> None:
        new = self.next.own_files()
        old = self.own_files()
        if SHARDS.holds(self.next.own_shards):
            new[:0] = [f"shards/{name}" for name in shard_files(self.next.own_shards)]
            old[:0] = [f"shards/{name}" for name in shard_files(self.own_shards)]
        replacement.commit(self.path, new, old, RUN.marker)

    def begin(self, info: RunInfo, settings: Settings) -> None:
        """Make ready for training. One file makes it a run, so a job that is killed here can be resumed."""
        for folder in (self.path, self.checkpoints, self.report):
            files.remove_partial_files(folder)
        self.write_info(info)
        files.write(self.config, resolve.to_yaml(settings))

    def write_info(self, info: RunInfo) -> None:
        files.write(self.path / RUN.marker, info.model_dump_json(indent=1) + "\n")

    def reference_to(self, shards: Location) -> str:
        """Give the path of shards, as a relative one if they are in this folder or will be."""
        here = f"{self.path.resolve()}/"
        there = str(shards.resolve())
        return there.removeprefix(here).removeprefix(f"{files.NEXT}/")

    def shards_of(self, info: RunInfo) -> Location:
        where = locate(info.shards)
        if not isinstance(where, Path) or where.is_absolute():
            return where
        borrowed = self.path.name == files.NEXT and not SHARDS.holds(self.path / info.shards)
        return (self.path.parent if borrowed else self.path) / info.shards

    def info(self) -> RunInfo:
        return RUN.read(self.path, RunInfo)

    def info_standing_alone(self) -> RunInfo:
        """Give `run.json` as a logged model has it: in the current version, with full paths and no report."""
        info = self.info()
        shards = self.shards_of(info)

        def find_own() -> Schema | None:
            manifest = SHARDS.read(shards, Manifest) if SHARDS.holds(shards) else None
            return manifest.graph_schema if manifest and manifest.fingerprint == info.fingerprint else None

        is_weighted = self.settings().tables.edge_weight is not None
        schema = schema_for_logging(info.version, info.graph_schema, find_own, str(shards), is_weighted=is_weighted)
        changes = {
            "version": RUN.version,
            "graph_schema": schema,
            "shards": str(shards.resolve()),
            "folder": str(self.path.resolve()),
            "report_files": [],
        }
        return info.model_copy(update=changes)

    def settings(self) -> Settings:
        stored = resolve.read_file(self.config)
        missing = [key for key in dotted.flatten(Settings()) if key not in (*stored, *ADDED_LATER)]
        if missing:
            raise BadInput(f"{self.config} is damaged: it lacks {console.listing(missing, 3)}. Restore it from a copy.")
        return dotted.build(stored)

    def history(self) -> History:
        return _HISTORY.read(self.path, History) if (self.path / _HISTORY.marker).exists() else History()

    def write_history(self, history: History) -> None:
        files.write(self.path / _HISTORY.marker, history.model_dump_json() + "\n")

    def metrics(self) -> dict[str, float]:
        try:
            return json.loads(self.metrics_file.read_bytes())
        except FileNotFoundError:
            return {}
        except json.JSONDecodeError:
            raise BadInput(f"{self.metrics_file} is damaged. Write it again with --resume.") from None

    def write_metrics(self, metrics: Mapping[str, float]) -> None:
        files.write(self.metrics_file, json.dumps(metrics, indent=1, sort_keys=True) + "\n")

    def artifacts(self) -> list[str]:
        """The files that may be shared, relative to the folder. None of them names a node."""
        names = (name for name in (*MODEL_FILES, *self._report_names()) if not name.endswith(DOUBTFUL_EDGES))
        return [name for name in names if (self.path / name).exists()]

    def _report_names(self) -> list[str]:
        return [f"{self.report.name}/{name}" for name in self.info().report_files]
