"""What each worker does with a job."""

import importlib
from collections.abc import Callable

from bronx_gnn import machine, signals
from bronx_gnn.distributed.ranks import local_workers, under_torchrun
from bronx_gnn.errors import JobFailed
from bronx_gnn.pipeline.jobs import Job, Metrics, RunJob, TrainJob
from bronx_gnn.storage import scratch
from bronx_gnn.version import __version__

_STAGES = {
    "partition": ("partition", "run_partitioning"),
    "run": ("run", "run_together"),
    "train": ("train", "run_training"),
    "predict": ("predict", "run_prediction"),
    "suggest": ("predict", "run_suggestion"),
    "eval": ("assessment", "run_evaluation"),
    "explain": ("explain", "run_explanation"),
}


@signals.stopping_at_once()
def work(job: Job, report: Callable[[JobFailed], None]) -> Metrics:
    """Do this worker's share of a job. `report` gets a failure that cannot be raised, just before the process ends."""
    # Late, so that `bronx --help` does not wait for torch. Only the job's own stage is imported, since a small
    # prediction's time is mostly that of the imports.
    with machine.importing():
        from bronx_gnn.distributed import world

        module, function = _STAGES[job.kind]
        stage = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        if under_torchrun() and isinstance(job, TrainJob | RunJob):
            import torch._dynamo  # noqa: F401 (DDP would import it later, and more slowly)
    resources = job.resources
    machine.use_threads(resources.threads, local_workers())
    if resources.own_process:
        machine.keep_freed_memory()
    joining = world.join(resources.device, resources.peer_timeout, report)
    with scratch.using(resources.scratch), joining as joined:
        joined.agree(
            {"the version of bronx-gnn": __version__, "the command": job.kind, "the device": joined.device.type}
        )
        return stage(job, joined)
