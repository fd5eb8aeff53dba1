"""How a worker starts, in this process or as a child of our torchrun."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path

from bronx_gnn import machine
from bronx_gnn.distributed.ranks import under_torchrun
from bronx_gnn.errors import Interrupted, JobFailed
from bronx_gnn.pipeline.jobs import Job, Metrics, RunJob, TrainJob
from bronx_gnn.pipeline.mailbox import Mailbox


def work(job: Job, report: Callable[[JobFailed], None]) -> Metrics:
    with machine.importing():  # Late, so that `bronx --help` does not wait for torch.
        from bronx_gnn.pipeline import worker

        worker.stage_of(job)
        if under_torchrun() and isinstance(job, TrainJob | RunJob):
            import torch._dynamo  # noqa: F401 (DDP would import it later, and more slowly)
    return worker.work(job, report)


def main(mailbox: Mailbox) -> int:
    """The other end of `launch`."""
    report = functools.partial(mailbox.post_failure, int(os.environ["RANK"]))
    try:
        mailbox.post_metrics(work(mailbox.job(), report))
    except (Exception, Interrupted) as error:
        report(error)
        return 1
    return 0


if __name__ == "__main__":
    machine.exit_at_once(main(Mailbox(Path(sys.argv[1]))))
