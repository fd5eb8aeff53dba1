"""The limits on a request to a served model. They are checked before any table is made."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bronx_gnn.errors import BadInput

MOST_BYTES = 256_000_000
"""Counted as a byte for each character of its keys and text, and 8 for each other value."""
MOST_ROWS = 2_000_000
MOST_CELLS = 100_000_000
"""Of one table, with the blanks of the keys that rows leave out."""
MOST_NESTING = 16
_VALUES_AT_ONCE = 1 << 16
_INT64 = range(-(2**63), 2**63)
_CURE = "Send less of the graph, or score it with `bronx predict`."


def check_limits(request: Mapping[str, Any]) -> None:
    tables = itertools.chain.from_iterable(
        each.values() if isinstance(each, Mapping) else [each] for each in request.values()
    )
    rows = sum(len(table) for table in tables if isinstance(table, list | tuple | np.ndarray | pd.DataFrame))
    if rows > MOST_ROWS:
        raise BadInput(f"The request has {rows:,} rows, and the limit is {MOST_ROWS:,}. {_CURE}")
    size = 0
    level: list[Any] = [dict(request)]
    for _ in range(MOST_NESTING):
        inner: list[Any] = []
        values = itertools.chain.from_iterable(map(_contents, level))
        while some := list(itertools.islice(values, _VALUES_AT_ONCE)):
            texts = instances(some, str)
            size += sum(map(len, texts)) + 8 * (len(some) - len(texts))
            if size > MOST_BYTES:
                raise BadInput(f"The request has over {MOST_BYTES:,} bytes, the limit. {_CURE}")
            _check_values(instances(some, int), texts)
            inner += instances(some, dict | list | tuple | np.ndarray)
        level = inner
    if level:
        raise BadInput(f"The request is nested over {MOST_NESTING} deep, the limit. Flatten it.")


def check_table_size(role: str, rows: int, columns: int) -> None:
    if rows * columns > MOST_CELLS:
        raise BadInput(
            f'"{role}" has {rows:,} rows of {columns:,} columns, and the limit is {MOST_CELLS:,} cells. {_CURE}'
        )


def instances(values: list[Any], kind: Any) -> list[Any]:
    """Keep the values of a kind. It asks once for each type, since a request may have millions of values."""
    types = list(map(type, values))
    wanted = {each for each in set(types) if issubclass(each, kind)}
    return list(itertools.compress(values, map(wanted.__contains__, types))) if wanted else []


def _contents(container: Any) -> Any:
    return itertools.chain(container, container.values()) if isinstance(container, dict) else container


def _check_values(numbers: list[int], texts: list[str]) -> None:
    if numbers and not (min(numbers) in _INT64 and max(numbers) in _INT64):
        raise BadInput("The request has a whole number of over 64 bits. Give such ids as text.")
    for text in itertools.filterfalse(str.isascii, texts):
        try:
            text.encode()
        except UnicodeError:
            raise BadInput(f"The text {text[:80]!a} has half of a surrogate pair. Send valid Unicode.") from None
