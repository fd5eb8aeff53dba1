"""Writing and removing single files."""

import contextlib
import errno
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from bronx_gnn.errors import JobFailed
from bronx_gnn.storage.location import Location
from bronx_gnn.storage.s3 import S3Path

PARTIAL = ".partial-"
LEASE_FILE = ".in-use"
NEXT = ".next"
WORKING_FILES = (PARTIAL, LEASE_FILE, NEXT)
"""How the names start of what we keep in a folder only while we work on it."""
_MAKE_ROOM = "Make room or mend the disk, and run the command again; training continues with --resume."


@contextlib.contextmanager
def atomic_file(target: Location) -> Iterator[Path]:
    """A local path to write to, which becomes `target` if the block ends well and vanishes if not."""
    with reporting_full_disk(target):
        if isinstance(target, S3Path):
            with tempfile.TemporaryDirectory(prefix="bronx-") as scratch:
                yield Path(scratch, target.name)
                target.upload(Path(scratch, target.name))
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{target.name}")
        try:
            yield partial
            flush(partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def reporting_full_disk(target: Location, cure: str = _MAKE_ROOM) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS):
            raise
        raise JobFailed(f"{target} could not be written: {os.strerror(error.errno)}. {cure}") from None


def write(target: Location, content: bytes | str) -> None:
    with atomic_file(target) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def copy(source: Location, target: Location) -> None:
    """Copy a file within one disk or one store. On a disk that has hard links, the copy takes no room."""
    if isinstance(source, S3Path):
        source.copy_to(cast(S3Path, target))
        return
    with atomic_file(target) as partial:
        try:
            partial.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, partial)


def flush(path: Path) -> None:
    """Force a file to disk. Otherwise a power cut can keep a rename and lose the contents."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove(target: Location) -> None:
    if isinstance(target, S3Path):
        target.remove()
    elif target.is_dir() and not target.is_symlink():
        shutil.rmtree(target)
    else:
        target.unlink(missing_ok=True)


def entries(folder: Location) -> list[Location]:
    """List a folder. One that does not exist has no entries, which S3 says in the same request."""
    return list(folder.iterdir()) if isinstance(folder, S3Path) or folder.is_dir() else []


def remove_partial_files(folder: Location) -> None:
    """Remove what a job that was killed in the middle of a write has left."""
    for entry in entries(folder):
        if entry.name.startswith(PARTIAL):
            remove(entry)


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))


def free_bytes(target: Location) -> int:
    """The room on the disk that writing to `target` fills. What goes to S3 passes through the temporary folder."""
    return shutil.disk_usage(tempfile.gettempdir() if isinstance(target, S3Path) else nearest_existing(target)).free


@contextlib.contextmanager
def provisional_folder(folder: Location) -> Iterator[None]:
    """Make the folder, and take back what was made if the block leaves it empty."""
    if isinstance(folder, S3Path):
        yield
        return
    made = [path for path in (folder, *folder.absolute().parents) if not path.exists()]
    try:
        with reporting_full_disk(folder):
            folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for path in made:
            with contextlib.suppress(OSError):
                path.rmdir()
