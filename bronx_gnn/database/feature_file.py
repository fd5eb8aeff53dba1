"""Features from a file of their own: `.npy`, sparse `.npz`, JSON of index lists, or a table of numbers by id."""

import itertools
import json
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse
from scipy.sparse import csr_array

from bronx_gnn import console
from bronx_gnn.database.nodes import NodeIndex
from bronx_gnn.database.rows import Reading
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.features import FeatureSchema
from bronx_gnn.graph.raw import Features, RawFeatures, in_enough_precision, padded
from bronx_gnn.graph.workspace import Workspace
from bronx_gnn.storage import mapped
from bronx_gnn.storage.location import Location, locate
from bronx_gnn.storage.text import TextFile
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.delimited import Start, Top
from bronx_gnn.tables.ids import Lookup, are_ids, looks_like_id, read_ids
from bronx_gnn.tables.table import Table, TypedTable, decoded

MAX_WIDTH = 1_000_000


def read_matrices(reading: Reading, nodes: NodeIndex) -> dict[str, RawFeatures]:
    """Read each kind's feature file, with a row for each of its nodes."""
    given = list(reading.inputs.by_name("feature_file")) if reading.settings.data.features != "none" else []
    if None in given and len(nodes.tables) != 1:
        raise BadInput(
            "Name the kind of each feature file, as in --feature-file KIND=FILE, and give that kind's nodes."
        )
    matrices = {}
    for name in given:
        kind = nodes.names.spelling(name or next(iter(nodes.tables)))
        if kind in nodes.tables:
            matrices[kind] = _read_matrix(reading, name, Lookup(nodes.ids_by_kind[kind]), len(nodes.tables[kind]))
        elif reading.run is None:
            known = console.listing(list(nodes.tables))
            raise BadInput(f"--feature-file names {kind}, which has no node table. These have one: {known}.")
    return matrices


def _read_matrix(reading: Reading, kind: str | None, lookup: Lookup, rows: int) -> RawFeatures:
    """Give a row for each of `lookup`'s ids, of which the first `rows` are the node table's."""
    inputs = reading.inputs
    given = inputs.feature_file(kind)
    if isinstance(given, pd.DataFrame) and given.index.name is not None:
        table: Table = TypedTable.of_frame(given, "the features")
    elif not isinstance(given, str):
        values = given.to_numpy(float) if isinstance(given, pd.DataFrame) else given
        title = "the feature matrix" if kind is None else f"the feature matrix of {kind}"
        names = list(map(str, getattr(given, "columns", ())))
        return RawFeatures((), _as_features(values, title, rows, len(lookup.ids), inputs.workspace), names)
    elif is_matrix_file(Path(given)):
        return RawFeatures((), _from_file(locate(given), lookup, rows, reading))
    else:
        table = inputs.open("feature_file", kind, partial(_start_of_features, lookup))
    return _from_table(table, lookup, rows, reading.notes, inputs.workspace)


def like_the_schemas(found: RawFeatures, wanted: FeatureSchema | None, reading: Reading) -> RawFeatures:
    """Give a matrix the columns that a schema has, or refuse it."""
    matrix = found.matrix
    width = wanted.matrix_width if wanted else 0
    names = wanted.matrix.names if wanted and wanted.matrix else []
    if matrix is None and width:
        raise BadInput(f"The run was trained with a file of {width:,} features. Give these nodes' with --feature-file.")
    if matrix is None or (matrix.shape[1] == width and list(found.names) == names):
        return found
    if names and found.names:
        position_of = {name: position for position, name in enumerate(found.names)}
        absent = [name for name in names if name not in position_of]
        if absent:
            known = console.listing(found.names)
            raise BadInput(f"The features lack the run's {console.listing(absent)}. They have: {known}.")
        return RawFeatures((), matrix[:, [position_of[name] for name in names]], names)
    if matrix.shape[1] != width:
        # A list of indices does not say how many features there are.
        if not width or ".json" not in str(reading.options.feature_file).lower() or isinstance(matrix, np.ndarray):
            raise BadInput(f"The feature file has {matrix.shape[1]:,} features, and the run's had {width:,}.")
        unseen = matrix[:, width:].size
        if unseen:
            reading.notes.append(f"{unseen:,} entries of features that the run does not know are left out")
        matrix.resize(matrix.shape[0], width)
    return RawFeatures((), matrix)


