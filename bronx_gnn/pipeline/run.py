"""`bronx run`: partitioning and then training, in one run folder."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from bronx_gnn import console, machine
from bronx_gnn.config.named_files import named_files
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.datasets import sources
from bronx_gnn.distributed import replacement
from bronx_gnn.distributed.devices import choose_device
from bronx_gnn.distributed.lease import Lease
from bronx_gnn.distributed.ranks import local_workers, one_of_many
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput
from bronx_gnn.kernels.backends import resolve_backend
from bronx_gnn.model.kinds import model_class
from bronx_gnn.partition import report
from bronx_gnn.partition.manifest import SHARDS
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline.claims import claim_run_folder
from bronx_gnn.pipeline.jobs import Metrics, RunJob, TrainJob
from bronx_gnn.pipeline.launch.torchrun import launch
from bronx_gnn.pipeline.partition import check_made_from, cut
from bronx_gnn.pipeline.plan.checks import check_training, schema_for_run
from bronx_gnn.pipeline.source import Inputs, Plan, files_read, is_shards
from bronx_gnn.pipeline.train import run_training
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.storage import scratch
from bronx_gnn.storage.layout import check_spares_inputs
from bronx_gnn.storage.location import Downloads, Location, locate


def whole_job(
    choices: SettingsSources, out: str | os.PathLike[str] | None, *, resume: bool, **options: Any
) -> TrainJob:
    """The job for `run`, which keeps its shards in the run folder."""
    if resume and out is None:
        raise BadInput("--resume needs --out, the run to continue.")
    folder = _default_out(choices) if out is None else locate(out)
    shards = RunFolder(folder).own_shards
    return TrainJob(shards=shards, out=folder, is_out_given=out is not None, choices=choices, resume=resume, **options)


def _default_out(choices: SettingsSources) -> Path:
    source = sources.name_of(choices.given, Downloads()) if choices.given.get("tables.database") else choices.source
    tables = [choices.given.get(f"tables.{role}") for role in ("examples", "nodes", "edges")]
    source = next((file for table in tables for _, file in named_files(table)), source)
    stem = f"{Path(locate(source).resolve().name).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    return next(Path("runs", name) for name in names if not Path("runs", name).exists())


def run(job: TrainJob, inputs: Inputs) -> Metrics:
    """Partition and train. On one machine, one process partitions and then starts the workers."""
    if one_of_many():
        in_memory = dict(inputs.in_memory)
        return launch(RunJob(training=job, assignment=inputs.assignment, in_memory=in_memory, resources=job.resources))
    with scratch.using(job.resources.scratch):
        return _cut_and_train(job, inputs, World(), launch)


def run_together(job: RunJob, world: World) -> Metrics:
    """Partition and then train on the same workers, as a job on several machines does."""
    training = job.training.model_copy(update={"resources": job.resources})
    inputs = Inputs(job.assignment, in_memory=job.in_memory)
    return _cut_and_train(training, inputs, world, partial(run_training, world=world))


def _cut_and_train(job: TrainJob, inputs: Inputs, world: World, train: Callable[[TrainJob], Metrics]) -> Metrics:
    """Train on SOURCE if it is shards. Otherwise cut it into the run folder first, unless a resumed job has done so."""
    choices = job.choices
    inputs = replace(inputs, like=job.init_from, is_trained_on=True)
    lease = Lease(job.out)

    def claim() -> tuple[Location, bool, str]:
        """Claim the folder. Give the shards, whether they are made, and the lease's token."""
        claim_run_folder(job, lease, stack)
        if is_shards(choices.source) and inputs.assignment is None:
            return locate(choices.source), True, lease.token
        made = _shards_made_before(job, inputs) if job.resume else None
        return made or _place_for_shards(job, inputs), made is not None, lease.token

    with contextlib.ExitStack() as stack:
        shards, are_made, token = world.from_leader(claim)
        if not are_made:
            check = partial(_check_and_clear, job, max(world.size, job.resources.workers))
            manifest = cut(choices, inputs, shards, world, job.resources, check)
            if world.leads:
                console.say(report.describe(manifest, each_part=False))
        machine.release_freed_memory()
        changes = {"shards": shards, "choices": choices.without_source(), "lease_token": token}
        return train(job.model_copy(update=changes))


def _shards_made_before(job: TrainJob, inputs: Inputs) -> Location | None:
    """Find the shards of the run to be resumed, and check that SOURCE is still what they were made from."""
    out = RunFolder(job.out)
    replacement.finish(out.own_shards)
    folder = out.next if out.next.has_run() else out
    if not folder.has_run() and not SHARDS.holds(out.own_shards):
        return None
    shards = Shards.open(folder.shards_of(folder.info()) if folder.has_run() else out.own_shards)
    cure = (
        "To train on it as it is now, choose another --out or pass --overwrite. To continue on the graph as it was, "
        "give the run's shards as SOURCE."
    )
    check_made_from(job.choices, inputs, shards.manifest, f"{job.out} is a run on", cure)
    return shards.folder


def _place_for_shards(job: TrainJob, inputs: Inputs) -> Location:
    """Choose a place for new shards, beside any run that is there, which stays whole until this one is."""
    out = RunFolder(job.out)
    out.check_free(overwrite=job.overwrite)
    SHARDS.check_free(out.own_shards, overwrite=job.overwrite or job.resume)
    replaced = [*out.own_files(), *(f"{out.own_shards.name}/{name}" for name in SHARDS.files_in(out.own_shards))]
    check_spares_inputs((out.path / name for name in replaced), files_read(job.choices, inputs))
    return out.next.own_shards if out.has_run() else out.own_shards


def _check_and_clear(job: TrainJob, workers: int, plan: Plan) -> None:
    """Refuse what could not be trained, and only then give up any replacement that was never finished."""
    settings = plan.settings
    contents = plan.contents
    here = max(job.resources.workers, local_workers())
    model_class(settings.model.kind, may_import=job.may_import)
    schema = schema_for_run(contents.name, contents.graph_schema, contents.splits["train"], settings)
    device = choose_device(job.resources.device, 0, here)
    backend = resolve_backend(settings.diffusion.backend, device)
    check_training(plan.size, schema, settings, device, backend, here, workers)
    out = RunFolder(job.out)
    out.abandon_next(keeping=out.next.own_shards if out.has_run() else None)
