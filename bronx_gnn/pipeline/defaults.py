"""Settings that follow from the graph. None follows from the machine or the number of workers."""

import math
from typing import NamedTuple

from bronx_gnn.config import resolve
from bronx_gnn.config.defaults import FEW_FEATURES, MANY_LABELS
from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.split import TRAIN
from bronx_gnn.graph.whole import Graph
from bronx_gnn.partition.manifest import Manifest

_MOST_EDGES_IN_ONE_PART = 50_000
_MOST_EXACT_EDGES = 1_000_000
_EDGES_IN_A_PART = 1_000_000
_MANY_LABELS_FOR_A_CLASS = 100
_FEW_FEATURES = 16


class Traits(NamedTuple):
    """What defaults go by."""

    edges: int
    features: str | None
    """`sparse` for counts of words and the like, and otherwise `dense`."""
    train_nodes: int = 0
    classes: int = 0
    width: int = 0

    @classmethod
    def of_graph(cls, graph: Graph) -> "Traits":
        features = None if graph.features is None else "sparse" if hasattr(graph.features, "nnz") else "dense"
        train_nodes = int((graph.split == TRAIN).sum())
        return cls(
            graph.num_edges,
            features,
            train_nodes,
            len(graph.classes),
            0 if graph.features is None else graph.features.shape[1],
        )

    @classmethod
    def of_shards(cls, manifest: Manifest) -> "Traits":
        info = manifest.features
        features = None if info is None else "dense" if any(info.shift) else info.layout
        return cls(
            manifest.num_edges,
            features,
            manifest.splits["train"],
            len(manifest.labels.classes),
            info.width if info else 0,
        )

    @property
    def defaults(self) -> resolve.Flat:
        if self.train_nodes < _MANY_LABELS_FOR_A_CLASS * max(2, self.classes):
            return {}
        return MANY_LABELS | (FEW_FEATURES if 0 < self.width < _FEW_FEATURES else {})


def choose_parts(num_edges: int) -> int:
    if num_edges <= _MOST_EDGES_IN_ONE_PART:
        return 1
    if num_edges <= _MOST_EXACT_EDGES:
        return 4
    return max(16, 2 ** math.ceil(math.log2(num_edges / _EDGES_IN_A_PART)))


def settle(settings: Settings, traits: Traits) -> Settings:
    """Decide what is left at `auto`."""
    has_features = traits.features is not None and settings.data.features != "none"
    automatic = {
        "partition.parts": choose_parts(traits.edges),
        "halo.mode": "exact" if traits.edges <= _MOST_EXACT_EDGES else "sampled",
        "data.scaling": "none" if not has_features else "unit" if traits.features == "sparse" else "standard",
        "data.label_input": 0.0 if has_features else 0.5,
    }
    given = resolve.flatten(settings)
    settings = resolve.changed(settings, {key: value for key, value in automatic.items() if given[key] == "auto"})
    if not has_features and not settings.data.label_input:
        raise BadInput("With data.features=none and data.label_input=0 the model has no input. Raise data.label_input.")
    return settings
