"""The first stage: from SOURCE to shards."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bronx_gnn import console
from bronx_gnn.config import resolve
from bronx_gnn.config.resolve import Choices
from bronx_gnn.config.schema import Settings
from bronx_gnn.datasets import sources
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.whole import Graph
from bronx_gnn.partition import metis
from bronx_gnn.partition.manifest import SHARDS
from bronx_gnn.partition.shards import Shards
from bronx_gnn.partition.write import write_shards
from bronx_gnn.pipeline import machine
from bronx_gnn.pipeline.defaults import settle

_FIXED_BY_THE_GRAPH = ("data.source", "data.split_seed")
_FIXED_BY_THE_CUT = ("partition.parts", "halo.candidates")


@dataclass(frozen=True)
class Source:
    """A graph in memory, and the settings for it with nothing left to the graph to decide."""

    graph: Graph
    settings: Settings


def is_shards(source: str) -> bool:
    return source.lower() not in sources.NAMES and (Path(source) / SHARDS.marker).exists()


def load_source(choices: Choices) -> Source:
    if is_shards(choices.source):
        from bronx_gnn.partition.whole import read_whole

        shards = Shards.open(Path(choices.source))
        fixed = {key: value for key, value in shards.manifest.settings.items() if key not in _FIXED_BY_THE_CUT}
        settings = choices.without_source().settings(shards.manifest.name, fixed)
        graph = read_whole(shards, with_features=settings.data.features != "none")
    else:
        settings = choices.settings(sources.name_of(choices.source))
        settings = resolve.changed(settings, {"data.source": sources.absolute(choices.source)})
        graph = sources.load(settings.data)

    layout = None if graph.features is None else "dense" if isinstance(graph.features, np.ndarray) else "sparse"
    settings = settle(settings, graph.num_edges, layout)
    if int(settings.partition.parts) > graph.num_nodes:
        raise BadInput(
            f"{graph.name} has {graph.num_nodes:,} nodes, so it cannot be cut into {settings.partition.parts:,} parts. "
            "Lower --parts."
        )
    return Source(graph, settings)


def partition(source: Source, out: Path) -> Shards:
    graph, parts = source.graph, int(source.settings.partition.parts)
    given = resolve.flatten(source.settings)
    fixed = {key: given[key] for key in (*_FIXED_BY_THE_GRAPH, *_FIXED_BY_THE_CUT)}
    if graph.features is None:
        fixed["data.features"] = "none"

    method = metis.choose_method(graph.num_edges, parts)
    console.say(f"Cutting {graph.name} into {console.count(parts, 'part')}")
    with SHARDS.staged(out) as staging:
        assignment = metis.assign(graph, parts, method, scratch=staging)
        manifest = write_shards(graph, assignment, staging, fixed, {"method": method, **machine.versions()})
    return Shards(out, manifest)
