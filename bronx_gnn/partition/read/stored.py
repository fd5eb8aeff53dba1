"""The nodes of shards as they are stored, with raw values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bronx_gnn.graph.arrow import feature_column_names, features_from_arrow
from bronx_gnn.graph.categories import positions_in
from bronx_gnn.graph.features import Group
from bronx_gnn.graph.whole import RawFeatures
from bronx_gnn.partition.read.shards import Shards


class StoredNodes(NamedTuple):
    table: pa.Table
    """With `index`, `key`, `degree`, `split` and `label`."""
    kinds: np.ndarray
    groups: dict[Group, RawFeatures]
    """Each with a row for each of these nodes that is of its kind."""


def read_nodes(shards: Shards, files: Sequence[tuple[str, int]], *, with_features: bool) -> StoredNodes:
    """Read the rows of these files, each named by its table and part, one after another."""
    schema = shards.manifest.graph_schema
    groups = schema.groups if with_features else {}
    names = ["index", "split", "label", "key", "degree"]
    if schema.is_typed:
        names += ["kind", *(group.column for group in groups)]
    else:
        names += [name for features in groups.values() for name in feature_column_names(features)]
    tables = [shards.read(table, part, names) for table, part in files]
    table = pa.concat_tables(tables or [shards.read("nodes", None, names)])
    kinds = positions_in(table["kind"], schema.kind_names) if schema.is_typed else np.zeros(len(table), np.int64)
    raw = {}
    for group, features in groups.items():
        own = table
        if schema.is_typed:
            own = pa.Table.from_struct_array(table[group.column].filter(kinds == group.kind).combine_chunks())
        with shards.checking_features():
            raw[group] = features_from_arrow(own, features)
    return StoredNodes(table, kinds, raw)
