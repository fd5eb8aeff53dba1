"""An object or a prefix in S3, with as much of `Path`'s interface as reading needs."""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from bronx_gnn.errors import BadInput, JobFailed

_REFUSALS = re.compile(r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE|NO_SUCH_BUCKET|Bucket '.*' not found|status 30[17]")


@dataclass(frozen=True)
class S3Path:
    key: PurePosixPath
    """The bucket comes first."""

    def __str__(self) -> str:
        return f"s3://{self.key}"

    def __truediv__(self, name: str) -> "S3Path":
        return S3Path(self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def parent(self) -> "S3Path":
        return S3Path(self.key.parent) if len(self.key.parts) > 1 else self

    def resolve(self) -> "S3Path":
        return self

    def exists(self) -> bool:
        return self._info().type.name != "NotFound"

    def is_dir(self) -> bool:
        return self._info().type.name == "Directory"

    def size(self) -> int:
        if not (info := self._info()).is_file:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return info.size

    def iterdir(self) -> list["S3Path"]:
        from pyarrow.fs import FileSelector

        with self._store() as store:
            found = store.get_file_info(FileSelector(str(self.key), allow_not_found=True))
        return [self / info.base_name for info in found if info.base_name not in ("", ".", "..")]

    def read_bytes(self) -> bytes:
        with self._store() as store, store.open_input_file(str(self.key)) as file:
            return file.read()

    def download(self, to: Path) -> None:
        """The object, or everything under the prefix."""
        if self.is_dir():
            to.mkdir(exist_ok=True)
            for entry in self.iterdir():
                entry.download(to / entry.name)
            return
        from pyarrow.fs import LocalFileSystem, copy_files

        with self._store() as store:
            copy_files(str(self.key), str(to), source_filesystem=store, destination_filesystem=LocalFileSystem())

    def upload(self, source: Path) -> None:
        """A file, which appears whole or not at all, or everything in a folder."""
        if source.is_dir():
            for entry in source.iterdir():
                (self / entry.name).upload(entry)
            return
        from pyarrow.fs import LocalFileSystem, copy_files

        # One call: a stream that an exception closed halfway would be committed as it stood.
        with self._store() as store:
            copy_files(str(source), str(self.key), source_filesystem=LocalFileSystem(), destination_filesystem=store)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._store() as store:
            (store.delete_dir if self.is_dir() else store.delete_file)(str(self.key))

    def _info(self) -> Any:
        with self._store() as store:
            return store.get_file_info(str(self.key))

    @contextlib.contextmanager
    def _store(self) -> Iterator[Any]:
        """A refusal is bad input. An outage is not, so that a scheduler tries the job again."""
        try:
            endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
            yield _connect(self.key.parts[0], endpoint, os.environ.get("AWS_ACCESS_KEY_ID"))
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
        except OSError as error:
            if _REFUSALS.search(str(error)):
                raise BadInput(
                    f"{self} cannot be used: {error}\nCheck the bucket, the AWS credentials and AWS_ENDPOINT_URL."
                ) from None
            raise JobFailed(f"{self} cannot be reached: {error}") from None


@functools.cache
def _connect(bucket: str, endpoint: str | None, _account: str | None) -> Any:
    from pyarrow.fs import AwsStandardS3RetryStrategy, S3FileSystem, resolve_s3_region

    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return S3FileSystem(
        endpoint_override=endpoint,
        region=region or ("us-east-1" if endpoint else resolve_s3_region(bucket)),
        connect_timeout=10,
        request_timeout=60,
        retry_strategy=AwsStandardS3RetryStrategy(max_attempts=int(os.environ.get("AWS_MAX_ATTEMPTS", 6))),
    )
