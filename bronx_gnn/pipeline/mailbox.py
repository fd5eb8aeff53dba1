"""A folder through which a launcher gives its workers their job and learns how it ended.

torchrun alone would turn every failure into exit code 1 and a traceback.
"""

import json
import pickle
import signal
import traceback
from dataclasses import dataclass
from pathlib import Path

from bronx_gnn.errors import BadInput, Interrupted, JobFailed, Outage, PeerLost
from bronx_gnn.pipeline.jobs import Job, Metrics
from bronx_gnn.storage import files

_KINDS = (Outage, BadInput, PeerLost, JobFailed, Interrupted)
"""The narrower ones first."""


@dataclass(frozen=True)
class Mailbox:
    folder: Path

    def post_job(self, job: Job) -> None:
        """Post the job as a pickle, since it may hold data frames. The folder is the launcher's own, and private."""
        files.write(self.folder / "job", pickle.dumps(job))

    def job(self) -> Job:
        return pickle.loads((self.folder / "job").read_bytes())

    def post_metrics(self, metrics: Metrics) -> None:
        files.write(self.folder / "metrics.json", json.dumps(metrics))

    def metrics(self) -> Metrics:
        return json.loads((self.folder / "metrics.json").read_bytes())

    def post_failure(self, rank: int, error: BaseException) -> None:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), None)
        text = str(error) if kind else f"Worker {rank} failed.\n{''.join(traceback.format_exception(error))}"
        files.write(self.folder / f"{kind.__name__ if kind else 'crash'}-{rank}", text)

    def farewell(self) -> str:
        """What the workers said as a signal stopped them."""
        return next(filter(None, self._notes("Interrupted")), "")

    def cause(self, exit_codes: dict[int, int]) -> BaseException:
        """The first failure. Once one worker has gone, the others fail for want of it."""
        for kind, name in ((BadInput, "BadInput"), (Outage, "Outage"), (JobFailed, "JobFailed"), (JobFailed, "crash")):
            for note in self._notes(name):
                return kind(note)
        # torchrun itself sends SIGTERM to those that are left.
        for rank, code in exit_codes.items():
            if code < 0 and (code != -signal.SIGTERM or not self._notes("*")):
                hint = ", perhaps for want of memory" if code == -signal.SIGKILL else ""
                return JobFailed(f"Worker {rank} was ended by {signal.Signals(-code).name}{hint}.")
        if not self.farewell():
            for note in self._notes("PeerLost"):
                return JobFailed(note)
        if self._notes("Interrupted"):
            return Interrupted(signal.SIGTERM, self.farewell())
        return JobFailed(f"Workers ended with these exit codes: {exit_codes}.")

    def _notes(self, kind: str) -> list[str]:
        """The earliest first."""
        notes = sorted(self.folder.glob(f"{kind}-[0-9]*"), key=lambda path: path.stat().st_mtime_ns)
        return [note.read_text(encoding="utf-8") for note in notes if note.is_file()]
