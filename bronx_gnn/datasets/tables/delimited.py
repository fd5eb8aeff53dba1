"""Tables in text. Python's `csv` reads the top of the file and any odd stretch, and Arrow the rest."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from bronx_gnn import console
from bronx_gnn.datasets.tables.table import Table
from bronx_gnn.datasets.tables.text import MAX_LINE_CHARACTERS, TextFile
from bronx_gnn.errors import BadInput

_DELIMITERS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
"""In the order in which they win a tie. A comma is the likeliest to stand inside a value."""
_TOP_LINES = 300
_COMMENT = re.compile(r'^[ \t]*"?(#|%|//)')
_SURE_COMMENT = re.compile(r"^[ \t]*((#+|%+|//)([ \t].*)?|```\w*)\n", re.MULTILINE)
"""`#python` could be an id. It is a comment only if its line does not have the table's number of cells."""

Row = list[str]


@dataclass(frozen=True)
class Start:
    """Where a table starts, as the reader of its top rows has decided."""

    header: Row | None
    first_row: int
    """Of the data, among the top rows."""


FindStart = Callable[[list[Row], int], Start | None]
"""It gets the top rows and their usual width, under each delimiter in turn until it gives a start."""


class DelimitedTable(Table):
    is_text = True

    def __init__(self, file: TextFile, find_start: FindStart) -> None:
        self.name, self._file = file.name, file
        top = list(itertools.islice(_lines(file.blocks()), _TOP_LINES))
        if not "".join(top).strip():
            raise BadInput(f"{self.name} is empty.")
        options = _candidates(top)
        content = ((*option, find_start(option[2], option[3])) for option in options)
        self._delimiter, numbers, rows, width, start = next((each for each in content if each[-1]), (*options[0], None))
        first_full = next(at for at, row in enumerate(rows) if len(row) == width)
        start = start or Start(rows[first_full], first_full + 1)

        self._header = start.header
        self._skipped_lines = numbers[start.first_row - 1] if start.first_row else 0
        names = start.header or [str(number + 1) for number in range(width)]
        self.columns = [name or f"Unnamed: {at}" for at, name in enumerate(names)]
        self._check_columns()
        above = start.first_row - (start.header is not None)
        oddities = {
            _DELIMITERS[self._delimiter]: self._delimiter != ",",
            file.encoding: file.encoding != "utf-8-sig",
            "no header": start.header is None,
            f"{console.count(above, 'line')} above the table skipped": above > 0,
        }
        self.remarks = [remark for remark, applies in oddities.items() if applies]

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        yield pa.table({name: pa.array([], pa.string()) for name in columns})
        for _, block in self._blocks():
            yield self._parse(block).select(list(columns))

    def where(self, row: int) -> str:
        for first_line, block in self._blocks():
            if row < (rows := len(self._parse(block))):
                lines = (line for line, _ in self._records(block))
                return f"{self.name}, line {first_line + next(itertools.islice(lines, row, None), 1)}"
            row -= rows
        return self.name

    def _blocks(self) -> Iterator[tuple[int, str]]:
        """Each with the number of lines before it. None ends inside a quoted value."""
        before, skip, pending = self._skipped_lines, self._skipped_lines, ""
        for block in self._file.blocks():
            if skip:
                *skipped, block = block.split("\n", skip)
                skip -= len(skipped)
            if any(mark in block for mark in ("#", "%", "//", "```")):
                block = _SURE_COMMENT.sub("\n", block)
            pending += _tidy(block, self._delimiter)
            if pending.count('"') % 2 == 0 or len(pending) > MAX_LINE_CHARACTERS:
                yield before, pending
                before, pending = before + pending.count("\n"), ""
        if pending:
            yield before, pending

    def _parse(self, block: str) -> pa.Table:
        content = block.encode()
        try:
            if block.count('"') % 2 or re.search(rf'{re.escape(self._delimiter)} +"', block):
                raise pa.ArrowInvalid("Arrow would misread these quotes.")
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(column_names=self.columns, block_size=len(content) + 1, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=self._delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self.columns, pa.string())),
            )
        except pa.ArrowInvalid:  # Some row is out of the ordinary, so this block takes the slow way.
            rows = [row for _, row in self._records(block)]
            cells = zip(*rows, strict=True) if rows else [()] * len(self.columns)
            return pa.table([pa.array(column, pa.string()) for column in cells], self.columns)
        columns = [pc.utf8_trim_whitespace(column) for column in table.columns]
        return pa.table(columns, self.columns).filter(pc.invert(self._not_data(columns)))

    def _not_data(self, columns: list[pa.ChunkedArray]) -> pa.ChunkedArray:
        """Rows of empty cells, and the header again, as where files were joined."""
        found = pc.is_null(columns[0])
        for model in filter(None, ([""] * len(columns), self._header)):
            same = pc.is_valid(columns[0])
            for column, cell in zip(columns, model, strict=True):
                if not pc.any(same := pc.and_(same, pc.equal(column, cell))).as_py():
                    break
            found = pc.or_(found, same)
        return found

    def _records(self, block: str) -> Iterator[tuple[int, Row]]:
        """The data rows, each with its line in the block."""
        width = len(self.columns)
        for line, row, whole in _split(_lines([block]), self._delimiter):
            while len(row) > width and not row[-1]:
                row.pop()
            if not any(row) or row == self._header or (len(row) != width and _COMMENT.match(row[0])):
                continue
            if not whole:
                raise BadInput(f"{self._line(block, line)}: a quote is opened and not closed. Close it, or remove it.")
            if len(row) < width and self._header and not any(self._header[len(row) :]):
                row += [""] * (width - len(row))
            if len(row) != width:
                shown = self._delimiter.join(row)[:80]
                raise BadInput(
                    f"{self._line(block, line)}: {console.count(len(row), 'cell')} where the table has {width}, in "
                    f'"{shown}". Complete or remove the row, and quote values that hold {_DELIMITERS[self._delimiter]}.'
                )
            yield line, row

    def _line(self, block: str, line: int) -> str:
        return f"{self.name}, line {next(before for before, each in self._blocks() if each == block) + line}"


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    return (f"{line}\n" for block in blocks for line in block.split("\n")[:-1])


