"""What a trained run's folder holds, in memory."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from bronx_gnn.config.schema import Settings
from bronx_gnn.distributed import replacement
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.seen import SeenNodes
from bronx_gnn.migrations.runs import schema_for_scoring
from bronx_gnn.partition.manifest import SHARDS, Manifest
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.runs import checkpoint
from bronx_gnn.runs.checkpoint import Checkpoint, check_origin
from bronx_gnn.runs.folder import FITTED, RunFolder, RunInfo
from bronx_gnn.runs.profile import PROFILE, Profile
from bronx_gnn.storage.layout import Layout
from bronx_gnn.storage.location import Location, locate
from bronx_gnn.storage.s3 import NotAllowed
from bronx_gnn.tasks.calibration import Calibration

_CALIBRATION = Layout("a calibration", Calibration().format, Calibration().version, marker="calibration.json")


@dataclass(frozen=True)
class Trained:
    info: RunInfo
    settings: Settings
    weights: Mapping[str, Tensor]
    calibration: Calibration | None
    """A run that has not finished has none."""
    metrics: Mapping[str, float]
    shards: Location
    folder: RunFolder
    """Where it was made. For a run that came from MLflow, that may be out of reach."""
    profile: Profile | None = None
    """Not every run has one, since it is written at the end."""
    fitted: Mapping[str, Checkpoint] = field(default_factory=dict)
    """What it has of `FITTED`, by name."""

    @classmethod
    def read(cls, folder: RunFolder, original: RunFolder | None = None) -> "Trained":
        """Read a run. `original` is where it was made, if `folder` is only a copy of its files."""
        info = folder.info()
        settings = folder.settings()
        best = checkpoint.load(folder.best_checkpoint)
        check_origin(best, folder.best_checkpoint, info.key, settings)
        calibration = _CALIBRATION.read(folder.path, Calibration) if folder.calibration.exists() else None
        profile = PROFILE.read(folder.path, Profile) if folder.profile.exists() else None
        shards = (original or folder).shards_of(info)
        names = [name for name in FITTED if calibration and getattr(calibration, f"has_{name}")]
        fitted = {name: _read_fitted(folder.fitted(name), info, settings) for name in names}
        home = original or (RunFolder(locate(info.folder)) if info.folder else folder)
        return cls(info, settings, best.tensors, calibration, folder.metrics(), shards, home, profile, fitted)

    @property
    def schema(self) -> Schema:
        return self.info.graph_schema

    def schema_for(self, scored: Manifest) -> Schema:
        """Give the schema by which the run reads these shards."""

        def find_own() -> Schema | None:
            if scored.fingerprint == self.info.fingerprint:
                return scored.graph_schema
            shards = self.own_shards()
            return None if shards is None else shards.manifest.graph_schema

        return schema_for_scoring(self.info.version, self.schema, find_own, str(self.shards), scored.graph_schema)

    @cached_property
    def seen(self) -> SeenNodes | None:
        """The examples that the run has seen, from its folder or else its shards. None where neither can be reached."""
        with contextlib.suppress(PermissionError, NotAllowed):
            stored = read_seen(self.folder, self.info.key)
            shards = None if stored else self.own_shards()
            return stored if shards is None else SeenNodes.of(*shards.seen_in(shards.parts))
        return None

    def own_shards(self) -> Shards | None:
        """Open the shards that the run was trained on, if they are still there."""
        if not SHARDS.holds(replacement.current(self.shards)):
            return None
        shards = Shards.open(self.shards)
        return shards if shards.manifest.fingerprint == self.info.fingerprint else None


def _read_fitted(file: Location, info: RunInfo, settings: Settings) -> Checkpoint:
    if not file.exists():
        raise checkpoint.Damaged(file, "it is missing")
    stored = checkpoint.load(file)
    check_origin(stored, file, info.key, settings)
    return stored


def write_seen(folder: RunFolder, seen: SeenNodes, run_key: str) -> None:
    """Write the run's examples. Their keys could be traced to ids, so the file never goes to MLflow."""
    tensors = {name: torch.from_numpy(keys) for name, keys in seen._asdict().items()}
    checkpoint.save(folder.seen, Checkpoint(tensors, {"run": run_key}))


def read_seen(folder: RunFolder, run_key: str) -> SeenNodes | None:
    """Read the run's examples, or give None if the folder has no such file or now holds another run."""
    stored = checkpoint.load(folder.seen) if folder.seen.exists() else None
    if stored is None or stored.facts["run"] != run_key:
        return None
    return SeenNodes(**{name: keys.numpy() for name, keys in stored.tensors.items()})
