"""Shards from a graph and a cut that are at hand, and the way back to plain arrays, as peers take them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bronx_gnn.datasets.dataset import Dataset
from bronx_gnn.graph.features import Group
from bronx_gnn.graph.raw import RawFeatures
from bronx_gnn.graph.split import NONE
from bronx_gnn.graph.whole import Graph, digest_of
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.partition.read.whole import read_sections
from bronx_gnn.partition.section import section_in_memory
from bronx_gnn.partition.statistics import measure_contents
from bronx_gnn.partition.write import PartWriter, write_manifest
from bronx_gnn.tasks.base import format_of


@dataclass(frozen=True)
class ByNode:
    """A graph with one example at most for each node, under the names that a `Dataset` has."""

    graph: Graph

    def __getattr__(self, name):
        own = self.graph.nodes.groups.get(Group(0), RawFeatures())
        known = {"ids": self.graph.nodes.ids, "features": own.matrix, "columns": own.columns}
        known |= {"num_nodes": self.graph.size.nodes, "num_edges": self.graph.size.edges}
        return known[name] if name in known else getattr(self.graph, name)

    @property
    def incoming(self):
        return self.graph.incoming[0 : self.num_nodes]

    @property
    def classes(self):
        return self.graph.schema.labels.classes

    @property
    def labels(self):
        labels = format_of(self.graph.schema).blanks(self.num_nodes, self.classes)
        labels[self.graph.examples.nodes[:, 0]] = self.graph.examples.labels
        return labels

    @property
    def split(self):
        split = np.full(self.num_nodes, NONE, np.int8)
        split[self.graph.examples.nodes[:, 0]] = self.graph.examples.split
        return split

    def digest(self):
        return digest_of([self.graph])


def as_graph(graph):
    return graph.as_graph() if isinstance(graph, Dataset) else graph.graph if isinstance(graph, ByNode) else graph


def read_whole(shards, **options):
    [graph] = read_sections(shards, **options)
    return ByNode(graph)


def write_shards(graph, assignment, folder, parts, candidates=1.0):
    graph = as_graph(graph)
    contents = measure_contents([graph])
    writer = PartWriter(section_in_memory(graph, is_two_way=True), assignment, contents.graph_schema, candidates, 0, 0)
    written = [writer.write(part, Path(folder)) for part in range(parts)]
    fixed = {"partition.parts": parts, "halo.candidates": candidates}
    return Shards(Path(folder), write_manifest(Path(folder), contents, written, fixed, {"method": "given"}))
