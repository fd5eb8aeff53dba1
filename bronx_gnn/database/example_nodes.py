"""Without times, an example that is a pair or has features is a node of its own, to which its ends send."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from bronx_gnn.graph.features import Group
from bronx_gnn.graph.records import EdgeRows, Records
from bronx_gnn.graph.schema import ROLES_OF_ENDS, Relation
from bronx_gnn.graph.whole import GraphNodes
from bronx_gnn.noise.keys import mixed_keys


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
        groups[Group(len(tables.kinds) + position)] = records.example_features.take(
            np.flatnonzero(positions == position)
        )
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
    whole = replace(
        records,
        schema=schema.with_relations(schema.relations + added),
        nodes=all_nodes,
        examples=examples._replace(nodes=indices[:, None]),
    )
    return whole, itertools.chain(named.edges_both_ways(), to_examples)
