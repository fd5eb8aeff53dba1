"""Executors that bound the memory of a prediction, by running some rows and some heads at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bronx_gnn.graph import on_disk
from bronx_gnn.graph.local import Edges, LocalGraph, Nodes
from bronx_gnn.kernels.backends import Backend
from bronx_gnn.model.executor import Executor


@dataclass(frozen=True)
class InChunks(Executor):
    """The nodes' states stay on `host`, where the graph's nodes are, and `device` has one chunk of them."""

    device: torch.device
    host: torch.device
    rows: int
    heads: int
    _projected: WeakKeyDictionary[object, dict[object, Tensor]] = field(default_factory=WeakKeyDictionary)

    def by_rows(self, function: Callable[..., Tensor], *inputs: Tensor | Nodes) -> Tensor:
        rows = len(inputs[0])
        chunks = (slice(start, start + self.rows) for start in range(0, max(rows, 1), self.rows))
        return self._joined((function(*(each[chunk].to(self.device) for each in inputs)) for chunk in chunks), rows, 0)

    def by_heads(self, function: Callable[[range], Tensor], heads: int) -> Tensor:
        chunks = (range(start, start + self.heads) for start in range(0, heads, self.heads))
        return self._joined(map(function, chunks), heads, 2)

    def prepare(self, normalise: Callable[[Tensor], Tensor], state: Tensor) -> Tensor:
        return state  # The host would otherwise hold a normalised copy.

    def project(
        self,
        key: object,
        function: Callable[[Tensor], Sequence[Tensor]],
        normalise: Callable[[Tensor], Tensor],
        prepared: Tensor,
    ) -> Sequence[Tensor]:
        """The result is kept for as long as the state lives, so all heads and samples that start from it share it."""
        known = self._projected.setdefault(prepared.untyped_storage(), {})
        if key not in known:
            known[key] = self.by_rows(lambda rows: torch.stack(list(function(normalise(rows))), dim=1), prepared)
        return known[key].unbind(1)

    def divided(self, state: Tensor, divisor: float) -> Tensor:
        if state.requires_grad:  # As in an explanation.
            return state / divisor
        for rows in on_disk.chunks(state):
            state[rows] /= divisor
        return state

    def on_device(self, values: Tensor) -> Tensor:
        return on_disk.loaded(values).to(self.device)

    def whole_on_device(self, graph: LocalGraph) -> LocalGraph:
        return graph.to(self.device)

    def _empty(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return like.new_empty(shape, device=self.host)

    def _joined(self, results: Iterator[Tensor], length: int, dim: int) -> Tensor:
        """Concatenate on the host, without ever holding all of the chunks beside the whole."""
        chunk: Tensor | None = next(results)
        assert chunk is not None
        if chunk.shape[dim] == length:
            return chunk.to(self.host)
        whole = self._empty((*chunk.shape[:dim], length, *chunk.shape[dim + 1 :]), chunk)
        start = 0
        while chunk is not None:
            on_disk.copy(chunk, whole.narrow(dim, start, chunk.shape[dim]))
            start += chunk.shape[dim]
            del chunk
            chunk = next(results, None)
        return whole


class FromDisk(InChunks):
    """The executor for a graph in mapped files. States, and whatever has a row for each edge, go to such files too."""

    def backend(self, name: str, device: torch.device) -> Backend:
        from bronx_gnn.kernels.cpu.streamed import StreamedBackend  # Late, so that a GPU job need not wait for Numba.

        return StreamedBackend()

    def by_edges(self, function: Callable[[Edges], Sequence[Tensor]], edges: Edges) -> Sequence[Tensor]:
        return edges.by_chunks(lambda chunk: torch.stack(list(function(chunk)), dim=1)).unbind(1)

    def joined_edges(self, pieces: Iterable[Tensor]) -> Tensor:
        return on_disk.joined(pieces)

    def _empty(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return on_disk.empty(shape, like.dtype)
