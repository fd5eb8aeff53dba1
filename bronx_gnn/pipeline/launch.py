"""Running a job: here, under the torchrun that started us, or under one that we start."""

import json
import logging
import os
import signal
import socket
import tempfile
from pathlib import Path

from bronx_gnn.errors import BadInput, JobFailed
from bronx_gnn.pipeline.jobs import Job, Metrics, Resources


def under_torchrun() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def world_size(resources: Resources) -> int:
    return int(os.environ["WORLD_SIZE"]) if under_torchrun() else resources.workers


def leads() -> bool:
    """Whether this process is the one that speaks for the job."""
    return not under_torchrun() or os.environ.get("RANK", "0") == "0"


def launch(job: Job) -> Metrics:
    if under_torchrun() and job.resources.workers > 1:
        raise BadInput("torchrun has started the workers already. Leave out --workers, and use its --nproc-per-node.")
    if job.resources.workers == 1:
        from bronx_gnn.pipeline.worker import work

        return work(job)
    with tempfile.TemporaryDirectory(prefix="bronx-") as folder:
        return _with_torchrun(job, Path(folder))


def _with_torchrun(job: Job, mailbox: Path) -> Metrics:
    """torchrun turns every failure into exit code 1 and a traceback, so workers leave their outcome in `mailbox`."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    (mailbox / "job.json").write_text(job.model_dump_json(), encoding="utf-8")
    for name in ("torch.distributed.run", "torch.distributed.elastic", "torch.distributed.launcher"):
        for logger in [known for known in logging.root.manager.loggerDict if known.startswith(name)]:
            logging.getLogger(logger).setLevel(logging.CRITICAL)
    # The workers share a machine, so they talk over loopback, whether or not the host's own name resolves.
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    if loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    # `-m` would put the current folder on the path, where a user's `random.py` would shadow Python's.
    os.environ["PYTHONSAFEPATH"] = "1"
    arguments = [
        "--nnodes=1",
        f"--nproc-per-node={job.resources.workers}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        f"--log-dir={mailbox}",
        "--module",
        "bronx_gnn.pipeline.worker",
        str(mailbox),
    ]
    try:
        torchrun.run(torchrun.parse_args(arguments))
    except SignalException:
        raise KeyboardInterrupt from None
    except ChildFailedError as failure:
        rank, first = failure.get_first_failure()
        raise _cause(mailbox, rank, first.exitcode) from None
    return json.loads((mailbox / "metrics.json").read_text())


def _cause(mailbox: Path, rank: int, exit_code: int) -> Exception:
    """Once one worker has gone, the others fail for want of it. Theirs is not the news."""
    for kind, pattern in ((BadInput, "bad-input-*"), (JobFailed, "failed-*")):
        for note in sorted(mailbox.glob(pattern)):
            return kind(note.read_text(encoding="utf-8"))
    if exit_code < 0:
        hint = ", most likely for want of memory" if exit_code == -signal.SIGKILL else ""
        return JobFailed(f"Worker {rank} was ended by {signal.Signals(-exit_code).name}{hint}.")
    for note in sorted(mailbox.glob("crash-*"), key=lambda path: path.stat().st_mtime_ns):
        return JobFailed(f"Worker {note.name.removeprefix('crash-')} failed.\n{note.read_text(encoding='utf-8')}")
    return JobFailed(f"Worker {rank} ended with exit code {exit_code}.")
