"""From rows of edges to a graph without times: repeats are merged, and each node gets summaries of its edges.

An example that is a pair or has features becomes a node of its own, to which its ends send.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.features import SUMMARIES, Column, Group
from bronx_gnn.graph.raw import RawColumn, RawFeatures, SparseColumn
from bronx_gnn.graph.records import EdgeRows, Records
from bronx_gnn.graph.rows import EdgeList, Incoming, RowsBuilder, merge_edges
from bronx_gnn.graph.schema import ROLES_OF_ENDS, Relation, Schema
from bronx_gnn.graph.whole import Graph, GraphExamples, GraphNodes
from bronx_gnn.graph.workspace import Columns, Workspace
from bronx_gnn.noise.keys import mixed_keys
from bronx_gnn.storage import mapped

_MOST_FILLED_SHARE_OF_SPARSE = 0.25
_OVERFLOW = "The weights of an edge that is repeated add up to over 3e38. Scale the weights down."


def bare_graph(records: Records, workspace: Workspace, notes: list[str]) -> Graph:
    """Merge edges that carry at most a weight. SciPy's counting sort is several times quicker than a query."""
    rows = 0

    def lists() -> Iterator[EdgeList]:
        nonlocal rows
        for chunk in records.edges():
            rows += len(chunk.sources)
            values = np.ones(len(chunk.sources), bool) if chunk.weights is None else chunk.weights
            yield EdgeList(chunk.sources, chunk.destinations, values)

    incoming, one_way = merge_edges(lists(), len(records.nodes.kinds), workspace, directed=records.is_directed)
    is_weighted = incoming.dtype != bool
    counts = {
        f"repeats merged{', their weights summed' if is_weighted else ''}": rows - one_way,
        "pairs listed both ways merged": 0 if records.is_directed else one_way - incoming.nnz // 2,
    }
    notes += [f"edges: {count:,} {what}" for what, count in counts.items() if count]
    if not incoming.nnz:
        notes.append("there is no edge between two nodes")
    if is_weighted and not all(np.isfinite(block).all() for block in mapped.blocks(incoming.data)):
        raise BadInput(_OVERFLOW)
    return Graph(records.name, records.schema, records.nodes, incoming, in_node_order(records.examples))


def summarised_graph(
    records: Records, rows: Iterable[EdgeRows], run: Schema | None, workspace: Workspace, *, with_summaries: bool
) -> Graph:
    """Merge edges, and give the nodes summaries of them: the run's, or else all that say something."""
    schema = records.schema
    nodes = records.nodes
    merged = merge_rows(rows, len(schema.attribute_names), workspace, with_extremes=with_summaries)
    if with_summaries:
        nodes = nodes._replace(groups={**nodes.groups, **_summaries(records, merged, run, workspace)})
    incoming, values = as_incoming(merged, len(nodes.kinds), len(schema.attribute_names), workspace)
    return Graph(records.name, schema, nodes, incoming, in_node_order(records.examples), values)


def with_example_nodes(records: Records) -> tuple[Records, Iterator[EdgeRows]]:
    """Add a node for each example, and give all edges. None leaves an example, so examples stay independent."""
    tables = records.schema
    schema = tables.with_example_kinds(is_directed=records.is_directed)
    named = replace(records, schema=schema)
    roles = ROLES_OF_ENDS[records.examples.nodes.shape[1]]
    weight = schema.relations[0].weight
    added = [
        Relation(name=role, source_kind=kind, destination_kind=example.name, is_bare=False, weight=weight)
        for example, ends in zip(schema.kinds[len(tables.kinds) :], tables.examples.ends, strict=True)
        for role, kind in zip(roles, ends, strict=True)
    ]
    nodes = records.nodes
    examples = records.examples
    positions = records.example_kinds()
    indices = len(nodes.kinds) + np.arange(len(positions), dtype=np.int32)
    groups = dict(nodes.groups)
    for position in range(len(tables.examples.ends)) if not records.example_features.is_empty else ():
        own = np.flatnonzero(positions == position)
        groups[Group(len(tables.kinds) + position)] = records.example_features.take(own)
    all_nodes = GraphNodes(
        kinds=np.concatenate([nodes.kinds, len(tables.kinds) + positions]),
        ids=pa.concat_arrays([nodes.ids, nodes.ids.take(examples.nodes[:, 0])]),
        keys=np.concatenate([nodes.keys, mixed_keys(examples.keys, examples.keys)]),
        groups=groups,
    )
    blanks = np.full((len(indices), len(schema.attribute_names)), np.nan)
    weights = None if weight is None else np.ones(len(indices), np.float32)
    to_examples = (
        EdgeRows(end, indices, len(schema.relations) + len(roles) * positions + at, blanks, weights)
        for at, end in enumerate(examples.nodes.T)
    )
    grown = schema.with_relations(schema.relations + added)
    whole = replace(records, schema=grown, nodes=all_nodes, examples=examples._replace(nodes=indices[:, None]))
    return whole, itertools.chain(named.edges_both_ways(), to_examples)


def in_node_order(examples: GraphExamples) -> GraphExamples:
    first = examples.nodes[:, 0]
    return examples if np.all(first[1:] >= first[:-1]) else examples.take(first.argsort(kind="stable"))


