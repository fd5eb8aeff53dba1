"""Finding a named data set on disk, or fetching it.

pooch would start a download of many gigabytes anew if it dropped.
"""

import hashlib
import os
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path

import platformdirs
import requests

from bronx_gnn import console
from bronx_gnn.datasets.catalogue import Remote
from bronx_gnn.distributed.lease import Lease
from bronx_gnn.errors import BadInput, Outage, is_passing
from bronx_gnn.storage import files

_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 16


def data_folder() -> Path:
    return Path(os.environ.get("BRONX_DATA") or platformdirs.user_cache_dir("bronx-gnn")).expanduser()


def _address(url: str, path: str) -> str:
    """Give the publisher's address, or that under `BRONX_MIRROR`, a server with the layout of `BRONX_DATA`."""
    mirror = os.environ.get("BRONX_MIRROR")
    return f"{mirror.rstrip('/')}/{path}" if mirror else url


def fetch(remote: Remote) -> Path:
    """Give the data set's folder, with every file in it. Nothing is written if they are all there."""
    folder = data_folder() / remote.folder
    missing = [file for file in remote.blob_ids if not (folder / file).exists()]
    for file, expected in remote.blob_ids.items():
        if file not in missing and not remote.has_own_checksums and blob_id(folder / file) != expected:
            raise BadInput(f"{folder / file} is damaged: its checksum is wrong. Delete it to have it downloaded again.")
    for position, file in enumerate(missing):
        url = _address(f"{remote.url}/{file}", f"{remote.folder}/{file}")
        try:
            _fetch_once(url, folder / file, partial(_put_if_whole, remote.blob_ids[file]))
        except OSError as error:  # Those of `requests` are among them.
            raise _kind_of(error)(
                f"Could not download {file} ({_why(error)}).\n"
                f"Put these files in {folder}, or point BRONX_DATA at a folder that has {remote.folder}/ with them:\n"
                f"  {', '.join(missing[position:])}\n"
                f"They are at {remote.url}/"
            ) from None
    return folder


def fetch_archive(url: str, name: str) -> Path:
    """Give the folder `name`, unpacked from a zip file that holds one folder. The zip's own checksums guard it."""
    folder = data_folder() / name
    try:
        if not folder.exists():
            _fetch_once(_address(url, f"{name}.zip"), folder, _unpack)
    except OSError as error:
        raise _kind_of(error)(
            f"Could not download {name} ({_why(error)}).\n"
            f"Unpack {url} as {folder}, so that {folder / 'raw'} exists, or point BRONX_DATA at a folder that has it."
        ) from None
    return folder


def _fetch_once(url: str, target: Path, install: Callable[[Path, Path], None]) -> None:
    """Download and install, unless another machine does so meanwhile. What has come so far outlives a failure."""
    with Lease(target.parent, file=target.name).held(waiting=True):
        if target.exists():
            return
        download = target.with_name(f".download-{target.name}")
        _download(url, download)
        try:
            install(download, target)
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError):
            download.unlink()
            raise Outage(f"The download of {url} is damaged. Try again.") from None
        download.unlink(missing_ok=True)


def _put_if_whole(expected: str, download: Path, target: Path) -> None:
    if blob_id(download) != expected:
        raise ValueError("its checksum is wrong")
    files.flush(download)
    download.replace(target)


def _unpack(download: Path, target: Path) -> None:
    unpacked = target.with_name(f".unpacking-{target.name}")
    files.remove(unpacked)
    try:
        with zipfile.ZipFile(download) as archive:
            archive.extractall(unpacked)
        [raw] = unpacked.glob("[!_]*/raw")
        raw.parent.rename(target)
    finally:
        files.remove(unpacked)


def _download(url: str, path: Path) -> None:
    """Go on after a dropped connection for as long as each try brings more."""
    console.say(f"Downloading {url}")
    while True:
        had = _size(path)
        try:
            _download_rest(url, path)
            return
        except (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError):
            if _size(path) <= had:
                raise


def _download_rest(url: str, path: Path) -> None:
    done = _size(path)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as answer:
        if done and answer.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # It is whole, or else its checksum will say so.
        answer.raise_for_status()
        if answer.status_code != HTTPStatus.PARTIAL_CONTENT:
            done = 0
        rest = int(answer.headers.get("Content-Length", 0))
        total = (done + rest) // 1000 if rest else None
        with path.open("ab" if done else "wb") as file, console.progress("kB", total) as advance:
            for chunk in answer.iter_content(_CHUNK_BYTES):
                done += file.write(chunk)
                advance(done // 1000, "")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _kind_of(error: OSError) -> type[BadInput]:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return Outage if is_passing(error.response.status_code) else BadInput
    is_the_networks = isinstance(error, requests.RequestException) and not isinstance(error, ValueError)
    return Outage if is_the_networks else BadInput


def _why(error: OSError) -> str:
    response = getattr(error, "response", None)
    if response is not None:
        return f"the server answered {response.status_code}"
    return error.strerror or "no connection"


def blob_id(path: Path) -> str:
    """Hash a file's contents as git does."""
    try:
        with path.open("rb") as file:
            header = f"blob {path.stat().st_size}\0".encode()
            return hashlib.file_digest(file, lambda: hashlib.sha1(header, usedforsecurity=False)).hexdigest()
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
