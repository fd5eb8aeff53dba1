"""`bronx run`: partitioning and then training, in one run folder."""

import itertools
import os
import time
from pathlib import Path
from typing import Any

from bronx_gnn.config.named_files import named_files
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.datasets import sources
from bronx_gnn.distributed.ranks import one_of_many
from bronx_gnn.errors import BadInput
from bronx_gnn.pipeline.cut_and_train import cut_and_train
from bronx_gnn.pipeline.jobs import Metrics, RunJob, TrainJob
from bronx_gnn.pipeline.launch.torchrun import launch
from bronx_gnn.pipeline.partition import ALONE
from bronx_gnn.pipeline.source import Inputs
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.storage import scratch
from bronx_gnn.storage.location import Downloads, locate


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
    source = next(
        (
            file
            for role in ("examples", "nodes", "edges")
            for _, file in named_files(choices.given.get(f"tables.{role}"))
        ),
        sources.name_of(choices.given, Downloads()) if choices.given.get("tables.database") else choices.source,
    )
    stem = f"{Path(locate(source).resolve().name).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    return next(Path("runs", name) for name in names if not Path("runs", name).exists())


def run(job: TrainJob, inputs: Inputs) -> Metrics:
    """Partition and train. On one machine, one process partitions and then starts the workers."""
    if one_of_many():
        return launch(
            RunJob(
                training=job, assignment=inputs.assignment, in_memory=dict(inputs.in_memory), resources=job.resources
            )
        )
    with scratch.using(job.resources.scratch):
        return cut_and_train(job, inputs, ALONE, launch)
