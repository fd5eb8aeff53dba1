"""Unrolling time into one static, directed graph. `docs/time.md` describes it.

Each example is a node. It hears versions of its latest neighbours, which hear versions of theirs, for some hops.
A version is built apart for each hop, so what an example reaches is the same whichever other examples there are.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bronx_gnn.columns.codecs import codec_of
from bronx_gnn.database.history import Detail, History, Moments, Number, age, pair_key, sort_rows
from bronx_gnn.database.static import as_incoming, in_node_order, merge_rows
from bronx_gnn.graph.features import SUMMARIES, Column, Group
from bronx_gnn.graph.raw import RawColumn, RawFeatures
from bronx_gnn.graph.records import EdgeRows, Records
from bronx_gnn.graph.rows import spans
from bronx_gnn.graph.schema import ROLES_OF_ENDS, Relation
from bronx_gnn.graph.whole import Graph, GraphNodes
from bronx_gnn.graph.workspace import Columns, Workspace
from bronx_gnn.noise.keys import mixed_keys

_AGES = [Column(name="(age)", type="numeric"), Column(name="(age of the source's version)", type="numeric")]
_OF_EXAMPLES = Detail((1, 4, 16), (7, 30, 120, 365), has_extremes=True)
_OF_VERSIONS = Detail((4,), (), has_extremes=False)
"""There are many versions to an example, and more detail in them predicts no better."""
_WIDTH_OF_A_NODE = 64
"""A guess at the numbers that a node and its edges take, by which chunks are sized."""


class _Hearers(NamedTuple):
    """Nodes of the unrolled graph that take in one kind's rows."""

    indices: np.ndarray
    moments: Moments
    relations: dict[int, int]
    """From each relation of the tables that leads into their kind to the one that their edges get."""


