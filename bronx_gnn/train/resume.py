"""What `--resume` finds in a run folder, and what may differ from it."""

from dataclasses import dataclass

from bronx_gnn.config import dotted
from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import BadInput
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.runs.checkpoint import Checkpoint, check_origin
from bronx_gnn.runs.folder import History, RunFolder, RunInfo
from bronx_gnn.runs.series import CheckpointSeries

_MAY_CHANGE = ("train.", "eval.", "diffusion.backend")
_MAY_NOT = ("train.monitor", "train.class_weights", "eval.conformal_share")


@dataclass(frozen=True)
class ResumeState:
    folder: RunFolder
    info: RunInfo
    settings: Settings | None
    """A job that was killed in its first moment has not written them."""
    state: Checkpoint | None
    history: History
    """Up to that checkpoint."""

    @classmethod
    def find(cls, out: RunFolder) -> "ResumeState | None":
        """Find the state of the run in `out`, or of the one that was being made to replace it."""
        folder = out
        if out.next.has_run():
            # An extension that got no further than the run itself has nothing to add to it.
            is_empty = (
                out.has_run()
                and out.info().key == out.next.info().key
                and not CheckpointSeries(out.next.checkpoints).steps()
            )
            folder = out if is_empty else out.next
        if not folder.has_run():
            return None
        info = folder.info()
        state = CheckpointSeries(folder.checkpoints).latest()
        if state is None and folder.best_checkpoint.exists():
            raise BadInput(
                f"{folder.checkpoints} has weights but no step to continue from. Restore one, or start again with "
                "--overwrite."
            )
        settings = folder.settings() if state or folder.config.exists() else None
        if state is not None and settings is not None:
            check_origin(state, folder.checkpoints, info.key, settings)
        epochs = state.facts["epochs"] if state else 0
        history = History(points=[point for point in folder.history().points if point[1] <= epochs])
        return cls(folder, info, settings, state, history)

    def check_shards(self, shards: Shards) -> None:
        if shards.manifest.fingerprint != self.info.fingerprint:
            raise BadInput(
                f"The run was trained on other shards ({self.info.fingerprint}) than {shards.folder} "
                f"({shards.manifest.fingerprint}). Resume it on its own, or choose another --out."
            )

    def check_settings(self, settings: Settings) -> None:
        before = dotted.flatten(self.settings or settings)
        for key, value in dotted.flatten(settings).items():
            if value != before[key] and (key in _MAY_NOT or not key.startswith(_MAY_CHANGE)):
                raise BadInput(
                    f"The run has {key}={before[key]}, not {value}. Leave that out, or choose another --out."
                )
        done = self.state.facts["epochs"] if self.state else 0
        if settings.train.epochs < done:
            raise BadInput(f"The run has had {done} epochs already. Raise train.epochs={settings.train.epochs}.")
