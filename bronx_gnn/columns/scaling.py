"""The scales of numbers: measured once over the training graph, and applied to any graph."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.sparse import csr_array

from bronx_gnn.graph.features import Scaling
from bronx_gnn.graph.raw import Features

NORMS = {"row": 1, "unit": 2}
"""The values of `data.scaling` that normalise each row, with the order of their norm."""


def measure_scaling(
    blocks: Callable[[], Iterator[Features]], shape: tuple[int, ...], centred: np.ndarray | bool
) -> Scaling:
    """Measure the values that `blocks` yields. A later graph's may leave the range of these by as much again."""
    rows, width = shape
    if not rows:  # A kind may have no nodes yet.
        return Scaling(shift=[0.0] * width, scale=[1.0] * width)
    low = np.full(width, np.inf)
    high = -low
    total = np.zeros(width)
    for block in blocks():
        ends = [each if isinstance(each, np.ndarray) else each.toarray() for each in (block.min(0), block.max(0))]
        low = np.minimum(low, ends[0].ravel())
        high = np.maximum(high, ends[1].ravel())
        total += block.astype(np.float64).sum(axis=0)
    mean = total / rows
    # Two passes: the mean of squares minus the squared mean loses a small spread around a large value.
    spread = np.sqrt(sum(_squared_distances(block, mean) for block in blocks()) / rows)
    span = high - low
    return Scaling(
        shift=np.where(centred, mean, 0).tolist(),
        scale=np.where(span > 0, spread, 1).tolist(),
        low=(low - span).tolist(),
        high=(high + span).tolist(),
    )


def _squared_distances(block: Features, mean: np.ndarray) -> np.ndarray:
    """Sum the squared distances from the mean, for each column."""
    if isinstance(block, np.ndarray):
        return np.square(block - mean).sum(axis=0)
    stored = np.bincount(block.indices, np.square(block.data - mean[block.indices]), len(mean))
    return stored + (block.shape[0] - np.bincount(block.indices, minlength=len(mean))) * mean**2


def scaled(block: Features, statistics: Scaling, scaling: str) -> Features:
    """Scale and bound `block`, perhaps in place. The bounds are left out where each row is normalised anyway."""
    values = block if isinstance(block, np.ndarray) else block.data

    def for_values(numbers: list[float]) -> np.ndarray:
        with np.errstate(over="ignore"):
            by_feature = np.array(numbers).astype(values.dtype)
        return by_feature if isinstance(block, np.ndarray) else by_feature[block.indices]

    if statistics.low is not None and statistics.high is not None and scaling not in NORMS:
        values.clip(for_values(statistics.low), for_values(statistics.high), out=values)
    if scaling != "standard":
        return block
    if isinstance(block, csr_array):
        values /= for_values(statistics.scale)
        return _with_amounts_centred(block, statistics)
    values -= for_values(statistics.shift)
    values /= for_values(statistics.scale)
    return block


def _with_amounts_centred(block: csr_array, statistics: Scaling) -> csr_array:
    """Centre the amounts of a sparse block, whose zeros are not stored and have to move too."""
    if not any(statistics.shift):
        return block
    centres = csr_array(np.divide([statistics.shift], statistics.scale), dtype=block.dtype)
    return block - centres[np.zeros(block.shape[0], int)]
