"""The ends of an edge as they would be stored had the user deleted it: their degrees and their summaries."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from bronx_gnn.columns.encode import encode_features
from bronx_gnn.graph.arrow import array, matrix_of
from bronx_gnn.graph.features import Group
from bronx_gnn.graph.local import Nodes
from bronx_gnn.graph.raw import RawColumn, RawFeatures
from bronx_gnn.graph.schema import Schema
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.shards import StoredNodes


class EdgeDeleter:
    def __init__(self, decoder: Decoder) -> None:
        shards = decoder.shards
        self._decoder = decoder
        self._part_of = np.empty(shards.manifest.num_nodes, np.int32)
        for part in shards.parts:
            self._part_of[array(shards.read("nodes", part, ["index"])["index"])] = part
        self._stored = functools.cache(self._read)

    def without_edge(self, node: Nodes, source: int, relation: int | None) -> Nodes:
        """Give one node without the edge into it from the index `source`. A bare relation is None."""
        schema = self._decoder.schema
        if relation is None:
            return replace(node, degrees=node.degrees - 1)
        stored, edges = self._stored(int(node.ids))
        sources = array(edges["source"])
        # Another relation may still join the two.
        node = replace(node, degrees=node.degrees - int(np.sum(sources == source) == 1))
        group = Group(int(stored.kinds[0]), "summaries")
        if schema.features is None or group not in stored.groups or schema.times:
            return node
        is_alike = array(edges["relation"]) == relation
        before = {column.name: np.asarray(values).item() for column, values in stored.groups[group].columns}
        after = before | _summaries(edges.filter(is_alike), sources[is_alike] == source, schema, relation, before)
        columns = [RawColumn(each, np.array([[after[each.name]]])) for each, _ in stored.groups[group].columns]
        # Encoding may overwrite what it is given.
        groups = {each: raw.take(np.arange(raw.rows)) for each, raw in stored.groups.items()}
        groups[group] = RawFeatures(columns)
        scaling = self._decoder.settings.data.scaling
        return replace(node, features=encode_features(stored.kinds, groups, schema.features, scaling))

    def _read(self, index: int) -> tuple[StoredNodes, pa.Table]:
        """Read one node, and the edges into it."""
        shards = self._decoder.shards
        part = int(self._part_of[index])
        stored = shards.read_nodes([("nodes", part)], with_features=self._decoder.schema.features is not None)
        is_it = array(stored.table["index"]) == index
        groups = {
            group: raw.take(np.flatnonzero(is_it[stored.kinds == group.kind])) for group, raw in stored.groups.items()
        }
        edges = shards.read("edges", part)
        node = StoredNodes(stored.table.filter(is_it), stored.kinds[is_it], groups)
        return node, edges.filter(array(edges["destination"]) == index)


def _summaries(
    edges: pa.Table, is_gone: np.ndarray, schema: Schema, position: int, before: Mapping[str, float]
) -> dict[str, float]:
    """Summarise a node's edges of one relation, but for those that are gone."""
    relation = schema.relations[position]
    counts = array(edges["count"])
    found = {"edges": np.log1p(counts[~is_gone].sum()), "neighbours": np.log1p(np.sum(~is_gone))}
    means = matrix_of(edges, "attributes", len(schema.attribute_names))
    for name, values in zip(schema.attribute_names, means.T, strict=True):
        stays = ~is_gone & ~np.isnan(values)
        found[f"mean {name}"] = np.average(values[stays], weights=counts[stays]) if stays.any() else np.nan
        maximum = before.get(relation.summary_title(f"maximum {name}"), np.nan)
        found[f"maximum {name}"] = _maximum(values, counts, stays, maximum) if stays.any() else np.nan
    return {relation.summary_title(name): float(value) for name, value in found.items()}


def _maximum(means: np.ndarray, counts: np.ndarray, stays: np.ndarray, before: float) -> float:
    """Give the maximum that stays. Shards keep means of repeated rows, so if no row had it, the highest mean did."""
    has_it = means == np.float32(before)
    if not has_it.any():
        repeated = np.where(counts > 1, np.nan_to_num(means, nan=-np.inf), -np.inf)
        has_it = repeated == repeated.max()
    return before if (has_it & stays).any() else means[stays].max()
