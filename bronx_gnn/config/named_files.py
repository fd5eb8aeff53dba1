"""Values of the form `[NAME=]FILE`, as `--nodes` and `--edges` take them."""

import os
import re
from collections.abc import Sequence


def named_files(given: str | Sequence[str] | None) -> list[tuple[str | None, str]]:
    """Take each `[NAME=]FILE` apart. An existing path is a path, even with `=` in it, as Hive's folders have."""
    found = []
    for value in [given] if isinstance(given, str) else given or ():
        named = None if os.path.exists(value) else re.fullmatch(r"([^/=]+)=(.+)", value)  # noqa: PTH110 (never raises)
        found.append((named[1].strip(), named[2]) if named else (None, value))
    return found
