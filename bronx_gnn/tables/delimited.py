"""Tables in text. Arrow parses them, and Python's `csv` the top of the file and any odd chunk.

No sniffer chooses the dialect. DuckDB's fails on padded titles, fences and empty rows, and none can use what is known
here: the right delimiter is the one under which the user's columns and ids appear.

DuckDB's parser would lose data. Its `comment` option cuts `item #3` short, a stray quote joins rows without a word, and
it cannot read a list with runs of spaces.
"""

import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bronx_gnn import console
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import NULLS
from bronx_gnn.storage.text import MAX_LINE_CHARACTERS, TextFile
from bronx_gnn.tables.records import Record, Row, is_well_quoted, split_records
from bronx_gnn.tables.table import Table

DELIMITERS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
"""In the order in which they are tried. A comma is the likeliest to stand inside a value."""
_TOP_LINES = 300
_FEWEST_TRIMMED_ROWS = 3
_COMMENT_SIGN = re.compile(r'"?(#|%|//|```)')
_LIKE_A_COMMENT = r"^((#+|%+|//)(\s|$)|```)"
_SEVERAL_LINES = "of several lines"


class Top(NamedTuple):
    """The first rows of a file under one delimiter."""

    delimiter: str
    rows: list[Row]
    last_lines: list[int]
    width: int
    """The usual number of cells."""


class Start(NamedTuple):
    header: Row | None
    first_row: int
    """The position of the first row of data among the top rows."""


class _Chunk(NamedTuple):
    """Whole records of the file."""

    table: pa.Table
    text: str
    lines_before: int
    oddities: Counter[str]
    """The rows that are not plain data, by what became of them."""


