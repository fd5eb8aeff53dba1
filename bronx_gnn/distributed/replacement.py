"""Replacing several files of a folder as one, on a disk or in S3.

The new files are made in `.next/`. One atomic write, of `.next.json`, then makes them the folder's content: from there
on readers look in `.next/`, while its files are copied into place. The next writer finishes a copy that was cut short.
"""

import contextlib
from collections.abc import Iterator

from pydantic import BaseModel

from bronx_gnn.storage import files
from bronx_gnn.storage.location import Location
from bronx_gnn.storage.s3 import NotAllowed

_COMMIT = f"{files.NEXT}.json"


class _Commit(BaseModel):
    version: int = 1
    new: list[str]
    old: list[str]
    marker: str


def current(folder: Location) -> Location:
    """Find where to read a folder's content. That is the folder itself, unless it or its parent is being replaced."""
    if _is_being_replaced(folder, ""):
        return folder / files.NEXT
    with contextlib.suppress(NotAllowed):  # A job that may not see the parent is not working inside a run of its own.
        if _is_being_replaced(folder.parent, folder.name):
            return folder.parent / files.NEXT / folder.name
    return folder


def _is_being_replaced(base: Location, name: str) -> bool:
    return (base / _COMMIT).exists() and (base / files.NEXT / name).exists()


@contextlib.contextmanager
def staging(folder: Location, marker: str) -> Iterator[Location]:
    """Give a folder whose files take their places in `folder` together, if the block ends well. `marker` comes last."""
    made = folder / files.NEXT
    files.remove(made)
    try:
        yield made
        new = sorted(_files_under(made), key=lambda name: name == marker)
        commit(folder, new, [marker], marker)
    finally:
        if not (folder / _COMMIT).exists():
            files.remove(made)


def _files_under(folder: Location) -> Iterator[str]:
    for entry in files.entries(folder):
        yield from (f"{entry.name}/{name}" for name in _files_under(entry)) if entry.is_dir() else [entry.name]


def commit(folder: Location, new: list[str], old: list[str], marker: str) -> None:
    """Put the files `new` of `.next/` in the place of `old`. Both are listed in the order in which they were made."""
    files.write(folder / _COMMIT, _Commit(new=new, old=old, marker=marker).model_dump_json())
    finish(folder)


def finish(folder: Location) -> None:
    """Complete a replacement, if one is under way. Only the holder of the folder's lease may call it."""
    if not (folder / _COMMIT).exists():
        return
    plan = _Commit.model_validate_json((folder / _COMMIT).read_bytes())
    # The old file that says "finished" goes first, and the new one comes last, for those who read the files directly.
    for name in reversed(plan.old):
        files.remove(folder / name)
    for name in plan.new:
        files.copy(folder / files.NEXT / name, folder / name)
    files.remove(folder / _COMMIT)
    files.remove(folder / files.NEXT / plan.marker)  # First, so that what a kill leaves is not taken for whole.
    files.remove(folder / files.NEXT)
