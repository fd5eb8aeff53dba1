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
    """torchrun opens its store before it starts a worker, so a store that does not answer has gone.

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


class Watchdog:
    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: float,
        is_leaving: threading.Event,
        give_up: Callable[[JobFailed], None],
    ) -> None:
        """`store` is a connection of its own. `give_up` is called in another thread, and must end the process.

        That is not done once `is_leaving` is set, by a worker that is on its way out of a failure.
        """
        self._store = store
        self._rank = rank
        self._timeout = timeout
        self._is_leaving = is_leaving
        self._give_up = give_up
        self._keys = [f"bronx/alive/{each}" for each in range(size)]
        self._period = min(1.0, timeout / 5)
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
            self._own_failure = f"Worker {self._rank} has failed ({first_line or type(error).__name__})"
            raise
        finally:
            self._stopped.set()
            counting.join(2 * self._period)

    def _refuse_to_replace(self) -> None:
        """The others still wait on the process before this one, and would take this one's counting for its."""
        if self._store.add(f"bronx/starts/{self._rank}", 1) > 1:
            cause = f"Worker {self._rank} has died and been replaced"
            self._store.compare_set(_FAILURE, "", cause)
            raise PeerLost(f"{cause}, so all must start again. Training continues with --resume.")

    def _count(self) -> None:
        last: dict[int, tuple[bytes, float]] = {}
        failed_at = None
        try:
            for key in self._keys:
                self._store.compare_set(key, "", _STARTING.decode())
            while True:
                self._store.set(self._keys[self._rank], str(time.monotonic_ns()))
                values = self._store.multi_get(self._keys)
                now = time.monotonic()
                self._answered = now
                if failed_at is None and self._store.check([_FAILURE]):
                    failed_at = now
                if failed_at is not None and now - failed_at >= min(self._timeout / 4, _MOST_SECONDS_OF_GRACE):
                    self._lose(self._store.get(_FAILURE).decode(), PeerLost)
                for rank, value in enumerate(values):
                    limit = _SECONDS_TO_START if value == _STARTING else self._timeout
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
            self._store.compare_set(_FAILURE, "", self._own_failure)
        self._store.set(self._keys[self._rank], _DONE.decode())

    def _await_store(self) -> None:
        silent = 0.0
        seen = self._answered
        while not self._stopped.wait(self._period):
            # Counted in turns and not by the clock, so that a job which was suspended as a whole can go on.
            silent = silent + self._period if seen == self._answered else 0.0
            seen = self._answered
            if silent > self._timeout:
                self._lose(f"The first machine has been silent for {self._timeout:g} s: it is frozen or cut off")

    def _lose(self, cause: str, kind: type[JobFailed] = JobFailed) -> None:
        if not (self._stopped.is_set() or self._is_leaving.is_set()):
            self._give_up(kind(f"{cause}. Training continues with --resume."))
