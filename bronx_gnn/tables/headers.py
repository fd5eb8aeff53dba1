"""Finding where a text table starts, below whatever titles and comments, from its top rows and their usual width."""

import numpy as np
import pyarrow as pa

from bronx_gnn.config.schema import Tables
from bronx_gnn.tables.delimited import Start, Top
from bronx_gnn.tables.ids import IsNode, looks_like_id
from bronx_gnn.tables.records import Row
from bronx_gnn.tables.table import plain

_USUAL_ENDS = """source,target source,destination sourceid,targetid src,dst src,dest src,tgt from,to fromid,toid
    sender,receiver node1,node2 id1,id2 u,v :startid,:endid ~from,~to"""
USUAL_ENDS = [pair.split(",") for pair in _USUAL_ENDS.split()]


def start_of_nodes(options: Tables, id_column: str | None, top: Top) -> Start | None:
    """The header is the first of the rows that hold most of the names that the user has given."""
    labels = options.label.split(",") if options.label else []
    given = (*labels, id_column, options.split, *(options.time or "").split(","), options.node_type)
    asked = {plain(name) for name in given if name}
    first = next(at for at, row in enumerate(top.rows) if len(row) == top.width)
    if asked and top.width > 1 and asked <= set(_numbers(1, top.width)) and not _names_by_number(top, first, asked):
        return Start(None, first)
    rows = [_uncommented(row, top.width) for row in top.rows]
    for names in (asked, {"id"}):
        matches = [len(names & set(map(plain, row))) if len(row) >= top.width - 1 else 0 for row in rows]
        best = int(np.argmax(matches))
        alike = {tuple(row) for row, count in zip(rows, matches, strict=True) if count == matches[best]}
        # Below a full row, a name may be a value, as ID is Idaho's. A value comes up again, and `id` is only a guess.
        is_value = any(len(row) == top.width and all(row) and not _is_comment(row) for row in top.rows[:best])
        if matches[best] and not (is_value and (len(alike) > 1 or names is not asked)):
            return Start(rows[best], best + 1)
    return None


def _numbers(first: int, count: int) -> Row:
    return [str(first + at) for at in range(count)]


def _names_by_number(top: Top, at: int, asked: set[str]) -> bool:
    """Whether a row is a header with numbers for names, as pandas writes one, and not data that holds them."""
    row = top.rows[at]
    counts_up = row[1:] in (_numbers(0, top.width - 1), _numbers(1, top.width - 1)) and row[0] in ("", "0")
    return asked <= set(row) and (counts_up or any(looks_like_id(cell) for cell in row))


def start_of_edges(options: Tables, is_node: IsNode, top: Top) -> Start | None:
    """The header is a row of known names, or else the row of words above the first row that names a node."""
    _, rows, _, width = top
    asked = {plain(name) for name in (*options.edge_columns, options.edge_weight) if name and not name.isdecimal()}
    known_names = [names for names in (asked, *map(set, USUAL_ENDS)) if names]

    def nodes_in(row: Row) -> int:
        return int(np.sum(is_node(pa.array(row, pa.string()))))

    for at, row in enumerate(_uncommented(row, width) for row in rows):
        if len(row) > 1 and any(names <= set(map(plain, row)) for names in known_names) and nodes_in(row) < 2:
            return Start(_told_apart(row), at + 1)

    full = [at for at, row in enumerate(rows) if len(row) == width > 1 and row[1] and not _is_comment(row)]
    data = next((at for at in full if nodes_in(rows[at])), None)
    if data is None:
        # Without a node table no id is known, and only numbers show that there is no header.
        starts_with_numbers = full and all(cell.isdecimal() for cell in rows[full[0]][:2])
        return Start(None, full[0]) if starts_with_numbers and not options.nodes else None
    # Rows above it that look like it are data too, whose nodes will be reported as unknown.
    above = [at for at in full if at < data]
    while above and _could_be_like(rows[above[-1]], rows[data]):
        data = above.pop()
    if not above:
        before = rows[data - 1] if data else []
        is_short_header = 2 < len(before) < width and all(cell[:1].isalpha() and " " not in cell for cell in before)
        return Start(before if is_short_header else None, data)
    return Start(_told_apart(rows[above[-1]]), above[-1] + 1)


def start_of_any(top: Top) -> Start | None:
    """The header is the first full row that is no comment."""
    full = (at for at, row in enumerate(top.rows) if len(row) == top.width > 1 and row[1] and not _is_comment(row))
    return next((Start(top.rows[at], at + 1) for at in full), None)


def again(name: str) -> str:
    """Name the second column of this name. Both ends of an edge may have that of the nodes' ids."""
    return f"{name} 2"


def _told_apart(names: Row) -> Row:
    return [again(name) if name and name in names[:at] else name for at, name in enumerate(names)]


def _is_comment(row: Row) -> bool:
    return row[0].partition(" ")[0] in ("#", "%")


def _uncommented(row: Row, width: int) -> Row:
    """NumPy writes its header as a comment. A column may also be called `#`."""
    if row[0] in ("#", "%"):
        return row[1:] if len(row) > max(1, width) else row
    return [row[0].lstrip("# "), *row[1:]]


def _could_be_like(row: Row, data: Row) -> bool:
    def kinds(cells: Row) -> list[tuple[bool, bool]]:
        return [(any(map(str.isdigit, cell)), any(map(str.isalpha, cell))) for cell in cells[:2]]

    return kinds(row) == kinds(data) and any(digits for digits, _ in kinds(row))
