"""Opening a folder of shards, checking its files and reading its tables."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bronx_gnn.distributed import replacement
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.arrow import IndexOutOfRange, array, features_from_arrow
from bronx_gnn.graph.categories import positions_in
from bronx_gnn.graph.features import Group
from bronx_gnn.graph.raw import RawFeatures
from bronx_gnn.graph.seen import SeenNodes
from bronx_gnn.graph.split import SPLITS
from bronx_gnn.migrations.shards import EARLIER_FORMATS, StoredFormat
from bronx_gnn.partition.manifest import SHARDS, TABLES, FileInfo, Manifest
from bronx_gnn.storage import files
from bronx_gnn.storage.location import Downloads, Location, size_of


class StoredNodes(NamedTuple):
    table: pa.Table
    """With `index`, `key` and `degree`."""
    kinds: np.ndarray
    groups: dict[Group, RawFeatures]
    """Each has a row for each of these nodes that is of its kind."""


@dataclass(frozen=True)
class Shards:
    """A folder of shards, or one section of them. Those in S3 are fetched a file at a time, when first wanted."""

    folder: Location
    manifest: Manifest
    _downloads: Downloads = field(default_factory=Downloads, repr=False, compare=False)
    split: int | None = None
    """The split whose section this is."""
    seen: SeenNodes | None = field(default=None, repr=False, compare=False)
    """What the run that reads the shards has seen. An example that it learned from is then in no held-out split."""

    @classmethod
    def open(cls, folder: Location) -> "Shards":
        folder = replacement.current(folder)
        return cls(folder, SHARDS.read(folder, Manifest))

    def section(self, split: int) -> "Shards":
        """Keep the parts that this split's examples reach."""
        return self if self.manifest.sections == 1 else replace(self, split=split)

    @property
    def parts(self) -> range:
        return self.manifest.section(self.split)

    def owner_of(self, part: int, workers: int) -> int:
        """Give a part's rank. METIS numbers parts by repeated halving, so consecutive ones tend to be close."""
        count = len(self.manifest.parts) // self.manifest.sections
        return part % count * min(workers, count) // count

    def own_parts(self, world: World) -> list[int]:
        return [part for part in self.parts if self.owner_of(part, world.size) == world.rank]

    def verify(self, parts: Sequence[int], tables: Sequence[str] = TABLES, *, contents: bool = True) -> None:
        """Check that the files are there with the right size and, with `contents`, the right checksum."""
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
        with self._checking_features():
            content = self._format.read(table, part, columns)
        if self.seen is None or "split" not in content.column_names:
            return content
        keys = content["key"] if "key" in content.column_names else self.read(table, part, ["key"])[0]
        is_spent = self.seen.is_spent(keys.to_numpy(), positions_in(content["split"], SPLITS))
        split = pc.if_else(is_spent, None, content["split"])
        return content.set_column(content.column_names.index("split"), "split", split)

    def read_all(self, table: str, parts: Sequence[int], columns: Sequence[str] | None = None) -> pa.Table:
        pieces = [self.read(table, part, columns) for part in parts]
        return pa.concat_tables(pieces or [self.read(table, None, columns)])

    def read_nodes(self, files: Sequence[tuple[str, int]], *, with_features: bool) -> StoredNodes:
        """Read the raw rows of these files, each named by its table and part, one after another."""
        schema = self.manifest.graph_schema
        groups = schema.groups if with_features else {}
        has_kinds = len(schema.kinds) > 1
        names = ["index", "key", "degree", *(["kind"] if has_kinds else []), *(group.column for group in groups)]
        table = pa.concat_tables([self.read(*file, names) for file in files] or [self.read("nodes", None, names)])
        kinds = positions_in(table["kind"], schema.kind_names) if has_kinds else np.zeros(len(table), np.int64)
        raw = {}
        for group, features in groups.items():
            own = table[group.column].filter(kinds == group.kind) if has_kinds else table[group.column]
            with self._checking_features():
                raw[group] = features_from_arrow(pa.table(own.flatten(), own.type.names), features)
        return StoredNodes(table.drop_columns([group.column for group in groups]), kinds, raw)

    def seen_in(self, parts: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give the keys and the splits of these parts' examples, and the keys of their nodes."""
        examples = self.read_all("examples", parts, ["key", "split"])
        splits = positions_in(examples["split"], SPLITS).astype(np.int8)
        return array(examples["key"]), splits, array(self.read_all("nodes", parts, ["key"])[0])

    @contextlib.contextmanager
    def _checking_features(self) -> Iterator[None]:
        try:
            yield
        except IndexOutOfRange as error:
            raise damaged(self.folder, str(error)) from None

    @cached_property
    def _format(self) -> StoredFormat:
        manifest = self.manifest
        layout = EARLIER_FORMATS.get(manifest.version, StoredFormat)
        sizes = [part.nodes.rows for part in manifest.parts]
        return layout(self._read_stored, manifest.graph_schema, sizes, manifest.sections, manifest.made_with)

    def _read_stored(self, table: str, part: int | None, columns: Sequence[str] | None) -> pa.Table:
        if part is None:
            smallest = min(self.parts, key=lambda part: self._file(table, part)[1].bytes)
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
        return self.folder / self._format.path(table, part), getattr(self.manifest.parts[part], table)

    @contextlib.contextmanager
    def _opened(self, path: Location) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(self._downloads.local(path), page_checksum_verification=True) as file:
                yield file
        except (OSError, pa.ArrowException) as error:
            raise damaged(path, str(error).splitlines()[0]) from None


def damaged(path: Location, reason: str) -> BadInput:
    return BadInput(f"{path} is damaged: {reason}. Copy the shards again, or partition again.")