def _tidy(text: str, delimiter: str) -> str:
    """In a whitespace list, any run of spaces and tabs is one delimiter."""
    if delimiter != " " or (not any(mark in text for mark in ("\t", "  ", " \n", "\n ")) and text[:1] != " "):
        return text
    return re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]+", " ", text))


def _split(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, Row, bool]]:
    """Each row's last line, its cells, and whether its quotes were closed."""
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_CHARACTERS))
    end = "\ue000"
    reader, line = csv.reader(itertools.chain(lines, [end]), delimiter=delimiter, skipinitialspace=True), 0
    for row in reader:
        if row != [end]:
            whole = not row or not row[-1].endswith(end)
            yield (line := reader.line_num) if whole else line + 1, [cell.strip() for cell in row], whole


def _candidates(top: list[str]) -> list[tuple[str, list[int], list[Row], int]]:
    """For each delimiter: the top rows' lines, those rows, and their usual width. The most regular comes first."""
    hint = re.fullmatch(r'"?sep=(.)"?\s*', top[0], re.IGNORECASE)
    # A stray quote in a comment would swallow the lines below it.
    top = [line.replace('"', "") if _SURE_COMMENT.match(line) else line for line in top]
    ranked = []
    for place, delimiter in enumerate([hint[1]] if hint and hint[1] in _DELIMITERS else _DELIMITERS):
        split = [each for each in _split((_tidy(line, delimiter) for line in top), delimiter) if any(each[1])]
        rows = [row for _, row, _ in split] or [[""]]
        widths = Counter(len(row) for row in rows if not _COMMENT.match(row[0])) or Counter(map(len, rows))
        width, count = max(widths.items(), key=lambda pair: (pair[1], pair[0]))
        regularity = count / widths.total() if width > 1 else 0
        ranked.append((regularity <= 0.5, place, (delimiter, [line for line, *_ in split] or [0], rows, width)))
    return [option for *_, option in sorted(ranked, key=lambda each: each[:2])]
