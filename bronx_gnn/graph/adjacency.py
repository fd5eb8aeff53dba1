"""A sparse pattern in compressed rows, and its transpose."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from jaxtyping import Int32, Int64
from torch import Tensor

from bronx_gnn.graph.chunks import row_chunks
from bronx_gnn.graph.transfer import moved

EDGES_AT_ONCE = 1 << 22


@dataclass(frozen=True, eq=False)
class Adjacency:
    """Edges grouped by destination: a row is a destination and a column a source.

    The edges 1→0, 2→0 and 0→1 give offsets [0, 2, 3] and columns [1, 2, 0]. An edge is named by its position in
    `columns`. There are more columns than rows where some sources belong to other workers.
    """

    offsets: Int64[Tensor, " rows+1"]
    columns: Int32[Tensor, " edges"]
    num_columns: int
    chosen_rows: Int32[Tensor, " chosen"] | None = None
    """The only rows that a product works out, if not all."""

    @classmethod
    def from_edges(
        cls, rows: Tensor, columns: Tensor, num_rows: int, num_columns: int
    ) -> tuple["Adjacency", Int64[Tensor, " edges"]]:
        """Group edges by row, keeping repeats and their order. Also gives where each edge stood in the input."""
        if rows.device.type == "cpu":
            # SciPy's change of format is a counting sort, several times quicker than torch's comparison sort.
            count = len(rows)
            by_edge = (np.ones(count, np.int8), rows.numpy(), np.arange(count + 1))
            by_row = scipy.sparse.csr_array(by_edge, shape=(count, num_rows)).tocsc()
            offsets = torch.from_numpy(by_row.indptr).long()
            order = torch.from_numpy(by_row.indices).long()
        else:
            sorted_rows, order = rows.sort(stable=True)
            offsets = torch.searchsorted(sorted_rows, torch.arange(num_rows + 1, device=rows.device, dtype=rows.dtype))
        return cls(offsets, columns.int().index_select(0, order), num_columns), order

    @property
    def num_rows(self) -> int:
        return len(self.offsets) - 1

    @property
    def num_edges(self) -> int:
        return len(self.columns)

    @cached_property
    def rows(self) -> Int32[Tensor, " edges"]:
        """The row of each edge."""
        return torch.repeat_interleave(self.offsets.diff().int(), output_size=self.num_edges)

    def chunks(self) -> Iterator["Chunk"]:
        """Yield one chunk or more of consecutive rows, each with a bounded number of edges."""
        if self.num_edges <= EDGES_AT_ONCE:
            yield Chunk(slice(0, self.num_rows), slice(0, self.num_edges), self)
            return
        on_host = self.offsets.cpu().numpy()
        for rows in row_chunks(on_host, EDGES_AT_ONCE):
            edges = slice(int(on_host[rows.start]), int(on_host[rows.stop]))
            offsets = self.offsets[rows.start : rows.stop + 1] - edges.start
            yield Chunk(rows, edges, Adjacency(offsets, self.columns[edges], self.num_columns))

    @cached_property
    def working_rows(self) -> Int32[Tensor, " chosen"]:
        if self.chosen_rows is not None:
            return self.chosen_rows
        return torch.arange(self.num_rows, dtype=torch.int32, device=self.offsets.device)

    @cached_property
    def interior_and_boundary(self) -> tuple["Adjacency", "Adjacency"]:
        """Divide the rows into those whose sources are all this worker's, and the others."""
        outside = torch.zeros(self.num_rows, dtype=torch.bool, device=self.offsets.device)
        outside[self.rows[self.columns >= self.num_rows]] = True
        return self._only(~outside), self._only(outside)

    @cached_property
    def owned_and_halo(self) -> tuple["Adjacency", "Adjacency"]:
        """Divide a transpose into the rows of this worker's nodes and those of the halo."""
        is_owned = self.working_rows < self.num_columns
        return self._only(is_owned), self._only(~is_owned)

    def _only(self, chosen: Tensor) -> "Adjacency":
        return replace(self, chosen_rows=self.working_rows[chosen])

    @cached_property
    def transpose(self) -> tuple["Adjacency", Int64[Tensor, " edges"]]:
        """The same edges grouped by source, and the position here of each of them."""
        return Adjacency.from_edges(self.columns, self.rows, self.num_columns, self.num_rows)

    def to(self, device: torch.device) -> "Adjacency":
        if self.offsets.device == device:
            return self
        return Adjacency(moved(self.offsets, device), moved(self.columns, device), self.num_columns)


class Chunk(NamedTuple):
    rows: slice
    edges: slice
    adjacency: Adjacency
    """Those rows alone, with all of the columns."""
