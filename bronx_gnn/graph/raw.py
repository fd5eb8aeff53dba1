"""Features as the user gave them: columns of numbers or text, and a matrix."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.sparse import csr_array

from bronx_gnn.graph.features import Column
from bronx_gnn.graph.workspace import IN_MEMORY, Workspace
from bronx_gnn.storage import mapped

Features: TypeAlias = np.ndarray | csr_array

_BLOCK_VALUES = 1 << 22
FEWEST_WORDS = 100
_MOST_WORD_DENSITY = 0.15


@dataclass(frozen=True, eq=False)
class SparseColumn:
    """A column of numbers that only a few nodes have. NumPy reads it as `[nodes, 1]`."""

    rows: np.ndarray
    """Rising."""
    values: np.ndarray
    length: int
    absent: float
    """What the other nodes have: 0 for a count, and otherwise NaN."""

    def __len__(self) -> int:
        return self.length

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        dense = np.full((self.length, 1), self.absent, np.float32)
        dense[self.rows, 0] = self.values
        return dense

    def __getitem__(self, rows: np.ndarray) -> "SparseColumn":
        places = np.searchsorted(self.rows, rows)
        found = np.flatnonzero(places < np.searchsorted(self.rows, rows, "right"))
        return SparseColumn(found, self.values[places[found]], len(rows), self.absent)


class RawColumn(NamedTuple):
    column: Column
    values: Any
    """`[nodes, length]` numbers with NaN for a blank, a `SparseColumn`, or text with null for a blank."""


class RawFeatures(NamedTuple):
    """One group of features, with a row for each node of its kind."""

    columns: Sequence[RawColumn] = ()
    matrix: Features | None = None
    names: Sequence[str] = ()
    """The names of the matrix's columns, if it came as a table."""

    @property
    def is_empty(self) -> bool:
        return self.matrix is None and not self.columns

    @property
    def rows(self) -> int:
        return len(self.columns[0].values) if self.matrix is None else self.matrix.shape[0]

    @property
    def values(self) -> int:
        """The stored 32-bit numbers. A sparse entry counts as two, for its index, and so does a table's cell."""
        count = 0 if self.matrix is None else self.matrix.size * (1 if isinstance(self.matrix, np.ndarray) else 2)
        for column, values in self.columns:
            cells = len(values.rows if isinstance(values, SparseColumn) else values)
            count += 2 * cells * (1 if column.holds_text else column.length)
        return count

    def take(self, rows: np.ndarray) -> "RawFeatures":
        columns = [
            RawColumn(column, values.take(rows) if column.holds_text else values[rows])
            for column, values in self.columns
        ]
        return RawFeatures(columns, None if self.matrix is None else self.matrix[rows], self.names)

    def as_of(self, times: np.ndarray | float) -> "RawFeatures":
        """Turn each date into its age at these times, in days. A date that has not come yet is blank."""
        columns = []
        for column, values in self.columns:
            if column.type == "date":
                ages = np.reshape(times, (-1, 1)) - values
                values = np.where((ages >= 0) & np.isfinite(ages), ages, np.nan)
            columns.append(RawColumn(column, values))
        return self._replace(columns=columns)


def row_blocks(features: Features) -> Iterator[tuple[int, Features]]:
    """Yield the features a few megabytes at a time, each block with its first row, so that no pass copies them all."""
    rows = features.shape[0]
    step = max(1, _BLOCK_VALUES * rows // max(1, features.size))
    for block in mapped.chunks(rows, step):
        yield block.start, features[block]


def in_enough_precision(values: np.ndarray, workspace: Workspace = IN_MEMORY) -> np.ndarray:
    """Cast to float32, unless that would round whole numbers, as it does Unix times."""
    with np.errstate(over="ignore"):  # What overflows becomes infinite, and `Graph` then says where it is.
        is_exact = values.dtype.itemsize <= 4 and values.dtype.kind == "f"
        blocks = () if is_exact else mapped.blocks(values)
        largest = np.max([0, *(np.abs(block.astype(np.float32)).max(initial=0) for block in blocks)])
        dtype = np.float64 if 2**24 < largest < np.inf else np.float32
        if values.dtype == dtype:
            return values
        return workspace.join(values[rows].astype(dtype) for rows in workspace.chunks(len(values), values[:1].size))


def padded(values: np.ndarray, rows: int, fill: float, workspace: Workspace) -> np.ndarray:
    """Add so many rows of `fill`."""
    if not rows:
        return values
    more = np.broadcast_to(values.dtype.type(fill), (rows, *values.shape[1:]))
    return workspace.join(itertools.chain(mapped.blocks(values), mapped.blocks(more)))


def is_bag_of_words(matrices: Sequence[np.ndarray]) -> bool:
    """Whether dense features are many, mostly zero and next to never negative. No single cell decides it."""
    if sum(matrix.shape[1] for matrix in matrices) < FEWEST_WORDS:
        return False
    nonzero = count_nonzero(matrices)
    if nonzero >= _MOST_WORD_DENSITY * sum(matrix.size for matrix in matrices):
        return False
    negative = sum(np.count_nonzero(block < 0) for matrix in matrices for block in mapped.blocks(matrix))
    return bool(negative <= 0.01 * nonzero)


def count_nonzero(matrices: Sequence[np.ndarray]) -> int:
    """Count the entries that are neither zero nor blank."""
    return int(sum(np.count_nonzero(np.abs(block) > 0) for matrix in matrices for block in mapped.blocks(matrix)))
