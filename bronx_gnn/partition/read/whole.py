"""Putting shards back together, so that they can be cut another way."""

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from bronx_gnn.graph.arrow import array, matrix_of
from bronx_gnn.graph.categories import positions_in
from bronx_gnn.graph.features import Group
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.split import SPLITS
from bronx_gnn.graph.typed import TypedEdges
from bronx_gnn.graph.whole import Graph, RawFeatures, Types
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.partition.read.stored import read_nodes
from bronx_gnn.tasks.base import format_of


def read_whole(shards: Shards, *, with_features: bool = True) -> Graph:
    manifest = shards.manifest
    schema = manifest.graph_schema
    parts = range(shards.num_parts)
    shards.verify(parts, ("nodes", "edges"))
    stored = read_nodes(shards, [("nodes", part) for part in parts], with_features=with_features)
    index = array(stored.table["index"])
    order = index.argsort()
    nodes = pa.concat_tables(shards.read("nodes", part, ["node_id", "split", "label"]) for part in parts).take(order)
    groups = {group: each.take(index[stored.kinds == group.kind].argsort()) for group, each in stored.groups.items()}
    edges = pa.concat_tables(shards.read("edges", part) for part in parts)
    if schema.is_typed:
        types = Types(stored.kinds[order], groups, _typed_edges(edges, schema))
        incoming = types.edges.structure(len(nodes))
        own = RawFeatures()
    else:
        types = None
        weights = edges["weight"].to_numpy() if manifest.weighted else np.ones(len(edges), bool)
        places = tuple(edges[end].cast(pa.int32()).to_numpy() for end in ("destination", "source"))
        incoming = csr_array((weights, places), shape=(len(nodes), len(nodes)))
        own = groups.get(Group(0, "features"), RawFeatures())
    return Graph(
        name=manifest.name,
        incoming=incoming,
        features=own.matrix,
        labels=format_of(schema).from_arrow(nodes["label"], schema.labels.classes),
        classes=schema.labels.classes,
        split=positions_in(nodes["split"], SPLITS).astype(np.int8),
        ids=nodes["node_id"].combine_chunks(),
        columns=own.columns,
        feature_names=own.names,
        schema=schema,
        types=types,
        added_nodes=manifest.added_nodes,
        earlier=[read_whole(shards.seen_by(split), with_features=with_features) for split in manifest.snapshots],
    )


def _typed_edges(table: pa.Table, schema: Schema) -> TypedEdges:
    table = table.sort_by([(name, "ascending") for name in ("destination", "source", "relation")])
    return TypedEdges(
        sources=array(table["source"]).astype(np.int32),
        destinations=array(table["destination"]).astype(np.int32),
        relations=array(table["relation"]),
        counts=array(table["count"]),
        attributes=matrix_of(table, "attributes", len(schema.attribute_names)),
        weights=array(table["weight"]) if "weight" in table.column_names else None,
    )
