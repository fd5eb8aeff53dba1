"""Tensors and graphs that lie in the scratch folder. Torch takes them like any other.

The functions here go through one a chunk at a time, so that little of it is resident. They serve other tensors too.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from bronx_gnn.graph.adjacency import Adjacency, Chunk
from bronx_gnn.graph.local import Edges, LocalGraph, Nodes
from bronx_gnn.storage import mapped

release = mapped.release


def holds(values: Tensor) -> bool:
    return values.device.type == "cpu" and mapped.holds(values.data_ptr())


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Make a tensor of zeros in a mapped file."""
    size = math.prod(shape) * dtype.itemsize
    return torch.from_numpy(mapped.empty((max(size, 8),), "uint8"))[:size].view(dtype).view(tuple(shape))


def chunks(*tensors: Tensor) -> Iterator[slice]:
    """Cut rows that are equally many into chunks. The rows of a view count with the gaps between them."""
    rows = len(tensors[0])
    row_bytes = max(_row_bytes(each) for each in tensors)
    return mapped.chunks(rows, max(1, mapped.CHUNK_BYTES // row_bytes if any(map(holds, tensors)) else rows))


def copy(source: Tensor, target: Tensor) -> Tensor:
    for rows in chunks(source, target):
        target[rows] = source[rows]
    return target


def loaded(values: Tensor) -> Tensor:
    """Bring the values into memory."""
    return copy(values, torch.empty(values.shape, dtype=values.dtype)) if holds(values) else values


def joined(pieces: Iterable[Tensor]) -> Tensor:
    """`torch.cat` of one piece or more, on disk."""
    file = mapped.SpillFile()
    for piece in pieces:
        file.append(piece.numpy())
    return torch.from_numpy(file.finish())


def by_chunks(function: Callable[[slice], Sequence[Tensor]], like: Tensor, most_rows: int) -> list[Tensor]:
    """Join what the function gives for each chunk of `like`'s rows. Matrices go to disk if that is where it lies."""
    wholes: list[Tensor] = []
    for rows in mapped.chunks(len(like), most_rows):
        pieces = function(rows)
        if not wholes:
            for piece in pieces:
                allocate: Any = empty if holds(like) and piece.ndim > 1 else torch.empty
                wholes.append(allocate((len(like), *piece.shape[1:]), dtype=piece.dtype))
        for whole, piece in zip(wholes, pieces, strict=True):
            whole[rows] = piece
    return wholes


def take(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`. Where the values are on disk, the rows rise, and many of them are given on disk too."""
    if not holds(values):
        return values[rows]
    rows = rows.nonzero().squeeze(1) if rows.dtype == torch.bool else rows
    pieces = (values[rows[window]] for window in mapped.windows(rows.numpy(), _row_bytes(values)))
    is_small = len(rows) * _row_bytes(values) <= 2 * mapped.CHUNK_BYTES
    return torch.cat(list(pieces)) if is_small else joined(pieces)


def of_examples(values: Tensor, graph: LocalGraph) -> Tensor:
    """Take for each example the row of its first node."""
    return values if graph.predicts_each_node else take(values, graph.examples.rows.to(values.device))


class MappedAdjacency(Adjacency):
    def chunks(self) -> Iterator[Chunk]:
        for chunk in super().chunks():
            yield chunk
            release()


class MappedEdges(Edges):
    def by_chunks(self, function: Callable[..., Tensor], *values: Tensor) -> Tensor:
        return joined(
            function(Edges(adjacency, self.keys[edges], self.data[edges]), *(each[edges] for each in values))
            for _, edges, adjacency in self.adjacency.chunks()
        )


class MappedNodes(Nodes):
    def _take(self, values: Any, rows: Tensor) -> Any:
        return take(values, rows) if isinstance(values, Tensor) else values.index_select(0, rows)


def _row_bytes(values: Tensor) -> int:
    return max(1, values.stride(0), values.shape[1:].numel()) * values.element_size()
