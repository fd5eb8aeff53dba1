"""Reading from shards what the evidence for edges goes by: each node's place, and its first neighbours."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from bronx_gnn import machine
from bronx_gnn.distributed.world import World
from bronx_gnn.evidence import edges
from bronx_gnn.evidence.space import Placed, place
from bronx_gnn.evidence.surroundings import Surroundings, as_adjacency, first_neighbours
from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.arrow import array
from bronx_gnn.graph.evidence import EdgeEvidence, Space
from bronx_gnn.graph.local import Nodes, SparseRows
from bronx_gnn.graph.workspace import IN_MEMORY, Columns, DiskWorkspace, Workspace
from bronx_gnn.partition.read.shards import Shards

_BYTES_OF_A_NODE = 1500
_SHARE_OF_MEMORY = 0.1
_OF_AN_EDGE = ("source", "destination", "relation")


@dataclass(frozen=True)
class Survey:
    """The surroundings of some nodes, which are found by their indices in the whole graph."""

    surroundings: Surroundings
    is_member: np.ndarray
    """Whether each node of the whole graph is here."""
    row_of: np.ndarray
    relations: np.ndarray
    """The relation of each neighbour's edge."""

    def measure(self, sources: np.ndarray, destinations: np.ndarray) -> Tensor:
        ends = (torch.from_numpy(self.row_of[each]).long() for each in (sources, destinations))
        return edges.measure(self.surroundings, *ends)


@dataclass(frozen=True)
class Surveyor:
    """Reads surroundings from shards. Its methods are collective calls, in which each worker reads its own parts."""

    shards: Shards
    decode: Callable[[int], Nodes]
    """Gives a part's nodes."""

    world: World

    @cached_property
    def keys(self) -> np.ndarray:
        """Every node's key, by its index."""
        keys = np.empty(self.shards.manifest.num_nodes, np.int64)
        keys[self._nodes["index"]] = self._nodes["key"]
        return keys

    def survey(self, space: Space | None, ends: np.ndarray | None = None) -> Survey:
        """Read the surroundings of the nodes with these indices, or else of all, which may go to the scratch folder."""
        order = self._nodes["index"]
        place_of = np.empty(len(order), np.int32)
        place_of[order] = np.arange(len(order))
        is_end = np.full(len(order), ends is None)
        is_end[order[:0] if ends is None else ends] = True
        fits = ends is not None or len(order) * _BYTES_OF_A_NODE < _SHARE_OF_MEMORY * machine.available_memory()
        workspace = IN_MEMORY if fits else DiskWorkspace()
        keys = self.keys

        def neighbours_in(part: int) -> Columns:
            columns = [name for name in self.shards.manifest.columns["edges"] if name in _OF_AN_EDGE]
            table = self.shards.read("edges", part, columns)
            table = table.filter(is_end[array(table["destination"])])
            sources = array(table["source"])
            rows = place_of[array(table["destination"])]
            kept = first_neighbours(rows, keys[sources])
            rows, counts = np.unique(rows[kept], return_counts=True)
            return {
                "row": rows,
                "count": counts.astype(np.int32),
                "neighbour": sources[kept].astype(np.int32),
                "relation": relations_in(table)[kept].astype(np.int16),
            }

        lists = from_all_parts(neighbours_in, self.shards, self.world, workspace)
        is_member = is_end.copy()
        is_member[lists["neighbour"]] = True
        row_at = is_member[order].cumsum(dtype=np.int32) - 1
        row_of = row_at[place_of]
        counts = np.zeros(np.sum(is_member), np.int32)
        counts[row_at[lists["row"]]] = lists["count"]
        neighbours = lists["neighbour"]
        for some in workspace.chunks(len(neighbours)):
            neighbours[some] = row_of[neighbours[some]]
        degrees = torch.from_numpy(self._nodes["degree"][is_member[order]])
        placed = self._placed(space, is_member, workspace)
        surroundings = Surroundings(as_adjacency(counts, neighbours), degrees, placed)
        return Survey(surroundings, is_member, row_of, lists["relation"])

    def _placed(self, space: Space | None, is_member: np.ndarray, workspace: Workspace) -> Placed:
        if space is None:
            return place(None, None, int(is_member.sum()))

        def placed_in(part: int) -> Columns:
            nodes = self.decode(part)
            chosen = np.flatnonzero(is_member[nodes.ids.numpy()])
            nodes = nodes if len(chosen) == len(nodes) else nodes[torch.from_numpy(chosen)]
            places, words = place(space, nodes.features, len(nodes))
            found = {"places": places}
            if words is not None:
                found |= {"count": words.pattern.offsets.diff(), "column": words.pattern.columns, "value": words.values}
            return {name: values.numpy() for name, values in found.items()}

        columns = from_all_parts(placed_in, self.shards, self.world, workspace)
        found = {name: torch.from_numpy(each) for name, each in columns.items()}
        if "count" not in found:
            return Placed(found["places"], None)
        offsets = torch.nn.functional.pad(found["count"].cumsum(0), (1, 0))
        width = 1 + int(found["column"].numpy().max(initial=0))
        return Placed(found["places"], SparseRows(Adjacency(offsets, found["column"], width), found["value"]))

    @cached_property
    def _nodes(self) -> Columns:
        def of_part(part: int) -> Columns:
            table = self.shards.read("nodes", part, ["index", "key", "degree"])
            return {name: array(table[name]) for name in table.column_names}

        return from_all_parts(of_part, self.shards, self.world)


def from_all_parts(
    read: Callable[[int], Columns], shards: Shards, world: World, workspace: Workspace = IN_MEMORY
) -> Columns:
    """Join what each part gives, in the order of the parts, on every worker. A collective call."""
    blocks: Iterable[Columns] = map(read, shards.own_parts(world))
    if world.size > 1:
        with world.checking():
            blocks = list(blocks)
        blocks = (block for theirs in world.gather(blocks) for block in theirs)
    return workspace.join_columns(blocks)


def relations_in(table: pa.Table) -> np.ndarray:
    """Give each edge's position among the relations. Where there is only a bare one, it is not stored."""
    return array(table["relation"]).astype(np.int64) if "relation" in table.column_names else np.zeros(len(table), int)


class EdgeScores:
    """Scores the edges of any part, and keeps the scores. The first call reads every part, on this worker alone."""

    def __init__(self) -> None:
        self._survey: Survey | None = None
        self._known: dict[tuple[str, int], np.ndarray] = {}

    def of(
        self, table: pa.Table, file: tuple[str, int], evidence: EdgeEvidence, surveyor: Surveyor, *, with_trust: bool
    ) -> np.ndarray:
        if self._survey is None:
            survey = surveyor.survey(evidence.space)
            if with_trust:
                trusting = edges.with_trust(survey.surroundings, evidence, torch.from_numpy(survey.relations))
                survey = replace(survey, surroundings=trusting)
            self._survey = survey
        if file not in self._known:
            measures = self._survey.measure(array(table["source"]), array(table["destination"]))
            self._known[file] = edges.scores_of(evidence, measures, torch.from_numpy(relations_in(table))).numpy()
        return self._known[file]
