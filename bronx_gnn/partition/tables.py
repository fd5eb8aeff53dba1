"""Some nodes or edges of a graph, as the table of a shard. `read/stored.py` is the way back."""

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from bronx_gnn.graph.arrow import features_to_arrow, rows_as_lists
from bronx_gnn.graph.categories import names_at
from bronx_gnn.graph.split import SPLITS
from bronx_gnn.graph.typed import TypedEdges
from bronx_gnn.graph.whole import Graph
from bronx_gnn.noise.keys import keys_within_kinds, node_keys
from bronx_gnn.tasks.base import format_of


def keys_of(graph: Graph, nodes: np.ndarray) -> np.ndarray:
    keys = node_keys(pa.array(nodes) if graph.ids is None else graph.ids.take(nodes))
    return keys if graph.types is None else keys_within_kinds(keys, graph.types.kinds[nodes], graph.schema.kind_names)


def node_table(graph: Graph, nodes: np.ndarray) -> pa.Table:
    index = pa.array(nodes, pa.int64())
    ids = index if graph.ids is None else graph.ids.take(index)
    offsets = graph.incoming.indptr
    columns = {
        "index": index,
        "node_id": ids,
        "key": keys_of(graph, nodes),
        "degree": pa.array(offsets[nodes + 1] - offsets[nodes], pa.int32()),
        "split": names_at(graph.split[nodes], SPLITS),
        "label": format_of(graph.schema).to_arrow(graph.labels[nodes], graph.classes),
    }
    if graph.types is None:
        for features in graph.groups.values():
            columns |= features_to_arrow(features.take(nodes))
        return pa.table(columns)

    kinds = graph.types.kinds[nodes]
    columns["kind"] = names_at(kinds, graph.schema.kind_names)
    for group, features in graph.groups.items():
        is_member = kinds == group.kind
        rows = np.searchsorted(np.flatnonzero(graph.types.kinds == group.kind), nodes[is_member])
        columns[group.column] = _with_gaps(features_to_arrow(features.take(rows)), is_member)
    return pa.table(columns)


def _with_gaps(columns: dict[str, pa.Array], is_member: np.ndarray) -> pa.Array:
    """One struct, which is null for the nodes of other kinds."""
    if "features" in columns:  # Parquet cannot give back a null among lists of a fixed size.
        columns["features"] = columns["features"].cast(pa.large_list(columns["features"].type.value_type))
    rows = pa.array(is_member.cumsum() - 1, mask=~is_member)
    return pa.StructArray.from_arrays(list(columns.values()), list(columns)).take(rows)


def edge_table(typed: TypedEdges | None, rows: csr_array, destinations: np.ndarray) -> pa.Table:
    """The edges that `rows` has, whose row `i` is the node `destinations[i]`."""
    edges = None if typed is None else typed.into(destinations)
    sources = rows.indices
    destinations = np.repeat(destinations, np.diff(rows.indptr))
    weights = None if rows.dtype == bool else rows.data
    others = {}
    if edges is not None:
        chosen = edges.between(sources, destinations)
        sources = edges.sources[chosen]
        destinations = edges.destinations[chosen]
        weights = None if edges.weights is None else edges.weights[chosen]
        others["relation"] = pa.array(edges.relations[chosen], pa.int16())
        others["count"] = pa.array(edges.counts[chosen], pa.int32())
        if edges.attributes.shape[1]:
            others["attributes"] = rows_as_lists(edges.attributes[chosen])
    columns = {"source": pa.array(sources, pa.int64()), "destination": pa.array(destinations, pa.int64())}
    if weights is not None:
        columns["weight"] = pa.array(weights, pa.float32())
    return pa.table(columns | others)
