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
_NORMS = {"row": 1, "unit": 2}
_LIKE = "Make the shards with `bronx partition --like RUN`."


@dataclass(frozen=True)
class Decoder:
    """Reads `shards` in a run's own terms: its classes, matched by name, and its scaling of the features."""

    shards: Shards
    vocabulary: Vocabulary
    scaling: str

    def __post_init__(self) -> None:
        manifest, wanted = self.shards.manifest, self.vocabulary.features
        if (manifest.labels.target is None) != (self.vocabulary.target is None):
            raise BadInput(f"Of the run and {self.shards.folder}, one has classes and the other numbers. {_LIKE}")
        if unknown := set(manifest.labels.classes) - set(self.vocabulary.classes):
            raise BadInput(f"{self.shards.folder} has the class {min(unknown)!r}, which the run was not trained on.")
        if wanted is not None and str(wanted) != str(manifest.features):
            found = manifest.features or "none"
            raise BadInput(f"The run was trained on {wanted}, and {self.shards.folder} has {found}. {_LIKE}")
        if wanted is not None and manifest.features is not None and wanted.columns != manifest.features.columns:
            raise BadInput(f"{self.shards.folder} has other columns or categories than the run. {_LIKE}")

    def nodes(self, files: Sequence[tuple[str, int]]) -> Nodes:
        """The rows of these files, each named by its table and part, one after another."""
        info = self.vocabulary.features
        columns = ["index", "split", "label", *(_FEATURE_COLUMNS[info.layout] if info else ())]
        tables = [self.shards.read(table, part, columns) for table, part in files]
        table = pa.concat_tables(tables or [self.shards.schema("nodes").empty_table()])
        features = None if info is None else (self._dense if info.layout == "dense" else self._sparse)(table, info)
        if (target := self.vocabulary.target) is None:
            labels = _positions(table["label"], self.vocabulary.classes).long()
        else:
            labels = ((tensor(table["label"].fill_null(target.mean)) - target.mean) / target.spread).float()
        return Nodes(tensor(table["index"]), features, labels, _positions(table["split"], SPLITS).to(torch.int8))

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
        if order := _NORMS.get(self.scaling):
            values /= _or_one(torch.linalg.vector_norm(values, ord=order, dim=1, keepdim=True))
        elif self.scaling == "standard":
            values.sub_(torch.tensor(info.shift)).div_(torch.tensor(info.scale))
        return values

    def _sparse(self, table: pa.Table, info: FeatureInfo) -> SparseRows:
        columns, values = (tensor(pc.list_flatten(table[name])) for name in ("feature_indices", "feature_values"))
        lengths = tensor(pc.list_value_length(table["feature_indices"]))
        if len(columns) != len(values) or (len(columns) and not 0 <= columns.min() <= columns.max() < info.width):
            raise damaged(self.shards.folder, "a feature's index is out of range")
        pattern = Adjacency(torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), columns, info.width)
        if order := _NORMS.get(self.scaling):
            rows = pattern.rows()
            sums = torch.zeros(len(table), dtype=torch.float64).index_add_(0, rows, values.double().abs_().pow_(order))
            values /= _or_one(sums.pow_(1 / order).float())[rows]
        elif self.scaling == "standard":
            values.sub_(torch.tensor(info.shift)[columns]).div_(torch.tensor(info.scale)[columns])
        return SparseRows(pattern, values)


def edge_keys(adjacency: Adjacency, column_ids: Tensor, row_ids: Tensor) -> Tensor:
    return pair_keys(column_ids.index_select(0, adjacency.columns), row_ids.index_select(0, adjacency.rows()))


def tensor(column: pa.ChunkedArray) -> Tensor:
    """A copy that torch may write to."""
    empty = np.empty(0, column.type.to_pandas_dtype())
    return torch.from_numpy(np.concatenate([empty, *(chunk.to_numpy() for chunk in column.chunks)]))


def _positions(column: pa.ChunkedArray, names: Sequence[Any]) -> Tensor:
    if column.null_count == len(column):  # With no label at all, its type says nothing.
        return torch.full((len(column),), NONE)
    return tensor(pc.index_in(column, pa.array(names)).fill_null(NONE))


def _or_one(divisor: Tensor) -> Tensor:
    return divisor.where(divisor > 0, 1.0)
