"""The first stage: from SOURCE to shards."""

from dataclasses import dataclass

import numpy as np

from bronx_gnn import console
from bronx_gnn.config import resolve
from bronx_gnn.config.resolve import Choices
from bronx_gnn.config.schema import Settings
from bronx_gnn.datasets import sources
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.whole import Graph, Size
from bronx_gnn.partition import metis
from bronx_gnn.partition.manifest import SHARDS
from bronx_gnn.partition.shards import Shards
from bronx_gnn.partition.whole import read_whole
from bronx_gnn.partition.write import write_shards
from bronx_gnn.pipeline import machine, sizing
from bronx_gnn.pipeline.defaults import settle
from bronx_gnn.storage.location import Downloads, Location, locate

_FIXED_BY_THE_GRAPH = ("data.source", "data.split_seed")
_FIXED_BY_THE_CUT = ("partition.parts", "halo.candidates")
_GIVEN = "--assignment"


@dataclass(frozen=True)
class Source:
    """SOURCE, before the graph is in memory."""

    name: str
    settings: Settings
    size: Size | None
    """An upper bound, where that can be had without loading."""
    shards: Shards | None
    assignment: Location | None
    downloads: Downloads

    @classmethod
    def find(cls, choices: Choices, assignment: Location | None) -> "Source":
        downloads = Downloads()
        if is_shards(choices.source):
            shards = Shards.open(locate(choices.source))
            fixed = {key: value for key, value in shards.manifest.settings.items() if key not in _FIXED_BY_THE_CUT}
            settings = choices.without_source().settings(shards.manifest.name, fixed)
            size = sizing.size_of_shards(shards.manifest, settings)
            return cls(shards.manifest.name, settings, size, shards, assignment, downloads)
        name = sources.name_of(choices.source, downloads)
        settings = resolve.changed(choices.settings(name), {"data.source": sources.absolute(choices.source)})
        return cls(name, settings, sources.size_of(settings.data, downloads), None, assignment, downloads)

    def plan(self, size: Size) -> tuple[Settings, str]:
        """The settings and the method of cutting that a graph of this size would get."""
        settings = settle(self.settings, size.edges, "dense" if size.feature_values else None)
        return settings, self._method(size, settings)

    def load(self, out: Location) -> "Loaded":
        if self.size is not None:
            # A file that already has every edge both ways has half the bound, so only that much is certain.
            least = self.size if self.shards else self.size._replace(edges=self.size.edges // 2)
            sizing.check_partition(self.name, least, *self.plan(least), out)
        graph, settings, assignment = self.graph(), self.settings, None
        if self.assignment is not None:
            from bronx_gnn.partition.assignment import read_assignment

            assignment = read_assignment(self.downloads.local(self.assignment), graph.num_nodes)
            if settings.partition.parts == "auto":
                settings = resolve.changed(settings, {"partition.parts": int(assignment.max()) + 1})
            elif assignment.max() >= settings.partition.parts:
                raise BadInput(f"{self.assignment} names part {assignment.max()}, past --parts. Leave that out.")
        settings = settle(settings, graph.num_edges, graph.feature_layout)
        if int(settings.partition.parts) > graph.num_nodes:
            raise BadInput(
                f"{graph.name} has {graph.num_nodes:,} nodes, so it cannot be cut into {settings.partition.parts:,} "
                "parts. Lower --parts."
            )
        method = self._method(graph.size, settings)
        sizing.check_partition(self.name, graph.size, settings, method, out)
        return Loaded(graph, settings, method, assignment)

    def graph(self) -> Graph:
        if self.shards is None:
            return sources.load(self.settings.data, self.downloads)
        return read_whole(self.shards, with_features=self.settings.data.features != "none")

    def _method(self, size: Size, settings: Settings) -> str:
        if self.assignment is not None:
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
        fixed = {key: given[key] for key in (*_FIXED_BY_THE_GRAPH, *_FIXED_BY_THE_CUT)}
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
    return source.lower() not in sources.NAMES and (locate(source) / SHARDS.marker).exists()
