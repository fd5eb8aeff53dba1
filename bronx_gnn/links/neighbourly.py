"""The evidence for a link in a graph without times: what the two ends are like, and how the other edges join them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bronx_gnn.evidence.space import Placed, times
from bronx_gnn.evidence.surroundings import NOBODY, Ends, Pairs, Surroundings, of_edges
from bronx_gnn.graph.workspace import Columns
from bronx_gnn.links.pairs import PairSet

HOPS = 3
_WIDTH = 32
_BROAD = 16
"""The first components, which are the least noisy."""

_LEAST_CHANCE = 1e-7


@dataclass(frozen=True)
class Described:
    """Some ends, with the columns that each has by itself."""

    ends: Ends
    columns: dict[str, Tensor]


@dataclass(frozen=True)
class Neighbourly:
    """Describes a pair the same whether or not a link joins it. All relations count as paths, either way."""

    keys: np.ndarray
    placed: Placed
    links: PairSet
    others: PairSet
    """The edges of the relations that are not predicted."""

    is_directed: bool

    def columns(self, sources: np.ndarray, destinations: np.ndarray) -> Columns:
        """Describe some pairs, each without its own edge."""
        first = torch.from_numpy(sources).long()
        second = torch.from_numpy(destinations).long()
        is_edge = torch.from_numpy(self._edges.has(sources, destinations))
        of_first = self.describe(first, second.where(is_edge, NOBODY))
        of_second = self.describe(second, first.where(is_edge, NOBODY))
        rows = np.arange(len(first))
        return self.compare(of_first, rows, of_second, rows)

    def describe_all(self) -> Described:
        """Describe every node with all of its edges, as suits any pair that no edge joins."""
        nodes = torch.arange(len(self.keys))
        return self.describe(nodes, torch.full_like(nodes, NOBODY))

    def describe(self, nodes: Tensor, partners: Tensor) -> Described:
        surroundings = self.surroundings
        ends = surroundings.ends(nodes, partners, HOPS, _WIDTH)
        neighbours = times(ends.walks[0], surroundings.placed.places)
        columns = {
            "neighbours": ends.degrees.log1p(),
            "nodes two hops away": ends.walks[1].pattern.offsets.diff().log1p(),
            "mean share of its neighbours' edges": (times(ends.meetings[0], self._ones).squeeze(1) + 1e-3).log(),
        }
        if neighbours.shape[1]:
            columns["likeness to its neighbours"] = (neighbours * ends.smoothed[0]).sum(1)
            columns["likeness among its neighbours"] = neighbours.norm(dim=1)
        return Described(ends, columns)

    def compare(self, first: Described, first_rows: np.ndarray, second: Described, second_rows: np.ndarray) -> Columns:
        """Describe pairs of ends. Those of two-way links go by which has fewer neighbours, so their order is moot."""
        of_first = torch.from_numpy(first_rows)
        of_second = torch.from_numpy(second_rows)
        pairs = Pairs(self.surroundings, first.ends, of_first, second.ends, of_second)
        sources, destinations = first.ends.nodes[of_first].numpy(), second.ends.nodes[of_second].numpy()
        own = {name: (values[of_first], second.columns[name][of_second]) for name, values in first.columns.items()}
        between = {
            f"chance of a walk of {hops} hops": (pairs.chance(hops) + _LEAST_CHANCE).log()
            for hops in range(2, 2 * HOPS + 1)
        }
        between["shared neighbours"] = (10 * pairs.shared_neighbours()).log1p()
        if self.placed.places.shape[1]:
            between |= {f"likeness after {hops} hops": pairs.cosine(hops, hops) for hops in range(HOPS + 1)}
            between |= {f"broad likeness after {hops} hops": pairs.cosine(hops, hops, _BROAD) for hops in (0, 2)}
            own["likeness to the other's neighbours"] = (pairs.cosine(0, 1), pairs.cosine(1, 0))
        if self.placed.words is not None:
            between["likeness of words"] = pairs.words()
        found = {name: values.numpy() for name, values in between.items()}

        lead = (own["neighbours"][0] - own["neighbours"][1]).numpy()
        is_turned = (lead > 0) | ((lead == 0) & (self.keys[sources] > self.keys[destinations]))
        is_turned &= not self.is_directed
        titles = ("source", "destination") if self.is_directed else ("lesser end", "greater end")
        for name, (one, other) in own.items():
            found[f"{titles[0]}: {name}"] = np.where(is_turned, other, one)
            found[f"{titles[1]}: {name}"] = np.where(is_turned, one, other)
        if self.is_directed:
            is_own = self.links.has(sources, destinations)
            found["source: links out"] = np.log1p(self.links.counts(0, len(self.keys))[sources] - is_own)
            found["destination: links in"] = np.log1p(self.links.counts(1, len(self.keys))[destinations] - is_own)
        return found | {"joined by another relation": self._others_both_ways.has(sources, destinations)}

    @cached_property
    def surroundings(self) -> Surroundings:
        sources, destinations = self._edges.ends
        return of_edges(sources, destinations, self.keys, self._edges.counts(1, len(self.keys)), self.placed)

    @cached_property
    def _others_both_ways(self) -> PairSet:
        return self.others.both_ways()

    @cached_property
    def _edges(self) -> PairSet:
        return (self.links | self.others).both_ways()

    @cached_property
    def _ones(self) -> Tensor:
        return torch.ones(len(self.keys), 1)