class DelimitedTable(Table):
    is_text = True

    def __init__(
        self, file: TextFile, delimiter: str, has_header: bool | None, find: Callable[[Top], Start | None]
    ) -> None:
        """`find` gets the top under each delimiter in turn, until it sees where the table starts."""
        tops = _tops(file, delimiter)
        found = ((top, find(top)) for top in tops)
        top, start = next((pair for pair in found if pair[1]), (tops[0], None))
        if start is None or has_header not in (None, start.header is not None):
            full = [at for at, row in enumerate(top.rows) if len(row) == top.width]
            # A spreadsheet pads its titles with empty cells.
            first = next((at for at in full if has_header is False or any(top.rows[at][1:])), full[0])
            start = Start(None, first) if has_header is False else Start(top.rows[first], first + 1)
        names = start.header or [str(number + 1) for number in range(top.width)]
        super().__init__(file.name, [name or f"Unnamed: {at}" for at, name in enumerate(names)])
        # The last name of a header that is too short stands for all the remaining cells.
        is_short = len(names) < top.width and all(len(row) > len(names) for row in top.rows[start.first_row :])
        self._cells = [*self.columns, *(f"{names[-1]} {at}" for at in range(len(names), top.width) if is_short)]
        self._file = file
        self._delimiter = top.delimiter
        self._header = start.header
        self._skipped_lines = top.last_lines[start.first_row - 1] if start.first_row else 0
        above = start.first_row - (start.header is not None)
        oddities = {
            DELIMITERS.get(top.delimiter, top.delimiter): top.delimiter != ",",
            file.encoding: not file.encoding.startswith("utf-8"),
            "no header": start.header is None,
            f"{console.count(above, 'line')} above the table skipped": above > 0,
        }
        self._dialect = [remark for remark, applies in oddities.items() if applies]
        self._oddities: Counter[str] = Counter()

    @property
    def remarks(self) -> list[str]:
        """The dialect and, once the table has been read, the counts of rows that were not plain data."""
        return self._dialect + [f"{console.count(count, 'row')} {fate}" for fate, count in self._oddities.items()]

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        yield pa.table({name: pa.array([], pa.string()) for name in columns})
        oddities: Counter[str] = Counter()
        for chunk in self._chunks():
            oddities += chunk.oddities
            yield self._with_named_columns(chunk.table).select(list(columns))
        self._oddities = oddities

    def where(self, row: int) -> str:
        for chunk in self._chunks():
            if row < len(chunk.table):
                records = split_records(list(io.StringIO(chunk.text)), self._delimiter)
                data = [record for record in records if record.cells and not self._reason_to_skip(record)]
                return f"{self.name}, line {chunk.lines_before + data[row].lines.stop}"
            row -= len(chunk.table)
        return self.name

    def _with_named_columns(self, cells: pa.Table) -> pa.Table:
        last = len(self.columns) - 1
        if len(self._cells) == len(self.columns):
            return cells
        return pa.table([*cells.columns[:last], pc.binary_join_element_wise(*cells.columns[last:], ";")], self.columns)

    def _chunks(self) -> Iterator[_Chunk]:
        before = self._skipped_lines
        pending = ""
        for block in self._blocks():
            pending += block
            has_more = len(pending) <= len(block) + MAX_LINE_CHARACTERS
            chunk = self._parse_regular(pending, before) or self._parse_odd(pending, before, has_more=has_more)
            yield chunk
            before += chunk.text.count("\n")
            pending = pending[len(chunk.text) :]
        yield self._parse_odd(pending, before, has_more=False)

    def _blocks(self) -> Iterator[str]:
        """Yield the lines below the header, a few megabytes at a time."""
        skip = self._skipped_lines
        for block in self._file.blocks():
            *skipped, block = block.split("\n", skip)
            skip -= len(skipped)
            yield _tidy(block, self._delimiter)

    def _parse_regular(self, text: str, before: int) -> _Chunk | None:
        """Parse with Arrow, or give None if any row is out of the ordinary."""
        has_quotes = '"' in text
        if has_quotes and re.search(rf'[\n{re.escape(self._delimiter)}] +"', f"\n{text}"):
            return None
        content = text.encode()
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(column_names=self._cells, block_size=len(content) + 1, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=self._delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self._cells, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        long_rows = _rows_of_several_lines(table) if has_quotes else 0
        if long_rows and not is_well_quoted(io.StringIO(text), self._delimiter):
            return None
        table = pa.table([pc.utf8_trim_whitespace(column) for column in table.columns], self._cells)
        if any(sign in text for sign in "#%/`") and pc.any(pc.match_substring_regex(table[0], _LIKE_A_COMMENT)).as_py():
            return None
        suspects = table.filter(pc.is_in(table[0], pa.array(["", *(self._header or ())[:1]]))).to_pylist()
        if any(self._reason_to_skip(Record(list(row.values()), range(1))) for row in suspects):
            return None
        return _Chunk(table, text, before, Counter({_SEVERAL_LINES: long_rows}))

    def _parse_odd(self, text: str, before: int, *, has_more: bool) -> _Chunk:
        """Parse a record at a time. With `has_more`, the chunk stops short of a record whose quote is still open."""
        lines = list(io.StringIO(text))
        rows = []
        oddities: Counter[str] = Counter()
        records = list(split_records(lines, self._delimiter, has_more=has_more))
        are_trimmed = self._are_trimmed([record for record in records if not record.is_open])
        for record in records:
            if record.is_open and has_more:
                text = "".join(lines[: record.lines.start])
            elif record.is_misquoted:
                line = before + record.lines.start + 1
                raise BadInput(f"{self.name}, line {line}: a quote is opened and not closed. Close it, or remove it.")
            elif record.cells and (reason := self._reason_to_skip(record)):
                oddities[reason] += 1
            elif record.cells:
                oddities[_SEVERAL_LINES] += len(record.lines) > 1
                oddities["filled up with blanks"] += are_trimmed and len(record.cells) < len(self._cells)
                rows.append(self._full_row(record, before, may_be_short=are_trimmed))
        cells = pa.array(rows, pa.list_(pa.string()))
        table = pa.table([pc.list_element(cells, at) for at in range(len(self._cells))], self._cells)
        return _Chunk(table, text, before, oddities)

    def _reason_to_skip(self, record: Record) -> str | None:
        row = self._without_empty_extras(record.cells)
        if not any(row):
            return "skipped as empty"
        if row == self._header:
            return "skipped as the header again"
        if len(row) != len(self._cells):
            return "skipped as comments" if _COMMENT_SIGN.match(row[0]) else None
        # A full row is data if it starts with free text, such as a memo. If with an id, it was commented out.
        could_be_data = not self.starts_with_id and self._delimiter != " "
        return "skipped as comments" if record.is_comment and not could_be_data else None

    def _without_empty_extras(self, row: Row) -> Row:
        width = len(self._cells)
        return row if any(row[width:]) else row[:width]

    def _are_trimmed(self, records: list[Record]) -> bool:
        """Whether short rows seem to lack only blanks: they are several, or a full row has blanks there."""
        width = len(self._cells)
        rows = [self._without_empty_extras(record.cells) for record in records if not self._reason_to_skip(record)]
        lengths = [len(row) for row in rows if len(row) < width]
        if not self._header or min(lengths, default=0) < 2:
            return False
        if len(lengths) == 1 and len(rows[-1]) < width:
            return False  # A file that was cut off looks like this.
        has_blanks = any(
            all(cell.lower() in ("", *NULLS) for cell in row[min(lengths) :]) for row in rows if len(row) == width
        )
        return len(lengths) >= _FEWEST_TRIMMED_ROWS or has_blanks

    def _full_row(self, record: Record, before: int, *, may_be_short: bool) -> Row:
        width = len(self._cells)
        row = self._without_empty_extras(record.cells)
        if may_be_short or (self._header and len(self._header) == width and not any(self._header[len(row) :])):
            row = row + [""] * (width - len(row))
        if len(row) != width:
            raise BadInput(
                f"{self.name}, line {before + record.lines.stop}: {console.count(len(row), 'cell')} where the table "
                f'has {width}, in "{self._delimiter.join(row)[:80]}". Complete or remove the row, or quote its values.'
            )
        return row


def _rows_of_several_lines(table: pa.Table) -> int:
    has_break = (pc.match_substring(column, "\n") for column in table.columns)
    return pc.sum(functools.reduce(pc.or_, has_break), min_count=0).as_py()


def _tops(file: TextFile, delimiter: str) -> list[Top]:
    """Split the first lines by each delimiter that is worth trying. Those that split most rows alike come first."""
    lines = list(itertools.islice((line for block in file.blocks() for line in io.StringIO(block)), _TOP_LINES))
    if not "".join(lines).strip():
        raise BadInput(f"{file.name} is empty.")
    hint = re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE)
    regular: list[Top] = []
    others: list[Top] = []
    for each in delimiter if delimiter != "auto" else hint[1] if hint else DELIMITERS:
        records = split_records([_tidy(line, each) for line in lines], each)
        found = {record.lines.stop: record.cells for record in records if any(record.cells)} or {0: [""]}
        widths = Counter(len(row) for row in found.values() if not _COMMENT_SIGN.match(row[0]))
        widths = widths or Counter(map(len, found.values()))
        width = max(widths, key=lambda width: (widths[width], width))
        is_regular = width > 1 and widths[width] > widths.total() / 2
        (regular if is_regular else others).append(Top(each, list(found.values()), list(found), width))
    return regular + others


def _tidy(text: str, delimiter: str) -> str:
    """Make each run of spaces and tabs in a whitespace list one delimiter, and double the quotes that Spark escapes."""
    if '\\"' in text and not is_well_quoted(io.StringIO(text), delimiter):
        doubled = re.sub(r'\\(["\\])', lambda found: '""' if found[1] == '"' else "\\", text)
        text = doubled if is_well_quoted(io.StringIO(doubled), delimiter) else text
    if delimiter != " " or (not any(mark in text for mark in ("\t", "  ", " \n", "\n ")) and text[:1] != " "):
        return text
    return re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]+", " ", text))
