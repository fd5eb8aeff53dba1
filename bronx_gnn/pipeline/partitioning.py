"""The first stage: from SOURCE to shards."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bronx_gnn import console
from bronx_gnn.config import resolve
from bronx_gnn.config.resolve import Choices
from bronx_gnn.config.schema import Settings
from bronx_gnn.datasets import sources
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.vocabulary import Vocabulary
from bronx_gnn.graph.whole import Graph, Size
from bronx_gnn.partition import metis
from bronx_gnn.partition.manifest import SHARDS
from bronx_gnn.partition.shards import Shards
from bronx_gnn.partition.whole import read_whole
from bronx_gnn.partition.write import write_shards
from bronx_gnn.pipeline import machine, sizing
from bronx_gnn.pipeline.defaults import Traits, settle
from bronx_gnn.pipeline.trained import Trained
from bronx_gnn.storage.location import Downloads, Location, locate

_FIXED_BY_THE_GRAPH = ("data.source", "data.split_seed", "data.task", "data.unknown_nodes", "tables.")
_FIXED_BY_THE_CUT = ("partition.parts", "halo.candidates")
_GIVEN = "--assignment"


@dataclass(frozen=True)
class Inputs:
    """What goes with SOURCE, apart from settings."""

    assignment: Location | None = None
    like: str | None = None
    """A run, whose way of reading the graph is to be followed."""
    in_memory: dict[str, Any] = field(default_factory=dict)
    """See `tables.reader.InMemory`."""


@dataclass(frozen=True)
class Source:
    """SOURCE, before the graph is in memory."""

    name: str
    settings: Settings
    choices: Choices
    size: Size | None
    """An upper bound, where that can be had without loading."""
    inputs: Inputs
    shards: Shards | None = None
    like: Vocabulary | None = None
    downloads: Downloads = field(default_factory=Downloads)

    @classmethod
    def find(cls, choices: Choices, inputs: Inputs) -> "Source":
        if is_shards(choices.source):
            shards, choices = Shards.open(locate(choices.source)), choices.without_source()
            fixed = {key: value for key, value in shards.manifest.settings.items() if key not in _FIXED_BY_THE_CUT}
            settings = choices.settings(shards.manifest.name, fixed)
            size = sizing.size_of_shards(shards.manifest, settings)
            return cls(shards.manifest.name, settings, choices, size, inputs, shards)
        if choices.source != resolve.TABLES and (stray := [key for key in choices.flags if key.startswith("tables.")]):
            raise BadInput(f"{stray[0]} is for tables. Give them with --edges and --nodes.")
        like, before, downloads = None, None, Downloads()
        if inputs.like is not None:
            trained = Trained.load(inputs.like)
            anew = dict.fromkeys(resolve.PATHS) | {"data.source": choices.source, "partition.parts": "auto"}
            like, before = trained.info.vocabulary, resolve.changed(trained.settings, anew)
        settings = sources.with_absolute_paths(choices.settings("", before=before))
        name = sources.name_of(settings, downloads)
        settings = sources.with_absolute_paths(choices.settings(name, before=before))
        return cls(name, settings, choices, sources.size_of(settings, downloads), inputs, None, like, downloads)

    def plan(self, size: Size) -> tuple[Settings, str]:
        """The settings and the method of cutting that a graph of this size would get."""
        settings = settle(self.settings, Traits(size.edges, "dense" if size.feature_values else None))
        return settings, self._method(size, settings)

    def load(self, out: Location) -> "Loaded":
        if self.size is not None:
            # A file that already has every edge both ways has half the bound, so only that much is certain.
            least = self.size if self.shards else self.size._replace(edges=self.size.edges // 2)
            sizing.check_partition(self.name, least, *self.plan(least), out)
        graph, assignment = self.graph(), None
        traits, given = Traits.of_graph(graph), resolve.flatten(self.settings)
        fixed = {key: value for key, value in given.items() if key.startswith((*_FIXED_BY_THE_GRAPH, "data.features"))}
        settings = self.choices.without_source().settings(self.name, fixed, of_graph=traits.defaults)
        if self.inputs.assignment is not None:
            from bronx_gnn.partition.assignment import read_assignment

            assignment = read_assignment(self.downloads.local(self.inputs.assignment), graph.num_nodes)
            if settings.partition.parts == "auto":
                settings = resolve.changed(settings, {"partition.parts": int(assignment.max()) + 1})
            elif assignment.max() >= settings.partition.parts:
                raise BadInput(f"{self.inputs.assignment} names part {assignment.max()}, past --parts. Leave that out.")
        settings = settle(settings, traits)
        if int(settings.partition.parts) > graph.num_nodes:
            raise BadInput(
                f"{graph.name} has {graph.num_nodes:,} nodes, so it cannot be cut into {settings.partition.parts:,} "
                "parts. Lower --parts."
            )
        method = self._method(graph.size, settings)
        sizing.check_partition(self.name, graph.size, settings, method, out)
        return Loaded(graph, settings, method, assignment)

    def graph(self) -> Graph:
        if self.shards is not None:
            return read_whole(self.shards, with_features=self.settings.data.features != "none")
        if self.settings.data.source != resolve.TABLES:
            graph = sources.load(self.settings.data, self.downloads, labels_optional=self.like is not None)
            return graph if self.like is None or graph.classes else replace(graph, classes=self.like.classes)
        from bronx_gnn.datasets.tables.reader import read_tables

        graph = read_tables(self.name, self.settings, self.downloads, self.inputs.in_memory, self.like)
        if self.like is None:
            graph.check_trainable()
        return graph

    def _method(self, size: Size, settings: Settings) -> str:
        if self.inputs.assignment is not None:
            return _GIVEN
        return metis.choose_method(size.edges, int(settings.partition.parts), machine.available_memory())


@dataclass(frozen=True)
class Loaded:
    """A graph that has passed every check, and its settings with nothing left at `auto` for it to decide."""

    graph: Graph
    settings: Settings
    method: str
    assignment: np.ndarray | None

    def partition(self, out: Location) -> Shards:
        graph, parts, given = self.graph, int(self.settings.partition.parts), resolve.flatten(self.settings)
        fixed = {key: value for key, value in given.items() if key.startswith(_FIXED_BY_THE_GRAPH + _FIXED_BY_THE_CUT)}
        if graph.features is None:
            fixed["data.features"] = "none"
        console.say(f"Cutting {graph.name} into {console.count(parts, 'part')}")
        with SHARDS.staged(out) as staging:
            assignment = (
                metis.assign(graph, parts, self.method, staging) if self.assignment is None else self.assignment
            )
            manifest = write_shards(graph, assignment, staging, fixed, {"method": self.method, **machine.versions()})
        return Shards(out, manifest)


def is_shards(source: str) -> bool:
    return not sources.is_name(source) and (locate(source) / SHARDS.marker).exists()
