"""From a graph to examples of links: its edges, and as many pairs that keyed noise draws, each with its evidence.

An example is a node of its own, whose features are that evidence. So it is trained on, scored and served as any other.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.features import SUMMARIES, Column, Group
from bronx_gnn.graph.raw import RawColumn, RawFeatures
from bronx_gnn.graph.records import Records
from bronx_gnn.graph.rows import distinct, run_starts
from bronx_gnn.graph.schema import NodeKind, Relation
from bronx_gnn.graph.split import NONE, TEST, TRAIN, VAL
from bronx_gnn.graph.whole import Graph, GraphExamples, GraphNodes
from bronx_gnn.graph.workspace import Columns, Workspace
from bronx_gnn.links.graph import LinkGraph
from bronx_gnn.links.pairs import PairSet, codes_of
from bronx_gnn.noise.keys import mixed_keys

EVIDENCE = Group(0, SUMMARIES)
_MOST_TRAINING_LINKS = 100_000
_TRAINING_NEGATIVES = 2
_MOST_DRAWS = 30
_PAIRS_AT_ONCE = 1 << 14


class Drawn(NamedTuple):
    """Some pairs, each of which is, or stands beside, one of the user's examples."""

    origins: np.ndarray
    sources: np.ndarray
    destinations: np.ndarray
    draws: np.ndarray
    """0 for the example itself, and otherwise the number of the negative."""

    offsets: np.ndarray
    """Minus the log of how many negatives are drawn there for each that a random pair would give."""

    @classmethod
    def of(cls, origins: np.ndarray, sources: np.ndarray, destinations: np.ndarray, draw: int) -> "Drawn":
        return cls(origins, sources, destinations, np.full(len(origins), draw), np.zeros(len(origins), np.float32))

    @classmethod
    def joined(cls, pieces: list["Drawn"]) -> "Drawn":
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))


def link_sections(graph: LinkGraph, records: Records, seed: int, workspace: Workspace) -> list[Graph]:
    """Give a table of examples as it is, on all edges. Else give the links of each split with their negatives."""
    examples = records.examples
    if "link" not in examples.columns.column_names:
        asked = Drawn.of(np.arange(len(examples.keys)), examples.nodes[:, 0], examples.nodes[:, 1], 0)
        return [_section(graph, records, asked, 0, workspace)]
    sections = _in_time(graph, records, seed) if graph.is_timed else _at_random(graph, examples, seed)
    graphs: list[Graph] = []
    for visible, drawn in sections:
        graphs.append(_section(visible, records, drawn, sum(len(each.nodes.keys) for each in graphs), workspace))
    return graphs


def _at_random(graph: LinkGraph, examples: GraphExamples, seed: int) -> Iterator[tuple[LinkGraph, Drawn]]:
    """Yield the graph that each split sees, and its pairs. All see the training links, and testing the validation ones.

    All rows between two nodes, in either direction, are in the last split that any of them is in.
    """
    keys = graph.nodes.keys
    sources, destinations = examples.nodes.T
    unordered = codes_of(np.minimum(sources, destinations), np.maximum(sources, destinations))
    pairs = distinct(unordered)
    split_of = np.full(len(pairs), NONE)
    np.maximum.at(split_of, np.searchsorted(pairs, unordered), examples.split)
    splits = split_of[np.searchsorted(pairs, unordered)]
    codes = codes_of(sources, destinations) if graph.is_directed else unordered
    order = np.lexsort((keys[sources], codes))
    firsts = order[run_starts(codes[order])]
    for split in (TRAIN, VAL, TEST):
        is_hidden = splits >= max(VAL, split)
        hidden = PairSet.of(sources[is_hidden], destinations[is_hidden]).both_ways()
        visible = graph.with_rows(~hidden.has(graph.rows.sources, graph.rows.destinations))
        own = firsts[splits[firsts] == split]
        if split == TRAIN:
            own = own[_tickets(examples.keys[own], seed).argsort()[:_MOST_TRAINING_LINKS]]
        draws = range(1, 1 + (_TRAINING_NEGATIVES if split == TRAIN else 1))
        avoided = (visible if split == TRAIN else graph).pairs
        negatives = [_non_edges(graph, avoided, examples, own, seed, draw) for draw in draws]
        drawn = Drawn.joined([Drawn.of(own, sources[own], destinations[own], 0), *negatives])
        yield visible, drawn._replace(offsets=drawn.offsets - np.float32(np.log(len(draws))))


def _non_edges(
    graph: LinkGraph, avoided: PairSet, examples: GraphExamples, origins: np.ndarray, seed: int, draw: int
) -> Drawn:
    """Draw for each link a pair of nodes of the same kinds, any pair as likely as another, until it is no edge."""
    tickets = _tickets(examples.keys[origins], seed, draw)
    ends = examples.nodes[origins]
    kinds = graph.nodes.kinds[ends]
    members = {kind: graph.members(kind) for kind in np.unique(kinds).tolist()}
    waiting = np.arange(len(origins))
    for attempt in range(_MOST_DRAWS):
        for end in range(2):
            for kind, nodes in members.items():
                some = waiting[kinds[waiting, end] == kind]
                ends[some, end] = nodes[_tickets(tickets[some], attempt, end) % len(nodes)]
        sources, destinations = ends[waiting].T
        waiting = waiting[(sources == destinations) | avoided.has(sources, destinations)]
    if 2 * len(waiting) > len(origins):
        raise BadInput("Nearly every pair of nodes is an edge already, so there are no links to predict.")
    sources, destinations = np.delete(ends, waiting, axis=0).T
    return Drawn.of(np.delete(origins, waiting), sources, destinations, draw)


