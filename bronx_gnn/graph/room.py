"""Where a reader keeps what grows with the edges or the features: in memory, or on disk.

A reader goes through `stretches` and hands its results to the room, so the same code serves both.
"""

import glob
import resource
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.lib.npyio import NpzFile

from bronx_gnn import console, machine
from bronx_gnn.errors import JobFailed
from bronx_gnn.storage import mapped, scratch

Columns = dict[str, np.ndarray]

_SORTING_BYTES = (200e6, 1.5e9)
"""The least and the most that DuckDB gets. Between them it is a fifth of the machine's memory."""


class Pile(Protocol):
    def append(self, block: np.ndarray) -> None: ...
    def finish(self) -> np.ndarray: ...


class _PileInMemory(list[np.ndarray]):
    def finish(self) -> np.ndarray:
        whole = self[0] if len(self) == 1 else np.concatenate(self)
        self.clear()
        return whole


class Room:
    """In memory, where everything is one stretch."""

    is_on_disk = False
    rows_at_once = sys.maxsize

    def stretches(self, rows: int, width: int = 1) -> Iterator[slice]:
        """At least one. Rows of `width` numbers go fewer at a time."""
        return mapped.stretches(rows, max(1, self.rows_at_once // -(-max(1, width) // 4)))

    def runs(self, keys: np.ndarray, low_bits: int = 0) -> Iterator[slice]:
        """Stretches of sorted keys, at least one, that never part those which are equal but for their `low_bits`."""
        if not len(keys):
            yield slice(0, 0)
        start = 0
        for rows in self.stretches(len(keys)):
            if rows.stop > start:
                last = keys[rows.stop - 1] | ((1 << low_bits) - 1)
                stop = int(np.searchsorted(keys, last, "right"))
                yield slice(start, stop)
                start = stop

    def pile(self) -> Pile:
        return _PileInMemory()

    def join(self, blocks: Iterable[np.ndarray]) -> np.ndarray:
        """One block or more, as one array."""
        pile = self.pile()
        for block in blocks:
            pile.append(block)
        return pile.finish()

    def join_columns(self, blocks: Iterable[Columns]) -> Columns:
        piles: dict[str, Pile] = {}
        for block in blocks:
            piles = piles or {name: self.pile() for name in block}
            for name, values in block.items():
                piles[name].append(values)
        return {name: pile.finish() for name, pile in piles.items()}

    def hold(self, tables: Iterable[pa.Table], name: str | None = None) -> pa.Table:
        """One table or more, as one. Where that takes long, the progress of reading `name` is shown."""
        return pa.concat_tables(tables)

    def load(self, archive: NpzFile, key: str) -> np.ndarray:
        return np.asarray(archive[key])

    def sort(self, blocks: Iterable[Columns], keys: Sequence[str]) -> Columns:
        """Rows with equal keys keep their order."""
        columns = self.join_columns(blocks)
        order = np.lexsort([columns[key] for key in reversed(keys)])
        return {name: columns.pop(name)[order] for name in list(columns)}


IN_MEMORY = Room()


class DiskRoom(Room):
    """In the scratch folder."""

    is_on_disk = True
    rows_at_once = 1 << 20

    def __init__(self) -> None:
        # Each mapped array holds a file open, and a wide table has one for each column.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > soft else soft, hard))

    def pile(self) -> Pile:
        return mapped.Pile()

    def hold(self, tables: Iterable[pa.Table], name: str | None = None) -> pa.Table:
        return mapped.hold(tables if name is None else console.counting(f"Reading {name}, row", tables, len))

    def load(self, archive: NpzFile, key: str) -> np.ndarray:
        assert archive.zip is not None
        with archive.zip.open(f"{key}.npy") as member:
            return mapped.copy_of_array(member)

    def sort(self, blocks: Iterable[Columns], keys: Sequence[str]) -> Columns:
        with scratch.reporting_full(), tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            no_rows, rows = _write_flat(folder / "rows.parquet", blocks)
            console.say(f"Sorting {console.count(rows, 'row')} of edges")
            positions = [list(no_rows).index(key) for key in keys]
            _sort_with_duckdb(folder, positions, stable=len(no_rows) > len(keys))
            (folder / "rows.parquet").unlink()
            with pq.ParquetFile(folder / "sorted.parquet", pre_buffer=False) as file:
                batches = file.iter_batches(self.rows_at_once, use_threads=False) if rows else ()
                batches = console.counting("Sorted row", batches, len, rows)
                return self.join_columns(_unflattened(batches, no_rows))


def _write_flat(path: Path, blocks: Iterable[Columns]) -> tuple[Columns, int]:
    """A matrix becomes several columns. Gives the columns without their rows, and the count of those."""
    rows = 0
    writer = None
    try:
        for block in console.counting("Edge row", blocks, lambda block: len(next(iter(block.values())))):
            flat = {
                f"c{position}_{place}": column
                for position, values in enumerate(block.values())
                for place, column in enumerate(np.atleast_2d(values.T))
            }
            table = pa.table(flat)
            options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
            writer = writer or pq.ParquetWriter(path, table.schema, **options)
            writer.write_table(table, row_group_size=1 << 18)
            rows += len(table)
    finally:
        if writer is not None:
            writer.close()
    return {name: values[:0].copy() for name, values in block.items()}, rows


def _unflattened(batches: Iterable[pa.RecordBatch], no_rows: Columns) -> Iterator[Columns]:
    yield no_rows
    for batch in batches:
        flat = (column.to_numpy(zero_copy_only=False) for column in batch.columns)
        block = {name: np.empty((len(batch), *like.shape[1:]), like.dtype) for name, like in no_rows.items()}
        for values in block.values():
            for column in np.atleast_2d(values.T):
                column[:] = next(flat)
        yield block


def _sort_with_duckdb(folder: Path, keys: Sequence[int], *, stable: bool) -> None:
    import duckdb

    memory = int(np.clip(machine.available_memory() / 5, *_SORTING_BYTES))
    options: dict[str, str | bool | int | float | list[str]] = {
        "memory_limit": f"{memory}B",
        "threads": min(machine.cores(), memory // int(_SORTING_BYTES[0])),
        "temp_directory": str(folder / "spill"),
        "autoinstall_known_extensions": False,
    }
    order = ", ".join([*(f"c{key}_0" for key in keys), *(["file_row_number"] if stable else [])])
    # DuckDB would take a `*` or a `[` in the folder's name for a pattern.
    query = f"""COPY (SELECT COLUMNS('^c') FROM read_parquet($source, file_row_number=true, hive_partitioning=false)
        ORDER BY {order}) TO $target (FORMAT parquet, COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0)"""
    paths = {"source": glob.escape(str(folder / "rows.parquet")), "target": str(folder / "sorted.parquet")}
    try:
        # On this thread, DuckDB would put off a signal's handler and then drop the exception that it raises.
        with duckdb.connect(config=options) as connection, ThreadPoolExecutor(1) as pool:
            sorting = pool.submit(connection.execute("SET enable_progress_bar=false").execute, query, paths)
            try:
                sorting.result()
            finally:
                while wait([sorting], timeout=0.05).not_done:
                    connection.interrupt()
    except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
        cause = str(error).splitlines()[0]
        raise JobFailed(f"The edges could not be sorted in {scratch.folder()}: {cause}\n{scratch.CURE}") from None
