"""Arrays and tables that lie in files and are mapped into memory, for those that do not fit there.

They are plain NumPy arrays and Arrow tables, so any code can use them. Code that goes through one a chunk at a time
keeps no more than that chunk resident. The files of those made here have no name, so even a kill leaves none behind.
"""

import contextlib
import itertools
import math
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from bronx_gnn.storage import scratch

CHUNK_BYTES = 32 << 20
_WINDOW_BYTES = 256 << 20
"""Scattered reads go through this much of a file at a time. The system maps many pages around each one."""

_maps: weakref.WeakKeyDictionary[mmap.mmap, range] = weakref.WeakKeyDictionary()
"""Every open map, with the range of its addresses."""


def holds(address: int) -> bool:
    return any(address in addresses for addresses in list(_maps.values()))


def release() -> None:
    """Take the mapped pages off this process's account. The system keeps as many of them as it has room for."""
    for each in list(_maps):
        each.madvise(mmap.MADV_DONTNEED)


def chunks(length: int, step: int) -> Iterator[slice]:
    """Yield one chunk of rows or more, with a `release` after each."""
    for start in range(0, max(length, 1), step):
        yield slice(start, min(start + step, length))
        release()


def blocks(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield one view of consecutive rows or more."""
    return (values[rows] for rows in chunks(len(values), max(1, CHUNK_BYTES // _row_bytes(values))))


def windows(positions: np.ndarray, row_bytes: int) -> Iterator[slice]:
    """Divide rising positions into one chunk or more, each of rows that lie close together in their file."""
    step = max(1, _WINDOW_BYTES // row_bytes)
    limits = np.arange(positions[0] + step, positions[-1] + 1, step) if len(positions) else positions
    for start, stop in itertools.pairwise([0, *np.searchsorted(positions, limits), len(positions)]):
        yield slice(start, stop)
        release()


def take(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """`values[positions]`, for rising positions."""
    return np.concatenate([values[positions[window]] for window in windows(positions, _row_bytes(values))])


def take_spans(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """`values[start:stop]` for each of some rising spans, joined."""
    if not holds(values.ctypes.data):
        lengths = stops - starts
        return values[np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())]
    taken = []
    for window in windows(starts, _row_bytes(values)):
        spans = map(slice, starts[window].tolist(), stops[window].tolist())
        taken.append(np.concatenate([values[:0], *(values[span] for span in spans)]))
    return np.concatenate(taken)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Make an array of zeros in a mapped file."""
    size = max(1, math.prod(shape) * np.dtype(dtype).itemsize)
    with scratch.reporting_full(), tempfile.TemporaryFile() as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # Or a full disk would end the process with SIGBUS, at some later write.
            os.posix_fallocate(file.fileno(), 0, size)
        return np.ndarray(shape, dtype, _map(file, mmap.ACCESS_WRITE))


class SpillFile:
    """An array that is written a block of rows at a time. It takes one block at least."""

    def __init__(self) -> None:
        with scratch.reporting_full():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        self._rows = 0
        self._no_rows: np.ndarray | None = None

    def append(self, block: np.ndarray) -> None:
        if self._no_rows is None:
            self._no_rows = block[:0].copy()
        self._rows += len(block)
        unwritten = np.ascontiguousarray(block, self._no_rows.dtype).reshape(-1).view(np.uint8)
        with scratch.reporting_full():
            while len(unwritten):
                unwritten = unwritten[self._file.write(unwritten.data) :]

    def finish(self) -> np.ndarray:
        assert self._no_rows is not None
        shape = (self._rows, *self._no_rows.shape[1:])
        with self._file:
            buffer = _map(self._file, mmap.ACCESS_WRITE) if math.prod(shape) else None
            return np.ndarray(shape, self._no_rows.dtype, buffer)


def hold(tables: Iterable[pa.Table]) -> pa.Table:
    """Concatenate one table or more in a mapped file."""
    with scratch.reporting_full(), tempfile.NamedTemporaryFile() as file:
        save_table(Path(file.name), tables)
        return open_table(Path(file.name))


def save_table(path: Path, tables: Iterable[pa.Table]) -> None:
    with contextlib.ExitStack() as stack:
        writer = None
        for table in tables:
            if writer is None:
                writer = stack.enter_context(pa.ipc.new_stream(stack.enter_context(path.open("wb")), table.schema))
            writer.write_table(table)


def open_table(path: Path) -> pa.Table:
    with path.open("rb") as file:
        reader = pa.ipc.open_stream(pa.py_buffer(_map(file, mmap.ACCESS_READ)))
    batches = []
    for batch in reader:
        batches.append(batch)
        release()
    return pa.Table.from_batches(batches, reader.schema)


def save_array(path: Path, values: np.ndarray) -> None:
    """Save as `np.save` does, whose own error on a full disk does not name the cause."""
    with path.open("wb") as file:
        header = {"descr": np.lib.format.dtype_to_descr(values.dtype), "fortran_order": False, "shape": values.shape}
        np.lib.format.write_array_header_1_0(file, header)
        for block in blocks(values):
            file.write(block.tobytes())


def open_array(path: Path) -> np.ndarray:
    """Map an `.npy` file, read-only."""
    values = np.load(path, mmap_mode="r", allow_pickle=False)
    if not isinstance(values, np.memmap):
        raise ValueError("it is not an .npy file")
    _track(values.base)  # type: ignore[arg-type]
    return np.asarray(values)


def copy_of_array(stream: IO[bytes]) -> np.ndarray:
    """Map a copy of an `.npy` file that cannot be mapped where it is, as inside an archive."""
    with scratch.reporting_full(), tempfile.NamedTemporaryFile() as file:
        shutil.copyfileobj(stream, file, CHUNK_BYTES)
        file.flush()
        return open_array(Path(file.name))


def _map(file: IO[bytes], access: int) -> mmap.mmap:
    made = mmap.mmap(file.fileno(), 0, access=access)
    _track(made)
    return made


def _track(made: mmap.mmap) -> None:
    start = np.frombuffer(made, np.uint8).ctypes.data
    _maps[made] = range(start, start + len(made))


def _row_bytes(values: np.ndarray) -> int:
    return max(1, values.itemsize * math.prod(values.shape[1:]))
