"""The first stage: from SOURCE to shards."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace

from bronx_gnn import console, machine
from bronx_gnn.config.resolve import TABLES, SettingsSources
from bronx_gnn.datasets import sources
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.whole import Size, digest_of
from bronx_gnn.partition import report
from bronx_gnn.partition.manifest import SHARDS, Manifest
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline.claims import claim_folder
from bronx_gnn.pipeline.jobs import Metrics, PartitionJob, Resources
from bronx_gnn.pipeline.plan import sizing
from bronx_gnn.pipeline.source import Inputs, Plan, Source, files_read
from bronx_gnn.pipeline.stages import Stages, scratch_for
from bronx_gnn.storage import files
from bronx_gnn.storage.layout import check_spares_inputs
from bronx_gnn.storage.location import Location

_ALONE = World()
_USUAL = Resources()
_SMALL_TABLES = 5_000_000
"""With up to so many rows or values, an estimate reads them, which also says how each column is understood."""


def run_partitioning(job: PartitionJob, world: World) -> Metrics:
    inputs = Inputs(job.assignment, job.like)
    shards = partition(
        job.choices, inputs, job.out, overwrite=job.overwrite, resume=job.resume, world=world, resources=job.resources
    )
    if world.leads:
        print(report.describe(shards.manifest, each_part=False), flush=True)
    return {}


def partition(
    choices: SettingsSources,
    inputs: Inputs,
    out: Location,
    *,
    overwrite: bool,
    resume: bool = False,
    world: World = _ALONE,
    resources: Resources = _USUAL,
) -> Shards:
    """Make shards in `out`. With `resume`, finished shards of the same graph are no error."""

    def claim() -> Manifest | None:
        claim_folder(out, stack)
        if resume and not overwrite and SHARDS.holds(out):
            manifest = Shards.open(out).manifest
            cure = "Choose another --out or pass --overwrite."
            check_made_from(choices, inputs, manifest, f"{out} holds shards of", cure)
            return manifest
        SHARDS.check_free(out, overwrite=overwrite)
        check_spares_inputs((out / name for name in SHARDS.files_in(out)), files_read(choices, inputs))
        return None

    with contextlib.ExitStack() as stack:
        finished = world.from_leader(claim)
        return Shards(out, finished or cut(choices, inputs, out, world, resources))


@sizing.advising_on_memory("Pass --from-disk, start fewer workers on each machine, or use a larger one")
def cut(
    choices: SettingsSources,
    inputs: Inputs,
    out: Location,
    world: World,
    resources: Resources,
    check: Callable[[Plan], None] = lambda plan: None,
) -> Manifest:
    """Make shards in `out`. The leader calls `check` before anything is written there. A collective call."""
    find = functools.cache(lambda: replace(Source.find(choices, inputs), from_disk=resources.from_disk))
    return Stages(out, scratch_for(out, resources.scratch), world.on_hosts()).run(find, check)


def check_made_from(choices: SettingsSources, inputs: Inputs, manifest: Manifest, subject: str, cure: str) -> None:
    """Refuse shards that SOURCE, as it is now, would not give. `subject` is how a message starts."""
    given = choices.given
    paths = {key: path for key, path in sources.absolute_paths(given).items() if path}
    for key, path in paths.items():
        made_from = manifest.settings.get(key)
        if path != made_from:
            raise BadInput(f"{subject} {made_from}, not {given[key]}. Choose another --out.")
    # A setting that contradicts the shards is refused as such, before the graph is read by it.
    source = Source(manifest.name, choices.without_source(), manifest.settings, inputs, like=inputs.run)
    source.settings()
    if not inputs.in_memory and all(key == "data.source" and sources.is_name(path) for key, path in paths.items()):
        return
    if manifest.source_digest is None:
        console.warn("the shards have no digest of their source, so a change to it would go unnoticed.")
    elif digest_of(source.graphs(source.workspace()).sections) != manifest.source_digest:
        raise BadInput(f"{manifest.name} has changed since it was partitioned. {cure}")


def estimate(choices: SettingsSources, inputs: Inputs, out: Location, resources: Resources) -> str:
    """Say what partitioning, and then training, would need. Nothing is written."""
    source = replace(Source.find(choices, inputs), from_disk=resources.from_disk)
    size = source.size
    is_read = size is None or (
        choices.source == TABLES and max(size) <= _SMALL_TABLES and not source.needs(size)[1].is_from_disk
    )
    if size is None or is_read:
        size = Size(*map(sum, zip(*(section.size for section in source.graphs().sections), strict=True)))
    settings, needs = source.needs(size)
    parts = int(settings.partition.parts)
    where = "from disk" if needs.is_from_disk else "in memory"
    lines = [
        f"graph         {source.name}: {size.nodes:,} nodes, at most {size.edges:,} directed edges"
        + ", before time is unrolled" * (settings.tables.are_timed and not is_read),
        f"plan          {console.count(parts, 'part')} ({needs.method}), {where}, {settings.halo.mode} halos",
        f"partitioning  about {console.size(needs.memory)} of memory for each worker "
        f"({console.size(machine.available_memory())} available)",
        f"scratch       about {console.size(needs.scratch)} of disk "
        f"({console.size(files.free_bytes(scratch_for(out, resources.scratch)))} free)",
        f"shards        about {console.size(needs.shards)} of disk ({console.size(files.free_bytes(out))} free)",
        "",
        "for each worker:  workers   training   final evaluation   or from disk, with scratch",
    ]
    for workers in (count for count in (1, 2, 8, 32, 128) if count <= parts):
        found = sizing.worker_memory(size, settings, workers)
        sizes = (found.training, found.evaluation, found.evaluation_from_disk, found.evaluation_scratch)
        lines.append("{:25} {:>10} {:>18} {:>14} {:>12}".format(workers, *map(console.size, sizes)))
    return "\n".join(lines)
