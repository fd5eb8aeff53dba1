"""How a graph will be read and cut on this machine, and the memory and disk that this takes.

The factors count the arrays that each stage holds at its peak. `benchmarks/scale.py` checks them.
"""

from typing import NamedTuple

from bronx_gnn import console, machine
from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.whole import Size
from bronx_gnn.partition.cut import clusters, metis
from bronx_gnn.pipeline.plan.sizing import PROCESS_BYTES, check_memory, check_scratch
from bronx_gnn.storage import files
from bronx_gnn.storage.location import Location

GIVEN = "--assignment"
"""The method of a cut that the user has brought."""

_LOADING_BYTES_PER_EDGE = 30
BYTES_PER_RELATED_EDGE = 150
BYTES_PER_TIMED_EDGE = 600
_BYTES_PER_NODE_FROM_DISK = 130
_WORKING_BYTES_PER_EDGE = 100
_MOST_WORKING_BYTES = 1.2e9
"""For the sort, for METIS on the clusters and for writing a part, one after another."""


class Needs(NamedTuple):
    is_from_disk: bool
    method: str
    memory: float
    """The bytes that one worker needs."""
    scratch: float
    shards: float


def needs(
    size: Size, settings: Settings, bytes_per_edge: float, *, can_stream: bool, is_assigned: bool, is_forced: bool
) -> Needs:
    """Plan the cut: from disk if that `is_forced`, or if the graph does not fit in memory together with METIS.

    `bytes_per_edge` is what the reader holds of an edge, beside its ends.
    """
    parts = int(settings.partition.parts)
    method = GIVEN if is_assigned else metis.choose_method(size.edges, parts, machine.available_memory())
    held = _held(size) + bytes_per_edge * size.edges
    memory = held + max(_LOADING_BYTES_PER_EDGE * size.edges, _of_metis(size, method))
    shards = shard_bytes(size, settings)
    if memory <= machine.available_memory() and not is_forced:
        return Needs(False, method, memory, 0, shards)
    if not is_assigned:
        method = method_for(size, parts, is_held=False, is_forced=is_forced)
    memory = _from_disk(size) if can_stream else held + _LOADING_BYTES_PER_EDGE * size.edges
    # The edges as they were read, before the sort, in its spills and after it. The features as read, and as stored.
    on_disk = max(24, 0.75 * bytes_per_edge) * size.edges + 60 * size.nodes + 8 * size.feature_values
    return Needs(can_stream, method, memory, on_disk, shards)


def method_for(size: Size, parts: int, *, is_held: bool, is_forced: bool) -> str:
    """Choose METIS on the whole graph if it has room, beside that graph where it `is_held`, and else clusters."""
    available = machine.available_memory()
    method = metis.choose_method(size.edges, parts, available)
    beside = _held(size if is_held else size._replace(feature_values=0))
    has_room = beside + _of_metis(size, method) <= available and not is_forced
    return method if parts == 1 or has_room else clusters.METHOD


def shard_bytes(size: Size, settings: Settings) -> float:
    copies = 1 + (settings.halo.candidates if settings.partition.parts != 1 else 0)
    return copies * (3 * size.edges + 10 * size.nodes + 4 * size.feature_values)


def check(name: str, needed: Needs, out: Location) -> None:
    check_memory(f"Partitioning {name}", needed.memory, "Use a larger machine")
    check_scratch(f"Partitioning {name}", needed.scratch)
    check_room_for_shards(needed.shards, out)


def check_room_for_shards(needed: float, out: Location) -> None:
    free = files.free_bytes(out)
    if needed > free:
        raise BadInput(
            f"The shards need about {console.size(needed)}, and {out} has {console.size(free)} free. "
            "Choose another --out, or lower halo.candidates."
        )


def _held(size: Size) -> float:
    return PROCESS_BYTES + 5 * size.edges + 40 * size.nodes + 4 * size.feature_values


def _of_metis(size: Size, method: str) -> float:
    return PROCESS_BYTES / 2 + (5 + metis.BYTES_PER_EDGE[method]) * size.edges if method in metis.BYTES_PER_EDGE else 0


def _from_disk(size: Size) -> float:
    working = min(_WORKING_BYTES_PER_EDGE * size.edges, _MOST_WORKING_BYTES)
    return PROCESS_BYTES + _BYTES_PER_NODE_FROM_DISK * size.nodes + working
