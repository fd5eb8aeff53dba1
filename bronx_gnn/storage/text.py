"""A text file as people save it: perhaps compressed, in any common encoding, with any line ending."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from bronx_gnn.errors import BadInput

MAX_LINE_CHARACTERS = 1 << 24
_BLOCK = 1 << 22
_SAMPLE_BYTES = 1 << 22
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


class TextFile:
    def __init__(self, path: Path, name: str, encoding: str = "auto") -> None:
        """`name` is what messages call it."""
        self.path = path
        self.name = name
        self.encoding = self._detect() if encoding == "auto" else encoding

    def blocks(self) -> Iterator[str]:
        """Whole lines, a few megabytes at a time, each ending in a plain newline."""
        with self._bytes() as file, io.TextIOWrapper(file, self.encoding) as text:
            while block := text.read(_BLOCK):
                rest = text.readline(MAX_LINE_CHARACTERS)
                if len(rest) == MAX_LINE_CHARACTERS:
                    raise BadInput(f"{self.name} has a line of over {MAX_LINE_CHARACTERS:,} characters, the limit.")
                yield (block + rest).replace("\ufeff", "").rstrip("\x1a").removesuffix("\n") + "\n"

    def read(self) -> str:
        with self._bytes() as file, io.TextIOWrapper(file, self.encoding) as text:
            return text.read().removeprefix("\ufeff")

    def _detect(self) -> str:
        import chardet

        with self._bytes() as file:
            sample = file.read(_SAMPLE_BYTES) + file.readline(1 << 10)
        found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS, compat_names=False)
        if found["encoding"] is None:
            raise BadInput(f"{self.name} is not text. Save a spreadsheet as CSV or Parquet, or set tables.encoding.")
        return found["encoding"].replace("ascii", "utf-8")  # The rest of the file may have other letters.

    @contextlib.contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        from xopen import xopen

        try:
            # Opened without its name, by which xopen would judge the compression before it looked at the content.
            with os.fdopen(os.open(self.path, os.O_RDONLY), "rb") as stored, xopen(stored, "rb", threads=0) as file:
                yield file
        except UnicodeError:
            raise BadInput(
                f"{self.name} is not all {self.encoding}. Save it as UTF-8, or set tables.encoding."
            ) from None
        except BadInput:
            raise
        except Exception as error:  # Each decompressor raises an error of its own.
            reason = getattr(error, "strerror", None) or error
            raise BadInput(f"{self.name} cannot be read: {reason}. Check the path, or copy it again.") from None
