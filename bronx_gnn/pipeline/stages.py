"""The stages, strung together as the commands need them."""

import itertools
import os
import time
from pathlib import Path
from typing import Any

from bronx_gnn import console
from bronx_gnn.config import resolve
from bronx_gnn.config.resolve import Choices
from bronx_gnn.datasets import sources
from bronx_gnn.errors import BadInput
from bronx_gnn.model.kinds import model_class
from bronx_gnn.partition import report
from bronx_gnn.partition.manifest import SHARDS
from bronx_gnn.partition.shards import Shards
from bronx_gnn.partition.statistics import describe_labels
from bronx_gnn.pipeline import classes, machine, planning, sizing
from bronx_gnn.pipeline.jobs import Metrics, TrainJob
from bronx_gnn.pipeline.launch import launch, one_of_many
from bronx_gnn.pipeline.partitioning import Inputs, Source, is_shards
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.storage import files
from bronx_gnn.storage.layout import check_writable
from bronx_gnn.storage.lease import Lease
from bronx_gnn.storage.location import Location, locate
from bronx_gnn.world import choose_device


def whole_job(choices: Choices, out: str | os.PathLike[str] | None, *, resume: bool, **options: Any) -> TrainJob:
    """The job for `run`, which keeps its shards in the run folder."""
    if resume and out is None:
        raise BadInput("--resume needs --out, the run to continue.")
    folder = _default_out(choices) if out is None else locate(out)
    return TrainJob(shards=RunFolder(folder).own_shards, out=folder, choices=choices, resume=resume, **options)


def _default_out(choices: Choices) -> Path:
    source = choices.given.get("tables.nodes") or choices.source
    stem = f"{Path(locate(source).resolve().name).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def partition(choices: Choices, inputs: Inputs, out: Location, *, overwrite: bool) -> Shards:
    _refuse_many("partition")
    check_writable(out)
    with Lease(out).held():
        SHARDS.check_free(out, overwrite=overwrite)
        return Source.find(choices, inputs).load(out).partition(out)


def estimate(choices: Choices, inputs: Inputs, out: Location) -> str:
    """What partitioning, and then training, would need. Nothing is written."""
    source = Source.find(choices, inputs)
    size = source.size or source.graph().size
    settings, method = source.plan(size)
    lines = [
        f"graph         {source.name}: {size.nodes:,} nodes, at most {size.edges:,} directed edges",
        f"plan          {console.count(int(settings.partition.parts), 'part')} ({method}), {settings.halo.mode} halos",
        f"partitioning  about {console.size(sizing.partition_memory(size, method))} of memory "
        f"({console.size(machine.available_memory())} available)",
        f"shards        about {console.size(sizing.partition_disk(size, settings))} of disk "
        f"({console.size(files.free_bytes(out))} free)",
        "",
        "memory for each worker:  workers   training   final evaluation",
    ]
    for workers in (count for count in (1, 2, 8, 32, 128) if count <= int(settings.partition.parts)):
        training, evaluation = map(console.size, sizing.worker_memory(size, settings, workers))
        lines.append(f"{workers:32} {training:>10} {evaluation:>18}")
    return "\n".join(lines)


def run(job: TrainJob, inputs: Inputs) -> Metrics:
    """Train on SOURCE if it is shards. Otherwise cut it into `job.shards` first, unless a resumed job has done so."""
    _refuse_many("run")
    choices = job.choices
    if is_shards(choices.source) and inputs.assignment is None:
        job = job.model_copy(update={"shards": locate(choices.source)})
    elif job.resume and (RunFolder(job.out).has_run() or SHARDS.holds(job.shards)):
        job = job.model_copy(update={"shards": _shards_made_before(job)})
    else:
        _cut_for(job, inputs)
        machine.release_freed_memory()
    return launch(job.model_copy(update={"choices": choices.without_source()}))


def _shards_made_before(job: TrainJob) -> Location:
    folder = RunFolder(job.out)
    shards = Shards.open(folder.shards_of(folder.info()) if folder.has_run() else job.shards)
    given = job.choices.given
    for key in (key for key in resolve.PATHS if given.get(key)):
        if sources.absolute(given[key]) != (made_from := shards.manifest.settings.get(key)):
            raise BadInput(f"{job.out} is a run on {made_from}, not on {given[key]}. Choose another --out.")
    return shards.folder


def _cut_for(job: TrainJob, inputs: Inputs) -> None:
    check_writable(job.out)
    with Lease(job.out).held():
        RunFolder(job.out).check_free(overwrite=job.overwrite)
        SHARDS.check_free(job.shards, overwrite=job.overwrite or job.resume)
        loaded, workers = Source.find(job.choices, inputs).load(job.out), job.resources.workers
        model_class(loaded.settings.model.kind, may_import=job.may_import)
        classes.choose(describe_labels(loaded.graph), loaded.settings)
        device = choose_device(job.resources.device, 0, workers)
        planning.check_training(loaded.graph.size, len(loaded.graph.classes), loaded.settings, device, workers, workers)
        console.say(report.describe(loaded.partition(job.shards).manifest, each_part=False))


def _refuse_many(command: str) -> None:
    if one_of_many():
        raise BadInput(f"`{command}` cuts the graph in one process. Run `bronx partition`, then `train` on them all.")
