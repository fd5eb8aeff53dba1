"""A hub's row cut into segments, each for a program of its own. One program would walk it while all others wait."""

from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Int64
from torch import Tensor
from torch.nn.functional import pad

from bronx_gnn.graph.adjacency import Adjacency

MOST_EDGES = 2048
"""Of a row that one program takes whole, and of a segment."""


@dataclass(frozen=True, eq=False)
class Hubs:
    """With segments of 2 edges, the offsets [0, 3, 4, 8] have the hubs 0 and 2.

    Then `segments` has the offsets [0, 2, 3, 4, 6, 8, 8] and works on its rows [0, 1, 3, 4]. Its rows 2 and 5 are the
    gaps after each hub, which let the edges keep their numbers. `owners` is [0, 0, 0, 2, 2, 2].
    """

    others: Adjacency
    """The same edges, with only the short rows to work on."""
    segments: Adjacency
    owners: Int64[Tensor, " segments"]
    """The row from which each segment is cut."""
    joining: Adjacency
    """A row for each of the whole's. It works on the hubs, whose columns are their segments."""

    @cached_property
    def edges(self) -> tuple[Int64[Tensor, " edges"], Int64[Tensor, " edges"]]:
        """The hubs' edges, and the row of each."""
        working = self.segments.working_rows.long()
        starts = self.segments.offsets[working]
        segment, place = _places(self.segments.offsets[working + 1] - starts)
        return starts[segment] + place, self.owners[working[segment]]


_found: WeakKeyDictionary[Adjacency, Hubs | None] = WeakKeyDictionary()


def hubs_of(adjacency: Adjacency) -> Hubs | None:
    """Cut the hubs among the working rows, if there are any. The first call for an adjacency waits for the device."""
    if adjacency.num_edges <= MOST_EDGES:
        return None
    if adjacency not in _found:
        _found[adjacency] = _cut(adjacency)
    return _found[adjacency]


def _cut(adjacency: Adjacency) -> Hubs | None:
    offsets = adjacency.offsets
    working = adjacency.working_rows
    is_hub = offsets.diff()[working] > MOST_EDGES
    rows = working[is_hub].long()
    if not len(rows):
        return None
    counts = (offsets[rows + 1] - offsets[rows] + MOST_EDGES - 1) // MOST_EDGES
    hub, place = _places(counts + 1)
    owners = rows[hub]
    starts = torch.minimum(offsets[owners] + MOST_EDGES * place, offsets[owners + 1])
    real = (place < counts[hub]).nonzero().squeeze(1).int()
    of_rows = offsets.new_zeros(adjacency.num_rows).index_copy_(0, rows, counts)
    return Hubs(
        others=replace(adjacency, chosen_rows=working[~is_hub]),
        segments=Adjacency(torch.cat([starts, starts[-1:]]), adjacency.columns, adjacency.num_columns, real),
        owners=owners,
        joining=Adjacency(pad(of_rows.cumsum(0), (1, 0)), real, len(owners), rows.int()),
    )


def _places(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Give the run of each item and its place there: [2, 1] gives [0, 0, 1] and [0, 1, 0]."""
    runs = torch.repeat_interleave(counts)
    return runs, torch.arange(len(runs), device=counts.device) - (counts.cumsum(0) - counts)[runs]