def merge_rows(rows: Iterable[EdgeRows], numbers: int, workspace: Workspace, *, with_extremes: bool = False) -> Columns:
    """Make one edge of the rows with the same ends and relation. It has their count and their attributes' means."""

    def blocks() -> Iterator[Columns]:
        for chunk in rows:
            block = {"destination": chunk.destinations.astype(np.int32), "source": chunk.sources.astype(np.int32)}
            block["relation"] = chunk.relations.astype(np.int16)
            block |= {f"a{at}": values.astype(np.float64) for at, values in enumerate(chunk.attributes.T)}
            yield block if chunk.weights is None else block | {"weight": chunk.weights}

    stream = blocks()
    first = next(stream)
    # Compensated sums, so that the order in which threads meet the rows does not show in 32 bits.
    measures = ["count(*)::INTEGER AS count", *(["fsum(weight) AS weight"] if "weight" in first else [])]
    for at in range(numbers):
        measures.append(f"favg(a{at}) AS mean{at}")
        if with_extremes:
            measures += [f"count(a{at})::INTEGER AS known{at}", f"max(a{at})::FLOAT AS maximum{at}"]
    ends = "destination, source, relation"
    query = f"SELECT {ends}, {', '.join(measures)} FROM rows GROUP BY {ends} ORDER BY {ends}"
    return workspace.join_columns(workspace.query(query, itertools.chain([first], stream), "destination"))


def as_incoming(merged: Columns, nodes: int, numbers: int, workspace: Workspace) -> tuple[Incoming, Columns]:
    """Give the edges and their values, as a `Graph` has them."""
    builder = RowsBuilder(nodes, workspace)
    attributes = workspace.appendable()
    for rows in workspace.chunks(len(merged["source"]), numbers):
        weights = merged["weight"][rows] if "weight" in merged else None
        if weights is not None and np.any(weights > np.finfo(np.float32).max):
            raise BadInput(_OVERFLOW)
        weights = None if weights is None else weights.astype(np.float32)
        builder.append(merged["source"][rows], merged["destination"][rows], weights)
        means = (merged[f"mean{at}"][rows] for at in range(numbers))
        attributes.append(np.column_stack([np.empty((rows.stop - rows.start, 0)), *means]).astype(np.float32))
    values = {"relation": merged["relation"], "count": merged["count"]}
    return builder.finish(), values | ({"attributes": attributes.finish()} if numbers else {})


def _summaries(records: Records, merged: Columns, run: Schema | None, workspace: Workspace) -> dict[Group, RawFeatures]:
    """Summarise each relation into a node: the logs of its edges and neighbours, and attributes' means and maxima.

    A weighted mean of neighbours can carry neither an edge's own value nor a count.
    """
    schema = records.schema
    measures = {"edges": "ln(1 + sum(count))", "neighbours": "ln(1 + count(*))"}
    numbers = [(name, column) for column in schema.attributes for name in column.number_names]
    for at, (name, column) in enumerate(numbers):
        measures[f"mean {name}"] = f"fsum(mean{at} * known{at}) / sum(known{at})"
        if not column.holds_text:
            measures[f"maximum {name}"] = f"max(maximum{at})"
    listed = ", ".join(f"({measure})::FLOAT AS m{at}" for at, measure in enumerate(measures.values()))
    query = f"SELECT relation, destination, {listed} FROM rows GROUP BY ALL ORDER BY relation, destination"
    chunks = workspace.chunks(len(merged["source"]))
    blocks = ({name: values[rows] for name, values in merged.items()} for rows in chunks)
    found = workspace.join_columns(workspace.query(query, blocks))

    places = records.nodes.places_in_kinds()
    sizes = np.bincount(records.nodes.kinds, minlength=len(schema.kinds))
    bounds = np.searchsorted(found["relation"], np.arange(len(schema.relations) + 1, dtype=np.int16))
    columns: dict[int, list[RawColumn]] = {}
    for relation, start, stop in zip(schema.relations, bounds, bounds[1:], strict=False):
        kind = schema.kind_names.index(relation.destination_kind)
        of_run = run.kinds[kind].groups.get(SUMMARIES) if run else None
        wanted = {column.name for column in of_run.columns} if of_run else set()
        rows = workspace.join([places[found["destination"][start:stop]]])
        for at, name in enumerate(measures):
            values = found[f"m{at}"][start:stop]
            repeats_edges = name == "neighbours" and np.array_equal(values, found["m0"][start:stop])
            says_something = not repeats_edges and not np.isnan(values).all() and not schema.kinds[kind].is_example
            if relation.summary_title(name) in wanted if run else says_something:
                column = Column(name=relation.summary_title(name), type="count" if at < 2 else "numeric")
                sparse = SparseColumn(rows, values, int(sizes[kind]), 0.0 if at < 2 else np.nan)
                columns.setdefault(kind, []).append(RawColumn(column, sparse))
        mapped.release()
    return {Group(kind, SUMMARIES): _in_the_smaller_form(own, workspace) for kind, own in sorted(columns.items())}


def _in_the_smaller_form(columns: list[RawColumn], workspace: Workspace) -> RawFeatures:
    filled = sum(len(raw.values.rows) for raw in columns)
    if filled <= _MOST_FILLED_SHARE_OF_SPARSE * len(columns) * len(columns[0].values):
        return RawFeatures(columns)
    return RawFeatures([RawColumn(column, workspace.join([np.asarray(values)])) for column, values in columns])
