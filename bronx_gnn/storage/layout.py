"""Output folders, and the versioned JSON files that mark them. Nobody's other work in one is ever touched."""

import json
import os
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from bronx_gnn.errors import BadInput
from bronx_gnn.storage import files
from bronx_gnn.storage.location import Location
from bronx_gnn.storage.s3 import S3Path

Record = TypeVar("Record", bound=BaseModel)


def check_version(path: Location, found: object, newest: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise BadInput(f"{path} is damaged: its format version is {found!r}.")
    if found > newest:
        raise BadInput(f"{path} has format version {found}, and this release reads up to {newest}. Upgrade bronx-gnn.")


def check_writable(folder: Location, option: str = "--out") -> None:
    if isinstance(folder, S3Path):
        return
    existing = files.nearest_existing(folder)
    if not existing.is_dir():
        raise BadInput(f"{existing} is a file, so {folder} cannot be a folder. Choose another {option}.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise BadInput(f"{existing} is not writable. Choose another {option}.")


def check_spares_inputs(outputs: Iterable[Location], inputs: Iterable[Location]) -> None:
    """Refuse an output that is one of the job's inputs, or lies in a folder that is."""
    read = {f"{each.resolve()}/": each for each in inputs}
    for output in outputs:
        place = f"{output.resolve()}/"
        for start, given in read.items():
            if place.startswith(start):
                raise BadInput(f"{given} is an input of this command, which would change it. Choose another --out.")


@dataclass(frozen=True)
class Layout:
    """A kind of output folder. Its `marker` is a JSON file that names the `format` and its version."""

    noun: str
    format: str
    version: int
    marker: str
    entries: tuple[str, ...] = ()
    """Patterns for every other file that we write there. Nothing else is ever removed."""

    def holds(self, folder: Location) -> bool:
        try:
            return json.loads((folder / self.marker).read_bytes())["format"] == self.format
        except (OSError, json.JSONDecodeError, UnicodeError, LookupError, TypeError):
            return False

    def read(self, folder: Location, record: type[Record]) -> Record:
        path = folder / self.marker
        try:
            content = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            reason = f"it has no {self.marker}" if folder.exists() else "it does not exist"
            raise BadInput(f"{folder} does not hold {self.noun}: {reason}. Check the path.") from None
        except (OSError, json.JSONDecodeError, UnicodeError) as error:
            raise BadInput(f"{path} cannot be read: {error}. Restore it from a copy, or make it again.") from None
        if not isinstance(content, dict) or content.get("format") != self.format:
            raise BadInput(f"{folder} does not hold {self.noun}: its {self.marker} is something else. Check the path.")
        check_version(path, content.get("version"), self.version)
        try:
            return record.model_validate(content)
        except (LookupError, TypeError) as error:  # From a migration, which runs before the fields are checked.
            raise BadInput(f"{path} is damaged at {error}. Restore it, or make it again.") from None
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise BadInput(f"{path} is damaged at {where}: {first['msg']}. Restore it, or make it again.") from None

    def check_free(self, folder: Location, *, overwrite: bool, inputs: tuple[str, ...] = ()) -> None:
        """Refuse a folder that we may not write. Entries among `inputs` are the job's own and may stay."""
        check_writable(folder)
        found = {entry.name for entry in files.entries(folder)} - {*inputs, "lost+found"}
        found = {name for name in found if not name.startswith(files.WORKING_FILES)}
        if self.holds(folder):
            if not overwrite:
                raise BadInput(f"{folder} already holds {self.noun}. Choose another --out, or pass --overwrite.")
        elif found and (not overwrite or found & {self.marker, *(each.split("/")[0] for each in self.entries)}):
            raise BadInput(f"{folder} holds other work ({', '.join(sorted(found)[:3])}). Choose another --out.")

    def files_in(self, folder: Location) -> list[str]:
        """List the files that belong to this layout, relative to the folder."""
        places = {posixpath.dirname(pattern) for pattern in self.entries} | {""}
        names = (posixpath.join(place, entry.name) for place in places for entry in files.entries(folder / place))
        return [name for name in names if any(fnmatchcase(name, pattern) for pattern in (self.marker, *self.entries))]