def _in_time(graph: LinkGraph, records: Records, seed: int) -> Iterator[tuple[LinkGraph, Drawn]]:
    """Give each row a negative: its source with another destination that some row has had by the split's end.

    Nearly all of those are easy to rule out, so training also gets likely ones. Their offsets undo that choice.
    """
    examples = records.examples
    assert records.as_of is not None
    sources, destinations = examples.nodes.T
    combinations = graph.combinations(sources, destinations)
    for split in (TRAIN, VAL, TEST):
        own = np.flatnonzero(np.isin(examples.split, (TEST, NONE) if split == TEST else split))
        learns = own[examples.split[own] != NONE]
        times = records.as_of[learns]
        tickets = np.column_stack([_tickets(examples.keys[learns], seed, draw) for draw in range(4)])
        others = np.empty(len(learns), np.int64)
        choices = np.empty(len(examples.keys))
        is_known = records.as_of <= times.max(initial=-np.inf)
        for combination in np.unique(combinations[learns]):
            known = graph.by_key(distinct(destinations[is_known & (combinations == combination)]))
            some = combinations[learns] == combination
            places = tickets[some, 0] % len(known)
            is_right = (known[places] == destinations[learns[some]]) & (split != TRAIN)
            others[some] = known[(places + is_right) % len(known)]
            choices[learns[some]] = len(known)
        pieces = [Drawn.of(own, sources[own], destinations[own], 0), Drawn.of(learns, sources[learns], others, 1)]
        if split != TRAIN:
            yield graph, Drawn.joined(pieces)
            continue
        for draw, likely in enumerate(graph.pasts.likely_destinations(sources[own], times, tickets[:, 1:]).T, start=2):
            fits = (likely >= 0) & (graph.nodes.kinds[likely] == graph.nodes.kinds[destinations[own]])
            pieces.append(Drawn.of(own[fits], sources[own[fits]], likely[fits], draw))
        drawn = Drawn.joined(pieces)
        often = graph.pasts.times_drawn(drawn.sources, drawn.destinations, records.as_of[drawn.origins])
        yield graph, drawn._replace(offsets=-np.log1p(choices[drawn.origins] * often).astype(np.float32))


def _tickets(keys: np.ndarray, *numbers: int) -> np.ndarray:
    """Give a random whole number, not negative, for each key."""
    return mixed_keys(keys, *(np.full(len(keys), number) for number in numbers)) >> 1 & (2**63 - 1)


def _section(graph: LinkGraph, records: Records, drawn: Drawn, first_index: int, workspace: Workspace) -> Graph:
    """Make a graph without edges, whose nodes are these pairs in the order of their keys."""
    examples = records.examples
    keys = examples.keys[drawn.origins]
    keys = np.where(drawn.draws > 0, mixed_keys(keys, drawn.draws), keys)
    order = keys.argsort(kind="stable")
    keys = keys[order]
    drawn = Drawn(*(each[order] for each in drawn))
    own = examples.take(drawn.origins)
    times = None if records.as_of is None else records.as_of[drawn.origins]
    chunks = (slice(start, start + _PAIRS_AT_ONCE) for start in range(0, max(1, len(keys)), _PAIRS_AT_ONCE))
    evidence = workspace.join_columns(
        as_numbers(graph.columns(drawn.sources[some], drawn.destinations[some], None if times is None else times[some]))
        for some in chunks
    )
    if "link" in own.columns.column_names:
        labels = (drawn.draws == 0).astype(own.labels.dtype)
        own = own._replace(labels=labels, columns=_named(graph, own.columns, drawn, first_index))
    own = own._replace(nodes=np.arange(len(keys), dtype=np.int32)[:, None], keys=keys)
    ids = graph.nodes.ids.take(drawn.sources)
    nodes = GraphNodes(np.zeros(len(keys), np.int16), ids, keys, {EVIDENCE: as_features(evidence)}, times)
    kinds = [NodeKind(name="(link)", is_example=True)]
    changes = {"kinds": kinds, "relations": [Relation()], "attributes": [], "tables": graph.schema}
    no_edges = csr_array((len(keys), len(keys)), dtype=bool)
    return Graph(records.name, graph.schema.model_copy(update=changes), nodes, no_edges, own)


def _named(graph: LinkGraph, of_origins: pa.Table, drawn: Drawn, first_index: int) -> pa.Table:
    """Give drawn pairs their own ids, and what ranking among all destinations needs of them."""
    columns = dict(zip(of_origins.column_names, (each.combine_chunks() for each in of_origins.columns), strict=True))
    given = columns.pop("given")
    fields = given.flatten()
    for at, nodes in enumerate((drawn.sources, drawn.destinations)):
        fields[at] = graph.nodes.ids.take(nodes).cast(fields[at].type)
    columns |= {
        "index": first_index + np.lexsort((columns["index"].to_numpy(), drawn.draws)).argsort(),
        "node_id": fields[0],
        "given": pa.StructArray.from_arrays(fields, given.type.names),
        "link": graph.combinations(drawn.sources, drawn.destinations),
        "source_key": graph.nodes.keys[drawn.sources],
        "destination_key": graph.nodes.keys[drawn.destinations],
        "offset": drawn.offsets,
    }
    return pa.table(columns)


def as_numbers(columns: Columns) -> Columns:
    return {name: values.astype(np.float32, copy=False)[:, None] for name, values in columns.items()}


def as_features(numbers: Columns) -> RawFeatures:
    return RawFeatures([RawColumn(Column(name=name, type="numeric"), values) for name, values in numbers.items()])