class Unroller:
    def __init__(self, records: Records, neighbours: int, hops: int, workspace: Workspace) -> None:
        self._tables = records.schema
        named = records.schema.with_example_kinds(is_directed=records.is_directed)
        self._records = replace(records, schema=named)
        self._relations = named.relations
        self._neighbours = neighbours
        self._hops = hops
        self._workspace = workspace
        self._nodes = records.nodes
        assert records.nodes.times is not None
        self._born = records.nodes.times
        self._places = records.nodes.places_in_kinds()
        self._rows = sort_rows(self._records, workspace)
        self._histories = self._split(self._rows, with_sources=True)
        between = {position for ends in self._tables.examples.ends for position, _ in self._between(ends)}
        pairs = sort_rows(self._records, workspace, sorted(between)) if between else None
        self._of_pairs = self._split(pairs, with_sources=False) if pairs else []

        relations = list(named.relations)
        self._heard: dict[tuple[int, int], dict[int, int]] = {}
        for number, ends in enumerate(self._tables.examples.ends):
            for end, (role, kind) in enumerate(zip(ROLES_OF_ENDS[len(ends)], ends, strict=True)):
                self._heard[number, end] = {at: len(relations) + rank for rank, at in enumerate(self._into(kind))}
                example = named.kinds[len(self._tables.kinds) + number].name
                relations += [_to_an_example(named.relations[at], example, role) for at in self._into(kind)]
        self._schema = named.model_copy(update={"relations": relations, "attributes": named.attributes + _AGES})

    def graph(self, rows: np.ndarray, *, with_features: bool) -> Graph:
        """Build all that these examples reach. Nodes are in the order of their keys, which no other row changes."""
        records = replace(self._records, schema=self._tables).with_examples(rows)
        assert records.as_of is not None
        keys = mixed_keys(*self._nodes.keys[records.examples.nodes].T, records.as_of)
        order = keys.argsort(kind="stable")
        records = records.with_examples(order)
        assert records.as_of is not None
        numbers = records.example_kinds()
        ends = [self._moments_of(nodes, records.as_of) for nodes in records.examples.nodes.T]
        members = [np.flatnonzero(numbers == number) for number in range(len(self._tables.examples.ends))]
        hearers = [
            _Hearers(members[number], ends[end].take(members[number]), heard)
            for (number, end), heard in self._heard.items()
        ]

        all_keys = [keys[order]]
        levels = [Moments.after(np.empty(0, np.int32), np.empty(0))]
        edges: list[tuple[Columns, np.ndarray, np.ndarray]] = []
        for hop in range(1, self._hops + 1):
            heard = self._workspace.join_columns(self._hear(hearers))
            versions, moments, level_keys = self._versions_in(heard["version"], hop)
            indices = sum(map(len, all_keys)) + np.arange(len(versions))
            rising = versions.argsort()
            edges.append((heard, versions[rising], indices[rising]))
            all_keys.append(level_keys)
            levels.append(moments)
            kinds = self._nodes.kinds[moments.nodes]
            hearers = [
                _Hearers(indices[kinds == at], moments.take(kinds == at), {each: each for each in self._into(kind)})
                for at, kind in enumerate(self._tables.kind_names)
            ]

        versions_of = Moments(*map(np.concatenate, zip(*levels, strict=True)))
        kinds = self._nodes.kinds[versions_of.nodes]
        groups: dict[Group, RawFeatures] = {}
        for at in range(len(self._tables.kinds)) if self._hops else ():
            groups |= self._of_versions(at, versions_of.take(kinds == at))
        for number, own in enumerate(members):
            groups |= self._of_examples(number, records.example_features.take(own), [each.take(own) for each in ends])
        nodes = GraphNodes(
            kinds=np.concatenate([len(self._tables.kinds) + numbers, kinds]),
            ids=self._nodes.ids.take(np.concatenate([ends[0].nodes, versions_of.nodes])),
            keys=np.concatenate(all_keys),
            groups={group: raw for group, raw in groups.items() if with_features and not raw.is_empty},
            times=np.concatenate([records.as_of, versions_of.times]),
        )
        width = len(self._schema.attribute_names)
        merged = merge_rows(self._edge_rows(edges), width, self._workspace)
        incoming, values = as_incoming(merged, len(nodes.kinds), width, self._workspace)
        examples = records.examples._replace(nodes=np.arange(len(numbers), dtype=np.int32)[:, None])
        return Graph(records.name, self._schema, nodes, incoming, in_node_order(examples), values)

    def rows_seen(self, rows: np.ndarray) -> np.ndarray:
        """Count the rows of edges in the past of each of these examples."""
        assert self._records.as_of is not None
        counts = np.zeros(len(rows), np.int64)
        for nodes in self._records.examples.nodes[rows].T:
            moments = self._moments_of(nodes, self._records.as_of[rows])
            for history in self._histories:
                starts, stops = history.seen(nodes, moments)
                counts += stops - starts
        return counts

    def _moments_of(self, nodes: np.ndarray, as_of: np.ndarray) -> Moments:
        return Moments(nodes, as_of, as_of, self._born[nodes] == as_of)

    def _into(self, kind: str) -> list[int]:
        return [at for at, relation in enumerate(self._relations) if relation.destination_kind == kind]

    def _between(self, ends: list[str]) -> list[tuple[int, int]]:
        """Find the relations that may join a pair, each with the end that it leads into."""
        sides = () if len(ends) == 1 else (0, 1) if self._records.is_directed else (0,)
        return [
            (at, side)
            for side in sides
            for at in self._into(ends[side])
            if self._relations[at].source_kind == ends[1 - side]
        ]

    def _split(self, rows: Columns, *, with_sources: bool) -> list[History]:
        bounds = np.searchsorted(rows["relation"], np.arange(len(self._relations) + 1, dtype=np.int16))
        histories = []
        for relation, start, stop in zip(self._relations, bounds, bounds[1:], strict=False):
            own = {name: values[start:stop] for name, values in rows.items()}
            numbers = list(self._own_numbers(relation, own))
            if with_sources:
                numbers += self._source_numbers(relation, own)
            histories.append(History(own, int(start), numbers, self._records.delay, self._workspace))
        return histories

    def _own_numbers(self, relation: Relation, rows: Columns) -> Iterator[Number]:
        named = [(name, column) for column in self._tables.attributes for name in column.number_names]
        for at, (name, column) in enumerate(named):
            if column.name in relation.attributes:
                yield Number(name, column.holds_text, column.is_outcome, rows[f"a{at}"].__getitem__)

    def _source_numbers(self, relation: Relation, rows: Columns) -> Iterator[Number]:
        """Yield the numbers of the timed rows at the other end."""
        kind = self._tables.kind_names.index(relation.source_kind)
        raw = {column.name: values for column, values in self._nodes.groups.get(Group(kind), RawFeatures()).columns}
        for column in self._tables.kinds[kind].summarised:
            numbers = codec_of(column).as_numbers(raw[column.name], column)
            for name, values in zip(column.number_names, numbers.T, strict=True):
                of_rows = partial(_of_sources, values, self._places, rows["source"])
                yield Number(f"{relation.source_kind}.{name}", column.holds_text, False, of_rows)

    def _hear(self, all_hearers: list[_Hearers]) -> Iterator[Columns]:
        """Yield each hearer's latest rows in each relation, with their sources' latest versions that it may see."""
        nothing = np.empty(0, np.int64)
        yield self._heard_rows(self._histories[0], 0, nothing, nothing, Moments.after(nothing, np.empty(0)))
        for indices, moments, relations in all_hearers:
            for some in self._workspace.chunks(len(indices), _WIDTH_OF_A_NODE):
                for position, relation in relations.items():
                    history = self._histories[position]
                    starts, stops = history.seen(moments.nodes[some], moments.take(some))
                    counts = np.minimum(stops - starts, self._neighbours)
                    asked = some.start + np.repeat(np.arange(len(counts)), counts)
                    rows = spans(stops - counts, counts)
                    yield self._heard_rows(history, relation, rows, indices[asked], moments.take(asked))

    def _heard_rows(
        self, history: History, relation: int, rows: np.ndarray, hearers: np.ndarray, moments: Moments
    ) -> Columns:
        columns = history.columns
        times = columns["time"][rows]
        versions, made = self._latest_versions(columns["source"][rows], moments.limits)
        is_outcome = [each.is_outcome for each in self._tables.attributes for _ in each.number_names]
        is_known = times + self._records.delay < moments.limits
        numbers = [
            np.where(is_known | (not hidden), columns[f"a{at}"][rows], np.nan) for at, hidden in enumerate(is_outcome)
        ]
        numbers += [age(moments.times, then, self._records.time_unit) for then in (times, made)]
        heard = {
            "hearer": hearers.astype(np.int32),
            "version": versions,
            "relation": np.full(len(rows), relation, np.int16),
            "attributes": np.column_stack(numbers).astype(np.float32),
        }
        return heard | ({"weight": columns["weight"][rows]} if "weight" in columns else {})

    def _latest_versions(self, nodes: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the versions' numbers and times. A number is that of the latest row, or past all rows, of the node."""
        versions = len(self._rows["time"]) + nodes.astype(np.int64)
        times = self._born[nodes]
        moments = Moments(nodes, limits, limits, np.zeros(len(nodes), bool))
        for position in self._into(self._tables.kind_names[self._nodes.kinds[nodes[0]]]) if len(nodes) else ():
            history = self._histories[position]
            starts, stops = history.seen(nodes, moments)
            some = np.flatnonzero(stops > starts)
            latest = history.columns["time"][stops[some] - 1]
            is_later = latest > times[some]
            times[some[is_later]] = latest[is_later]
            versions[some[is_later]] = history.first + stops[some[is_later]] - 1
        return versions, times

    def _versions_in(self, heard: np.ndarray, hop: int) -> tuple[np.ndarray, Moments, np.ndarray]:
        """Give the distinct versions, as numbers and as moments, and their keys, by which they are sorted."""
        count = len(self._rows["time"])
        is_heard = np.zeros(count + len(self._born), bool)
        for rows in self._workspace.chunks(len(heard)):
            is_heard[heard[rows]] = True
        later = np.flatnonzero(is_heard[:count])
        first = np.flatnonzero(is_heard[count:])
        nodes = np.concatenate([self._rows["key"][later], first]).astype(np.int32)
        times = np.concatenate([self._rows["time"][later], self._born[first]])
        keys = mixed_keys(self._nodes.keys[nodes], times, np.full(len(nodes), hop, np.int64))
        order = keys.argsort()
        return np.concatenate([later, count + first])[order], Moments.after(nodes[order], times[order]), keys[order]

    def _edge_rows(self, edges: list[tuple[Columns, np.ndarray, np.ndarray]]) -> Iterator[EdgeRows]:
        nothing = np.empty(0, np.int32)
        weights = np.empty(0, np.float32) if "weight" in self._rows else None
        yield EdgeRows(nothing, nothing, nothing, np.empty((0, len(self._schema.attribute_names))), weights)
        for heard, versions, indices in edges:
            for rows in self._workspace.chunks(len(heard["hearer"])):
                some = {name: values[rows] for name, values in heard.items()}
                sources = indices[np.searchsorted(versions, some["version"])]
                yield EdgeRows(sources, some["hearer"], some["relation"], some["attributes"], some.get("weight"))

    def _of_versions(self, kind: int, moments: Moments) -> dict[Group, RawFeatures]:
        chunks = self._workspace.chunks(len(moments.nodes), _WIDTH_OF_A_NODE)
        summaries = (dict(self._summaries(kind, moments.take(some), "", _OF_VERSIONS)) for some in chunks)
        return {Group(kind): self._columns_of(kind, moments), Group(kind, SUMMARIES): self._joined(summaries)}

    def _of_examples(self, number: int, own: RawFeatures, ends: list[Moments]) -> dict[Group, RawFeatures]:
        names = self._tables.examples.ends[number]
        kinds = list(map(self._tables.kind_names.index, names))
        roles = ROLES_OF_ENDS[len(names)]
        unit = self._records.time_unit

        def summaries(some: slice) -> Iterator[tuple[str, np.ndarray]]:
            for role, kind, moments in zip(roles, kinds, ends, strict=True):
                prefix = f"{role}: " if len(roles) > 1 else ""
                yield from self._summaries(kind, moments.take(some), prefix, _OF_EXAMPLES)
            for position, side in self._between(names):
                keys = pair_key(ends[side].nodes[some], ends[1 - side].nodes[some])
                history = self._of_pairs[position]
                for name, values in history.summaries(keys, ends[side].take(some), unit, _OF_EXAMPLES):
                    yield f"between them, to the {roles[side]}: {self._relations[position].summary_title(name)}", values

        example = len(self._tables.kinds) + number
        chunks = self._workspace.chunks(len(ends[0].nodes), _WIDTH_OF_A_NODE)
        groups = {
            Group(example, role): self._columns_of(kind, moments)
            for role, kind, moments in zip(roles, kinds, ends, strict=True)
        }
        groups[Group(example)] = self._with_ages(own, ends[0].times)
        return groups | {Group(example, SUMMARIES): self._joined(dict(summaries(some)) for some in chunks)}

    def _summaries(self, kind: int, moments: Moments, prefix: str, detail: Detail) -> Iterator[tuple[str, np.ndarray]]:
        unit = self._records.time_unit
        yield f"{prefix}(age)", np.log1p(age(moments.times, self._born[moments.nodes], unit))
        for position in self._into(self._tables.kind_names[kind]):
            for name, values in self._histories[position].summaries(moments.nodes, moments, unit, detail):
                yield prefix + self._relations[position].summary_title(name), values

    def _joined(self, chunks: Iterator[Columns]) -> RawFeatures:
        narrow = ({name: values.astype(np.float32)[:, None] for name, values in chunk.items()} for chunk in chunks)
        columns = self._workspace.join_columns(narrow)
        return RawFeatures([RawColumn(Column(name=name, type="numeric"), values) for name, values in columns.items()])

    def _columns_of(self, kind: int, moments: Moments) -> RawFeatures:
        raw = self._nodes.groups.get(Group(kind), RawFeatures())
        rows = self._places[moments.nodes]
        columns = self._with_ages(RawFeatures(raw.columns).take(rows), moments.times).columns
        columns = [
            each if each.column.holds_text else each._replace(values=self._workspace.join([each.values]))
            for each in columns
        ]
        matrix = raw.matrix
        if isinstance(matrix, np.ndarray):
            chunks = self._workspace.chunks(len(rows), matrix.shape[1])
            matrix = self._workspace.join(matrix[rows[some]] for some in chunks)
        elif matrix is not None:
            matrix = matrix[rows]
        return RawFeatures(columns, matrix, raw.names)

    def _with_ages(self, raw: RawFeatures, times: np.ndarray) -> RawFeatures:
        return raw.as_of(times / self._records.time_unit) if self._tables.times == "dates" else raw


def _to_an_example(relation: Relation, example: str, role: str) -> Relation:
    name = relation.name if role == "node" else f"{relation.name} of the {role}"
    return relation.model_copy(update={"name": name, "destination_kind": example})


def _of_sources(values: np.ndarray, places: np.ndarray, sources: np.ndarray, rows: slice) -> np.ndarray:
    return values[places[sources[rows]]]
