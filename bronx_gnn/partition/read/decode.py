"""From a shard's raw tables to the tensors that a run's model takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn.functional import pad

from bronx_gnn.columns.encode import encode_attributes, encode_features
from bronx_gnn.config.schema import Settings
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput
from bronx_gnn.evidence.edges import NO_DOUBT
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.arrow import array, matrix_of, tensor
from bronx_gnn.graph.categories import positions_in
from bronx_gnn.graph.features import FeatureSchema
from bronx_gnn.graph.local import EdgeData, Edges, Examples, Nodes
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.split import SPLITS, TRAIN
from bronx_gnn.noise.addressed import node_hash
from bronx_gnn.noise.keys import pair_keys
from bronx_gnn.partition.read.shards import Shards, damaged
from bronx_gnn.partition.read.surroundings import EdgeScores, Surveyor
from bronx_gnn.tasks.base import Task, task_for

_LIKE = "Make the shards with `bronx partition --like RUN`."
_WEIGHT_RANGE = (1e-15, 1e15)
"""Of an edge's own weight over the run's mean. Beyond it, a node's sum of weights could overflow or vanish."""
_RELATION_STRIDE = 0x2545F4914F6CDD1D
"""Any large odd number would do. The product wraps around."""


@dataclass(frozen=True)
class Decoder:
    """Reads `shards` by a run's schema. Making one refuses shards that the schema does not fit."""

    shards: Shards
    schema: Schema
    settings: Settings
    _scores: EdgeScores = field(default_factory=EdgeScores, repr=False, compare=False)

    def __post_init__(self) -> None:
        stored = self.shards.manifest.graph_schema
        difference = _label_difference(self.schema, stored) or _type_difference(self.schema, stored)
        for group, features in self.schema.groups.items():
            difference = difference or _feature_difference(features, stored.groups.get(group))
        if stored.is_weighted and not self.schema.is_weighted:
            difference = "has edge weights, and the run had none"
        if self.schema.is_weighted and not stored.is_weighted:
            difference = "has no edge weights, and the run had them"
        if difference:
            raise BadInput(f"{self.shards.folder} {difference}. {_LIKE}")

    @cached_property
    def task(self) -> Task:
        return task_for(self.schema, self.settings)

    def section(self, split: int) -> "Decoder":
        return replace(self, shards=self.shards.section(split))

    def nodes(self, files: Sequence[tuple[str, int]]) -> Nodes:
        """Decode the rows of these files, each named by its table and part, one after another."""
        inputs = self.schema.features
        table, kinds, groups = self.shards.read_nodes(files, with_features=inputs is not None)
        features = None if inputs is None else encode_features(kinds, groups, inputs, self.settings.data.scaling)
        nodes = Nodes(tensor(table["index"]), self._keys(table), tensor(table["degree"]), features)
        return self._with_labels(nodes, table, files) if self.settings.data.label_input else nodes

    def _keys(self, table: pa.Table) -> Tensor:
        return tensor(table["key" if self.settings.data.noise_keys == "id" else "index"])

    def sample(
        self, purpose: str, share: float, world: World, kept_of: Callable[[Nodes], Nodes] = lambda nodes: nodes
    ) -> Nodes:
        """Gather the same share of the nodes on every worker, whatever the cut. A collective call."""
        local = []
        with world.checking():
            for part in self.shards.own_parts(world):
                nodes = self.nodes([("nodes", part)])
                local.append(kept_of(nodes[(node_hash(purpose, nodes.keys) < share).nonzero().squeeze(1)]))
        return Nodes.joined([piece for pieces in world.gather(local) for piece in pieces])

    def _with_labels(self, nodes: Nodes, stored: pa.Table, files: Sequence[tuple[str, int]]) -> Nodes:
        """Add the training labels. Where there are sections, the first has them, and a node has one key in all."""
        if self.shards.manifest.sections == 1:
            examples = self._training_examples([(table.replace("nodes", "examples"), part) for table, part in files])
            rows = pc.index_in(stored["index"], examples["node"].combine_chunks())
        else:
            examples = self._all_training_examples
            rows = pc.index_in(stored["key"], examples["key"].combine_chunks())
        has_label = torch.from_numpy(rows.is_valid().to_numpy())
        known = self.task.targets(examples["label"].take(rows.drop_null()))
        labels = known.new_zeros(len(nodes), *known.shape[1:])
        labels[has_label] = known
        return replace(nodes, has_label=has_label, labels=labels)

    def _training_examples(self, files: Sequence[tuple[str, int | None]]) -> pa.Table:
        columns = ["node", "key", "split", "label"]
        examples = pa.concat_tables(self.shards.read(*file, columns) for file in files or [("examples", None)])
        return examples.filter(positions_in(examples["split"], SPLITS) == TRAIN)

    @cached_property
    def _all_training_examples(self) -> pa.Table:
        return self._training_examples([("examples", part) for part in self.shards.manifest.section(TRAIN)])

    def read_examples(self, parts: Sequence[int]) -> pa.Table:
        """Read the columns that `examples` takes."""
        others = [name for name in ("partner", "time", "offset") if name in self.shards.manifest.columns["examples"]]
        return self.shards.read_all("examples", parts, ["node", "index", "key", "split", "label", *others])

    def examples(self, table: pa.Table, column_of: Callable[[Tensor], Tensor]) -> Examples:
        """Decode a table of examples. `column_of` takes indices in the whole graph to the local one's columns."""
        ends = [column_of(tensor(table[name])).long() for name in ("node", "partner") if name in table.column_names]
        if len(table) and min(each.min() for each in ends) < 0:
            raise damaged(self.shards.folder, "an example names a node that its part does not hold")
        no_times = torch.full((1,), torch.nan, dtype=torch.float64).expand(len(table))
        no_offsets = torch.empty(len(table), 0)
        return Examples(
            nodes=torch.stack(ends, dim=1),
            ids=tensor(table["index"]),
            keys=self._keys(table),
            labels=self.task.targets(table["label"]),
            split=torch.from_numpy(positions_in(table["split"], SPLITS)).to(torch.int8),
            times=tensor(table["time"].fill_null(torch.nan)) if "time" in table.column_names else no_times,
            offsets=pad(tensor(table["offset"])[:, None], (1, 0)) if "offset" in table.column_names else no_offsets,
        )

    def surveyor(self, world: World) -> Surveyor:
        return Surveyor(self.shards, lambda part: self.nodes([("nodes", part)]), world)

    def edge_scores(self, name: str, part: int | None, table: pa.Table) -> np.ndarray:
        """Weigh the evidence for each edge of one part of a table of edges."""
        evidence = self.schema.evidence
        if evidence is None or part is None:
            return np.full(len(table), NO_DOUBT, np.float32)
        with_trust = self.settings.model.evidence is True
        return self._scores.of(table, (name, part), evidence, self.surveyor(World()), with_trust=with_trust)

    def read_edges(self, name: str, part: int | None, columns: Sequence[str] | None = None) -> pa.Table:
        """Read one part of a table of edges, as `edges` takes it."""
        table = self.shards.read(name, part, columns)
        if self.settings.model.evidence is not True:
            return table
        return table.append_column("evidence", pa.array(self.edge_scores(name, part, table)))

    def edges(
        self, table: pa.Table, sources: Tensor, rows: Tensor, loops: Tensor, num_columns: int
    ) -> tuple[Adjacency, EdgeData]:
        """Decode the table's edges, given their local ends, with a self-loop at the front of each row.

        Row `i` is the node in column `loops[i]`.
        """
        if len(table) and not (sources.min() >= 0 and 0 <= rows.min() <= rows.max() < len(loops)):
            raise damaged(self.shards.folder, "an edge names a node that its part does not hold")
        rows = torch.cat([torch.arange(len(loops), dtype=rows.dtype), rows])
        adjacency, order = Adjacency.from_edges(rows, torch.cat([loops.int(), sources]), len(loops), num_columns)
        return adjacency, self._edge_data(table, len(loops))[order]

    def no_edge_data(self) -> EdgeData:
        """Give the data of no edges, which shows what there is of each."""
        return self._edge_data(self.read_edges("edges", None), 0)

    def _edge_data(self, table: pa.Table, loops: int) -> EdgeData:
        """Give the data of so many self-loops, and then of the table's edges."""
        schema = self.schema
        relations = tensor(table["relation"]).int() if "relation" in table.column_names else None
        weights = None
        if schema.is_weighted:
            means = torch.tensor([relation.mean_weight for relation in schema.relations])
            weights = tensor(table["weight"]) / means[0 if relations is None else relations]
            weights = torch.cat([torch.ones(loops), weights.clamp_(*_WEIGHT_RANGE)])
        has_evidence = "evidence" in table.column_names
        evidence = pad(tensor(table["evidence"]), (loops, 0), value=NO_DOUBT) if has_evidence else None
        if relations is None:
            return EdgeData(weights, evidence=evidence)
        stored = matrix_of(table, "attributes", len(schema.attribute_names))
        attributes = pad(encode_attributes(array(table["count"]), stored, schema.attributes), (0, 0, loops, 0))
        return EdgeData(weights, pad(relations + 1, (loops, 0)), attributes, evidence, len(schema.relations) + 1)


