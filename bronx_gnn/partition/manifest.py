"""`manifest.json`: what a folder of shards holds. It is written last, so shards that have one are whole."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, model_validator

from bronx_gnn.config import dotted
from bronx_gnn.config.schema import Settings
from bronx_gnn.graph.schema import Schema
from bronx_gnn.migrations.manifest import EARLIER_FOLDERS, upgrade_manifest
from bronx_gnn.storage.layout import Layout
from bronx_gnn.storage.location import Location

OWN_TABLES = ("nodes", "edges", "examples")
TABLES = (*OWN_TABLES, *(f"halo_{table}" for table in OWN_TABLES))
SHARDS = Layout(
    "shards",
    format="bronx-shards",
    version=3,
    marker="manifest.json",
    entries=tuple(f"{folder}/part-{'[0-9]' * 5}*.parquet" for folder in (*TABLES, *EARLIER_FOLDERS)),
)


class FileInfo(BaseModel, frozen=True):
    rows: NonNegativeInt
    bytes: NonNegativeInt
    sha256: str


class PartInfo(BaseModel, frozen=True):
    train_nodes: NonNegativeInt
    """Its training examples."""
    cut_edges: NonNegativeInt
    """Edges into this part from another."""
    neighbours: NonNegativeInt
    """The nodes that those edges come from."""
    nodes: FileInfo
    edges: FileInfo
    examples: FileInfo
    halo_nodes: FileInfo
    halo_edges: FileInfo
    halo_examples: FileInfo

    @property
    def files(self) -> list[FileInfo]:
        return list(dict.fromkeys(getattr(self, table) for table in TABLES))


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
    """The examples in each split."""
    source_digest: str | None = None
    """A digest of the graph as it was read, so that a resumed run notices a change. None where it is not known."""
    labelled_until: float | None = None
    """The time of the latest label, by which a later run moves its cut-offs on."""
    kind_sizes: list[NonNegativeInt] = []
    relation_sizes: list[NonNegativeInt] = []
    """The nodes of each kind and, unless they are bare, the edges of each relation."""
    sections: Literal[1, 3] = 1
    """With 3, the first third of the parts has what the training examples reach, the second what the validation
    examples do, and the last what the others do. No edge joins two sections."""


class Manifest(Contents, frozen=True):
    format: str = SHARDS.format
    version: int = SHARDS.version
    fingerprint: str
    """Equal for shards with the same contents, wherever they lie."""
    columns: dict[str, dict[str, str]]
    """Each table's columns and their Arrow types."""
    settings: dict[str, Any]
    """The settings that these shards have fixed."""
    made_with: dict[str, str]
    """The method that cut the graph, and the versions of what ran."""
    parts: list[PartInfo] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, stored: Any) -> Any:
        return upgrade_manifest(stored)

    @property
    def fixed(self) -> Settings:
        """`settings`, parsed."""
        return dotted.build(self.settings)

    def section(self, split: int | None) -> range:
        """Give the parts that hold all that a split's examples reach, or for None all parts."""
        if split is None or self.sections == 1:
            return range(len(self.parts))
        count = len(self.parts) // self.sections
        return range(split * count, (split + 1) * count)

    def size_of(self, parts: Sequence[int]) -> tuple[int, int]:
        """Count the nodes and the edges of these parts."""
        return sum(self.parts[at].nodes.rows for at in parts), sum(self.parts[at].edges.rows for at in parts)

    @property
    def num_nodes(self) -> int:
        return sum(part.nodes.rows for part in self.parts)

    @property
    def num_edges(self) -> int:
        return sum(part.edges.rows for part in self.parts)


def shard_files(folder: Location) -> list[str]:
    """List our files, with the manifest last."""
    return sorted(SHARDS.files_in(folder), key=lambda name: name == SHARDS.marker)
