"""Where an input or an output lies: a local path or an `s3://` URI."""

import os
import re
import tempfile
import threading
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator

from bronx_gnn.errors import BadInput
from bronx_gnn.storage.s3 import S3Path


def locate(text: "str | os.PathLike[str] | S3Path") -> Path | S3Path:
    if isinstance(text, S3Path):
        return text
    uri = re.fullmatch(r"([A-Za-z][\w+.-]+)://(.*)", os.fspath(text), re.DOTALL)
    if uri is None:
        return Path(text).expanduser()
    if uri[1].lower() != "s3":
        raise BadInput(f"{uri[1]}:// is not supported. Give a local path or an s3:// URI.")
    key = PurePosixPath(uri[2])
    if not re.fullmatch(r"\w[\w.-]*", uri[2].partition("/")[0]) or ".." in key.parts:
        raise BadInput('An S3 URI is s3://bucket/path, with no "..". Credentials go in the AWS_* variables.')
    return S3Path(key)


Location = Annotated[Path | S3Path, PlainValidator(locate), PlainSerializer(str)]


def size_of(file: Location) -> int:
    return file.size() if isinstance(file, S3Path) else file.stat().st_size


class Downloads:
    """Local copies of what lies in S3, each fetched once, and removed when this object goes."""

    def __init__(self) -> None:
        self._copies: dict[S3Path, Path] = {}
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._lock = threading.Lock()

    def local(self, location: Location) -> Path:
        if isinstance(location, Path):
            return location
        with self._lock:
            if location not in self._copies:
                self._folder = self._folder or _SilentTemporaryDirectory(prefix="bronx-")
                copy = Path(self._folder.name, location.key)
                copy.parent.mkdir(parents=True, exist_ok=True)
                try:
                    location.download(copy)
                except FileNotFoundError:
                    raise BadInput(f"{location} does not exist. Check the path.") from None
                self._copies[location] = copy
            return self._copies[location]


class _SilentTemporaryDirectory(tempfile.TemporaryDirectory[str]):
    def __del__(self) -> None:  # The base class would clean up too, but with a warning.
        self.cleanup()
