"""From a shard's raw tables to the tensors that a run's model takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from bronx_gnn.diffusion.noise import pair_keys
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.local import Nodes, SparseRows
from bronx_gnn.graph.split import NONE, SPLITS
from bronx_gnn.graph.vocabulary import FeatureInfo, Vocabulary
from bronx_gnn.partition.shards import Shards, damaged

_FEATURE_COLUMNS = {"dense": ["features"], "sparse": ["feature_indices", "feature_values"]}


@dataclass(frozen=True)
class Decoder:
    """Reads `shards` in a run's own terms: its classes, matched by name, and its scaling of the features."""

    shards: Shards
    vocabulary: Vocabulary
    scaling: str

    def __post_init__(self) -> None:
        manifest, wanted = self.shards.manifest, self.vocabulary.features
        if unknown := [label for label in manifest.classes if label not in set(self.vocabulary.classes)]:
            raise BadInput(f"{self.shards.folder} has the class {unknown[0]!r}, which the run was not trained on.")
        if wanted is not None and str(wanted) != str(manifest.features):
            raise BadInput(
                f"The run was trained on {wanted}, and {self.shards.folder} has {manifest.features or 'none'}."
            )

    def nodes(self, files: Sequence[tuple[str, int]]) -> Nodes:
        """The rows of these files, each named by its table and part, one after another."""
        info = self.vocabulary.features
        columns = ["index", "split", "label", *(_FEATURE_COLUMNS[info.layout] if info else ())]
        tables = [self.shards.read(table, part, columns) for table, part in files]
        table = pa.concat_tables(tables or [self.shards.schema("nodes").empty_table()])
        features = None if info is None else (self._dense if info.layout == "dense" else self._sparse)(table, info)
        labels, split = _positions(table["label"], self.vocabulary.classes), _positions(table["split"], SPLITS)
        return Nodes(tensor(table["index"]), features, labels.long(), split.to(torch.int8))

    def edges(
        self, table: pa.Table, sources: Tensor, rows: Tensor, loops: Tensor, num_columns: int
    ) -> tuple[Adjacency, Tensor | None]:
        """The table's edges and their weights, given their local ends, with a self-loop at the front of each row.

        Row `i` is the node in column `loops[i]`.
        """
        if len(table) and not (sources.min() >= 0 and 0 <= rows.min() <= rows.max() < len(loops)):
            raise damaged(self.shards.folder, "an edge names a node that its part does not hold")
        rows = torch.cat([torch.arange(len(loops), dtype=rows.dtype), rows])
        adjacency, order = Adjacency.from_edges(rows, torch.cat([loops.int(), sources]), len(loops), num_columns)
        if (mean := self.shards.manifest.mean_weight) is None:
            return adjacency, None
        return adjacency, torch.cat([torch.ones(len(loops)), tensor(table["weight"]) / mean])[order]

    def _dense(self, table: pa.Table, info: FeatureInfo) -> Tensor:
        values = tensor(pc.list_flatten(table["features"])).view(len(table), info.width)
        if self.scaling == "row":
            values /= _or_one(torch.linalg.vector_norm(values, ord=1, dim=1, keepdim=True))
        elif self.scaling == "standard":
            values.sub_(torch.tensor(info.mean)).div_(_or_one(torch.tensor(info.spread)))
        return values

    def _sparse(self, table: pa.Table, info: FeatureInfo) -> SparseRows:
        columns, values = (tensor(pc.list_flatten(table[name])) for name in ("feature_indices", "feature_values"))
        lengths = tensor(pc.list_value_length(table["feature_indices"]))
        if len(columns) != len(values) or (len(columns) and not 0 <= columns.min() <= columns.max() < info.width):
            raise damaged(self.shards.folder, "a feature's index is out of range")
        pattern = Adjacency(torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), columns, info.width)
        if self.scaling == "row":
            rows = pattern.rows()
            values /= _or_one(torch.zeros(len(table)).index_add_(0, rows, values.abs()))[rows]
        elif self.scaling == "standard":
            values /= _or_one(torch.tensor(info.spread))[columns]
        return SparseRows(pattern, values)


def edge_keys(adjacency: Adjacency, column_ids: Tensor, row_ids: Tensor) -> Tensor:
    return pair_keys(column_ids.index_select(0, adjacency.columns), row_ids.index_select(0, adjacency.rows()))


def tensor(column: pa.ChunkedArray) -> Tensor:
    """A copy that torch may write to."""
    empty = np.empty(0, column.type.to_pandas_dtype())
    return torch.from_numpy(np.concatenate([empty, *(chunk.to_numpy() for chunk in column.chunks)]))


def _positions(column: pa.ChunkedArray, names: Sequence[Any]) -> Tensor:
    return tensor(pc.index_in(column, pa.array(names)).fill_null(NONE))


def _or_one(divisor: Tensor) -> Tensor:
    return divisor.where(divisor > 0, 1.0)
