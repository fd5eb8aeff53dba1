"""How large a graph in tables is, found without reading their values."""

from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.compute as pc

from bronx_gnn.database.feature_file import is_matrix_file
from bronx_gnn.graph.whole import Size
from bronx_gnn.storage.location import locate
from bronx_gnn.storage.text import TextFile
from bronx_gnn.tables.derived import Held
from bronx_gnn.tables.folders import text_parts
from bronx_gnn.tables.inputs import TableInputs
from bronx_gnn.tables.table import Table, has_lists


class _Extent(NamedTuple):
    rows: int
    values: int
    """As `Size` counts them."""


def size_of_tables(inputs: TableInputs) -> Size:
    """Estimate a size. Every column counts as a feature, and every row of edges as two, unless they are one-way."""
    nodes, examples, edges, matrices = (
        [_extent(content, inputs) for contents in inputs.by_name(role).values() for content in contents]
        for role in ("nodes", "examples", "edges", "feature_file")
    )
    ways = 1 if inputs.options.directed else 2
    values = sum(each.values for each in (*nodes, *examples, *matrices))
    return Size(sum(each.rows for each in (*nodes, *examples)), ways * sum(each.rows for each in edges), values)


def _extent(content: Any, inputs: TableInputs) -> _Extent:
    if isinstance(content, Held):
        return _of_typed(content, len(content.content))
    if not isinstance(content, str):  # It is in memory already, and so its values take no more.
        return _Extent(getattr(content, "shape", [0])[0], 0)
    location = locate(content)
    path = inputs.downloads.local(location)
    if is_matrix_file(Path(content)):
        return _Extent(0, path.stat().st_size // 4 if path.is_file() else 0)
    parts = text_parts(path)
    if not parts:
        table = inputs.open_typed(location)
        return _of_typed(table, table.count_rows())
    rows = characters = 0
    for part in parts:
        for block in TextFile(part, location.name, inputs.options.encoding).blocks():
            rows += block.count("\n")
            characters += len(block)
    # A cell has some eight characters, and its text is in memory beside its value.
    return _Extent(rows, characters // 2)


def _of_typed(table: Table, rows: int) -> _Extent:
    columns = table.sample(table.columns)
    lengths = (pc.max(pc.list_value_length(each)).as_py() if has_lists(each) else 1 for each in columns)
    return _Extent(rows, 3 * rows * sum(length or 1 for length in lengths))
