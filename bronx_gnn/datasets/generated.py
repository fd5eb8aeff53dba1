"""A seeded generator of labelled graphs: a degree-corrected stochastic block model with noisy features."""

import numpy as np

from bronx_gnn.datasets.dataset import Dataset
from bronx_gnn.datasets.splits import per_class_split
from bronx_gnn.graph.rows import two_way

_COMMUNITY_NODES = 150
_STRAY_LABELS = 0.08
_SIGNAL = 1.6
"""The length of a class's mean feature vector, where the noise has spread 1 in every direction."""


def generate(
    nodes: int = 3000,
    *,
    degree: float = 8.0,
    features: int = 32,
    classes: int = 6,
    mixing: float = 0.2,
    seed: int = 0,
    split_seed: int = 0,
) -> Dataset:
    """Nodes fall in communities, each mostly of one class. A share `mixing` of the edges ignores communities.

    `degree` is the mean number of neighbours before repeated edges merge. Degrees follow a power law.
    """
    rng = np.random.default_rng(seed)
    # Nodes are made in community order, so that a community is a range, and shuffled at the end.
    communities = max(classes, nodes // _COMMUNITY_NODES)
    community = np.sort(rng.integers(communities, size=nodes))
    pull = np.minimum(1 + rng.pareto(2.0, nodes), np.sqrt(nodes))
    reach = np.concatenate([[0.0], np.cumsum(pull)])
    borders = reach[np.searchsorted(community, np.arange(communities + 1))]
    index = rng.permutation(nodes).astype(np.int32)

    sources = []
    destinations = []
    for first in range(0, nodes, 1 << 16):
        batch = np.arange(first, min(first + (1 << 16), nodes))
        ends = np.repeat(batch, rng.poisson(pull[batch] * (degree / 2 * nodes / reach[-1])))
        roams = rng.random(len(ends)) < mixing
        low = np.where(roams, 0.0, borders[community[ends]])
        high = np.where(roams, reach[-1], borders[community[ends] + 1])
        others = np.searchsorted(reach, rng.uniform(low, high), side="right") - 1
        sources.append(index[ends])
        destinations.append(index[np.minimum(others, nodes - 1)])
    incoming = two_way(np.concatenate(sources), np.concatenate(destinations), nodes)

    labels = np.empty(nodes, np.int64)
    labels[index] = np.where(rng.random(nodes) < _STRAY_LABELS, rng.integers(classes, size=nodes), community % classes)
    centres = rng.standard_normal((classes, features), np.float32)
    centres *= _SIGNAL / np.linalg.norm(centres, axis=1, keepdims=True)
    values = rng.standard_normal((nodes, features), np.float32)
    for label, centre in enumerate(centres):
        values[labels == label] += centre
    return Dataset("generated", incoming, values, labels, list(range(classes)), per_class_split(labels, split_seed))