def _label_difference(wanted: Schema, stored: Schema) -> str | None:
    if wanted.labels.task != stored.labels.task:
        return f"is for {stored.labels.task}, and the run for {wanted.labels.task}"
    unknown = set(stored.labels.classes) - set(wanted.labels.classes)
    return f"has the class {min(unknown)!r}, which the run was not trained on" if unknown else None


def _type_difference(wanted: Schema, stored: Schema) -> str | None:
    names: dict[str, list[Any]] = {
        "kinds of node": [each.kind_names for each in (stored, wanted)],
        "evidence for links": [each.links for each in (stored, wanted)],
        "times": [each.times for each in (stored, wanted)],
        "relations": [[(*relation.key, relation.is_bare) for relation in each.relations] for each in (stored, wanted)],
        "edge attributes": [each.attribute_names for each in (stored, wanted)],
    }
    return next((f"has other {what} than the run" for what, (here, there) in names.items() if here != there), None)


def _feature_difference(wanted: FeatureSchema, stored: FeatureSchema | None) -> str | None:
    """Say how the stored features differ. Columns are found by name, so their order and any others do not matter."""
    if stored is None or (wanted.matrix and wanted.matrix_width != stored.matrix_width):
        here = f"{stored.width:,} {stored.layout}" if stored else "no"
        return f"has {here} features, and the run was trained on {wanted.width:,} {wanted.layout} features"
    names = [each.matrix.names for each in (wanted, stored) if each.matrix and each.matrix.names]
    if len(names) == 2 and names[0] != names[1]:
        return "has other columns of features than the run, or has them in another order"
    forms = {column.name: (column.type, column.holds_text or column.length) for column in stored.columns}
    for column in wanted.columns:
        if forms.get(column.name) != (column.type, column.holds_text or column.length):
            return f'has no {column.type} column "{column.name}" like the run\'s'
    return None


def keyed_edges(adjacency: Adjacency, data: EdgeData, column_keys: Tensor) -> Edges:
    """Key the edges by their nodes' keys, a chunk at a time, since the temporaries are twice the result."""
    is_mapped = isinstance(adjacency, on_disk.MappedAdjacency)
    allocate: Any = on_disk.empty if is_mapped else torch.empty
    keys = allocate((adjacency.num_edges,), dtype=torch.int64)
    for rows, edges, own in adjacency.chunks():
        keys[edges] = pair_keys(column_keys.index_select(0, own.columns), column_keys[rows].index_select(0, own.rows))
        if data.relations is not None:
            keys[edges] += data.relations[edges].long() * _RELATION_STRIDE
    return (on_disk.MappedEdges if is_mapped else Edges)(adjacency, keys, data)
