"""A user's graph as link prediction sees it, in memory: its nodes, the rows of its links, and its other edges."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from bronx_gnn.columns.encode import encode_features
from bronx_gnn.columns.fit import fit_features
from bronx_gnn.evidence.space import MOST_NODES, Placed, fit_space, own_features, place
from bronx_gnn.graph.evidence import LinkEvidence
from bronx_gnn.graph.local import SparseRows
from bronx_gnn.graph.records import Records
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.whole import GraphNodes
from bronx_gnn.graph.workspace import Columns
from bronx_gnn.links.neighbourly import Neighbourly
from bronx_gnn.links.pairs import PairSet
from bronx_gnn.links.pasts import Pasts
from bronx_gnn.noise.keys import mixed_keys

_NODES_AT_ONCE = 1 << 16


class LinkRows(NamedTuple):
    sources: np.ndarray
    destinations: np.ndarray
    times: np.ndarray
    """−∞ without times."""

    def take(self, rows: np.ndarray) -> "LinkRows":
        return LinkRows(*(each[rows] for each in self))


@dataclass(frozen=True)
class LinkGraph:
    schema: Schema
    """The tables' schema."""

    nodes: GraphNodes
    rows: LinkRows
    others: PairSet
    placed: Placed
    is_directed: bool

    @classmethod
    def of(cls, records: Records, *, is_new: bool) -> "LinkGraph":
        """Make the graph. A schema that `is_new`, and so no run's, gets the space in which nodes are compared."""
        schema = _with_space(records.schema, records.nodes) if is_new else records.schema
        linked = [at for at, each in enumerate(schema.relations) if each.name in schema.examples.relations]
        pieces = []
        for chunk in records.edges():
            times = np.full(len(chunk.sources), -np.inf)
            if chunk.times is not None and records.nodes.times is not None:
                born = records.nodes.times
                times = np.maximum(chunk.times, np.maximum(born[chunk.sources], born[chunk.destinations]))
            pieces.append((chunk.sources, chunk.destinations, times, np.isin(chunk.relations, linked)))
        sources, destinations, times, is_link = map(np.concatenate, zip(*pieces, strict=True))
        placed = _placed(schema, records.nodes)
        others = PairSet.of(sources[~is_link], destinations[~is_link])
        rows = LinkRows(sources, destinations, times).take(is_link)
        return cls(schema, records.nodes, rows, others, placed, records.is_directed)

    @property
    def is_timed(self) -> bool:
        return self.schema.times is not None

    @cached_property
    def ends(self) -> list[tuple[int, int]]:
        """The kinds of a link's two ends, in each combination that there is."""
        position = self.schema.kind_names.index
        return [(position(source), position(destination)) for source, destination in self.schema.examples.ends]

    def combinations(self, sources: np.ndarray, destinations: np.ndarray) -> np.ndarray:
        """Give each pair's position among `ends`."""
        kinds = self.nodes.kinds
        positions = np.zeros((len(self.schema.kinds),) * 2, np.int16)
        positions[tuple(zip(*self.ends, strict=True))] = np.arange(len(self.ends))
        return positions[kinds[sources], kinds[destinations]]

    def members(self, kind: int) -> np.ndarray:
        """Give a kind's nodes in the order of their keys, which is the same for any order of the rows."""
        return self.by_key(np.flatnonzero(self.nodes.kinds == kind))

    def by_key(self, nodes: np.ndarray) -> np.ndarray:
        return nodes[self.nodes.keys[nodes].argsort()]

    def with_rows(self, is_kept: np.ndarray) -> "LinkGraph":
        return replace(self, rows=self.rows.take(is_kept))

    @cached_property
    def pairs(self) -> PairSet:
        """The pairs that a link joins, both ways round if links are two-way."""
        pairs = PairSet.of(self.rows.sources, self.rows.destinations)
        return pairs if self.is_directed or self.is_timed else pairs.both_ways()

    @cached_property
    def neighbourly(self) -> Neighbourly:
        is_ordered = self.is_directed or any(source != destination for source, destination in self.ends)
        return Neighbourly(self.nodes.keys, self.placed, self.pairs, self.others, is_ordered)

    @cached_property
    def pasts(self) -> Pasts:
        return Pasts(*self.rows, self.nodes.keys)

    def columns(self, sources: np.ndarray, destinations: np.ndarray, times: np.ndarray | None) -> Columns:
        """Give the evidence for some pairs, which the network takes."""
        if self.is_timed:
            assert times is not None
            evidence = self.pasts.columns(sources, destinations, times)
        else:
            evidence = self.neighbourly.columns(sources, destinations)
        return evidence | kind_columns(self.schema, self.combinations(sources, destinations))


def kind_columns(schema: Schema, combinations: np.ndarray) -> Columns:
    """Flag the kinds of each pair's ends, where there is a choice."""
    ends = schema.examples.ends
    return {" to ".join(kinds): combinations == at for at, kinds in enumerate(ends) if len(ends) > 1}


def _with_space(schema: Schema, nodes: GraphNodes) -> Schema:
    if schema.times is not None or not nodes.groups:
        return schema.model_copy(update={"links": LinkEvidence()})
    groups = {group: fit_features(raw).model_copy(update={"by_name": True}) for group, raw in nodes.groups.items()}
    schema = schema.with_groups(groups)
    sample = mixed_keys(nodes.keys, nodes.keys).argsort()[:MOST_NODES]
    space = fit_space(_encoded(schema, nodes, nodes.places_in_kinds(), sample), own_features(schema.features))
    return schema.model_copy(update={"links": LinkEvidence(space=space)})


def _placed(schema: Schema, nodes: GraphNodes) -> Placed:
    assert schema.links is not None
    space = schema.links.space
    count = len(nodes.keys)
    if space is None or not count:
        return place(None, None, count)
    chunks = np.split(np.arange(count), range(_NODES_AT_ONCE, count, _NODES_AT_ONCE))
    in_kinds = nodes.places_in_kinds()
    placed = [place(space, _encoded(schema, nodes, in_kinds, chunk), len(chunk)) for chunk in chunks]
    places, words = zip(*placed, strict=True)
    return Placed(torch.cat(places), None if words[0] is None else SparseRows.joined(words))


def _encoded(schema: Schema, nodes: GraphNodes, in_kinds: np.ndarray, chosen: np.ndarray) -> torch.Tensor | SparseRows:
    assert schema.features is not None
    kinds = nodes.kinds[chosen]
    rows = in_kinds[chosen]
    groups = {group: raw.take(rows[kinds == group.kind]) for group, raw in nodes.groups.items()}
    return encode_features(kinds, groups, schema.features, "auto")
