"""Where a reader keeps what grows with the edges or the features.

Readers work in chunks. In memory there is one chunk. From disk, chunks go to mapped files.
"""

import contextlib
import glob
import itertools
import resource
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.lib.npyio import NpzFile

from bronx_gnn import console, machine
from bronx_gnn.errors import JobFailed
from bronx_gnn.storage import mapped, scratch

Columns = dict[str, np.ndarray]

_SLICES = 8
_ROWS_TO_SLICE = 100_000
_QUERY_BYTES = (200e6, 1.5e9)
"""The least and the most that DuckDB gets from disk. Between them it is a fifth of the machine's memory."""


class _Blocks(list[np.ndarray]):
    def finish(self) -> np.ndarray:
        whole = self[0] if len(self) == 1 else np.concatenate(self)
        self.clear()
        return whole


Appendable = _Blocks | mapped.SpillFile


class Workspace:
    """Keeps everything in memory."""

    is_on_disk = False
    rows_at_once = sys.maxsize

    def chunks(self, rows: int, width: int = 1) -> Iterator[slice]:
        """Yield one chunk or more. Rows of `width` numbers go fewer at a time."""
        return mapped.chunks(rows, max(1, self.rows_at_once // -(-max(1, width) // 4)))

    def runs(self, keys: np.ndarray, low_bits: int = 0) -> Iterator[slice]:
        """Yield one chunk of sorted keys or more, never parting keys that are equal but for their `low_bits`."""
        if not len(keys):
            yield slice(0, 0)
        start = 0
        for rows in self.chunks(len(keys)):
            if rows.stop > start:
                last = keys[rows.stop - 1] | ((1 << low_bits) - 1)
                stop = int(np.searchsorted(keys, last, "right"))
                yield slice(start, stop)
                start = stop

    def appendable(self) -> Appendable:
        return _Blocks()

    def join(self, blocks: Iterable[np.ndarray]) -> np.ndarray:
        """Concatenate one block or more."""
        whole = self.appendable()
        for block in blocks:
            whole.append(block)
        return whole.finish()

    def join_columns(self, blocks: Iterable[Columns]) -> Columns:
        columns: dict[str, Appendable] = {}
        for block in blocks:
            columns = columns or {name: self.appendable() for name in block}
            for name, values in block.items():
                columns[name].append(values)
        return {name: column.finish() for name, column in columns.items()}

    def hold(self, tables: Iterable[pa.Table], name: str | None = None) -> pa.Table:
        """Concatenate one table or more. Where that takes long, the progress of reading `name` is shown."""
        return pa.concat_tables(tables)

    def load(self, archive: NpzFile, key: str) -> np.ndarray:
        return np.asarray(archive[key])

    def query(self, sql: str, blocks: Iterable[Columns], first_key: str | None = None) -> Iterator[Columns]:
        """Run a query on the table `rows`, which these blocks make up, and yield one chunk of its result or more.

        NaN is null in both directions. The query names no text of the user's. If it groups and sorts by `first_key`
        first, it may go through that key's range in slices, since DuckDB's groups take many times the rows' memory.
        """
        rows = pa.concat_tables(map(_as_table, blocks))
        with _connection({"threads": machine.cores()}) as connection:
            for some in _slices(rows, first_key) if first_key and len(rows) >= _ROWS_TO_SLICE else [rows]:
                connection.register("rows", some)
                yield _as_columns(_interruptibly(connection, lambda: connection.sql(sql).to_arrow_table()))


IN_MEMORY = Workspace()


class DiskWorkspace(Workspace):
    """Keeps everything in the scratch folder."""

    is_on_disk = True
    rows_at_once = 1 << 20

    def __init__(self) -> None:
        # Each mapped array holds a file open, and a wide table has one for each column.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard), hard))

    def appendable(self) -> Appendable:
        return mapped.SpillFile()

    def hold(self, tables: Iterable[pa.Table], name: str | None = None) -> pa.Table:
        return mapped.hold(tables if name is None else console.counting(f"Reading {name}, row", tables, len))

    def load(self, archive: NpzFile, key: str) -> np.ndarray:
        assert archive.zip is not None
        with archive.zip.open(f"{key}.npy") as member:
            return mapped.copy_of_array(member)

    def query(self, sql: str, blocks: Iterable[Columns], first_key: str | None = None) -> Iterator[Columns]:
        with scratch.reporting_full(), tempfile.TemporaryDirectory() as name:
            source = Path(name, "rows.parquet")
            target = Path(name, "result.parquet")
            rows = _write(source, console.counting("Edge row", map(_as_table, blocks), len))
            console.say(f"Sorting {console.count(rows, 'row')} of edges")
            machine.release_freed_memory()
            _query_files(sql, source, target)
            source.unlink()
            with pq.ParquetFile(target, pre_buffer=False) as file:
                yield _as_columns(file.schema_arrow.empty_table())
                rows = file.metadata.num_rows
                batches = file.iter_batches(self.rows_at_once, use_threads=False) if rows else ()
                yield from map(_as_columns, console.counting("Sorted row", batches, len, rows))


def _slices(rows: pa.Table, key: str) -> Iterator[pa.Table]:
    """Divide the rows about evenly, by rising ranges of the key."""
    keys = rows[key].to_numpy()
    limits = np.quantile(keys[:: len(keys) // _ROWS_TO_SLICE], np.arange(1, _SLICES) / _SLICES)
    for low, high in itertools.pairwise([-np.inf, *limits, np.inf]):
        yield rows.filter((low <= keys) & (keys < high))


def _as_table(block: Columns) -> pa.Table:
    return pa.table({name: pa.array(values, from_pandas=True) for name, values in block.items()})


def _as_columns(table: pa.Table | pa.RecordBatch) -> Columns:
    return {name: table[name].to_numpy(zero_copy_only=False) for name in table.column_names}


def _write(path: Path, tables: Iterable[pa.Table]) -> int:
    """Write one table or more, and count their rows."""
    rows = 0
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with contextlib.ExitStack() as stack:
        writer = None
        for table in tables:
            writer = writer or stack.enter_context(pq.ParquetWriter(path, table.schema, **options))
            writer.write_table(table, row_group_size=1 << 18)
            rows += len(table)
    return rows


def _query_files(sql: str, source: Path, target: Path) -> None:
    import duckdb

    memory = int(np.clip(machine.available_memory() / 5, *_QUERY_BYTES))
    options = {
        "memory_limit": f"{memory}B",
        "threads": min(machine.cores(), memory // int(_QUERY_BYTES[0])),
        "temp_directory": str(source.with_name("spill")),
    }
    copy = f"""COPY (WITH rows AS (FROM read_parquet($source, hive_partitioning=false)) {sql})
        TO $target (FORMAT parquet, COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0)"""
    # DuckDB would take a `*` or a `[` in the folder's name for a pattern.
    paths = {"source": glob.escape(str(source)), "target": str(target)}
    try:
        with _connection(options) as connection:
            _interruptibly(connection, lambda: connection.execute(copy, paths))
    except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
        cause = str(error).splitlines()[0]
        raise JobFailed(f"The edges could not be sorted in {scratch.folder()}: {cause}\n{scratch.CURE}") from None


def _connection(options: dict[str, Any]) -> Any:
    import duckdb

    config = {"autoinstall_known_extensions": False, "temp_directory": "", **options}
    return duckdb.connect(config=config).execute("SET enable_progress_bar=false")


def _interruptibly(connection: Any, run: Any) -> Any:
    """Run a query on another thread. On this one, DuckDB would put off a signal's handler and drop its exception."""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            return running.result()
        finally:
            while wait([running], timeout=0.05).not_done:
                connection.interrupt()
