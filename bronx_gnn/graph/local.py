"""The piece of a graph that one worker diffuses over."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int8, Int32, Int64
from torch import Tensor
from torch.nn.functional import pad

from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.indexing import first_rows
from bronx_gnn.graph.split import TRAIN
from bronx_gnn.graph.transfer import moved


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A sparse matrix of features: `values[i]` stands at the pattern's entry `i`."""

    pattern: Adjacency
    values: Float[Tensor, " entries"]

    @classmethod
    def joined(cls, pieces: Sequence["SparseRows"]) -> "SparseRows":
        offsets = pad(torch.cat([each.pattern.offsets.diff() for each in pieces]).cumsum(0), (1, 0))
        columns = torch.cat([each.pattern.columns for each in pieces])
        values = torch.cat([each.values for each in pieces])
        return cls(Adjacency(offsets, columns, pieces[0].pattern.num_columns), values)

    def __len__(self) -> int:
        return self.pattern.num_rows

    def index_select(self, dim: int, rows: Tensor) -> "SparseRows":
        assert dim == 0
        starts = self.pattern.offsets[rows]
        lengths = self.pattern.offsets[rows + 1] - starts
        offsets = pad(lengths.cumsum(0), (1, 0))
        entries = torch.repeat_interleave(starts - offsets[:-1], lengths)
        entries += torch.arange(len(entries), device=rows.device)
        pattern = Adjacency(offsets, self.pattern.columns.index_select(0, entries), self.pattern.num_columns)
        return SparseRows(pattern, self.values.index_select(0, entries))

    @cached_property
    def transpose(self) -> "SparseRows":
        pattern = self.pattern
        by_column, order = Adjacency.from_edges(pattern.columns, pattern.rows, pattern.num_columns, pattern.num_rows)
        return SparseRows(by_column, self.values.index_select(0, order))

    def dense_columns(self, chosen: Int64[Tensor, " chosen"]) -> Float[Tensor, "rows chosen"]:
        own = self.columns(chosen)
        dense = self.values.new_zeros(own.pattern.num_rows, len(chosen))
        return dense.index_put_((own.pattern.rows, own.pattern.columns), own.values)

    def columns(self, chosen: Int64[Tensor, " chosen"]) -> "SparseRows":
        """Keep these columns, in this order."""
        place_of = torch.full((self.pattern.num_columns,), -1, dtype=torch.int32, device=chosen.device)
        place_of[chosen] = torch.arange(len(chosen), dtype=torch.int32, device=chosen.device)
        places = place_of.index_select(0, self.pattern.columns)
        kept = places >= 0
        offsets = pad(kept.cumsum(0), (1, 0))[self.pattern.offsets]
        entries = kept.nonzero().squeeze(1)  # Once, since it waits for the device.
        return SparseRows(Adjacency(offsets, places[entries], len(chosen)), self.values[entries])

    def to(self, device: torch.device) -> "SparseRows":
        return SparseRows(self.pattern.to(device), moved(self.values, device))


def dense_columns(features: Tensor | SparseRows, chosen: Int64[Tensor, " chosen"]) -> Float[Tensor, "rows chosen"]:
    return features.dense_columns(chosen) if isinstance(features, SparseRows) else features[:, chosen]


@dataclass(frozen=True, eq=False)
class Nodes:
    ids: Int64[Tensor, " nodes"]
    """Indices in the whole graph."""
    keys: Int64[Tensor, " nodes"]
    """What their noise is addressed by."""
    degrees: Int32[Tensor, " nodes"]
    """The neighbours that send to each in the whole graph."""
    features: Float[Tensor, "nodes features"] | SparseRows | None
    has_label: Bool[Tensor, " nodes"] | None = None
    labels: Tensor | None = None
    """Where the run feeds in labels: which nodes have a training example, and its label. The others have zeros."""

    @classmethod
    def joined(cls, pieces: Sequence["Nodes"]) -> "Nodes":
        """Concatenate one piece or more."""
        return cls(*_joined(pieces))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | Int64[Tensor, " taken"]) -> "Nodes":
        if isinstance(rows, slice):
            rows = torch.arange(*rows.indices(len(self)), device=self.ids.device)
        taken: list[Any] = [None if each is None else self._take(each, rows) for each in _values(self)]
        return Nodes(*taken)

    def _take(self, values: Any, rows: Tensor) -> Any:
        return values.index_select(0, rows)

    def to(self, device: torch.device) -> "Nodes":
        return self if self.ids.device == device else Nodes(*(_moved(each, device) for each in _values(self)))


