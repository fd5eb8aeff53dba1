"""A process that talks to MLflow for a job. It gets an `Identity` and then each `RunUpdate`, as lines of JSON.

Being a process, it costs training neither MLflow's import nor its waits, and it outlives a job that is killed.
"""

import contextlib
import gc
import signal
import subprocess
import sys
import threading
from queue import SimpleQueue

from pydantic import ValidationError

from bronx_gnn import console, machine
from bronx_gnn.errors import BadInput
from bronx_gnn.tracking.mirror import Identity, Mirror, RunUpdate

_SECONDS_BETWEEN_PUSHES = 3.0
_SECONDS_TO_FINISH = 60


class Tracker:
    """The job's end of the pipe to that process."""

    def __init__(self, identity: Identity) -> None:
        # A session of its own, so that Ctrl-C and a kill of the job's group leave it to say so.
        self._sender = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.send(identity)

    def close(self) -> bool:
        """Wait for the process to end, and say whether MLflow now has everything."""
        try:
            self._sender.communicate(timeout=_SECONDS_TO_FINISH)
        except (subprocess.TimeoutExpired, BrokenPipeError):
            self._sender.kill()
        return self._sender.wait() == 0

    def send(self, message: Identity | RunUpdate) -> None:
        assert self._sender.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `close` reports it.
            self._sender.stdin.write(message.model_dump_json().encode() + b"\n")
            self._sender.stdin.flush()


def _forward() -> int:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler may signal every process. This one ends with its job.
    gc.set_threshold(100_000)  # At its usual pace, the collector takes a third of the time of MLflow's import.
    mirror = Mirror(Identity.model_validate_json(sys.stdin.buffer.readline()))
    inbox: SimpleQueue[RunUpdate] = SimpleQueue()
    closed = threading.Event()
    failing = False
    threading.Thread(target=_receive, args=(inbox, closed), daemon=True).start()
    while True:
        last = closed.is_set()
        while not inbox.empty():
            mirror.add(inbox.get())
        try:
            mirror.mark_killed() if last and mirror.status is None else mirror.push()
            if last:
                return 0
            failing = False
        except BadInput as error:
            if not failing:
                console.warn(f"{error}\nThe metrics are kept in the run folder, and sent when it answers.")
            if last:
                return 1
            failing = True
        closed.wait(_SECONDS_BETWEEN_PUSHES)


def _receive(inbox: SimpleQueue[RunUpdate], closed: threading.Event) -> None:
    """Read updates without a pause, so that the pipe never fills and stalls the job."""
    with contextlib.suppress(ValidationError):  # The last line of a job that was killed may be cut short.
        for line in sys.stdin.buffer:
            inbox.put(RunUpdate.model_validate_json(line))
    closed.set()


if __name__ == "__main__":
    machine.exit_at_once(_forward())
