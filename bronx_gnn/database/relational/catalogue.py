"""What a database says of its tables, whatever kind of database it is."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from bronx_gnn.tables.derived import Held


class ForeignKey(NamedTuple):
    columns: Sequence[str]
    table: str
    to: Sequence[str | None]
    """None stands for the primary key."""


class Entry(NamedTuple):
    read: Callable[[], Held]
    """Streams the table into the scratch folder."""
    primary_key: Sequence[str] = ()
    foreign_keys: Sequence[ForeignKey] = ()


class Catalogue(NamedTuple):
    tables: Mapping[str, Entry]
    left_out: Sequence[str] = ()
    """What else is there, each with the reason."""


def quoted(*names: str) -> str:
    """Write a name for SQL, so that nothing in it is read as a command."""
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)
