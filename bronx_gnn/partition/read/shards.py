"""Opening a folder of shards, checking its files and reading its tables."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bronx_gnn.distributed import replacement
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.arrow import IndexOutOfRange
from bronx_gnn.graph.categories import positions_in
from bronx_gnn.graph.seen import SeenNodes
from bronx_gnn.graph.split import SPLITS
from bronx_gnn.migrations.shards import TableUpgrade, table_upgrade
from bronx_gnn.partition.manifest import SHARDS, TABLES, FileInfo, Manifest, table_path
from bronx_gnn.storage import files
from bronx_gnn.storage.location import Downloads, Location, size_of


@dataclass(frozen=True)
class Shards:
    """A folder of shards. Those in S3 are fetched a file at a time, when one is first wanted."""

    folder: Location
    manifest: Manifest
    _downloads: Downloads = field(default_factory=Downloads, repr=False, compare=False)
    snapshot: str | None = None
    seen: SeenNodes | None = field(default=None, repr=False, compare=False)
    """Those of the run that reads the shards. A node that it learned from is then in no held-out split."""

    @classmethod
    def open(cls, folder: Location) -> "Shards":
        folder = replacement.current(folder)
        return cls(folder, SHARDS.read(folder, Manifest))

    def seen_by(self, split: str) -> "Shards":
        """The graph as it was at this split's cut-off, where edges have times."""
        if split not in self.manifest.snapshots:
            return self
        return replace(self, manifest=self.manifest.seen_by(split), snapshot=split)

    @property
    def num_parts(self) -> int:
        return len(self.manifest.parts)

    def verify(self, parts: Sequence[int], tables: Sequence[str] = TABLES, *, contents: bool = True) -> None:
        """Check that the files are there with the right size and, with `contents`, the right checksum."""
        for split in self.manifest.snapshots:
            self.seen_by(split).verify(parts, tables, contents=contents)
        for part in parts:
            for table in tables:
                path, expected = self._file(table, part)
                try:
                    found = size_of(path)
                    if found != expected.bytes:
                        raise damaged(path, f"it has {found:,} bytes and should have {expected.bytes:,}")
                    if contents and files.sha256(self._downloads.local(path)) != expected.sha256:
                        raise damaged(path, "its checksum is wrong")
                except OSError as error:
                    raise damaged(path, str(error.strerror)) from None

    def read(self, table: str, part: int | None, columns: Sequence[str] | None = None) -> pa.Table:
        """Read one part of a table, or for None the table's columns with no rows."""
        with self.checking_features():
            content = self._upgrade.read(self._read_stored, table, part, columns)
        if self.seen is None or "split" not in content.column_names:
            return content
        keys = content["key"].to_numpy() if "key" in content.column_names else self.keys(table, part)
        is_spent = self.seen.is_spent(keys, positions_in(content["split"], SPLITS))
        split = pc.if_else(is_spent, None, content["split"])
        return content.set_column(content.column_names.index("split"), "split", split)

    def keys(self, table: str, part: int | None) -> np.ndarray:
        return self.read(table, part, ["key"])[0].to_numpy()

    def keys_and_splits(self, parts: Sequence[int] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Of the nodes of these parts, or else of all."""
        keys = [np.empty(0, np.int64)]
        splits = [np.empty(0, np.int8)]
        for part in range(self.num_parts) if parts is None else parts:
            nodes = self.read("nodes", part, ["key", "split"])
            keys.append(nodes["key"].to_numpy())
            splits.append(positions_in(nodes["split"], SPLITS).astype(np.int8))
        return np.concatenate(keys), np.concatenate(splits)

    @contextlib.contextmanager
    def checking_features(self) -> Iterator[None]:
        try:
            yield
        except IndexOutOfRange as error:
            raise damaged(self.folder, str(error)) from None

    @cached_property
    def _upgrade(self) -> TableUpgrade:
        manifest = self.manifest
        return table_upgrade(manifest.version, manifest.graph_schema, self.num_parts, manifest.num_nodes)

    def _read_stored(self, table: str, part: int | None, columns: Sequence[str] | None) -> pa.Table:
        if part is None:
            smallest = min(range(self.num_parts), key=lambda part: self._file(table, part)[1].bytes)
            with self._opened(self._file(table, smallest)[0]) as file:
                empty = file.schema_arrow.empty_table()
            return empty if columns is None else empty.select(columns)
        path, expected = self._file(table, part)
        with self._opened(path) as file:
            content = file.read(columns, use_threads=False)
        if len(content) != expected.rows:
            raise damaged(path, f"it has {len(content):,} rows and should have {expected.rows:,}")
        return content

    def _file(self, table: str, part: int) -> tuple[Location, FileInfo]:
        return self.folder / table_path(table, part, self.snapshot), getattr(self.manifest.parts[part], table)

    @contextlib.contextmanager
    def _opened(self, path: Location) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(self._downloads.local(path), page_checksum_verification=True) as file:
                yield file
        except (OSError, pa.ArrowException) as error:
            raise damaged(path, str(error).splitlines()[0]) from None


def damaged(path: Location, reason: str) -> BadInput:
    return BadInput(f"{path} is damaged: {reason}. Copy the shards again, or partition again.")
