"""An order of the nodes in which neighbours lie close, so that the rows a kernel gathers tend to be in the cache.

Nodes merge into small clusters by label propagation, the clusters into larger ones, and so on. Laying out each
cluster in one piece suits every level of the cache at once.
"""

import numpy as np
from scipy.sparse import csr_array

from bronx_gnn.jit import Kernel, over_rows

_GROWTH = 8
"""How much larger the clusters of each level may be."""
_SWEEPS = 3


def neighbours_together(offsets: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Order the nodes of a square pattern so that neighbours lie close together."""
    nodes = len(offsets) - 1
    graph = csr_array((np.ones(len(columns), np.float32), columns, offsets), shape=(nodes, nodes))
    sizes = np.ones(nodes, np.int64)
    cluster_of = np.arange(nodes)
    most = _GROWTH**2
    # Rows of one length in a run also let the processor predict where each ends.
    sort_keys = [np.diff(offsets)]
    while most < nodes:
        labels = np.arange(len(sizes))
        pattern = (graph.indptr.astype(np.int64), graph.indices.astype(np.int32, copy=False), graph.data)
        over_rows(
            _propagate, (), 1, *pattern, np.argsort(sizes + np.diff(graph.indptr), kind="stable"), sizes, most, labels
        )
        _, labels = np.unique(labels, return_inverse=True)
        members = csr_array((np.ones(len(labels), np.float32), labels, np.arange(len(labels) + 1)))
        graph = members.T.tocsr() @ graph @ members
        sizes = np.bincount(labels, sizes).astype(np.int64)
        cluster_of = labels[cluster_of]
        most = most * _GROWTH
        sort_keys.append(cluster_of)
    return np.lexsort(sort_keys)


def _propagate() -> Kernel:
    """Let each node in turn join the cluster that it has most edges with, if that has room."""

    def kernel(
        _: np.ndarray,
        offsets: np.ndarray,
        columns: np.ndarray,
        strengths: np.ndarray,
        turns: np.ndarray,
        sizes: np.ndarray,
        most: int,
        labels: np.ndarray,
    ) -> None:
        filled = sizes.copy()
        pull = np.zeros(len(sizes), np.float32)
        for _sweep in range(_SWEEPS):
            for node in turns:
                for edge in range(offsets[node], offsets[node + 1]):
                    if columns[edge] != node:
                        pull[labels[columns[edge]]] += strengths[edge]
                best = labels[node]
                filled[best] -= sizes[node]
                strongest = pull[best]
                for edge in range(offsets[node], offsets[node + 1]):
                    label = labels[columns[edge]]
                    if pull[label] > strongest and filled[label] + sizes[node] <= most:
                        best = label
                        strongest = pull[label]
                    pull[label] = 0
                labels[node] = best
                filled[best] += sizes[node]

    return kernel
