"""Running a job: here, under the torchrun that started us, or under one that we start.

torchrun alone would turn every failure into exit code 1 and a traceback. So the workers that we start get their job
from a private folder, and leave there their metrics or a note on how they failed.
"""

import json
import logging
import os
import pickle
import signal
import socket
import sys
import tempfile
import traceback
from pathlib import Path

from bronx_gnn import console, machine, signals
from bronx_gnn.distributed.ranks import one_of_many, under_torchrun
from bronx_gnn.errors import BadInput, Interrupted, JobFailed, Outage, PeerLost
from bronx_gnn.pipeline.jobs import Job, Metrics
from bronx_gnn.pipeline.worker import work
from bronx_gnn.storage import files

ON_ONE_MACHINE = ("--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
"""torchrun's arguments for a rendezvous on a free port of loopback."""
_FAILURES = (Outage, BadInput, PeerLost, JobFailed, Interrupted)
"""The narrower ones first."""


def launch(job: Job) -> Metrics:
    if under_torchrun() and job.resources.workers > 1:
        raise BadInput("torchrun has started the workers already. Leave out --workers, and use its --nproc-per-node.")
    if under_torchrun() or (job.resources.workers == 1 and not one_of_many()):
        return work(job, lambda error: console.say(f"Error: {error}"))
    with tempfile.TemporaryDirectory(prefix="bronx-") as folder, signals.stopping_at_once(), machine.own_environment():
        return _with_torchrun(job, Path(folder))


def _with_torchrun(job: Job, mailbox: Path) -> Metrics:
    with machine.importing():
        from torch.distributed import DistError
        from torch.distributed import run as torchrun
        from torch.distributed.elastic.multiprocessing.api import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        from torch.distributed.elastic.rendezvous import RendezvousError

        from bronx_gnn.distributed.devices import choose_device

    device = choose_device(job.resources.device, 0, job.resources.workers)
    threads = job.resources.threads or machine.threads_for_each(job.resources.workers)
    resources = job.resources.model_copy(update={"own_process": True, "threads": threads, "device": device.type})
    # A pickle, since a job may hold data frames.
    files.write(mailbox / "job", pickle.dumps(job.model_copy(update={"resources": resources})))
    for name in ("torch.distributed.run", "torch.distributed.elastic", "torch.distributed.launcher"):
        for logger in [known for known in logging.root.manager.loggerDict if known.startswith(name)]:
            logging.getLogger(logger).setLevel(logging.CRITICAL)
    # `-m` would put the current folder on the path, where a user's `random.py` would shadow Python's.
    os.environ["PYTHONSAFEPATH"] = "1"
    arguments = [f"--nproc-per-node={job.resources.workers}", f"--log-dir={mailbox / 'logs'}"]
    if not one_of_many():  # Otherwise torchrun reads the rendezvous from its PET_* variables.
        arguments += ON_ONE_MACHINE
        # The workers talk over loopback, whether or not the host's own name resolves.
        for loopback in (name for _, name in socket.if_nameindex() if name in ("lo", "lo0")):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    try:
        torchrun.run(torchrun.parse_args([*arguments, "--module", __name__, str(mailbox)]))
    except SignalException as stop:
        raise Interrupted(stop.sigval, _farewell(mailbox)) from None
    except ChildFailedError as failed:
        raise _first_failure(mailbox, {rank: failure.exitcode for rank, failure in failed.failures.items()}) from None
    except (DistError, RendezvousError) as error:
        raise JobFailed(f"The machines could not meet: {str(error).partition(chr(10))[0]}") from None
    return json.loads((mailbox / "metrics.json").read_bytes())


def _first_failure(mailbox: Path, exit_codes: dict[int, int]) -> BaseException:
    """Find the failure to report. Once one worker has gone, the others fail for want of it."""
    for kind, name in ((BadInput, "BadInput"), (Outage, "Outage"), (JobFailed, "JobFailed"), (JobFailed, "crash")):
        for note in _notes(mailbox, name):
            return kind(note)
    # torchrun itself sends SIGTERM to those that are left.
    for rank, code in exit_codes.items():
        if code < 0 and (code != -signal.SIGTERM or not _notes(mailbox, "*")):
            hint = ", perhaps for want of memory" if code == -signal.SIGKILL else ""
            return JobFailed(f"Worker {rank} was ended by {signal.Signals(-code).name}{hint}.")
    if not _farewell(mailbox):
        for note in _notes(mailbox, "PeerLost"):
            return JobFailed(note)
    if _notes(mailbox, "Interrupted"):
        return Interrupted(signal.SIGTERM, _farewell(mailbox))
    return JobFailed(f"Workers ended with these exit codes: {exit_codes}.")


def _farewell(mailbox: Path) -> str:
    """Give what the workers said as a signal stopped them."""
    return next(filter(None, _notes(mailbox, "Interrupted")), "")


def _notes(mailbox: Path, kind: str) -> list[str]:
    """Read the workers' notes on one kind of failure, the earliest first."""
    notes = sorted(mailbox.glob(f"{kind}-[0-9]*"), key=lambda path: path.stat().st_mtime_ns)
    return [note.read_text(encoding="utf-8") for note in notes if note.is_file()]


def _work_as_a_child(mailbox: Path, rank: int) -> int:
    """Do the job in the mailbox, as a worker of our torchrun, and give the exit code."""

    def report(error: BaseException) -> None:
        kind = next((kind for kind in _FAILURES if isinstance(error, kind)), None)
        text = str(error) if kind else f"Worker {rank} failed.\n{''.join(traceback.format_exception(error))}"
        files.write(mailbox / f"{kind.__name__ if kind else 'crash'}-{rank}", text)

    try:
        metrics = work(pickle.loads((mailbox / "job").read_bytes()), report)
        files.write(mailbox / "metrics.json", json.dumps(metrics))
    except (Exception, Interrupted) as error:
        report(error)
        return 1
    return 0


if __name__ == "__main__":
    machine.exit_at_once(_work_as_a_child(Path(sys.argv[1]), int(os.environ["RANK"])))
