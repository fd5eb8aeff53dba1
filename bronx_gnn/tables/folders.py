"""Folders that hold one table in parts, as Spark and the warehouses export them."""

from pathlib import Path
from urllib.parse import unquote

from bronx_gnn.tables.table import is_parquet


def text_parts(path: Path) -> list[Path]:
    """List the text files of a table: the file itself, or a folder's parts. Parquet has none."""
    if not path.is_dir():
        return [] if is_parquet(path) else [path]
    parts = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and file.stat().st_size and not any(name[0] in "._" for name in file.relative_to(path).parts)
    ]
    return [] if any(map(is_parquet, parts[:1])) else parts


def hive_keys(part: Path, folder: Path) -> dict[str, str]:
    """Give the columns that a part has in the names of its folders, such as `year=2025`."""
    pairs = (name.partition("=") for name in part.relative_to(folder).parts[:-1])
    return {
        key: "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, is_key, value in pairs if is_key
    }
