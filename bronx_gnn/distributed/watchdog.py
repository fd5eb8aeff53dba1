"""Noticing that a worker has failed, frozen, been cut off or been replaced.

A blocked NCCL call notices none of these. A timeout on the exchanges could not tell a dead peer from one that is
compiling or downloading, and would not say which. So each worker counts up a number in the rendezvous store, from a
thread, and watches the others'.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch.distributed as dist

from bronx_gnn.errors import JobFailed, PeerLost

_STARTING = b"starting"
_DONE = b"done"
_FAILURE = "bronx/failure"
"""The key of the first failure of any worker."""
_SECONDS_TO_START = 600
"""Importing torch from a cold shared volume can take minutes."""
_MOST_SECONDS_OF_GRACE = 10.0
"""Workers that share a failure do not raise it at the same instant."""


def require_launcher(timeout: float) -> None:
    """Fail if torchrun's store does not answer. It is opened before any worker starts, so it has then gone.

    torch would try it for half an hour, and meanwhile join the next job that listens on that port.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":  # Then worker 0 opens it, and may be slow to start.
        return
    host = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    try:
        socket.create_connection((host, port), timeout).close()
    except (ConnectionRefusedError, TimeoutError):
        cause = f"The first machine's launcher does not answer at {host}:{port}"
        raise JobFailed(f"{cause}: it has ended or is cut off.") from None
    except OSError:
        return  # A new pod's name may not resolve yet, and torch waits for it.


@dataclass
class Watchdog:
    store: dist.Store
    """A connection of its own."""
    rank: int
    size: int
    timeout: float
    is_leaving: threading.Event
    """Set by a worker that is on its way out of a failure. `give_up` is then not called."""
    give_up: Callable[[JobFailed], None]
    """Called in another thread. It must end the process."""

    def __post_init__(self) -> None:
        self._keys = [f"bronx/alive/{each}" for each in range(self.size)]
        self._period = min(1.0, self.timeout / 5)
        self._stopped = threading.Event()
        self._answered = time.monotonic()
        self._own_failure = ""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._refuse_to_replace()
        # Two threads, because a call to a store that has been cut off never returns.
        counting, waiting = (threading.Thread(target=task, daemon=True) for task in (self._count, self._await_store))
        counting.start()
        waiting.start()
        try:
            yield
        except BaseException as error:
            first_line = str(error).strip().partition("\n")[0][:300]
            self._own_failure = f"Worker {self.rank} has failed ({first_line or type(error).__name__})"
            raise
        finally:
            self._stopped.set()
            counting.join(2 * self._period)

    def _refuse_to_replace(self) -> None:
        """Fail if this rank has started before. The others would take this process for the one that they wait on."""
        if self.store.add(f"bronx/starts/{self.rank}", 1) > 1:
            cause = f"Worker {self.rank} has died and been replaced"
            self.store.compare_set(_FAILURE, "", cause)
            raise PeerLost(f"{cause}, so all must start again. Training continues with --resume.")

    def _count(self) -> None:
        last: dict[int, tuple[bytes, float]] = {}
        failed_at = None
        try:
            for key in self._keys:
                self.store.compare_set(key, "", _STARTING.decode())
            while True:
                self.store.set(self._keys[self.rank], str(time.monotonic_ns()))
                values = self.store.multi_get(self._keys)
                now = time.monotonic()
                self._answered = now
                if failed_at is None and self.store.check([_FAILURE]):
                    failed_at = now
                if failed_at is not None and now - failed_at >= min(self.timeout / 4, _MOST_SECONDS_OF_GRACE):
                    self._lose(self.store.get(_FAILURE).decode(), PeerLost)
                for rank, value in enumerate(values):
                    limit = _SECONDS_TO_START if value == _STARTING else self.timeout
                    if rank not in last or last[rank][0] != value or value == _DONE:
                        last[rank] = (value, now)
                    elif now - last[rank][1] > limit:
                        self._lose(f"Worker {rank} has been silent for {limit:g} s: it is frozen or cut off")
                if self._stopped.wait(self._period):
                    self._say_farewell()
                    return
        except dist.DistError:
            self._lose("The rendezvous store has gone, and with it the first machine's launcher")

    def _say_farewell(self) -> None:
        if self._own_failure:
            self.store.compare_set(_FAILURE, "", self._own_failure)
        self.store.set(self._keys[self.rank], _DONE.decode())

    def _await_store(self) -> None:
        silent = 0.0
        seen = self._answered
        while not self._stopped.wait(self._period):
            # Counted in turns and not by the clock, so that a job which was suspended as a whole can go on.
            silent = silent + self._period if seen == self._answered else 0.0
            seen = self._answered
            if silent > self.timeout:
                self._lose(f"The first machine has been silent for {self.timeout:g} s: it is frozen or cut off")

    def _lose(self, cause: str, kind: type[JobFailed] = JobFailed) -> None:
        if not (self._stopped.is_set() or self.is_leaving.is_set()):
            self.give_up(kind(f"{cause}. Training continues with --resume."))