@dataclass(frozen=True, eq=False)
class Examples:
    """What is to be predicted. An example belongs to the worker that owns its first node."""

    nodes: Int64[Tensor, "examples ends"]
    """Columns of the local graph. The first node is owned, and a pair's second may be in the halo."""
    ids: Int64[Tensor, " examples"]
    """Rows in their source."""
    keys: Int64[Tensor, " examples"]
    labels: Tensor
    """As the task's `targets` gives them. They mean nothing outside the splits."""
    split: Int8[Tensor, " examples"]
    times: Float[Tensor, " examples"]
    """Their own, or NaN."""

    offsets: Float[Tensor, "examples outputs_or_0"]
    """What training adds to the outputs, to make up for the way in which the examples were drawn."""

    @classmethod
    def joined(cls, pieces: Sequence["Examples"]) -> "Examples":
        return cls(*_joined(pieces))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Tensor | slice) -> "Examples":
        if isinstance(rows, Tensor) and rows.dtype == torch.bool:
            rows = rows.nonzero().squeeze(1)  # Once, since it waits for the device.
        return Examples(*(each[rows] for each in _values(self)))

    @property
    def rows(self) -> Int64[Tensor, " examples"]:
        """The row of each one's first node."""
        return self.nodes[:, 0]

    @property
    def are_pairs(self) -> bool:
        return self.nodes.shape[1] > 1

    @cached_property
    def trains(self) -> Bool[Tensor, " examples"]:
        return self.split == TRAIN

    @cached_property
    def training(self) -> "Examples":
        """The training examples, which alone the loss reads."""
        return self[self.trains]

    def to(self, device: torch.device) -> "Examples":
        return self if self.ids.device == device else Examples(*(moved(each, device) for each in _values(self)))


@dataclass(frozen=True, eq=False)
class EdgeData:
    """What the data says of each edge, besides its ends."""

    weights: Float[Tensor, " edges"] | None = None
    """The data's own weights, divided by their mean over the graph that the run was trained on. Self-loops weigh 1."""
    relations: Int32[Tensor, " edges"] | None = None
    """1 + the position in the schema. Self-loops have 0. A bare relation has neither these nor attributes."""
    attributes: Float[Tensor, "edges attributes"] | None = None
    """Scaled. Self-loops have zeros."""
    evidence: Float[Tensor, " edges"] | None = None
    """Where the run uses it, the log of how much likelier the edge's surroundings are if it is real than if false."""

    num_relations: int = 0
    """Counting that of the self-loops."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        named = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: values for name, values in named.items() if isinstance(values, Tensor)}

    def __getitem__(self, chosen: Tensor | slice) -> "EdgeData":
        return self.with_tensors({name: values[chosen] for name, values in self.tensors.items()})

    def to(self, device: torch.device) -> "EdgeData":
        return self.with_tensors({name: moved(values, device) for name, values in self.tensors.items()})

    def with_tensors(self, tensors: dict[str, Tensor]) -> "EdgeData":
        return EdgeData(**tensors, num_relations=self.num_relations)

    @cached_property
    def relation_flags(self) -> SparseRows:
        """The relations, one-hot."""
        assert self.relations is not None
        offsets = torch.arange(len(self.relations) + 1, device=self.relations.device)
        ones = torch.ones_like(self.relations, dtype=torch.float32)
        return SparseRows(Adjacency(offsets, self.relations, self.num_relations), ones)

    @cached_property
    def by_relation(self) -> SparseRows:
        """The attributes, with columns apart for each relation, so that one product applies each relation's own map."""
        assert self.relations is not None
        assert self.attributes is not None
        edges, width = self.attributes.shape
        device = self.attributes.device
        columns = width * self.relations.unsqueeze(1) + torch.arange(width, dtype=torch.int32, device=device)
        offsets = width * torch.arange(edges + 1, device=device)
        return SparseRows(Adjacency(offsets, columns.flatten(), width * self.num_relations), self.attributes.flatten())


@dataclass(frozen=True, eq=False)
class Edges:
    """A graph's edges. Each row starts with its self-loop, but for `without_loops`. Column `i` is row `i`'s node."""

    adjacency: Adjacency
    keys: Int64[Tensor, " edges"]
    """What their noise is addressed by: the pair of their ends' keys, and their relation."""
    data: EdgeData = field(default_factory=EdgeData)

    def by_chunks(self, function: Callable[..., Tensor], *values: Tensor) -> Tensor:
        """Give `function(edges, *values)`, for a function that treats each row's edges by themselves."""
        return function(self, *values)

    def weigh(self, values: Float[Tensor, "edges lanes"]) -> Tensor:
        if self.data.weights is None:
            return values
        return self.by_chunks(lambda _, values, weights: values * weights.unsqueeze(1), values, self.data.weights)

    @cached_property
    def without_loops(self) -> "Edges":
        positions = lru_cache(1)(_after_loops)

        def between(edges: Edges, values: Tensor) -> Tensor:
            return values.index_select(0, positions(edges.adjacency))

        adjacency = self.adjacency
        offsets = adjacency.offsets - torch.arange(len(adjacency.offsets), device=self.keys.device)
        without = replace(adjacency, offsets=offsets, columns=self.by_chunks(between, adjacency.columns))
        data = {name: self.by_chunks(between, values) for name, values in self.data.tensors.items()}
        return type(self)(without, self.by_chunks(between, self.keys), self.data.with_tensors(data))

    @cached_property
    def square(self) -> "Edges":
        """The same edges, with an empty row for each column that has none."""
        adjacency = self.adjacency
        if adjacency.num_rows == adjacency.num_columns:
            return replace(self)  # Itself would be a cycle, and outlive its step.
        return self.leading(Extent(adjacency.num_rows, adjacency.num_edges), adjacency.num_columns)

    def leading(self, into: "Extent", nodes: int) -> "Edges":
        """Keep the edges into the first rows, in a graph of so many nodes, which must hold their sources."""
        offsets = pad(self.adjacency.offsets[: into.rows + 1], (0, nodes - into.rows), value=into.edges)
        kept = slice(into.edges)
        return Edges(Adjacency(offsets, self.adjacency.columns[kept], nodes), self.keys[kept], self.data[kept])

    def to(self, device: torch.device) -> "Edges":
        if self.keys.device == device:
            return self
        return Edges(self.adjacency.to(device), moved(self.keys, device), self.data.to(device))


