"""Rows that live on other workers, fetched in the forward pass, with their gradients sent home in the backward one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from bronx_gnn.distributed.sums import sum_over
from bronx_gnn.graph.indexing import add_at


class HaloExchange:
    """One worker's `Halo`. Its buffers hold owned rows first, then halo rows grouped by owner.

    Every method is a collective call: each worker makes the same calls in the same order, also with no rows.
    """

    def __init__(
        self, owned_ids: Tensor, halo_ids: Tensor, halo_owners: Tensor, *, num_edges: int, group: dist.ProcessGroup
    ) -> None:
        """Agree who sends what. `halo_owners` gives the rank that owns each of `halo_ids`, in rising order."""
        self._group = group
        self._halo_ids = halo_ids
        self._halo_owners = halo_owners
        self.num_owned = len(owned_ids)
        self.num_rows = len(owned_ids) + len(halo_ids)

        wanted = torch.bincount(halo_owners, minlength=group.size())
        asked = torch.empty_like(wanted)
        dist.all_to_all_single(asked, wanted, group=group)
        self._receive_counts = wanted.tolist()
        self._send_counts = asked.tolist()

        asked_ids = halo_ids.new_empty(sum(self._send_counts))
        dist.all_to_all_single(asked_ids, halo_ids, self._send_counts, self._receive_counts, group=group)
        sorted_ids, order = owned_ids.sort()
        self._send_rows: Int64[Tensor, " sent"] = order[torch.searchsorted(sorted_ids, asked_ids)]

        largest = wanted.new_tensor([self.num_rows, num_edges])
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
        self.max_rows, self.max_edges = largest.tolist()
        self.bytes_sent = 0

    def narrowed(self, owned_ids: Tensor, kept: Bool[Tensor, " halo"], num_edges: int) -> "HaloExchange":
        """Give the exchange for some of the owned rows and some of the halo's."""
        owners = self._halo_owners[kept]
        return HaloExchange(owned_ids, self._halo_ids[kept], owners, num_edges=num_edges, group=self._group)

    @contextlib.contextmanager
    def filling(self, rows: Float[Tensor, "rows ..."]) -> Iterator[None]:
        outgoing = rows.index_select(0, self._send_rows)
        under_way = self._swap(rows[self.num_owned :], outgoing, self._receive_counts, self._send_counts)
        yield
        under_way.wait()

    @contextlib.contextmanager
    def accumulating_to_owners(self, rows: Float[Tensor, "rows ..."]) -> Iterator[None]:
        incoming = rows.new_empty(len(self._send_rows), *rows.shape[1:])
        under_way = self._swap(incoming, rows[self.num_owned :], self._send_counts, self._receive_counts)
        yield
        under_way.wait()
        add_at(rows, self._send_rows, incoming)

    def sum(self, values: Tensor) -> Tensor:
        return sum_over(self._group, values)

    def _swap(self, incoming: Tensor, outgoing: Tensor, incoming_counts: list[int], outgoing_counts: list[int]) -> Any:
        self.bytes_sent += outgoing.nbytes
        return dist.all_to_all_single(incoming, outgoing, incoming_counts, outgoing_counts, self._group, async_op=True)
