"""Features from a file of their own: `.npy`, sparse `.npz`, JSON of index lists, or a table of numbers by id."""

import itertools
import json
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse
from scipy.sparse import csr_array

from bronx_gnn import console
from bronx_gnn.datasets.tables.cells import Cells
from bronx_gnn.datasets.tables.delimited import Start, Top
from bronx_gnn.datasets.tables.ids import Lookup, are_ids, looks_like_id, read_ids
from bronx_gnn.datasets.tables.table import Table, decoded
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.room import Room
from bronx_gnn.graph.whole import Features, in_enough_precision, padded
from bronx_gnn.storage import mapped
from bronx_gnn.storage.text import TextFile

MAX_WIDTH = 1_000_000


def read_feature_file(path: Path, name: str, lookup: Lookup, rows: int, notes: list[str], room: Room) -> Features:
    """A row for each of `lookup`'s ids, of which the first `rows` are the node table's."""
    try:
        if path.suffix.lower() == ".npy":
            matrix = mapped.open_array(path)
        elif path.suffix.lower() == ".npz":
            matrix = scipy.sparse.load_npz(path)
        else:
            return _from_json(TextFile(path, name), lookup, rows, notes)
        return as_features(matrix, name, rows, len(lookup.ids), room)
    except BadInput:
        raise
    except (OSError, EOFError, ValueError, LookupError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or str(error).partition(". ")[0]
        raise BadInput(
            f"{name} cannot be read: {reason}. Save numbers with numpy.save or scipy.sparse.save_npz."
        ) from None


def as_features(matrix: Any, name: str, rows: int, nodes: int, room: Room) -> Features:
    matrix = matrix.reshape(-1, 1) if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or matrix.shape[0] != rows or not matrix.shape[1]:
        raise BadInput(
            f"{name} is {matrix.shape} {matrix.dtype}. It should be numbers, with a row for each of the {rows:,} "
            "nodes, in the order of the node table."
        )
    with np.errstate(over="ignore"):  # What overflows becomes infinite, and `Graph` then says where it is.
        if not scipy.sparse.issparse(matrix):
            return padded(in_enough_precision(np.asarray(matrix), room), nodes - rows, 0, room)
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
        sparse = csr_array(matrix, dtype=np.float32, copy=True)
    sparse.sum_duplicates()
    sparse.resize(nodes, sparse.shape[1])
    return sparse


def _from_json(file: TextFile, lookup: Lookup, rows: int, notes: list[str]) -> csr_array:
    try:
        content = json.loads(file.read(), object_pairs_hook=tuple, parse_float=_whole_if_it_is)
    except json.JSONDecodeError as error:
        raise BadInput(f"{file.name}, line {error.lineno}: {error.msg}. Correct the JSON.") from None
    except RecursionError:
        content = None
    if isinstance(content, list) and len(content) == rows:
        keys = lookup.ids[:rows].to_pylist()
        lists = content
        places = np.arange(rows)
    elif isinstance(content, tuple):
        keys = [key.strip() for key, _ in content]
        lists = [value for _, value in content]
        places = lookup.rows(pa.array(keys, pa.string()))
    else:
        raise BadInput(f'{file.name} should map each id to the indices of its features, as in {{"a": [3, 17]}}.')

    unknown = places < 0
    if unknown.any():
        key = keys[unknown.argmax()]
        raise BadInput(
            f'{file.name}: "{key}" is not a node ({unknown.sum():,} such ids).{lookup.hint(key)} Check --id.'
        )
    counts = np.bincount(places, minlength=len(lookup.ids))
    if counts.max() > 1:
        raise BadInput(f'{file.name}: "{lookup.ids[counts.argmax()]}" appears twice. Give each node one list.')
    for key, indices in zip(keys, lists, strict=True):
        if not isinstance(indices, list) or not all(type(at) is int and 0 <= at < MAX_WIDTH for at in indices):
            raise BadInput(
                f'{file.name}: "{key}" has {str(indices)[:60]}, and should have a list of feature indices below '
                f"{MAX_WIDTH:,}. For values, use .npy."
            )
    absent = int((counts == 0).sum())
    if absent:
        notes.append(f"{console.count(absent, 'node')} not in {file.name}, and so with none of its features")
    columns = np.fromiter(itertools.chain.from_iterable(lists), np.int32)
    entries = (np.ones(len(columns), bool), (np.repeat(places, list(map(len, lists))), columns))
    return csr_array(entries, shape=(len(lookup.ids), columns.max(initial=0) + 1)).astype(np.float32)


def _whole_if_it_is(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def as_wide_as(matrix: Features | None, width: int, file: str | None, notes: list[str]) -> Features | None:
    """A later graph's matrix, held to the width that a run's had."""
    if matrix is None and width:
        raise BadInput(f"The run was trained with a file of {width:,} features. Give these nodes' with --feature-file.")
    if matrix is None or matrix.shape[1] == width:
        return matrix
    # A list of indices does not say how many features there are.
    if not width or ".json" not in (file or "").lower():
        raise BadInput(f"The feature file has {matrix.shape[1]:,} features, and the run's had {width:,}.")
    unseen = matrix[:, width:].size
    if unseen:
        notes.append(f"{unseen:,} entries of features that the run does not know are left out")
    matrix.resize(matrix.shape[0], width)
    return matrix


def features_by_id(
    table: Table, lookup: Lookup, rows: int, notes: list[str], room: Room
) -> tuple[np.ndarray, list[str]]:
    """A table's numbers in the order of the nodes, and their columns' names."""
    content = room.hold(table.batches(table.columns), table.name)
    if table.remarks:
        notes.append(f"features from {table.title}")

    def cells_of(name: str) -> Cells:
        mapped.release()
        return Cells(table, name, decoded(content[name]))

    ids = cells_of(_id_column(table, cells_of, lookup))
    names = [name for name in table.columns if name not in (ids.name, "Unnamed: 0")]  # That is pandas' row numbers.
    places = lookup.rows(read_ids(ids))
    ids.require(places >= 0, "is not a node. The ids come first, or in a data frame's index.")
    absent = np.setdiff1d(np.arange(rows), places)
    if len(absent):
        raise BadInput(f'{table.name} has no row for node "{lookup.ids[absent[0]]}" ({len(absent):,} such). Add them.')
    found = {}
    for cells in map(cells_of, names):
        truths = cells.truths()
        if truths is not None or (cells.text.null_count < len(places) and cells.share_of_numbers() > 0.5):
            numbers = cells.numbers("Correct it.") if truths is None else truths
            cells.require(~np.isnan(numbers), "is blank. Fill it in, or move the column to the node table.")
            in_order = np.zeros(len(lookup.ids))
            in_order[places] = numbers
            found[cells.name] = room.join([in_order])
    if len(found) < len(names):
        notes.append(f"left out of {table.name} (no numbers): {console.listing([n for n in names if n not in found])}")
    nodes = len(lookup.ids)
    matrix = room.join(
        np.column_stack([np.empty((some.stop - some.start, 0)), *(column[some] for column in found.values())])
        for some in room.stretches(nodes, len(found))
    )
    return as_features(matrix, table.name, nodes, nodes, room), list(found)


def _id_column(table: Table, cells_of: Callable[[str], Cells], lookup: Lookup) -> str:
    """A data frame's index, or else a column that names nodes: one that is called like an id, or the first."""
    index = [name for name in table.index_columns if name in table.columns]
    # pandas' row numbers come first, and may look like nodes too.
    in_turn = map(
        cells_of, sorted(table.columns, key=lambda name: name.startswith("Unnamed: ") or not looks_like_id(name))
    )
    naming = (cells.name for cells in in_turn if are_ids(cells.values) and (lookup.rows(cells.values) >= 0).any())
    return next(itertools.chain(index, naming), table.columns[0])


def start_of_features(lookup: Lookup, top: Top) -> Start | None:
    """The data starts at the first row that names a node, and any full row above it is the header."""
    full = [at for at, row in enumerate(top.rows) if len(row) == top.width > 1]
    by_column = (pa.array([top.rows[at][column] for at in full], pa.string()) for column in range(top.width))
    known = next(
        (each for each in (lookup.rows(cells) >= 0 for cells in by_column) if each.sum() > len(full) / 2), None
    )
    if known is None:
        return None
    first = int(known.argmax())
    return Start(top.rows[full[first - 1]], full[first - 1] + 1) if first else Start(None, full[0])


def in_order_of(wanted: Sequence[str], matrix: Features, names: Sequence[str]) -> Features:
    """The columns that a run had, by name."""
    position_of = {name: position for position, name in enumerate(names)}
    absent = [name for name in wanted if name not in position_of]
    if absent:
        raise BadInput(f"The features lack the run's {console.listing(absent)}. They have: {console.listing(names)}.")
    return matrix[:, [position_of[name] for name in wanted]]


def is_matrix_file(path: Path) -> bool:
    return bool({".npy", ".npz", ".json"} & {suffix.lower() for suffix in path.suffixes})
