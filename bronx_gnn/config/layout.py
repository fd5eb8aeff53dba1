"""How a database's tables hang together, as a run's `config.yaml` has it and as a user may correct it."""

import re
from urllib.parse import quote, unquote

from pydantic import BaseModel, ConfigDict

_AFTER_THE_USER = re.compile(r"(?s)(?P<start>[^/]*//[^:/@]*):(?!\d+/[^@]*\?)(?P<password>.*)@(?P<rest>.*)")
"""The password ends at the last `@`, unless that is in the query after a port."""
_IN_A_QUERY = re.compile(r"(?i)(?<=[?&])password=([^&]*)&?")


class Key(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    column: str
    table: str
    to: str | None = None
    """The column of that table that it refers to, where that is not the id."""


class TableLayout(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    name: str
    id: str | None = None
    """A table that nothing refers to needs none."""
    time: str | None = None
    keys: list[Key] = []
    categories: list[str] = []
    """Columns that are categories, whatever they look like."""
    left_out: list[str] = []


def is_server(address: str) -> bool:
    return "://" in address and not address.lower().startswith("s3://")


def password_apart(address: str) -> tuple[str, str | None]:
    """Give a server's URL without its password, and the password. That may hold any sign, escaped or not."""
    if not is_server(address):
        return address, None
    password = None
    after_user = _AFTER_THE_USER.fullmatch(address)
    if after_user:
        address = f"{after_user['start']}@{after_user['rest']}"
        password = after_user["password"]
    in_query = _IN_A_QUERY.search(address)
    if in_query:
        address = _IN_A_QUERY.sub("", address).rstrip("?&")
        password = in_query[1]
    return address, password and unquote(password)


def with_password(address: str, password: str | None) -> str:
    """The inverse of `password_apart`."""
    return (
        address if password is None else f"{address}{'&' if '?' in address else '?'}password={quote(password, safe='')}"
    )
