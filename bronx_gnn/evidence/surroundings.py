"""What lies around each end of a pair once their own edge is left out, and how alike the two ends are.

A false edge brings its own ends together in any measure that goes through the graph, so no measure here sees it. A pair
gets the same numbers whether or not it is an edge. A hub is known by a fixed number of its neighbours, which a hash
chooses, so the work for a pair is bounded, and two hubs are known by the same ones where they can be.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int, Int64
from torch import Tensor, nn

from bronx_gnn.evidence.space import Placed, times
from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.local import SparseRows
from bronx_gnn.noise.keys import mixed_keys

MOST_NEIGHBOURS = 64
NOBODY = -1
_NEIGHBOUR = 0.5
"""What a neighbour counts for, beside the node itself."""


class Ends(NamedTuple):
    """Some nodes, each seen without one of its edges, or with all."""

    nodes: Int64[Tensor, " ends"]
    degrees: Float[Tensor, " ends"]
    walks: list[SparseRows]
    """The chance of being at each node, after each hop."""

    meetings: list[SparseRows]
    """The same over that node's degree. Dotted with another end's walk, it is the chance of a walk between them."""

    smoothed: list[Float[Tensor, "ends components"]]
    """Their places, and then these with what lies one hop further each time, at length 1."""


@dataclass(frozen=True)
class Surroundings:
    neighbours: Adjacency
    """As `first_neighbours` gives them."""

    degrees: Int[Tensor, " nodes"]
    placed: Placed
    trust: Float[Tensor, " edges"] | None = None
    """What each neighbour counts for in its node's smoothed place, if not all count the same."""

    def ends(self, nodes: Tensor, partners: Tensor, hops: int, width: int = MOST_NEIGHBOURS) -> Ends:
        """Describe each node without its edge to its partner, which is `NOBODY` where there is no such edge."""
        from bronx_gnn.kernels.cpu.walks import walk  # Late, so that only those who walk wait for Numba.

        walks = walk(self.neighbours, nodes, partners, hops, width)
        is_parted = partners != NOBODY
        meetings = []
        smoothed = [self.placed.places[nodes]]
        for hop, each in enumerate(walks):
            rows = each.pattern.rows
            reached = each.pattern.columns
            degrees = self.degrees.index_select(0, reached)
            if hop:
                is_an_end = (reached == nodes.index_select(0, rows)) | (reached == partners.index_select(0, rows))
                degrees = degrees - (is_an_end & is_parted.index_select(0, rows)).int()
            meetings.append(SparseRows(each.pattern, each.values / degrees.clamp_min(1)))
            heard = times(each if hop else self._heard(each, nodes, partners), self.placed.places)
            smoothed.append(nn.functional.normalize(smoothed[-1] + (hop + 1 if hop else _NEIGHBOUR) * heard))
        return Ends(nodes, (self.degrees[nodes] - is_parted.int()).float(), walks, meetings, smoothed)

    def _heard(self, first_hop: SparseRows, nodes: Tensor, partners: Tensor) -> SparseRows:
        if self.trust is None:
            return SparseRows(first_hop.pattern, torch.ones_like(first_hop.values))
        heard = SparseRows(self.neighbours, self.trust).index_select(0, nodes)
        heard.values.masked_fill_(heard.pattern.columns == partners.index_select(0, heard.pattern.rows), 0)
        return heard


@dataclass(frozen=True)
class Pairs:
    """Pairs of rows of two sets of ends."""

    surroundings: Surroundings
    first: Ends
    of_first: Int64[Tensor, " pairs"]
    second: Ends
    of_second: Int64[Tensor, " pairs"]

    def words(self) -> Float[Tensor, " pairs"]:
        """Give the cosine of the two TF-IDF rows."""
        words = self.surroundings.placed.words
        if words is None:
            return torch.zeros(len(self.of_first))
        return _dots(words, self.first.nodes[self.of_first], words, self.second.nodes[self.of_second])

    def cosine(self, hops: int, other_hops: int, components: int | None = None) -> Float[Tensor, " pairs"]:
        """Give the cosine of the two smoothed places, in all components or in the first few."""
        first = self.first.smoothed[hops][:, :components].index_select(0, self.of_first)
        second = self.second.smoothed[other_hops][:, :components].index_select(0, self.of_second)
        return first.mul_(second).sum(1) if components is None else torch.cosine_similarity(first, second)

    def chance(self, hops: int) -> Float[Tensor, " pairs"]:
        """Give the chance of a walk of so many hops from one end to the other, over the degree of the last."""
        halves = {(hops // 2, hops - hops // 2), (hops - hops // 2, hops // 2)}
        first, second = self.first.meetings, self.second.walks
        chances = [_dots(first[a - 1], self.of_first, second[b - 1], self.of_second) for a, b in halves]
        return torch.stack(chances).mean(0)

    def shared_neighbours(self) -> Float[Tensor, " pairs"]:
        """Give the resource-allocation index: the sum of one over the degree of each common neighbour."""
        counts = (ends.walks[0].pattern.offsets.diff() for ends in (self.first, self.second))
        return self.chance(2) * next(counts)[self.of_first] * next(counts)[self.of_second]


def first_neighbours(rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Order edges by row and then by a hash of their neighbour's key, and give the positions of each row's first few.

    No neighbour comes twice. There is one more than a walk takes, so that it has as many with one left out.
    """
    order = np.lexsort((mixed_keys(keys, keys), rows))
    is_new = np.ones(len(order), bool)
    is_new[1:] = (np.diff(rows[order]) != 0) | (np.diff(keys[order]) != 0)
    order = order[is_new]
    rows = rows[order]
    most = MOST_NEIGHBOURS + 1
    return np.concatenate([order[:most], order[most:][rows[most:] != rows[:-most]]])


def as_adjacency(counts: np.ndarray, neighbours: np.ndarray) -> Adjacency:
    offsets = torch.from_numpy(np.pad(counts.cumsum(dtype=np.int64), (1, 0)))
    return Adjacency(offsets, torch.from_numpy(neighbours.astype(np.int32, copy=False)), len(counts))


def of_edges(
    sources: np.ndarray, destinations: np.ndarray, keys: np.ndarray, degrees: np.ndarray, placed: Placed
) -> Surroundings:
    """Make the surroundings of a graph in memory, in which each destination has its sources for neighbours."""
    kept = first_neighbours(destinations, keys[sources])
    adjacency = as_adjacency(np.bincount(destinations[kept], minlength=len(keys)), sources[kept])
    return Surroundings(adjacency, torch.from_numpy(degrees), placed)


def _dots(first: SparseRows, of_first: Tensor, second: SparseRows, of_second: Tensor) -> Tensor:
    from bronx_gnn.kernels.cpu.walks import row_dots

    return row_dots(first, of_first, second, of_second)
