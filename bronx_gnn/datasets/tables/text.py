"""A text file as people save it: perhaps compressed, in any common encoding, with any line ending."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from bronx_gnn.errors import BadInput

MAX_LINE_CHARACTERS = 1 << 24
_BLOCK = 1 << 22
_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zX": lzma.open}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True)
class TextFile:
    path: Path
    name: str
    """What messages call it."""

    @cached_property
    def encoding(self) -> str:
        with self._bytes() as file:
            start = file.read(1 << 16)
            if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise BadInput(f"{self.name} is a spreadsheet or a zip file. Save the table as CSV or Parquet.")
            for mark, encoding in _MARKS:
                if start.startswith(mark):
                    return encoding
            even, odd = start[::2].count(0), start[1::2].count(0)
            if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 40:
                return "utf-16-be" if even > odd else "utf-16-le"
            if even or odd or start.startswith(b"\x80"):
                raise BadInput(f"{self.name} is not text. Save it as CSV or Parquet.")
            decoder = codecs.getincrementaldecoder("utf-8")()
            try:
                decoder.decode(start)
                while block := file.read(_BLOCK):
                    decoder.decode(block)
                decoder.decode(b"", final=True)
            except UnicodeDecodeError:
                return "cp1252"
        return "utf-8-sig"

    def blocks(self) -> Iterator[str]:
        """Whole lines, a few megabytes at a time, each ending in a plain newline."""
        with self._bytes() as file, io.TextIOWrapper(file, self.encoding) as text:
            while block := text.read(_BLOCK):
                rest = text.readline(MAX_LINE_CHARACTERS)
                if len(rest) == MAX_LINE_CHARACTERS:
                    raise BadInput(f"{self.name} has a line of over {MAX_LINE_CHARACTERS:,} characters, the limit.")
                block = (block + rest).replace("\ufeff", "").rstrip("\x1a")
                yield block if block.endswith("\n") else block + "\n"

    def read(self) -> str:
        with self._bytes() as file, io.TextIOWrapper(file, self.encoding) as text:
            return text.read()

    @contextlib.contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        try:
            with self.path.open("rb") as file:
                start = file.read(4)
            opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), open)
            with opener(self.path, "rb") as file:
                yield file
        except UnicodeError:
            raise BadInput(f"{self.name} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            reason = getattr(error, "strerror", None) or error
            raise BadInput(f"{self.name} cannot be read: {reason}. Check the path, or copy it again.") from None
