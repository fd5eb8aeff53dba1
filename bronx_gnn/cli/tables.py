"""The options that describe a user's tables. `run` and `partition` share them."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from bronx_gnn.config.schema import Tables

_PLACEHOLDERS = {
    "edges": "FILE",
    "nodes": "FILE",
    "label": "COLUMN",
    "id": "COLUMN",
    "feature_file": "FILE",
    "feature_columns": "A,B",
    "drop_columns": "A,B",
    "categorical": "A,B",
    "split": "COLUMN",
    "time": "COLUMN",
    "val_from": "TIME",
    "test_from": "TIME",
    "edge_columns": "FROM,TO",
    "edge_weight": "COLUMN",
    "directed": None,
}


def with_table_options(command: Callable[..., None]) -> Callable[..., None]:
    """Put a flag for each `tables.*` setting in the place of the parameter `tables`, which gets those settings."""

    @functools.wraps(command)
    def wrapped(**options: Any) -> None:
        command(tables={f"tables.{name}": options.pop(name) or None for name in _PLACEHOLDERS}, **options)

    own = [each for name, each in inspect.signature(command).parameters.items() if name != "tables"]
    parameters = [*own, *map(_parameter, _PLACEHOLDERS)]
    wrapped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapped


def _parameter(name: str) -> inspect.Parameter:
    meaning, placeholder = " ".join(str(Tables.model_fields[name].description).split()), _PLACEHOLDERS[name]
    option = Option(
        f"--{name.replace('_', '-')}", metavar=placeholder, help=meaning, rich_help_panel="Tables, in place of SOURCE"
    )
    kind, default = (str | None, None) if placeholder else (bool, False)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])
