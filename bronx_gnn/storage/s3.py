"""An object or a prefix in S3, with the part of `Path`'s interface that the pipeline uses.

It goes through boto3, since `pyarrow.fs.copy_files` takes a refused upload for a success, and cloudpathlib takes any
error in looking an object up, an outage too, for its absence.
"""

import contextlib
import errno
import functools
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bronx_gnn.errors import BadInput, JobFailed, Outage

_REFUSALS = (301, 401, 403, 404)


class NotAllowed(BadInput):
    """S3 has refused a request."""


class _NoCredentials(NotAllowed, Outage):
    """The next look-up may find some, so a scheduler should try again."""


@dataclass(frozen=True)
class S3Path:
    bucket: str
    key: str = ""

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> "S3Path":
        return S3Path(self.bucket, posixpath.join(self.key, name).rstrip("/"))

    @property
    def name(self) -> str:
        return posixpath.basename(str(self))

    @property
    def parent(self) -> "S3Path":
        return S3Path(self.bucket, posixpath.dirname(self.key))

    def resolve(self) -> "S3Path":
        return self

    def exists(self) -> bool:
        try:
            return self.is_dir() or self.size() >= 0
        except FileNotFoundError:
            return False
        except NotAllowed:
            # Under a policy for one prefix, S3 refuses to say that a key is missing. A listing says so.
            with contextlib.suppress(NotAllowed):
                listed = self._call("list_objects_v2", Prefix=self.key, MaxKeys=1).get("Contents", ())
                return any(entry["Key"] == self.key for entry in listed)
            return self.is_dir()

    def is_dir(self) -> bool:
        return not self.key or bool(self._call("list_objects_v2", Prefix=f"{self.key}/", MaxKeys=1).get("KeyCount"))

    def size(self) -> int:
        return self._call("head_object", Key=self.key)["ContentLength"]

    def etag(self) -> str:
        return self._call("head_object", Key=self.key)["ETag"]

    def iterdir(self) -> list["S3Path"]:
        prefix = posixpath.join(self.key, "")
        with self._client() as client:
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix, Delimiter="/")
            keys = filter(None, pages.search("[Contents[].Key, CommonPrefixes[].Prefix][]"))
            names = {key.removeprefix(prefix).rstrip("/") for key in keys}
        return [self / name for name in sorted(names - {"", ".", ".."})]

    def read_bytes(self) -> bytes:
        with self._client() as client:
            return client.get_object(Bucket=self.bucket, Key=self.key)["Body"].read()

    def download(self, target: Path) -> None:
        """Fetch the object, or everything under the prefix."""
        target.parent.mkdir(parents=True, exist_ok=True)
        if not self.is_dir():
            self._call("download_file", Key=self.key, Filename=str(target))
            return
        for entry in self.iterdir():
            entry.download(target / entry.name)

    def upload(self, source: Path) -> None:
        """Store a file, which appears whole or not at all, or everything in a folder."""
        if not source.is_dir():
            self._call("upload_file", Key=self.key, Filename=str(source))
        for entry in source.glob("*"):
            (self / entry.name).upload(entry)

    def copy_to(self, target: "S3Path") -> None:
        target._call("copy", Key=target.key, CopySource={"Bucket": self.bucket, "Key": self.key})

    def remove(self) -> None:
        for entry in self.iterdir():
            entry.remove()
        for key in (self.key, f"{self.key}/"):  # Some clients mark a folder with an empty object.
            self._call("delete_object", Key=key)

    def _call(self, method: str, **arguments: Any) -> Any:
        with self._client() as client:
            return getattr(client, method)(Bucket=self.bucket, **arguments)

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        """A refusal is bad input. An outage is not, so that a scheduler tries the job again."""
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        client = None
        try:
            client = _connect(frozenset(pair for pair in os.environ.items() if pair[0].startswith("AWS_")))
            yield client
        except (Boto3Error, BotoCoreError, ClientError) as error:
            response = getattr(error, "response", None) or getattr(error.__context__, "response", None) or {}
            if response.get("Error", {}).get("Code") in ("404", "NoSuchKey"):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
            if response.get("ResponseMetadata", {}).get("HTTPStatusCode") in _REFUSALS:
                cure = "Check the bucket, the AWS credentials and AWS_ENDPOINT_URL."
                if client is not None and _may_lack_credentials_for_now(client):
                    _connect.cache_clear()
                    raise _NoCredentials(f"{self} cannot be used, and no credentials were found. {cure}") from None
                raise NotAllowed(f"{self} cannot be used: {error}\n{cure}") from None
            raise JobFailed(f"{self} cannot be reached: {error}") from None


def _may_lack_credentials_for_now(client: Any) -> bool:
    """boto3 takes a machine's credentials for absent if their server is slow just once."""
    from botocore import UNSIGNED

    was_asked = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true"
    return was_asked and client.meta.config.signature_version is UNSIGNED


@functools.cache
def _connect(_variables: frozenset[tuple[str, str]]) -> Any:
    import boto3
    import botocore.config

    session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
    signature = None if session.get_credentials() else botocore.UNSIGNED
    # Older stores refuse the checksums that boto3 would add.
    options = {"signature_version": signature, "request_checksum_calculation": "when_required"}
    return session.client("s3", config=botocore.config.Config(connect_timeout=10, **options))
