"""A trained run, from its folder or from MLflow."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import BadInput
from bronx_gnn.eval.calibration import CALIBRATION, Calibration
from bronx_gnn.model.base import Model
from bronx_gnn.runs import checkpoint
from bronx_gnn.runs.folder import RunFolder, RunInfo
from bronx_gnn.storage.location import Location, locate
from bronx_gnn.tracking.artifacts import RUN_URI, download_run


@dataclass(frozen=True)
class Trained:
    name: str
    info: RunInfo
    settings: Settings
    weights: Mapping[str, Tensor]
    calibration: Calibration | None
    """A run that has not finished has none."""
    metrics: Mapping[str, float]
    shards: Location

    @classmethod
    def load(cls, run: str) -> "Trained":
        if not run.startswith(RUN_URI):
            return cls._read(run, folder := RunFolder(locate(run)), folder)
        with tempfile.TemporaryDirectory(prefix="bronx-") as copy:
            original = download_run(run, Path(copy))
            return cls._read(run, RunFolder(Path(copy)), RunFolder(locate(original)))

    @classmethod
    def _read(cls, name: str, folder: RunFolder, original: RunFolder) -> "Trained":
        info, weights = folder.info(), checkpoint.load(folder.best_checkpoint).tensors
        calibration = CALIBRATION.read(folder.path, Calibration) if folder.calibration.exists() else None
        return cls(name, info, folder.settings(), weights, calibration, folder.metrics(), original.shards_of(info))

    def restore(self, network: Model) -> None:
        try:
            network.load_state_dict(self.weights)
        except RuntimeError:
            raise BadInput(f"The config.yaml of {self.name} does not describe its weights. Undo any edit.") from None
