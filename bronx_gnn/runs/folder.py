"""The run folder. `docs/formats.md` describes it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from bronx_gnn import storage
from bronx_gnn.config import resolve
from bronx_gnn.config.schema import Settings
from bronx_gnn.graph.vocabulary import Vocabulary

RUN = storage.Layout(
    "a run",
    format="bronx-run",
    version=1,
    marker="run.json",
    entries=("config.yaml", "checkpoints", "metrics.json", "predictions.parquet", "reliability.png"),
)


class RunInfo(BaseModel, frozen=True):
    format: str = RUN.format
    version: int = RUN.version
    shards: str
    """Relative to the run folder if they lie inside it, so that it can be moved."""
    fingerprint: str
    vocabulary: Vocabulary
    versions: dict[str, str]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def own_shards(self) -> Path:
        """Where `bronx run` puts the shards that it makes."""
        return self.path / "shards"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def best_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "best.safetensors"

    @property
    def predictions(self) -> Path:
        return self.path / "predictions.parquet"

    @property
    def reliability_diagram(self) -> Path:
        return self.path / "reliability.png"

    def check_free(self, *, overwrite: bool) -> None:
        RUN.check_free(self.path, overwrite=overwrite, inputs=(self.own_shards,))

    def create(
        self, settings: Settings, shards: Path, fingerprint: str, vocabulary: Vocabulary, versions: Mapping[str, str]
    ) -> None:
        shards, here = shards.resolve(), self.path.resolve()
        where = shards.relative_to(here) if shards.is_relative_to(here) else shards
        info = RunInfo(shards=str(where), fingerprint=fingerprint, vocabulary=vocabulary, versions=dict(versions))
        with RUN.staged(self.path) as staging:
            (staging / "checkpoints").mkdir()
            storage.write_text(staging / self.config.name, resolve.to_yaml(settings))
            storage.write_text(staging / RUN.marker, info.model_dump_json(indent=1) + "\n")

    def info(self) -> RunInfo:
        return RUN.read(self.path, RunInfo)

    def settings(self) -> Settings:
        return resolve.build(resolve.read_file(self.config))

    def write_metrics(self, metrics: Mapping[str, float]) -> None:
        """Written last: a run that has them is finished."""
        storage.write_text(self.path / "metrics.json", json.dumps(metrics, indent=1, sort_keys=True) + "\n")
