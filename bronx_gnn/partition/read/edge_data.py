"""From the raw weights, relations and attributes of edges to what a model takes, by the run's schema alone."""

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from bronx_gnn.graph.arrow import array, matrix_of, tensor
from bronx_gnn.graph.local import EdgeData
from bronx_gnn.graph.schema import Schema

_WEIGHT_RANGE = (1e-15, 1e15)
"""Of an edge's own weight over the run's mean. Beyond it, a node's sum of weights could overflow or vanish."""
_MOST_SPREADS = 4.0


def decode_edge_data(table: pa.Table, schema: Schema, loops: int) -> EdgeData:
    """Of as many self-loops as `loops` says, and then of the table's edges."""
    relations = tensor(table["relation"]).int() if schema.is_typed else None
    weights = None
    if schema.relation.mean_weight is not None:
        means = torch.tensor([relation.mean_weight for relation in schema.relations])
        weights = tensor(table["weight"]) / (schema.relation.mean_weight if relations is None else means[relations])
        weights = torch.cat([torch.ones(loops), weights.clamp_(*_WEIGHT_RANGE)])
    if relations is None:
        return EdgeData(weights)
    attributes = torch.nn.functional.pad(_attributes(table, schema), (0, 0, loops, 0))
    return EdgeData(weights, torch.nn.functional.pad(relations + 1, (loops, 0)), attributes, len(schema.relations) + 1)


def _attributes(table: pa.Table, schema: Schema) -> Tensor:
    """The log of the rows that an edge stands for, each number and whether it is blank, and each category's share."""
    stored = matrix_of(table, "attributes", len(schema.attribute_names)).astype(np.float64)
    blocks = [np.log(array(table["count"]))[:, None]]
    start = 0
    for attribute in schema.attributes:
        values = stored[:, start : start + len(attribute.names)]
        start += len(attribute.names)
        if attribute.categories is None:
            standard = (np.arcsinh(values / attribute.unit) - attribute.mean) / attribute.spread
            blocks += [standard.clip(-_MOST_SPREADS, _MOST_SPREADS), np.isnan(values)]
        else:
            blocks.append(values)
    return torch.from_numpy(np.nan_to_num(np.hstack(blocks, dtype=np.float32)))
