"""Cutting compressed rows into chunks with a bounded number of edges."""

import itertools

import numpy as np


def row_chunks(offsets: np.ndarray, edges: int = 1 << 22) -> list[slice]:
    """Give consecutive rows with about so many edges, and at least one chunk."""
    rows = len(offsets) - 1
    inner = np.unique(np.searchsorted(offsets, np.arange(edges, offsets[-1], edges, dtype=offsets.dtype)))
    bounds = [0, *inner[inner < rows].tolist(), rows]
    return [slice(*pair) for pair in itertools.pairwise(bounds)]
