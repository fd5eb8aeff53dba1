"""The stages, strung together as the commands need them."""

import itertools
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

from bronx_gnn import console
from bronx_gnn.config.resolve import Choices
from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import BadInput
from bronx_gnn.partition import report
from bronx_gnn.partition.manifest import SHARDS
from bronx_gnn.partition.shards import Shards
from bronx_gnn.pipeline import machine, planning, sizing
from bronx_gnn.pipeline.jobs import Metrics, Resources, TrainJob
from bronx_gnn.pipeline.launch import launch, under_torchrun
from bronx_gnn.pipeline.partitioning import Source, is_shards
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.tracking.options import TrackingOptions


@dataclass(frozen=True)
class Request:
    """What the user asked of `run` or `train`."""

    choices: Choices
    out: Path
    overwrite: bool
    tracking: TrackingOptions | None
    resources: Resources


def default_out(source: str) -> Path:
    stem = f"{Path(source).resolve().stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def partition(choices: Choices, assignment: Path | None, out: Path, *, overwrite: bool) -> Shards:
    _refuse_torchrun("partition")
    SHARDS.check_free(out, overwrite=overwrite)
    return Source.find(choices, assignment).load(out).partition(out)


def estimate(choices: Choices, assignment: Path | None, out: Path) -> str:
    """What partitioning, and then training, would need. Nothing is written."""
    source = Source.find(choices, assignment)
    size = source.size or source.graph().size
    settings, method = source.plan(size)
    lines = [
        f"graph         {source.name}: {size.nodes:,} nodes, at most {size.edges:,} directed edges",
        f"plan          {console.count(int(settings.partition.parts), 'part')} ({method}), {settings.halo.mode} halos",
        f"partitioning  about {console.size(sizing.partition_memory(size, method))} of memory "
        f"({console.size(machine.available_memory())} available)",
        f"shards        about {console.size(sizing.partition_disk(size, settings))} of disk "
        f"({console.size(sizing.free_disk(out))} free)",
        "",
        "memory for each worker:  workers   training   final evaluation",
    ]
    for workers in (count for count in (1, 2, 8, 32, 128) if count <= int(settings.partition.parts)):
        training, evaluation = map(console.size, sizing.worker_memory(size, settings, workers))
        lines.append(f"{workers:32} {training:>10} {evaluation:>18}")
    return "\n".join(lines)


def train(shards: Path, request: Request) -> Metrics:
    manifest = Shards.open(shards).manifest
    settings = planning.settings_for_shards(request.choices, manifest)
    size = sizing.size_of_shards(manifest, settings)
    planning.check_training(size, len(manifest.classes), settings, request.resources)
    if not under_torchrun():  # There the leader looks, since a late rank would find the folder that it has just made.
        RunFolder(request.out).check_free(overwrite=request.overwrite)
    return _launch(shards, settings, request)


def run(assignment: Path | None, request: Request) -> Metrics:
    _refuse_torchrun("run")
    if is_shards(request.choices.source) and assignment is None:
        return train(Path(request.choices.source), replace(request, choices=request.choices.without_source()))
    folder = RunFolder(request.out)
    folder.check_free(overwrite=request.overwrite)
    SHARDS.check_free(folder.own_shards, overwrite=request.overwrite)
    loaded = Source.find(request.choices, assignment).load(request.out)
    settings = loaded.settings
    planning.check_training(loaded.graph.size, len(loaded.graph.classes), settings, request.resources)
    console.say(report.describe(loaded.partition(folder.own_shards).manifest, each_part=False))
    del loaded  # The workers need the memory.
    return _launch(folder.own_shards, settings, request)


def _launch(shards: Path, settings: Settings, request: Request) -> Metrics:
    return launch(
        TrainJob(
            shards=shards,
            out=request.out,
            settings=settings,
            overwrite=request.overwrite,
            tracking=request.tracking,
            resources=request.resources,
        )
    )


def _refuse_torchrun(command: str) -> None:
    if under_torchrun() and os.environ["WORLD_SIZE"] != "1":
        raise BadInput(
            f"`{command}` cuts the graph in one process. Run `bronx partition`, then `train` under torchrun."
        )
