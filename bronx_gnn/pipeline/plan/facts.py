"""The facts about a graph from which default settings are chosen, and the form of such a default."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np

from bronx_gnn.config import dotted
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.schema import Settings
from bronx_gnn.graph.schema import Schema, has_many_labels
from bronx_gnn.graph.split import TRAIN
from bronx_gnn.partition.manifest import Manifest, NeighbourLabels

Features = Literal["words", "numbers", "both"]

MOST_EXACT_EDGES = 1_000_000
_MOST_EXACT_EDGES_OF_BLOCKS = 5_000_000
_MOST_EXACT_EDGES_OF_DENSE_BLOCKS = 10_000_000
"""A dense part loses so many neighbours that it has to have a large halo, which takes away what sampling saves."""
_MOST_EDGES_IN_ONE_PART = 50_000
_EDGES_IN_A_PART = 1_000_000
_HIGH_DEGREE = 20
_PLENTY_FOR_A_CLASS = 500


@dataclass(frozen=True)
class GraphFacts:
    edges: int
    features: Features | None
    nodes: int = 0
    width: int = 0
    train_nodes: int = 0
    class_sizes: Sequence[int] = ()
    """The training nodes of each class."""
    neighbours: NeighbourLabels = field(default_factory=NeighbourLabels)
    assigned_parts: int | None = None
    """The parts of a cut that the user has brought, or that has been made."""
    cut_share: float | None = None
    """Once the graph has been cut, the share of its edges that join two parts."""
    density: float = 0.0
    """Of a bag of words, the share of the vocabulary that a node has on average."""
    has_words: bool = False
    relations: int = 1
    """The most relations that lead into one kind of node."""
    edges_differ: bool = False
    """Whether edges differ in their relations or their attributes."""
    are_links: bool = False
    hops: int | None = None
    """Where time is unrolled, how far an example reaches."""
    winner: str | None = None
    """The shape that has won a race on the validation examples."""

    @classmethod
    def of(cls, schema: Schema, nodes: int, edges: int, train_nodes: int, neighbours: NeighbourLabels) -> Self:
        features = schema.features
        return cls(
            edges=edges,
            features=_kind_of_features(schema),
            nodes=nodes,
            width=0 if features is None else features.width,
            train_nodes=train_nodes,
            class_sizes=schema.labels.train_nodes,
            neighbours=neighbours,
            density=0.0 if features is None else features.entries / max(1, nodes * features.width),
            has_words=features is not None and features.has_words,
            relations=schema.most_relations_into_a_kind,
            edges_differ=schema.edges_differ,
            are_links=schema.links is not None,
        )

    @classmethod
    def of_shards(cls, manifest: Manifest) -> Self:
        sizes = (*manifest.size_of(manifest.section(TRAIN)), manifest.splits["train"])
        facts = cls.of(manifest.graph_schema, *sizes, manifest.neighbour_labels)
        return replace(
            facts,
            assigned_parts=len(manifest.section(TRAIN)),
            cut_share=sum(manifest.parts[part].cut_edges for part in manifest.section(TRAIN)) / max(1, facts.edges),
            hops=manifest.fixed.tables.hops if manifest.graph_schema.times else None,
        )

    @property
    def degree(self) -> float:
        return self.edges / max(1, self.nodes)

    @property
    def is_dense(self) -> bool:
        return self.degree >= _HIGH_DEGREE

    @property
    def averages_many_numbers(self) -> bool:
        return self.is_dense and self.features == "numbers" and not self.edges_differ

    def automatic_halo(self, *, has_blocks: bool) -> str:
        """What `halo.mode=auto` stands for, unless a default asks for many steps."""
        of_blocks = _MOST_EXACT_EDGES_OF_DENSE_BLOCKS if self.is_dense else _MOST_EXACT_EDGES_OF_BLOCKS
        return "exact" if self.edges <= (of_blocks if has_blocks else MOST_EXACT_EDGES) else "sampled"

    @property
    def parts(self) -> int:
        """What `partition.parts=auto` stands for, unless a default asks for more."""
        if self.assigned_parts:
            return self.assigned_parts
        if self.edges <= MOST_EXACT_EDGES:
            return 1 if self.edges <= _MOST_EDGES_IN_ONE_PART else 4
        return max(16, 2 ** math.ceil(math.log2(self.edges / _EDGES_IN_A_PART)))

    @property
    def standard_error(self) -> float:
        """The standard error of the mean training label. By chance, a useless input's gradient is about this size."""
        shares = np.array(self.class_sizes) / max(1, self.train_nodes)
        variance = np.mean(shares * (1 - shares)) if len(shares) else 1.0
        return math.sqrt(variance / max(1, self.train_nodes))

    @property
    def rarest(self) -> int:
        """The training labels of the rarest class. Numbers count as two even classes."""
        return min(self.class_sizes, default=self.train_nodes // 2)

    @property
    def is_short_of_labels(self) -> bool:
        """Whether a deep network could learn a class by heart. One small class among large ones leaves it enough."""
        outside_the_largest = self.train_nodes - max(self.class_sizes, default=0)
        return self.rarest < _PLENTY_FOR_A_CLASS and outside_the_largest < 10 * _PLENTY_FOR_A_CLASS

    @property
    def has_many_labels(self) -> bool:
        return has_many_labels(self.train_nodes, self.class_sizes)


def _kind_of_features(schema: Schema) -> Features | None:
    are_words = [features.is_bag_of_words for features in schema.groups.values()]
    if not are_words:
        return None
    return "words" if all(are_words) else "both" if any(are_words) else "numbers"


class Default(NamedTuple):
    settings: Flat
    reason: str
    shown: Sequence[str]
    """The keys that are worth printing."""
    rivals: Sequence[str] = ()
    """The shapes that a race should choose among, with this one first."""


def parsed(given: Flat, key: str) -> Settings:
    """Parse one setting, which may be text as it was typed."""
    return dotted.build({key: given[key]} if key in given else {})
