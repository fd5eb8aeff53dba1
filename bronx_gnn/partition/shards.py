"""Opening a folder of shards, checking its files and reading its tables."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bronx_gnn import storage
from bronx_gnn.errors import BadInput
from bronx_gnn.partition.manifest import SHARDS, TABLES, FileInfo, Manifest, table_path


@dataclass(frozen=True)
class Shards:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Shards":
        return cls(folder, SHARDS.read(folder, Manifest))

    @property
    def num_parts(self) -> int:
        return len(self.manifest.parts)

    def verify(self, parts: Iterable[int], tables: Sequence[str] = TABLES, *, contents: bool = True) -> None:
        """Check that the files are there with the right size and, with `contents`, the right checksum."""
        for part in parts:
            for table in tables:
                path, expected = self._file(table, part)
                try:
                    if (found := path.stat().st_size) != expected.bytes:
                        raise damaged(path, f"it has {found:,} bytes and should have {expected.bytes:,}")
                    if contents and storage.sha256(path) != expected.sha256:
                        raise damaged(path, "its checksum is wrong")
                except OSError as error:
                    raise damaged(path, str(error.strerror)) from None

    def schema(self, table: str) -> pa.Schema:
        with _opened(self._file(table, 0)[0]) as file:
            return file.schema_arrow

    def read(self, table: str, part: int, columns: Sequence[str] | None = None) -> pa.Table:
        path, expected = self._file(table, part)
        with _opened(path) as file:
            content = file.read(columns, use_threads=False)
        if len(content) != expected.rows:
            raise damaged(path, f"it has {len(content):,} rows and should have {expected.rows:,}")
        return content

    def _file(self, table: str, part: int) -> tuple[Path, FileInfo]:
        return self.folder / table_path(table, part), getattr(self.manifest.parts[part], table)


def damaged(path: Path, reason: str) -> BadInput:
    return BadInput(f"{path} is damaged: {reason}. Copy the shards again, or partition again.")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        raise damaged(path, str(error).splitlines()[0]) from None
