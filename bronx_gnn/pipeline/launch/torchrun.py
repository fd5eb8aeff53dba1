"""Running a job: here, under the torchrun that started us, or under one that we start."""

import logging
import os
import socket
import tempfile
from pathlib import Path

from bronx_gnn import console, machine, signals
from bronx_gnn.distributed.ranks import one_of_many, under_torchrun
from bronx_gnn.errors import BadInput, Interrupted, JobFailed
from bronx_gnn.pipeline.jobs import Job, Metrics
from bronx_gnn.pipeline.launch.child import work
from bronx_gnn.pipeline.mailbox import Mailbox

ON_ONE_MACHINE = ("--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
"""torchrun's arguments for a rendezvous on a free port of loopback."""


def launch(job: Job) -> Metrics:
    if under_torchrun() and job.resources.workers > 1:
        raise BadInput("torchrun has started the workers already. Leave out --workers, and use its --nproc-per-node.")
    if under_torchrun() or (job.resources.workers == 1 and not one_of_many()):
        return work(job, lambda error: console.say(f"Error: {error}"))
    with tempfile.TemporaryDirectory(prefix="bronx-") as folder, signals.stopping_at_once(), machine.own_environment():
        return _with_torchrun(job, Mailbox(Path(folder)))


def _with_torchrun(job: Job, mailbox: Mailbox) -> Metrics:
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
    mailbox.post_job(job.model_copy(update={"resources": resources}))
    for name in ("torch.distributed.run", "torch.distributed.elastic", "torch.distributed.launcher"):
        for logger in [known for known in logging.root.manager.loggerDict if known.startswith(name)]:
            logging.getLogger(logger).setLevel(logging.CRITICAL)
    # `-m` would put the current folder on the path, where a user's `random.py` would shadow Python's.
    os.environ["PYTHONSAFEPATH"] = "1"
    arguments = [f"--nproc-per-node={job.resources.workers}", f"--log-dir={mailbox.folder / 'logs'}"]
    if not one_of_many():  # Otherwise torchrun reads the rendezvous from its PET_* variables.
        arguments += ON_ONE_MACHINE
        # The workers talk over loopback, whether or not the host's own name resolves.
        for loopback in (name for _, name in socket.if_nameindex() if name in ("lo", "lo0")):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    try:
        torchrun.run(
            torchrun.parse_args([*arguments, "--module", "bronx_gnn.pipeline.launch.child", str(mailbox.folder)])
        )
    except SignalException as stop:
        raise Interrupted(stop.sigval, mailbox.farewell()) from None
    except ChildFailedError as failed:
        raise mailbox.cause({rank: failure.exitcode for rank, failure in failed.failures.items()}) from None
    except (DistError, RendezvousError) as error:
        raise JobFailed(f"The machines could not meet: {str(error).partition(chr(10))[0]}") from None
    return mailbox.metrics()
