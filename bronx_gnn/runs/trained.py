"""What a trained run's folder holds, in memory."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from bronx_gnn import console
from bronx_gnn.config.schema import Settings
from bronx_gnn.distributed import replacement
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.seen import SeenNodes
from bronx_gnn.partition.manifest import SHARDS, Manifest
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.runs import checkpoint
from bronx_gnn.runs.checkpoint import check_origin
from bronx_gnn.runs.folder import RunFolder, RunInfo
from bronx_gnn.runs.profile import PROFILE, Profile
from bronx_gnn.runs.seen import read_seen
from bronx_gnn.storage.location import Location, locate
from bronx_gnn.storage.s3 import NotAllowed
from bronx_gnn.tasks.calibration import CALIBRATION, Calibration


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
    """A run of version 1 has none, and nor has one that has not finished."""
    novelty: Mapping[str, Tensor] | None = None

    @classmethod
    def read(cls, folder: RunFolder, original: RunFolder | None = None) -> "Trained":
        """`original` is where the run was made, if `folder` is only a copy of its files."""
        info = folder.info()
        settings = folder.settings()
        best = checkpoint.load(folder.best_checkpoint)
        check_origin(best, folder.best_checkpoint, info.key, settings)
        calibration = CALIBRATION.read(folder.path, Calibration) if folder.calibration.exists() else None
        profile = PROFILE.read(folder.path, Profile) if folder.profile.exists() else None
        shards = (original or folder).shards_of(info)
        novelty = _read_novelty(folder, info, settings) if calibration and calibration.has_novelty else None
        home = original or (RunFolder(locate(info.folder)) if info.folder else folder)
        return cls(info, settings, best.tensors, calibration, folder.metrics(), shards, home, profile, novelty)

    @property
    def schema(self) -> Schema:
        return self.info.graph_schema

    def schema_for(self, scored: Manifest) -> Schema:
        """The run's schema. One of version 1 lacks the scale of the edges' weights, which its own shards have."""
        if self.info.version > 1:
            return self.schema
        shards = self.own_shards()
        own = shards.manifest if shards else scored if scored.fingerprint == self.info.fingerprint else None
        if own is None and scored.weighted:
            console.warn(
                f"the run is of format version 1 and its shards are gone from {self.shards}, so edge weights are "
                "divided by this graph's mean and not by the run's. Restore the shards, or train again."
            )
        return self.schema.with_relations((own or scored).graph_schema.relations)

    @cached_property
    def seen(self) -> SeenNodes | None:
        """From its folder, or else from its shards. None where neither can be reached."""
        with contextlib.suppress(PermissionError, NotAllowed):
            stored = read_seen(self.folder, self.info.key)
            shards = None if stored else self.own_shards()
            return stored if shards is None else SeenNodes.of(*shards.keys_and_splits())
        return None

    def own_shards(self) -> Shards | None:
        """Those that it was trained on, if they are still there."""
        if not SHARDS.holds(replacement.current(self.shards)):
            return None
        shards = Shards.open(self.shards)
        return shards if shards.manifest.fingerprint == self.info.fingerprint else None


def _read_novelty(folder: RunFolder, info: RunInfo, settings: Settings) -> Mapping[str, Tensor]:
    if not folder.novelty.exists():
        raise checkpoint.Damaged(folder.novelty, "it is missing")
    stored = checkpoint.load(folder.novelty)
    check_origin(stored, folder.novelty, info.key, settings)
    return stored.tensors
