"""`manifest.json`: what a folder of shards holds. It is written last, so shards that have one are whole."""

import hashlib
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from bronx_gnn.graph.schema import Schema
from bronx_gnn.migrations.manifest import upgrade_manifest
from bronx_gnn.storage.layout import Layout
from bronx_gnn.storage.location import Location

TABLES = ("nodes", "edges", "halo_nodes", "halo_edges")
SNAPSHOTS = ("train", "val")
"""The splits that see a graph with edge times as it was at their cut-offs."""
_FOLDERS = (*TABLES, *(f"{snapshot}_{table}" for snapshot in SNAPSHOTS for table in TABLES))
SHARDS = Layout(
    "shards",
    format="bronx-shards",
    version=2,
    marker="manifest.json",
    entries=tuple(f"{folder}/part-{'[0-9]' * 5}*.parquet" for folder in _FOLDERS),
)


def table_path(table: str, part: int, snapshot: str | None = None) -> str:
    folder = table if snapshot is None else f"{snapshot}_{table}"
    return f"{folder}/part-{part:05d}.parquet"


class FileInfo(BaseModel, frozen=True):
    rows: NonNegativeInt
    bytes: NonNegativeInt
    sha256: str


class PartInfo(BaseModel, frozen=True):
    train_nodes: NonNegativeInt
    cut_edges: NonNegativeInt
    """Edges into this part from another."""
    neighbours: NonNegativeInt
    """The nodes that those edges come from."""
    nodes: FileInfo
    edges: FileInfo
    halo_nodes: FileInfo
    halo_edges: FileInfo


class NeighbourLabels(BaseModel, frozen=True):
    """What the labels of training and validation nodes say of the edges."""

    homophily: float | None = None
    """1 where neighbours' labels are the same, 0 where they are as alike as by chance. None with too few pairs."""
    reach: float = 0.0
    """The share of validation nodes that have a training node for a neighbour."""


class Contents(BaseModel, frozen=True):
    """What a manifest says of the graph, however that is cut."""

    name: str
    graph_schema: Schema
    """Fitted to this graph. It also says which columns are stored, and in what order."""
    neighbour_labels: NeighbourLabels = NeighbourLabels()
    splits: dict[str, NonNegativeInt]
    """The nodes in each split."""
    source_digest: str | None = None
    """Of the graph as it was read, so that a resumed run notices a change. None where it is not known."""
    added_nodes: NonNegativeInt | None = None
    """The last nodes, which only the edges name. None where that is not known."""
    kind_sizes: list[NonNegativeInt] = []
    relation_sizes: list[NonNegativeInt] = []
    """In a typed graph, the nodes of each kind and the edges of each relation."""


class Manifest(Contents, frozen=True):
    format: str = SHARDS.format
    version: int = SHARDS.version
    columns: dict[str, dict[str, str]]
    """Each table's columns and their Arrow types."""
    settings: dict[str, Any]
    """The settings that these shards have fixed."""
    made_with: dict[str, str]
    """The method that cut the graph, and the versions of what ran."""
    parts: list[PartInfo] = Field(min_length=1)
    snapshots: dict[str, list[PartInfo]] = {}
    """Where edges have times, the same parts as each of `SNAPSHOTS` sees them."""

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, stored: Any) -> Any:
        return upgrade_manifest(stored)

    def seen_by(self, split: str) -> "Manifest":
        """Of the graph that this split's nodes are trained on or predicted from."""
        if split not in self.snapshots:
            return self
        return self.model_copy(update={"parts": self.snapshots[split], "snapshots": {}})

    @property
    def all_parts(self) -> list[PartInfo]:
        return [*self.parts, *(part for parts in self.snapshots.values() for part in parts)]

    @property
    def weighted(self) -> bool:
        return self.graph_schema.relation.mean_weight is not None

    @property
    def num_nodes(self) -> int:
        return sum(part.nodes.rows for part in self.parts)

    @property
    def num_edges(self) -> int:
        return sum(part.edges.rows for part in self.parts)

    @property
    def fingerprint(self) -> str:
        """Equal for shards with the same contents, wherever they lie."""
        checksums = (getattr(part, table).sha256 for part in self.all_parts for table in TABLES)
        return hashlib.sha256("".join(checksums).encode()).hexdigest()[:16]


def shard_files(folder: Location) -> list[str]:
    """Ours, with the manifest last."""
    return sorted(SHARDS.files_in(folder), key=lambda name: name == SHARDS.marker)
