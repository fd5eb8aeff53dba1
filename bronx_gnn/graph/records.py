"""What tables say once they have been read by a schema: nodes, rows of edges and examples, before any is merged."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bronx_gnn.graph.raw import RawFeatures
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.whole import GraphExamples, GraphNodes

SECONDS_IN_A_DAY = 86_400


class EdgeRows(NamedTuple):
    """A chunk of the rows of the edge tables."""

    sources: np.ndarray
    destinations: np.ndarray
    relations: np.ndarray
    """Positions in the schema."""
    attributes: np.ndarray
    """`[rows, numbers]`, with NaN for a blank."""
    weights: np.ndarray | None = None
    times: np.ndarray | None = None
    """−∞ in a table without times."""

    def take(self, rows: np.ndarray) -> "EdgeRows":
        return EdgeRows(*(None if each is None else each[rows] for each in self))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Records:
    name: str
    schema: Schema
    nodes: GraphNodes
    edges: Callable[[], Iterator[EdgeRows]]
    """Yields one chunk or more, each time that it is called."""
    examples: GraphExamples
    """In the order of their source."""
    example_features: RawFeatures
    as_of: np.ndarray | None = None
    """The time at which each example is predicted."""
    delay: float = 0.0
    """How long after its row's time an outcome becomes known."""
    has_dates: bool = False
    is_directed: bool = False

    @property
    def time_unit(self) -> float:
        """Ages are in days, or else in the times' own unit."""
        return SECONDS_IN_A_DAY if self.has_dates else 1

    def example_kinds(self) -> np.ndarray:
        """Give the position of each example's kinds among the schema's combinations."""
        of_ends = self.nodes.kinds[self.examples.nodes]
        positions = np.zeros(len(of_ends), np.int16)
        for position, ends in enumerate(self.schema.examples.ends):
            positions[(of_ends == list(map(self.schema.kind_names.index, ends))).all(axis=1)] = position
        return positions

    def with_examples(self, rows: np.ndarray) -> "Records":
        as_of = None if self.as_of is None else self.as_of[rows]
        features = self.example_features.take(rows)
        return replace(self, examples=self.examples.take(rows), example_features=features, as_of=as_of)

    def edges_both_ways(self) -> Iterator[EdgeRows]:
        """Yield each chunk, and then its ways back unless the edges are one-way."""
        ways_back = np.array([back or 0 for back in self.schema.ways_back], np.int16)
        for rows in self.edges():
            yield rows
            if not self.is_directed:
                relations = ways_back[rows.relations]
                yield rows._replace(sources=rows.destinations, destinations=rows.sources, relations=relations)
