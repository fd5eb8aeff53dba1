"""What each worker does with a job."""

import importlib
from collections.abc import Callable
from typing import Any

from bronx_gnn import machine, signals
from bronx_gnn.distributed import world
from bronx_gnn.errors import JobFailed
from bronx_gnn.pipeline.jobs import Job, Metrics
from bronx_gnn.storage import scratch
from bronx_gnn.version import __version__

_STAGES = {
    "partition": ("partition", "run_partitioning"),
    "run": ("cut_and_train", "run_together"),
    "train": ("train", "run_training"),
    "predict": ("predict", "run_prediction"),
    "suggest": ("predict", "run_suggestion"),
    "eval": ("assessment", "run_evaluation"),
    "explain": ("explain", "run_explanation"),
}


def work(job: Job, report: Callable[[JobFailed], None]) -> Metrics:
    """`report` gets a failure that cannot be raised, just before the process ends."""
    resources = job.resources
    machine.use_threads(resources.threads, world.local_workers())
    if resources.own_process:
        machine.keep_freed_memory()
    joining = world.join(resources.device, resources.peer_timeout, report)
    with scratch.using(resources.scratch), signals.stopping_at_once(), joining as joined:
        joined.agree(
            {"the version of bronx-gnn": __version__, "the command": job.kind, "the device": joined.device.type}
        )
        return stage_of(job)(job, joined)


def stage_of(job: Job) -> Callable[[Any, world.World], Metrics]:
    """Import only the stage that the job needs, since a small prediction's time is mostly that of the imports."""
    module, function = _STAGES[job.kind]
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)
