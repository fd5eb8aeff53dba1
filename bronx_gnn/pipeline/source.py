"""From SOURCE to a graph that has passed every check, and the plan for its shards."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from bronx_gnn import machine
from bronx_gnn.config import dotted, resolve
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Settings
from bronx_gnn.datasets import sources
from bronx_gnn.datasets.from_tables import read_tables
from bronx_gnn.datasets.table_inputs import InMemory, TableInputs
from bronx_gnn.datasets.table_sizes import size_of_tables
from bronx_gnn.datasets.typed import ogb
from bronx_gnn.distributed import replacement
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.room import IN_MEMORY, DiskRoom, Room
from bronx_gnn.graph.seen import SeenNodes
from bronx_gnn.graph.split import TRAIN
from bronx_gnn.graph.whole import Graph, Size
from bronx_gnn.partition.cut.assignment import read_assignment
from bronx_gnn.partition.manifest import SHARDS, Contents
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.partition.read.whole import read_whole
from bronx_gnn.partition.statistics import measure_contents
from bronx_gnn.partition.tables import keys_of
from bronx_gnn.pipeline.plan import cutting, sizing
from bronx_gnn.pipeline.plan.checks import check_trainable
from bronx_gnn.pipeline.plan.cutting import GIVEN
from bronx_gnn.pipeline.plan.defaults import GraphFacts
from bronx_gnn.pipeline.plan.settings import resolve_settings
from bronx_gnn.runs.trained import Trained
from bronx_gnn.storage.location import Downloads, Location, locate
from bronx_gnn.tracking.artifacts import open_run

_FIXED_BY_THE_GRAPH = ("data.source", "data.split_seed", "data.task", "data.unknown_nodes", "tables.")
_MOST_EDGES_SCORED_IN_ONE_PART = 20_000_000
_FIXED_BY_THE_CUT = ("partition.parts", "halo.candidates")


@dataclass(frozen=True)
class Inputs:
    """What goes with SOURCE, apart from settings."""

    assignment: Location | None = None
    like: str | Trained | None = None
    """A run, whose way of reading the graph is to be followed."""
    in_memory: InMemory = field(default_factory=dict)
    is_trained_on: bool = False
    """Whether a new run is to start from that one, so that the graph needs labels and may have new classes."""
    workers: int | None = None
    """Where the shards serve only one scoring, by so many. They then need no halos, and no more parts."""

    @property
    def run(self) -> Trained | None:
        return open_run(self.like) if isinstance(self.like, str) else self.like


@dataclass(frozen=True)
class Source:
    """SOURCE, before the graph is in memory."""

    name: str
    choices: SettingsSources
    fixed: Flat
    """Where the graph is, and whatever else its shards have settled."""
    inputs: Inputs
    shards: Shards | None = None
    like: Trained | None = None
    downloads: Downloads = field(default_factory=Downloads)
    from_disk: bool = False

    @classmethod
    def find(cls, choices: SettingsSources, inputs: Inputs) -> "Source":
        if is_shards(choices.source):
            shards = Shards.open(locate(choices.source))
            fixed = {key: value for key, value in shards.manifest.settings.items() if key not in _FIXED_BY_THE_CUT}
            return cls(shards.manifest.name, choices.without_source(), fixed, inputs, shards)
        stray = [key for key in choices.flags if key.startswith("tables.")]
        if stray and choices.source != resolve.TABLES:
            raise BadInput(f"{stray[0]} is for tables. Give them with --edges and --nodes.")
        like = inputs.run
        downloads = Downloads()
        paths = sources.absolute_paths(choices.given | {"data.source": choices.source})
        return cls(sources.name_of(paths, downloads), choices.without_source(), paths, inputs, None, like, downloads)

    def settings(self, facts: GraphFacts | None = None) -> Settings:
        earlier = None
        if self.like is not None:
            no_halos = {"halo.candidates": 0.0} if self.inputs.workers else {}
            earlier = dotted.changed(self.like.settings, {"partition.parts": "auto", **no_halos})
        return resolve_settings(self.choices, self.name, facts, fixed=self.fixed, earlier=earlier)

    @cached_property
    def size(self) -> Size | None:
        """An upper bound, where that can be had without loading."""
        settings = self.settings()
        if self.shards is not None:
            return sizing.size_of_shards(self.shards.manifest, settings)
        if settings.data.source == resolve.TABLES:
            return size_of_tables(TableInputs(settings.tables, self.downloads, self.inputs.in_memory))
        return sources.size_of(settings, self.downloads)

    def needs(self, size: Size) -> tuple[Settings, cutting.Needs]:
        """The settings that a graph of this size would get, and what partitioning it would take here."""
        has_features = size.feature_values or self.inputs.in_memory or self.like
        settings = self.settings(GraphFacts(size.edges, "numbers" if has_features else None))
        is_typed = sources.typed_ogb_folder(settings.data, self.downloads) is not None
        if settings.data.source == resolve.TABLES and self.shards is None:
            is_typed = TableInputs(settings.tables, self.downloads, self.inputs.in_memory).is_typed
        reading = cutting.Reading(
            is_typed,
            can_stream=self.shards is None,
            is_assigned=self.inputs.assignment is not None,
            is_forced=self.from_disk,
        )
        return settings, cutting.needs(size, settings, reading)

    def room(self) -> Room:
        """Where the graph is to be read."""
        return DiskRoom() if self.from_disk or (self.size and self.needs(self.size)[1].is_from_disk) else IN_MEMORY

    def graph(self, room: Room = IN_MEMORY) -> Graph:
        settings = self.settings()
        like = None if self.like is None else self.like.schema
        if self.shards is not None:
            return read_whole(self.shards, with_features=settings.data.features != "none")
        if settings.data.source == resolve.TABLES:
            return self._from_tables(settings, self.inputs.in_memory, room)
        typed_folder = sources.typed_ogb_folder(settings.data, self.downloads)
        if typed_folder is not None:
            return self._from_tables(dotted.changed(settings, ogb.OPTIONS), ogb.as_tables(typed_folder, room), room)
        graph = sources.load(settings.data, self.downloads, room)
        return graph if like is None or graph.classes else replace(graph, classes=like.labels.classes)

    def _from_tables(self, settings: Settings, in_memory: InMemory, room: Room) -> Graph:
        inputs = TableInputs(settings.tables, self.downloads, in_memory, room)
        like = self.like.schema if self.like else None
        is_trained_on = self.inputs.is_trained_on
        seen = self.like.seen if self.like and is_trained_on else None
        options = {"takes_new_classes": is_trained_on, "may_cut_again": seen is not None}
        graph = read_tables(self.name, settings, inputs, like, self._optional(), **options)
        is_seeded = not (settings.tables.split or settings.tables.time)
        return _with_places_kept(graph, seen) if seen is not None and is_seeded else graph

    def _optional(self) -> set[str]:
        """The columns that a graph to be scored may lack: those that had the same role in the run."""
        if self.like is None or self.inputs.is_trained_on:
            return set()
        of_run = self.like.settings.tables
        return {name for name in (of_run.label, of_run.split, of_run.time) if name}

    def load(self, out: Location, room: Room = IN_MEMORY) -> "Loaded":
        """Read the graph, and check that it can be cut and stored in `out`."""
        size = self.size
        if size is not None:
            # A file that already has every edge both ways has half the bound, so only that much is certain.
            least = size if self.shards else size._replace(edges=size.edges // 2)
            cutting.check(self.name, self.needs(least)[1], out)
        graph = self.graph(room)
        contents = measure_contents(graph)
        train_nodes = contents.splits["train"]
        if (self.like is None or self.inputs.is_trained_on) and self.shards is None:
            check_trainable(graph.name, contents.graph_schema, train_nodes)
        seen = graph.as_trained
        facts = GraphFacts.of(
            contents.graph_schema, seen.num_nodes, seen.num_edges, train_nodes, contents.neighbour_labels
        )
        if self.inputs.workers == 1 and not room.is_on_disk and seen.num_edges <= _MOST_EDGES_SCORED_IN_ONE_PART:
            facts = replace(facts, assigned_parts=1)
        assignment = None
        if self.inputs.assignment is not None:
            assignment = read_assignment(self.downloads.local(self.inputs.assignment), graph.num_nodes)
            facts = replace(facts, assigned_parts=int(assignment.max()) + 1)
        settings = self.settings(facts)
        parts = int(settings.partition.parts)
        if assignment is not None and assignment.max() >= parts:
            raise BadInput(f"{self.inputs.assignment} names part {assignment.max()}, past --parts. Leave that out.")
        if parts > seen.num_nodes:
            raise BadInput(
                f"{graph.name} has {seen.num_nodes:,} nodes, so it cannot be cut into {parts:,} parts. Lower --parts."
            )
        method = (
            GIVEN
            if assignment is not None
            else cutting.method_for(seen.size, parts, is_held=not room.is_on_disk, is_forced=self.from_disk)
        )
        cutting.check_room_for_shards(cutting.shard_bytes(graph.size, settings), out)
        like = self.like.info.key if self.like else None
        plan = Plan(contents=contents, size=graph.size, settings=settings, method=method, like=like)
        return Loaded(graph, plan, assignment)


class Plan(BaseModel, frozen=True):
    """What the shards of a graph are to be. Its settings have nothing left at `auto` for the graph to decide."""

    contents: Contents
    size: Size
    settings: Settings
    method: str
    like: str | None
    """The key of the run that the graph was read for."""

    @property
    def parts(self) -> int:
        return int(self.settings.partition.parts)

    @property
    def fixed(self) -> Flat:
        """The settings that the shards fix."""
        given = dotted.flatten(self.settings)
        fixed = {key: value for key, value in given.items() if key.startswith(_FIXED_BY_THE_GRAPH + _FIXED_BY_THE_CUT)}
        return fixed if self.contents.graph_schema.features else fixed | {"data.features": "none"}

    @property
    def made_with(self) -> dict[str, str]:
        return {"method": self.method, **machine.versions(), **({"like": self.like} if self.like else {})}


class Loaded(NamedTuple):
    graph: Graph
    plan: Plan
    assignment: np.ndarray | None
    """The user's."""


def _with_places_kept(graph: Graph, seen: SeenNodes) -> Graph:
    """Put back the nodes that a new cut, or a changed label, has moved to a split which they may not be in."""
    split = graph.split.copy()
    held_out = np.flatnonzero(split > TRAIN)
    keys = keys_of(graph, held_out)
    is_spent = seen.is_spent(keys, split[held_out])
    split[held_out[is_spent]] = seen.split_of(keys[is_spent])
    return replace(graph, split=split, earlier=[replace(each, split=split[: each.num_nodes]) for each in graph.earlier])


def files_read(choices: SettingsSources, inputs: Inputs) -> list[Location]:
    """The tables and files that a job reads. Shards stand as their manifest, since an output may lie among them."""
    found = resolve.table_files(choices.given)
    if not sources.is_name(choices.source):
        found.append(locate(choices.source) / SHARDS.marker)
    return found + ([inputs.assignment] if inputs.assignment else [])


def is_shards(source: str) -> bool:
    return not sources.is_name(source) and (replacement.current(locate(source)) / SHARDS.marker).exists()
