"""Sharing out a graph's edges among the threads of a kernel."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.jit import Kernel, run_kernel, threads_for

_ROW_COST_IN_EDGES = 3
"""Starting and finishing a row takes about as long as this many edges."""

_bounds: WeakKeyDictionary[Adjacency, dict[int, np.ndarray]] = WeakKeyDictionary()


def over_edges(
    factory: Callable[..., Kernel], shape: tuple[int, ...], adjacency: Adjacency, *args: Any, threads: int = 0
) -> None:
    """Run `factory(*shape)` as `kernel(bounds, offsets, columns, *args)`, each thread on rows with equal work."""
    bounds = row_bounds(adjacency, threads or threads_for(adjacency.num_edges))
    run_kernel(factory, shape, bounds, adjacency.offsets, adjacency.columns, *args)


def row_bounds(adjacency: Adjacency, threads: int) -> np.ndarray:
    """Among the working rows."""
    known = _bounds.setdefault(adjacency, {1: np.array([0, len(adjacency.working_rows)])})
    if threads not in known:
        costs = np.diff(adjacency.offsets.numpy())[adjacency.working_rows.numpy()] + _ROW_COST_IN_EDGES
        work = np.pad(costs.cumsum(), (1, 0))
        known[threads] = np.searchsorted(work, np.arange(threads + 1) * work[-1] // threads)
    return known[threads]


def scattering_threads(adjacency: Adjacency) -> int:
    """Count the threads that pay for themselves in a kernel in which each has a copy of the sources' rows."""
    degree = adjacency.num_edges // max(1, adjacency.num_columns)
    return min(threads_for(adjacency.num_edges), max(2, degree // 2))


def copies_of(like: Tensor, threads: int) -> Tensor:
    return like.new_zeros(threads, *like.shape)


def sum_of(copies: Tensor) -> Tensor:
    return copies[0] if len(copies) == 1 else copies.sum(0)
