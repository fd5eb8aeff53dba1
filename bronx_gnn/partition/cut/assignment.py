"""Reading a node-to-part map that was made elsewhere."""

import io
import re
from pathlib import Path

import numpy as np
import pandas as pd

from bronx_gnn.errors import BadInput
from bronx_gnn.storage.text import TextFile

_FORMS = 'Give a line for each node, with its part, or with "node part".'


def read_assignment(path: Path, num_nodes: int) -> np.ndarray:
    """Read text, compressed or not, or `.npy`: one column of parts in node order, or two of node index and part."""
    try:
        table = np.load(path, allow_pickle=False) if path.suffix.lower() == ".npy" else _read_text(path)
    except BadInput:
        raise
    except (OSError, EOFError, ValueError, OverflowError) as error:
        reason = getattr(error, "strerror", None) or str(error).strip()[:200]
        raise BadInput(f"{path} cannot be read: {reason}. {_FORMS}") from None
    table = table.reshape(len(table), 1) if table.ndim == 1 else table
    if table.ndim != 2 or table.shape[1] not in (1, 2) or table.dtype.kind not in "iu":
        raise BadInput(f"{path} holds {table.shape} {table.dtype}, not one or two columns of whole numbers. {_FORMS}")
    if len(table) != num_nodes:
        raise BadInput(f"{path} has {len(table):,} rows, and the graph has {num_nodes:,} nodes. {_FORMS}")
    stray = (table < 0) | (table >= num_nodes)
    if np.any(stray):
        row = np.argmax(stray.any(axis=1))
        raise BadInput(f"{path}, row {row + 1}: {table[stray][0]} is out of range. Number nodes and parts from 0.")

    if table.shape[1] == 1 and len(np.unique(table)) == num_nodes:
        raise BadInput(f"{path} has one column with no repeats, which reads as nodes without their parts. {_FORMS}")

    assignment = np.full(num_nodes, -1, np.int32)
    assignment[table[:, 0] if table.shape[1] == 2 else slice(None)] = table[:, -1]
    missing = assignment < 0
    if np.any(missing):
        raise BadInput(f"{path} names a node twice, and gives node {missing.argmax()} no part. {_FORMS}")
    return assignment


def _read_text(path: Path) -> np.ndarray:
    text = TextFile(path, str(path)).read()
    # Whatever stands above the first line of numbers is a title or a header. The count of rows is checked anyway.
    first = re.search(r'^[-+ \t,;."]*\d[-+\d \t,;."eE]*$', text, re.MULTILINE)
    if first is None:
        raise BadInput(f"{path} does not begin with lines of numbers. {_FORMS}")
    separator = next((mark for mark in ";," if mark in first[0]), r"\s+")
    body = io.StringIO(text[first.start() :])
    table = pd.read_csv(body, sep=separator, header=None, comment="#", skipinitialspace=True, dtype=float)
    values = table.dropna(how="all").dropna(how="all", axis=1).to_numpy()
    broken = (values != values.round()) | np.isinf(values)
    if broken.any():
        raise BadInput(f"{path}, row {np.argmax(broken.any(axis=1)) + 1}: {values[broken][0]} is not a whole number.")
    return values.astype(np.int64)
