"""From a shard's raw tables to the tensors that a run's model takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import BadInput
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.arrow import tensor
from bronx_gnn.graph.categories import positions_in
from bronx_gnn.graph.features import FeatureSchema
from bronx_gnn.graph.local import EdgeData, Edges, Nodes
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.split import SPLITS
from bronx_gnn.noise.keys import pair_keys
from bronx_gnn.partition.read.edge_data import decode_edge_data
from bronx_gnn.partition.read.features import encode_features
from bronx_gnn.partition.read.shards import Shards, damaged
from bronx_gnn.partition.read.stored import read_nodes
from bronx_gnn.tasks.base import Task, task_for

_LIKE = "Make the shards with `bronx partition --like RUN`."
_RELATION_STRIDE = 0x2545F4914F6CDD1D
"""Any large odd number would do. The product wraps around."""


@dataclass(frozen=True)
class Decoder:
    """Reads `shards` by a run's schema. Making one refuses shards that the schema does not fit."""

    shards: Shards
    schema: Schema
    settings: Settings

    def __post_init__(self) -> None:
        stored = self.shards.manifest.graph_schema
        difference = _label_difference(self.schema, stored) or _type_difference(self.schema, stored)
        for group, features in self.schema.groups.items():
            difference = difference or _feature_difference(features, stored.groups.get(group))
        if (self.schema.relation.mean_weight is not None) != self.shards.manifest.weighted:
            difference = "has edge weights, and the run had none"
            if not self.shards.manifest.weighted:
                difference = "has no edge weights, and the run had them"
        if difference:
            raise BadInput(f"{self.shards.folder} {difference}. {_LIKE}")

    @cached_property
    def task(self) -> Task:
        return task_for(self.schema, self.settings)

    def seen_by(self, split: str) -> "Decoder":
        """Of the graph as it was at this split's cut-off, where edges have times."""
        return replace(self, shards=self.shards.seen_by(split))

    def nodes(self, files: Sequence[tuple[str, int]]) -> Nodes:
        """The rows of these files, each named by its table and part, one after another."""
        features = self.schema.features
        stored = read_nodes(self.shards, files, with_features=features is not None)
        table = stored.table
        return Nodes(
            ids=tensor(table["index"]),
            keys=tensor(table["key" if self.settings.data.noise_keys == "id" else "index"]),
            degrees=tensor(table["degree"]),
            features=None if features is None else encode_features(stored, features, self.settings.data.scaling),
            labels=self.task.targets(table["label"]),
            split=torch.from_numpy(positions_in(table["split"], SPLITS)).to(torch.int8),
        )

    def edges(
        self, table: pa.Table, sources: Tensor, rows: Tensor, loops: Tensor, num_columns: int
    ) -> tuple[Adjacency, EdgeData]:
        """The table's edges and their data, given their local ends, with a self-loop at the front of each row.

        Row `i` is the node in column `loops[i]`.
        """
        if len(table) and not (sources.min() >= 0 and 0 <= rows.min() <= rows.max() < len(loops)):
            raise damaged(self.shards.folder, "an edge names a node that its part does not hold")
        rows = torch.cat([torch.arange(len(loops), dtype=rows.dtype), rows])
        adjacency, order = Adjacency.from_edges(rows, torch.cat([loops.int(), sources]), len(loops), num_columns)
        return adjacency, decode_edge_data(table, self.schema, loops=len(loops))[order]

    def no_edge_data(self) -> EdgeData:
        """That of no edges, which shows what there is of each."""
        if not self.schema.is_typed:
            return EdgeData(torch.empty(0) if self.shards.manifest.weighted else None)
        return decode_edge_data(self.shards.read("edges", None), self.schema, loops=0)


def _label_difference(wanted: Schema, stored: Schema) -> str | None:
    if wanted.labels.task != stored.labels.task:
        return f"is for {stored.labels.task}, and the run for {wanted.labels.task}"
    unknown = set(stored.labels.classes) - set(wanted.labels.classes)
    return f"has the class {min(unknown)!r}, which the run was not trained on" if unknown else None


def _type_difference(wanted: Schema, stored: Schema) -> str | None:
    if wanted.is_typed != stored.is_typed:
        return f"is {'a' if stored.is_typed else 'not a'} typed graph, unlike the run's"
    names: dict[str, list[Any]] = {
        "kinds of node": [each.kind_names for each in (stored, wanted)],
        "relations": [[relation.key for relation in each.relations] for each in (stored, wanted)],
        "edge attributes": [each.attribute_names for each in (stored, wanted)],
    }
    return next((f"has other {what} than the run" for what, (here, there) in names.items() if here != there), None)


def _feature_difference(wanted: FeatureSchema, stored: FeatureSchema | None) -> str | None:
    """Columns are found by name, so their order does not matter, and nor do more of them."""
    if stored is None or (wanted.matrix and wanted.matrix_width != stored.matrix_width):
        return f"has {stored or 'no features'}, and the run was trained on {wanted}"
    names = [each.matrix.names for each in (wanted, stored) if each.matrix and each.matrix.names]
    if len(names) == 2 and names[0] != names[1]:
        return "has other columns of features than the run, or has them in another order"
    forms = {column.name: (column.kind, column.holds_text or column.length) for column in stored.columns}
    for column in wanted.columns:
        if forms.get(column.name) != (column.kind, column.holds_text or column.length):
            return f'has no {column.kind} column "{column.name}" like the run\'s'
    return None


def keyed_edges(adjacency: Adjacency, data: EdgeData, column_keys: Tensor) -> Edges:
    """From the keys of the nodes. It goes a stretch of edges at a time, since the temporaries are twice the result."""
    allocate: Any = on_disk.empty if on_disk.holds(adjacency.columns) else torch.empty
    keys = allocate((adjacency.num_edges,), dtype=torch.int64)
    for rows, edges, own in adjacency.stretches():
        keys[edges] = pair_keys(column_keys.index_select(0, own.columns), column_keys[rows].index_select(0, own.rows))
        if data.relations is not None:
            keys[edges] += data.relations[edges].long() * _RELATION_STRIDE
    return Edges(adjacency, keys, data)