def _from_file(file: Location, lookup: Lookup, rows: int, reading: Reading) -> Features:
    path = reading.inputs.downloads.local(file)
    try:
        if path.suffix.lower() == ".npy":
            matrix = mapped.open_array(path)
        elif path.suffix.lower() == ".npz":
            matrix = scipy.sparse.load_npz(path)
        else:
            return _from_json(TextFile(path, file.name), lookup, rows, reading.notes)
        return _as_features(matrix, file.name, rows, len(lookup.ids), reading.inputs.workspace)
    except BadInput:
        raise
    except (OSError, EOFError, ValueError, LookupError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or str(error).partition(". ")[0]
        cure = "Save numbers with numpy.save or scipy.sparse.save_npz."
        raise BadInput(f"{file.name} cannot be read: {reason}. {cure}") from None


def _as_features(matrix: Any, name: str, rows: int, nodes: int, workspace: Workspace) -> Features:
    matrix = matrix.reshape(-1, 1) if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or matrix.shape[0] != rows or not matrix.shape[1]:
        raise BadInput(
            f"{name} is {matrix.shape} {matrix.dtype}. It should be numbers, with a row for each of the {rows:,} "
            "nodes, in the order of the node table."
        )
    with np.errstate(over="ignore"):  # What overflows becomes infinite, and `Graph` then says where it is.
        if not scipy.sparse.issparse(matrix):
            return padded(in_enough_precision(np.asarray(matrix), workspace), nodes - rows, 0, workspace)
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
        count = f"{unknown.sum():,} such ids"
        raise BadInput(f'{file.name}: "{key}" is not a node ({count}).{lookup.hint(key)} Check --id.')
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


def _from_table(table: Table, lookup: Lookup, rows: int, notes: list[str], workspace: Workspace) -> RawFeatures:
    """Put a table's numbers in the order of the nodes."""
    content = workspace.hold(table.batches(table.columns), table.name)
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
            found[cells.name] = workspace.join([in_order])
    if len(found) < len(names):
        notes.append(f"left out of {table.name} (no numbers): {console.listing([n for n in names if n not in found])}")
    nodes = len(lookup.ids)
    matrix = workspace.join(
        np.column_stack([np.empty((some.stop - some.start, 0)), *(column[some] for column in found.values())])
        for some in workspace.chunks(nodes, len(found))
    )
    return RawFeatures((), _as_features(matrix, table.name, nodes, nodes, workspace), list(found))


def _id_column(table: Table, cells_of: Callable[[str], Cells], lookup: Lookup) -> str:
    """Choose a data frame's index, or else a column that names nodes: one called like an id, or the first."""
    index = [name for name in table.index_columns if name in table.columns]
    # pandas' row numbers come first, and may look like nodes too.
    names = sorted(table.columns, key=lambda name: name.startswith("Unnamed: ") or not looks_like_id(name))
    naming = (cells.name for cells in map(cells_of, names) if are_ids(cells.values) and lookup.has(cells.values).any())
    return next(itertools.chain(index, naming), table.columns[0])


def _start_of_features(lookup: Lookup, top: Top) -> Start | None:
    """The data starts at the first row that names a node, and any full row above it is the header."""
    full = [at for at, row in enumerate(top.rows) if len(row) == top.width > 1]
    by_column = (pa.array([top.rows[at][column] for at in full], pa.string()) for column in range(top.width))
    known = next((each for each in map(lookup.has, by_column) if each.sum() > len(full) / 2), None)
    if known is None:
        return None
    first = int(known.argmax())
    return Start(top.rows[full[first - 1]], full[first - 1] + 1) if first else Start(None, full[0])


def is_matrix_file(path: Path) -> bool:
    return bool({".npy", ".npz", ".json"} & {suffix.lower() for suffix in path.suffixes})
