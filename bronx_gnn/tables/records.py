"""Splitting lines of delimited text into records. A quoted cell may span lines, and a comment never does."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from bronx_gnn.storage.text import MAX_LINE_CHARACTERS

Row = list[str]

_COMMENT = re.compile(r"[ \t]*((#+|%+|//)\s|```\w*$)")
"""`#python` could be an id, so the sign has to stand apart."""


class Record(NamedTuple):
    cells: Row
    lines: range
    """Counted from 0."""
    is_comment: bool = False
    """Whether it starts as a comment does, outside quotes."""
    is_misquoted: bool = False
    """Whether a stray quote has made one cell of what were probably several rows."""
    is_open: bool = False
    """Whether the lines end inside one of its quotes."""


def split_records(lines: Sequence[str], delimiter: str, *, has_more: bool = False) -> Iterator[Record]:
    """Yield the records of some lines. With `has_more`, later lines may close the last record's quote."""
    _allow_long_cells()
    start = 0
    while start < len(lines):
        record = _record_at(lines, start, delimiter)
        if record.is_comment and record.is_misquoted and not (record.is_open and has_more):
            # A comment's stray quote must not swallow the lines below it.
            cells = lines[start].replace('"', "").split(delimiter)
            record = Record([cell.strip() for cell in cells], range(start, start + 1), is_comment=True)
        yield record
        start = record.lines.stop


def is_well_quoted(lines: Iterable[str], delimiter: str) -> bool:
    """Whether every quoted cell is closed, and ends at its closing quote."""
    _allow_long_cells()
    try:
        deque(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), maxlen=0)
    except csv.Error:
        return False
    return True


def _record_at(lines: Sequence[str], start: int, delimiter: str) -> Record:
    # The reader asks for the line past the end only if a quote is still open there.
    rest = itertools.chain(map(lines.__getitem__, range(start, len(lines))), ["\n"])
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader)]
    stop = start + reader.line_num
    return Record(
        cells,
        range(start, min(stop, len(lines))),
        is_comment=bool(_COMMENT.match(lines[start])),
        is_misquoted=reader.line_num > 1 and not is_well_quoted(lines[start:stop], delimiter),
        is_open=stop > len(lines),
    )


def _allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_CHARACTERS))
