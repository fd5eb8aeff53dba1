"""From SOURCE to a graph that has passed every check, and the plan for its shards."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from bronx_gnn import machine
from bronx_gnn.config import dotted, resolve
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.layout import is_server
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Settings
from bronx_gnn.database.reader import AskedLinks, Graphs, Start, read_links, read_tables
from bronx_gnn.database.relational.joining import JoinedTables
from bronx_gnn.database.relational.reading import read_database
from bronx_gnn.database.rows import Reading
from bronx_gnn.database.sizes import size_of_tables
from bronx_gnn.datasets import ogb_typed, sources
from bronx_gnn.distributed import replacement
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.whole import Graph, Size
from bronx_gnn.graph.workspace import IN_MEMORY, DiskWorkspace, Workspace
from bronx_gnn.partition.cut.assignment import read_assignment
from bronx_gnn.partition.manifest import SHARDS, Contents
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.partition.read.whole import read_sections
from bronx_gnn.partition.statistics import measure_contents
from bronx_gnn.pipeline.plan import cutting, sizing
from bronx_gnn.pipeline.plan.checks import check_trainable
from bronx_gnn.pipeline.plan.cutting import GIVEN
from bronx_gnn.pipeline.plan.facts import GraphFacts
from bronx_gnn.pipeline.plan.settings import resolve_settings
from bronx_gnn.runs.trained import Trained
from bronx_gnn.storage.location import Downloads, Location, locate, stamp_of
from bronx_gnn.tables.inputs import InMemory, TableInputs
from bronx_gnn.tracking.artifacts import open_run

_FIXED_BY_THE_GRAPH = ("data.source", "data.split_seed", "data.task", "data.unknown_nodes", "tables.")
_EDGES_WORTH_A_COLLECTION = 1_000_000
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
    """The workers of the one scoring that the shards are for, if so. They then need no halos, and no more parts."""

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
        stray = [key for key in choices.flags if key.startswith("tables.") and key != "tables.links"]
        if stray and choices.source != resolve.TABLES:
            raise BadInput(f"{stray[0]} is for tables. Give them with --edges and --nodes.")
        like = inputs.run
        downloads = Downloads()
        paths = sources.absolute_paths(choices.given | {"data.source": choices.source})
        has_edges = (paths[f"tables.{role}"] or role in inputs.in_memory for role in ("edges", "database"))
        if like is not None and choices.source == resolve.TABLES and not any(has_edges):
            paths = _paths_of_the_run(like, paths, inputs.in_memory)
        name = sources.name_of(paths, downloads)
        if choices.given.get("tables.links") or (like is not None and like.schema.links is not None):
            name = f"links of {name}"  # So that it is not taken for the data set with its labels.
        return cls(name, choices.without_source(), paths, inputs, None, like, downloads)

    def settings(self, facts: GraphFacts | None = None) -> Settings:
        """Resolve the settings. Those of a database have its layout, for which it is read if they had none."""
        settings = self._given_settings(facts)
        if settings.tables.layout or self.shards is not None or self._joined is None:
            return settings
        return dotted.changed(settings, {"tables.layout": self._joined.layout})

    def _given_settings(self, facts: GraphFacts | None = None) -> Settings:
        earlier = None
        if self.like is not None:
            no_halos = {"halo.candidates": 0.0} if self.inputs.workers else {}
            earlier = dotted.changed(self.like.settings, {"partition.parts": "auto", **no_halos})
        return resolve_settings(self.choices, self.name, facts, fixed=self.fixed, earlier=earlier)

    @cached_property
    def _joined(self) -> JoinedTables | None:
        """The tables of a database, if SOURCE is one."""
        in_memory = self.inputs.in_memory
        options = self._given_settings().tables
        if not (options.database or "database" in in_memory):
            return None
        if self.like is not None and not options.layout:
            raise BadInput("The run was not trained on a database. Give its tables with --edges and --nodes.")
        return read_database(TableInputs(options, self.downloads, in_memory), self.choices.password)

    def _table_inputs(self, settings: Settings, workspace: Workspace = IN_MEMORY) -> TableInputs:
        in_memory = {**self.inputs.in_memory, **(self._joined.by_role if self._joined else {})}
        return TableInputs(settings.tables, self.downloads, in_memory, workspace)

    @cached_property
    def size(self) -> Size | None:
        """An upper bound on the graph's size, where that can be had without loading it."""
        settings = self.settings()
        if self.shards is not None:
            return sizing.size_of_shards(self.shards.manifest, settings)
        if settings.data.source == resolve.TABLES:
            return size_of_tables(self._table_inputs(settings))
        return sources.size_of(settings, self.downloads)

    def needs(self, size: Size) -> tuple[Settings, cutting.Needs]:
        """The settings that a graph of this size would get, and what partitioning it would take here."""
        has_features = size.feature_values or self.inputs.in_memory or self.like or self.settings().tables.links
        settings = self.settings(GraphFacts(size.edges, "numbers" if has_features else None))
        bytes_per_edge = 0
        if self.shards is None and settings.tables.are_timed:
            bytes_per_edge = cutting.BYTES_PER_TIMED_EDGE
        elif self.shards is None and self._names_relations(settings):
            bytes_per_edge = cutting.BYTES_PER_RELATED_EDGE
        is_assigned = self.inputs.assignment is not None
        return settings, cutting.needs(
            size,
            settings,
            bytes_per_edge,
            can_stream=self.shards is None,
            is_assigned=is_assigned,
            is_forced=self.from_disk,
        )

    def _names_relations(self, settings: Settings) -> bool:
        if settings.data.source == resolve.TABLES:
            return self._table_inputs(settings).names_relations
        return sources.typed_ogb_folder(settings.data, self.downloads) is not None

    def stamp(self) -> str | None:
        """Give text that changes whenever the graph would, or None where that cannot be told without reading it."""
        if self.inputs.in_memory or self.shards is not None or is_server(self.fixed.get("tables.database") or ""):
            return None
        given = [*sources.files_of(self.fixed), *filter(None, [self.inputs.assignment])]
        like = self.like and self.like.info.key
        asked = [self.fixed, self.choices.preset, self.choices.given, like, self.from_disk]
        return json.dumps([*asked, list(map(stamp_of, given))], default=str)

    def workspace(self) -> Workspace:
        """Choose where the graph is to be read."""
        return DiskWorkspace() if self.from_disk or (self.size and self.needs(self.size)[1].is_from_disk) else IN_MEMORY

    def graphs(self, workspace: Workspace = IN_MEMORY) -> Graphs:
        settings = self.settings()
        if self.shards is not None:
            sections = read_sections(self.shards, with_features=settings.takes_features)
            return Graphs(sections, {}, self.shards.manifest.labelled_until)
        reading = self._reading(settings, workspace)
        run = self.like
        if reading is None:
            dataset = sources.load(settings.data, self.downloads, workspace)
            if run is not None and not dataset.classes:
                dataset = replace(dataset, classes=run.schema.labels.classes)
            return Graphs([dataset.as_graph()])
        start = None
        if run is not None and self.inputs.is_trained_on:
            start = Start(run.seen, run.info.labelled_until, "tables.val_from" not in self.choices.given | self.fixed)
        return read_tables(self.name, reading, run.schema if run else None, start, in_sections=not self.inputs.workers)

    def links(self) -> AskedLinks:
        """Read the graph for a run on links."""
        reading = self._reading(self.settings(), IN_MEMORY)
        assert reading is not None
        return read_links(self.name, reading)

    def _reading(self, settings: Settings, workspace: Workspace) -> Reading | None:
        """Prepare to read SOURCE as tables, unless it is a data set that is a graph as it stands."""
        in_memory = self._table_inputs(settings).in_memory
        if settings.data.source != resolve.TABLES:
            folder = sources.typed_ogb_folder(settings.data, self.downloads)
            if folder is not None:
                settings = dotted.changed(settings, ogb_typed.OPTIONS)
                in_memory = {**in_memory, **ogb_typed.as_tables(folder, workspace)}
            elif settings.tables.links:
                in_memory = {**in_memory, **sources.load(settings.data, self.downloads, workspace).as_tables()}
            else:
                return None
        inputs = TableInputs(settings.tables, self.downloads, in_memory, workspace)
        run = self.like
        if run is None:
            return Reading(settings, inputs)
        options = run.settings.tables
        if settings.tables.edge_time and not (options.edge_time or run.schema.times):
            raise BadInput("The run's edges have no times. Leave out --edge-time.")
        if settings.tables.links != options.links:
            raise BadInput(f"The run has tables.links={options.links}, not {settings.tables.links}. Leave that out.")
        optional = frozenset() if self.inputs.is_trained_on else frozenset(filter(None, (options.label, options.split)))
        return Reading(settings, inputs, run.schema.of_tables, optional)

    def load(self, out: Location) -> "Loaded":
        """Read the graph, and check that it can be cut and stored in `out`."""
        workspace = self.workspace()
        size = self.size
        if size is not None:
            # A file that already has every edge both ways has half the bound, so only that much is certain.
            least = size if self.shards else size._replace(edges=size.edges // 2)
            cutting.check(self.name, self.needs(least)[1], out)

        sections, settled, labelled_until = self.graphs(workspace)
        if sections[0].size.edges > _EDGES_WORTH_A_COLLECTION:
            machine.release_freed_memory()
        contents = measure_contents(sections, labelled_until)
        schema = contents.graph_schema
        train_nodes = contents.splits["train"]
        if (self.like is None or self.inputs.is_trained_on) and self.shards is None:
            check_trainable(self.name, schema, train_nodes)
        seen = sections[0].size
        facts = GraphFacts.of(schema, seen.nodes, seen.edges, train_nodes, contents.neighbour_labels)
        if self.inputs.workers == 1 and not workspace.is_on_disk and seen.edges <= _MOST_EDGES_SCORED_IN_ONE_PART:
            facts = replace(facts, assigned_parts=1)
        assignment = None
        if self.inputs.assignment is not None:
            if schema.tables is not None:
                raise BadInput("This graph has nodes for examples, which --assignment cannot name. Leave that out.")
            assignment = read_assignment(self.downloads.local(self.inputs.assignment), seen.nodes)
            facts = replace(facts, assigned_parts=int(assignment.max()) + 1)
        settings = dotted.changed(self.settings(facts), settled)

        parts = int(settings.partition.parts)
        if assignment is not None and assignment.max() >= parts:
            raise BadInput(f"{self.inputs.assignment} names part {assignment.max()}, past --parts. Leave that out.")
        if parts > max(1, seen.nodes):
            raise BadInput(
                f"{self.name} has {seen.nodes:,} nodes, so it cannot be cut into {parts:,} parts. Lower --parts."
            )
        method = GIVEN
        if assignment is None:
            method = cutting.method_for(seen, parts, is_held=not workspace.is_on_disk, is_forced=self.from_disk)
        whole = Size(*map(sum, zip(*(graph.size for graph in sections), strict=True)))
        cutting.check_room_for_shards(cutting.shard_bytes(whole, settings), out)
        like = self.like.info.key if self.like else None
        plan = Plan(contents=contents, size=seen, settings=settings, method=method, like=like)
        return Loaded(sections, plan, assignment, workspace.is_on_disk)


class Plan(BaseModel, frozen=True):
    """What the shards of a graph are to be. Its settings have nothing left at `auto` for the graph to decide."""

    contents: Contents
    size: Size
    """The size of the graph that training sees."""
    settings: Settings
    method: str
    like: str | None
    """The key of the run that the graph was read for."""

    @property
    def parts(self) -> int:
        return int(self.settings.partition.parts)

    @property
    def is_two_way(self) -> bool:
        return not self.settings.tables.directed and self.contents.graph_schema.tables is None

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
    sections: list[Graph]
    plan: Plan
    assignment: np.ndarray | None
    """The parts that the user has assigned."""
    is_on_disk: bool


def _paths_of_the_run(run: Trained, paths: Flat, in_memory: InMemory) -> Flat:
    """Give the paths of the run's own tables, of which other examples or another time are asked."""
    own = {key: value for key, value in dotted.flatten(run.settings).items() if key in resolve.PATHS}
    if paths["tables.nodes"] or "nodes" in in_memory:
        return paths
    is_named_graph = run.schema.links is not None and own["data.source"] != resolve.TABLES
    if not (own["tables.edges"] or own["tables.database"] or is_named_graph):
        raise BadInput("The run was not trained on files of tables, so it cannot read them again. Give the tables too.")
    has_examples = paths["tables.examples"] or "examples" in in_memory
    return own | {"tables.examples": paths["tables.examples"]} if has_examples else own


def files_read(choices: SettingsSources, inputs: Inputs) -> list[Location]:
    """The tables and files that a job reads. Shards stand as their manifest, since an output may lie among them."""
    found = resolve.table_files(choices.given)
    if not sources.is_name(choices.source):
        found.append(locate(choices.source) / SHARDS.marker)
    return found + ([inputs.assignment] if inputs.assignment else [])


def is_shards(source: str) -> bool:
    return not sources.is_name(source) and (replacement.current(locate(source)) / SHARDS.marker).exists()
