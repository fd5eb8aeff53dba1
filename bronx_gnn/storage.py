"""Writing so that a reader finds the old thing or the whole new one, and nobody's other work is touched."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from bronx_gnn.errors import BadInput

_PARTIAL = ".partial-"
Record = TypeVar("Record", bound=BaseModel)


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` if the block ends well and vanishes if not."""
    partial = path.with_name(f"{_PARTIAL}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


def flush(path: Path) -> None:
    """Without this, a power cut can keep a rename and lose the contents."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_version(path: Path, found: object, newest: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise BadInput(f"{path} is damaged: its format version is {found!r}.")
    if found > newest:
        raise BadInput(f"{path} has format version {found}, and this release reads up to {newest}. Upgrade bronx-gnn.")


@dataclass(frozen=True)
class Layout:
    """A kind of output folder. Its `marker` is a JSON file that names the `format` and its version."""

    noun: str
    format: str
    version: int
    marker: str
    entries: tuple[str, ...]
    """Everything else that we write there. Nothing outside this list is ever removed."""

    def holds(self, folder: Path) -> bool:
        try:
            return json.loads((folder / self.marker).read_bytes())["format"] == self.format
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def read(self, folder: Path, record: type[Record]) -> Record:
        path = folder / self.marker
        try:
            content = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            reason = f"it has no {self.marker}" if folder.exists() else "it does not exist"
            raise BadInput(f"{folder} does not hold {self.noun}: {reason}. Check the path.") from None
        except (OSError, ValueError) as error:
            raise BadInput(f"{path} cannot be read: {error}. Restore it from a copy, or make it again.") from None
        if not isinstance(content, dict) or content.get("format") != self.format:
            raise BadInput(f"{folder} does not hold {self.noun}: its {self.marker} is something else. Check the path.")
        check_version(path, content.get("version"), self.version)
        try:
            return record.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise BadInput(f"{path} is damaged at {where}: {first['msg']}. Restore it, or make it again.") from None

    def check_free(self, folder: Path, *, overwrite: bool, inputs: tuple[Path, ...] = ()) -> None:
        """Refuse a folder that we may not write. Entries among `inputs` are the job's own and may stay."""
        existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        if not existing.is_dir():
            raise BadInput(f"{existing} is a file, so {folder} cannot be a folder. Choose another --out.")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise BadInput(f"{existing} is not writable. Choose another --out.")
        if existing != folder:
            return
        allowed = {path.resolve() for path in inputs}
        found = {path.name for path in folder.iterdir() if path.resolve() not in allowed}
        found = {name for name in found if not name.startswith((_PARTIAL, "lost+found"))}
        if self.holds(folder):
            if not overwrite:
                raise BadInput(f"{folder} already holds {self.noun}. Choose another --out, or pass --overwrite.")
        elif found and (not overwrite or found & {self.marker, *self.entries}):
            raise BadInput(f"{folder} holds other work ({', '.join(sorted(found)[:3])}). Choose another --out.")

    def clear(self, folder: Path) -> None:
        for name in (self.marker, *self.entries):
            remove(folder / name)

    @contextlib.contextmanager
    def staged(self, folder: Path) -> Iterator[Path]:
        """A folder to fill, whose contents replace those of `folder` if the block ends well, the marker last."""
        made = [path for path in (folder, *folder.absolute().parents) if not path.exists()]
        # Inside and not beside, since `folder` may be a mount point, and a rename cannot cross one.
        staging = folder / f"{_PARTIAL}{uuid.uuid4().hex[:8]}"
        staging.mkdir(parents=True)
        try:
            yield staging
        except BaseException:
            shutil.rmtree(staging)
            for path in made:
                with contextlib.suppress(OSError):
                    path.rmdir()
            raise
        self.clear(folder)
        for name in (*self.entries, self.marker):
            if (staging / name).exists():
                (staging / name).rename(folder / name)
        for leftover in folder.glob(f"{_PARTIAL}*"):
            remove(leftover)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
