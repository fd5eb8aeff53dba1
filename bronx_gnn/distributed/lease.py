"""One job at a time in a folder.

The holder keeps rewriting a small file, and one that has stopped changing may be taken over. A file lock would be
simpler, but S3 has none and many shared volumes grant it to every machine. No clocks are compared.
"""

import contextlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil
from pydantic import BaseModel, ValidationError

from bronx_gnn import console
from bronx_gnn.errors import BadInput, JobFailed
from bronx_gnn.storage import files
from bronx_gnn.storage.files import LEASE_FILE
from bronx_gnn.storage.location import Location

_RENEWAL_SECONDS = 2.0
_EXPIRY_SECONDS = 15.0
_SETTLING_SECONDS = 0.5


class _InUse(BadInput):
    pass


class _Holder(BaseModel):
    token: str
    host: str
    pid: int
    started: float
    renewals: int = 0

    def alive(self) -> bool | None:
        """Whether its process runs, or None where that cannot be told from this machine."""
        if self.host != socket.gethostname():
            return None
        try:
            process = psutil.Process(self.pid)
            return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - self.started) < 2
        except psutil.Error:
            return False


class Lease:
    def __init__(self, folder: Location, *, file: str = "", token: str | None = None) -> None:
        """Lease a folder, or one `file` in it. With `token`, the process that started this one holds the lease."""
        self._folder = folder
        self._subject = folder / file
        self._file = folder / (f"{LEASE_FILE}-{file}" if file else LEASE_FILE)
        self._is_borrowed = token is not None
        self.token = token or uuid.uuid4().hex
        self._watched: str | None = None
        started = psutil.Process().create_time()
        self._us = _Holder(token=self.token, host=socket.gethostname(), pid=os.getpid(), started=started)

    def check_unused(self) -> None:
        """Refuse a folder that a living job holds. For one on another machine, that takes watching."""
        first = self._holder()
        alive = False if first is None else first.alive()
        if first is None or alive is False:
            return
        if alive is None and first.token != self._watched:
            console.say(f"Waiting to see whether the job on {first.host} still uses {self._folder}")
        self._watched = first.token
        deadline = time.monotonic() + _EXPIRY_SECONDS
        while (holder := self._holder()) is not None and holder.alive() is not False:
            if holder != first or (alive and time.monotonic() > deadline):
                raise _InUse(self._in_use(holder))
            if time.monotonic() > deadline:
                return
            time.sleep(_RENEWAL_SECONDS / 4)

    @contextlib.contextmanager
    def held(self, *, waiting: bool = False) -> Iterator[None]:
        """Hold the lease for a block. With `waiting`, another job's lease is waited for and not refused."""
        if self._is_borrowed:
            self.confirm()
            yield
            return
        with files.provisional_folder(self._folder):
            if waiting:
                self._take_when_free()
            else:
                self._take()
            done = threading.Event()
            renewing = threading.Thread(target=self._renew, args=(done,), name="lease", daemon=True)
            renewing.start()
            try:
                yield
            finally:
                done.set()
                renewing.join()
                with contextlib.suppress(OSError, BadInput, JobFailed):
                    self.confirm()
                    files.remove(self._file)

    def _take(self) -> None:
        self.check_unused()
        self._write()
        # Of two jobs that both found it free, the later one's file stands. The other must see that.
        time.sleep(_SETTLING_SECONDS / 10 if isinstance(self._folder, Path) else _SETTLING_SECONDS)
        holder = self._holder()
        if holder is not None and holder.token != self._us.token:
            raise _InUse(self._in_use(holder))

    def _take_when_free(self) -> None:
        while True:
            with contextlib.suppress(_InUse):
                self._take()
                return

    def confirm(self) -> None:
        """Check, before a write, that the lease is still ours. A job that was frozen may have been taken for dead."""
        holder = self._holder()
        if holder is None or holder.token != self._us.token:
            raise JobFailed(f"{self._folder} has been removed, or taken over by another job. This one stops.")

    def _renew(self, done: threading.Event) -> None:
        while not done.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(OSError, BadInput, JobFailed):  # The job's own next write reports them.
                self.confirm()
                self._write()

    def _write(self) -> None:
        self._us.renewals += 1
        files.write(self._file, self._us.model_dump_json())

    def _holder(self) -> _Holder | None:
        try:
            return _Holder.model_validate_json(self._file.read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValidationError):
            return None

    def _in_use(self, holder: _Holder) -> str:
        cure = "Stop that job, or choose another --out."
        return f"{self._subject} is in use by process {holder.pid} on {holder.host}. {cure}"