def _after_loops(adjacency: Adjacency) -> Tensor:
    """Give the position of each edge that is not the first of its row."""
    count = adjacency.num_edges - adjacency.num_rows
    rows = torch.repeat_interleave(adjacency.offsets.diff() - 1, output_size=count)
    return rows.add_(torch.arange(1, count + 1, device=rows.device))


class Extent(NamedTuple):
    """A graph's first rows, and the count of edges into them."""

    rows: int
    edges: int


@dataclass(frozen=True, eq=False)
class LocalGraph:
    """Owned nodes come first and the halo after, so the edges into owned nodes come first too.

    Say that a worker owns nodes 8 and 9, with neighbour 2. With a sampled halo, `nodes.ids` is [8, 9, 2] and the
    adjacency is 3 × 3. With an exact one, `nodes.ids` is [8, 9], the adjacency is 2 × 3, and the third column's
    values come from its owner. In both, `num_owned` is 2.
    """

    nodes: Nodes
    edges: Edges
    examples: Examples
    num_owned: int
    num_owned_edges: int
    """The edges into owned nodes that are here."""
    kl_scale: float = 1.0
    """The edges into owned nodes in the whole graph, over those that are here."""
    halo_keys: Int64[Tensor, " halo"] | None = None
    """The keys of an exact halo's nodes."""
    within: Sequence[Extent] = ()
    """A sampled halo comes nearest first. Entry `k` holds all nodes within `k` hops of what is to be predicted."""

    @cached_property
    def column_keys(self) -> Int64[Tensor, " columns"]:
        return self.nodes.keys if self.halo_keys is None else torch.cat([self.nodes.keys, self.halo_keys])

    def rows_within(self, hops: int) -> int:
        return self.within[hops].rows if hops < len(self.within) else len(self.nodes)

    def for_one_hop(self, hops_after: int) -> "LocalGraph":
        """Give the square graph for one hop of messages, into the nodes that so many more hops would read."""
        if hops_after >= len(self.within):
            return replace(self, edges=self.edges.square)
        return replace(self, edges=self.edges.leading(self.within[hops_after], self.rows_within(hops_after + 1)))

    @cached_property
    def predicts_each_node(self) -> bool:
        """Whether the examples are just the owned nodes, in their order."""
        rows = self.examples.rows
        return not self.examples.are_pairs and torch.equal(rows, torch.arange(self.num_owned, device=rows.device))

    def owned_rows(self, values: Tensor) -> Tensor:
        return first_rows(values, self.num_owned)

    def without_loops(self) -> "LocalGraph":
        present = self.num_owned_edges - self.num_owned
        in_all = self.kl_scale * self.num_owned_edges - self.num_owned
        return replace(
            self,
            edges=self.edges.without_loops,
            num_owned_edges=present,
            kl_scale=in_all / max(present, 1),
            within=[Extent(rows, edges - rows) for rows, edges in self.within],
        )

    def to(self, device: torch.device) -> "LocalGraph":
        return replace(
            self,
            nodes=self.nodes.to(device),
            edges=self.edges.to(device),
            examples=self.examples.to(device),
            halo_keys=None if self.halo_keys is None else self.halo_keys.to(device),
        )


def _values(record: Any) -> list[Any]:
    """List a dataclass's fields. `astuple` would copy them."""
    return [getattr(record, each.name) for each in fields(record)]


def _joined(records: Sequence[Any]) -> Iterator[Any]:
    """Concatenate each field of some dataclasses in turn."""
    for pieces in zip(*map(_values, records), strict=True):
        join: Any = SparseRows.joined if isinstance(pieces[0], SparseRows) else torch.cat
        yield None if pieces[0] is None else join(pieces)


def _moved(values: Any, device: torch.device) -> Any:
    if values is None:
        return None
    return moved(values, device) if isinstance(values, Tensor) else values.to(device)
