"""The checkpoints from which a run can continue."""

import re
from dataclasses import dataclass

from bronx_gnn import console
from bronx_gnn.errors import BadInput
from bronx_gnn.runs import checkpoint
from bronx_gnn.runs.checkpoint import Checkpoint
from bronx_gnn.storage import files
from bronx_gnn.storage.location import Location

_KEPT = 2
"""One to spare, should the newest turn out damaged."""


@dataclass(frozen=True)
class CheckpointSeries:
    folder: Location

    def add(self, step: int, state: Checkpoint) -> None:
        checkpoint.save(self._path(step), state)
        steps = self.steps()
        kept = [each for each in steps if each <= step][:_KEPT]  # Any later one was passed over as damaged.
        for each in set(steps) - set(kept):
            files.remove(self._path(each))

    def discard(self, step: int) -> None:
        """Remove a checkpoint. With the only one go the best weights, which are then the same."""
        if self.steps() == [step]:
            files.remove(self.folder / "best.safetensors")
        files.remove(self._path(step))

    def latest(self) -> Checkpoint | None:
        """Load the newest checkpoint that is not damaged."""
        steps = self.steps()
        for step in steps:
            try:
                return checkpoint.load(self._path(step))
            except checkpoint.Damaged as damage:
                console.warn(f"{damage.finding} It is passed over.")
        if steps:
            raise BadInput(
                f"Every checkpoint in {self.folder} is damaged. Restore one, or start again with --overwrite."
            )
        return None

    def steps(self) -> list[int]:
        """List the steps that have a checkpoint, the newest first."""
        found = (re.fullmatch(r"step-(\d{9,})\.safetensors", entry.name) for entry in files.entries(self.folder))
        return sorted((int(match[1]) for match in found if match), reverse=True)

    def _path(self, step: int) -> Location:
        return self.folder / f"step-{step:09d}.safetensors"
