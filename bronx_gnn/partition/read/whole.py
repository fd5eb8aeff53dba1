"""Putting shards back together, so that they can be cut another way."""

import numpy as np
import pyarrow as pa

from bronx_gnn.graph.arrow import array, matrix_of
from bronx_gnn.graph.categories import positions_in
from bronx_gnn.graph.rows import RowsBuilder
from bronx_gnn.graph.split import SPLITS
from bronx_gnn.graph.whole import Graph, GraphExamples, GraphNodes
from bronx_gnn.graph.workspace import IN_MEMORY
from bronx_gnn.partition.manifest import OWN_TABLES
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.tasks.base import format_of


def read_sections(shards: Shards, *, with_features: bool = True) -> list[Graph]:
    shards.verify(shards.parts, OWN_TABLES)
    return [_read(shards.section(split), with_features) for split in range(shards.manifest.sections)]


def _read(shards: Shards, with_features: bool) -> Graph:
    manifest = shards.manifest
    schema = manifest.graph_schema
    first = manifest.size_of(range(shards.parts.start))[0]
    nodes = _nodes(shards, with_features)

    edges = shards.read_all("edges", shards.parts)
    order = [(name, "ascending") for name in ("destination", "source", "relation") if name in edges.column_names]
    edges = edges.sort_by(order)
    builder = RowsBuilder(len(nodes.kinds), IN_MEMORY)
    weights = array(edges["weight"]) if schema.is_weighted else None
    builder.append(array(edges["source"]) - first, array(edges["destination"]) - first, weights)
    values = {name: array(edges[name]) for name in ("relation", "count") if name in edges.column_names}
    if schema.attribute_names:
        values["attributes"] = matrix_of(edges, "attributes", len(schema.attribute_names))

    table = shards.read_all("examples", shards.parts).sort_by([("node", "ascending"), ("index", "ascending")])
    ends = [name for name in ("node", "partner") if name in table.column_names]
    others = [name for name in table.column_names if name not in (*ends, "partner_part", "key", "label", "split")]
    examples = GraphExamples(
        nodes=np.stack([array(table[name]) - first for name in ends], axis=1).astype(np.int32),
        keys=array(table["key"]),
        labels=format_of(schema).from_arrow(table["label"], schema.labels.classes),
        split=positions_in(table["split"], SPLITS).astype(np.int8),
        columns=table.select(others),
    )
    return Graph(manifest.name, schema, nodes, builder.finish(), examples, values)


def _nodes(shards: Shards, with_features: bool) -> GraphNodes:
    stored = shards.read_nodes([("nodes", part) for part in shards.parts], with_features=with_features)
    index = array(stored.table["index"])
    order = index.argsort()
    groups = {group: raw.take(index[stored.kinds == group.kind].argsort()) for group, raw in stored.groups.items()}
    schema = shards.manifest.graph_schema
    named = shards.read_all("nodes", shards.parts, ["node_id", *(["as_of"] if schema.times else [])]).take(order)
    times = None
    if schema.times == "dates":
        times = named["as_of"].cast(pa.int64()).to_numpy() / 1e6
    elif schema.times:
        times = named["as_of"].to_numpy()
    ids = named["node_id"].combine_chunks()
    return GraphNodes(stored.kinds[order].astype(np.int16), ids, array(stored.table["key"])[order], groups, times)
