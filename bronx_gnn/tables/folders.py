"""Folders that hold one table in parts, as Spark and the warehouses export them.

Those of Delta Lake, Hudi and Iceberg also hold every row that was changed or deleted. A whole Delta Lake table is read
through its own library. The others are refused.
"""

import contextlib
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from bronx_gnn.errors import BadInput
from bronx_gnn.storage import files
from bronx_gnn.storage.location import Location
from bronx_gnn.storage.s3 import NotAllowed
from bronx_gnn.tables.derived import Held


def text_parts(path: Path) -> list[Path]:
    """List the text files of a table: the file itself, or a folder's parts. Parquet has none."""
    if not path.is_dir():
        return [] if _is_parquet(path) else [path]
    parts = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and file.stat().st_size and not any(name[0] in "._" for name in file.relative_to(path).parts)
    ]
    return [] if any(map(_is_parquet, parts[:1])) else parts


def _is_parquet(file: Path) -> bool:
    with contextlib.suppress(OSError), file.open("rb") as stream:
        return stream.read(4) == b"PAR1"
    return False


def hive_keys(part: Path, folder: Path) -> dict[str, str]:
    """Give the columns that a part has in the names of its folders, such as `year=2025`."""
    pairs = (name.partition("=") for name in part.relative_to(folder).parts[:-1])
    return {
        key: "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, is_key, value in pairs if is_key
    }


def is_delta(path: Location) -> bool:
    return (path / "_delta_log").is_dir()


def read_delta(path: Path, name: str) -> Held:
    """Read a table's current rows. Only the library's own engine knows deletion vectors and renamed columns."""
    import deltalake

    try:
        query = deltalake.QueryBuilder().register("rows", deltalake.DeltaTable(path.resolve()))
        return Held.of_stream(name, pa.RecordBatchReader.from_stream(query.execute('SELECT * FROM "rows"')))
    except (deltalake.exceptions.DeltaError, pa.ArrowException, OSError) as error:
        raise BadInput(f"{name} cannot be read as a Delta Lake table: {str(error).splitlines()[0][:300]}") from None


def refuse_lakehouse(folder: Location, local_copy: Path) -> None:
    """Refuse a folder that is such a table, holds one, or is a partition of one."""
    inside = [local_copy, *(entry for entry in local_copy.rglob("*") if entry.is_dir())]
    formats = list(map(_format_of, inside))
    part = folder.resolve()
    while "=" in part.name or part.name == "data":
        part = part.parent
        with contextlib.suppress(NotAllowed, PermissionError):  # The user may be allowed to see the partition alone.
            formats.append(_format_of(part))
    for name in filter(None, formats):
        raise BadInput(
            f"{folder} has the files of {name} table, among them rows that were deleted. Export the table's current "
            "rows as plain Parquet or CSV, and give those."
        )


def _format_of(folder: Location) -> str | None:
    if is_delta(folder):
        return "a Delta Lake"
    if (folder / ".hoodie").is_dir():
        return "a Hudi"
    if any(".metadata.json" in entry.name for entry in files.entries(folder / "metadata")):
        return "an Iceberg"
    return None
